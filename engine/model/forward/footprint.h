// What a forward pass will take and make, for those who plan one.
#ifndef LT_MODEL_FORWARD_FOOTPRINT_H
#define LT_MODEL_FORWARD_FOOTPRINT_H

#include "model/model.h"

// The projections of a block that are one product each, in order. Returns their count.
enum { LT_BLOCK_PROJECTIONS = 4 };
typedef struct {
    lt_point output;
    int32_t width;
} lt_projection;
int lt_block_projections(const lt_model *model, int block,
                         lt_projection found[LT_BLOCK_PROJECTIONS]);

// The most workspace that a pass needs for each row: in the blocks with any taps except on the
// heads' inputs and contributions and on recurrent states, and so without the logits.
int64_t lt_forward_row_bytes(const lt_model *model);

#endif
