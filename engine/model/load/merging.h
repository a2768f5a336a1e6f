// A low-rank update of a stored tensor, which is added to its elements as they are read:
//
//     (stored + left @ right) * gain
//
// Any number of threads may apply one.
#ifndef LT_MODEL_LOAD_MERGING_H
#define LT_MODEL_LOAD_MERGING_H

#include "model/load/checkpoint.h"

// A vector counts as one row.
typedef struct lt_weight_update {
    int64_t rows, columns, rank;
    const float *left;  // [rows, rank], with the update's scale in it
    const float *right; // [rank, columns]
    const float *gains; // DoRA's, one for each output; or NULL
    bool transposed;    // the outputs are the columns
} lt_weight_update;

// `values` holds `count` stored elements, from element `first` on.
void lt_add_update(const lt_weight_update *merge, int64_t first, int64_t count, float *values);

// Divides each output's magnitude by the norm of its merged weights, which makes it a gain. The
// source's merge has no gains yet.
lt_code lt_magnitudes_to_gains(const lt_source *source, float *magnitudes, lt_error *err);

#endif
