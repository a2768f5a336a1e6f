// The second sublayer of a block: a dense MLP, or a mixture of experts.
#ifndef LT_MODEL_FORWARD_MLP_H
#define LT_MODEL_FORWARD_MLP_H

#include "model/forward/cursor.h"

// Where the norm before the MLP should write: see lt_narrow_input.
lt_tensor lt_narrow_mlp_input(const lt_cursor *at);
// LT_STAGE_MLP, from that norm's output. It ends as lt_end_sublayer does.
void lt_feed_forward(const lt_cursor *at, lt_tensor normed, const lt_finish *sum);

#endif
