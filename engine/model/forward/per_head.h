// Values that exist only when they are tapped: each head's own input, and what it adds to the
// stream.
#ifndef LT_MODEL_FORWARD_PER_HEAD_H
#define LT_MODEL_FORWARD_PER_HEAD_H

#include "model/forward/cursor.h"

// `x` is the attention norm's input, and `common` its output. Gives what edits of the heads' inputs
// add to the fused projection, or LT_NO_TENSOR if there are none.
lt_tensor lt_tap_head_inputs(const lt_cursor *at, lt_tensor x, lt_tensor common);
// `heads` is the output projection's input.
void lt_tap_head_contributions(const lt_cursor *at, lt_module projection, lt_tensor heads);

#endif
