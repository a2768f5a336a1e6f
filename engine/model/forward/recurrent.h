// A recurrent mixer, in two halves: a gated delta net, or Mamba 2. Rows that only pass on their
// state leave the pass between them.
#ifndef LT_MODEL_FORWARD_RECURRENT_H
#define LT_MODEL_FORWARD_RECURRENT_H

#include "model/forward/cursor.h"

// LT_STAGE_KEYS: from the stream through the scan. Gives the heads' outputs and their gate side by
// side, [rows, 2 * heads * value_dim].
lt_tensor lt_recur(const lt_cursor *at);
// LT_STAGE_ATTEND: the gated norm and the output projection. It ends as lt_end_sublayer does.
lt_tensor lt_read_out(const lt_cursor *at, lt_tensor carried, const lt_finish *sum);

#endif
