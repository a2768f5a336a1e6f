// One block: its mixer and its MLP, each added to the residual stream.
#ifndef LT_MODEL_FORWARD_BLOCK_H
#define LT_MODEL_FORWARD_BLOCK_H

#include "model/forward/cursor.h"

// Takes the rows through the block's four stages.
void lt_run_block(const lt_cursor *at);

#endif
