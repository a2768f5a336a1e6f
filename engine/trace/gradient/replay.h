// Runs one part of the model over a batch's flat rows, on a tape. It is the forward pass's own
// block, with the runs' edits, and with keys and values as ordinary tensors.
#ifndef LT_TRACE_GRADIENT_REPLAY_H
#define LT_TRACE_GRADIENT_REPLAY_H

#include "trace/gradient/batch_state.h"

// Takes `stream` through the batch's next part.
void lt_replay_part(lt_gradient_batch *batch, lt_context *ctx);

#endif
