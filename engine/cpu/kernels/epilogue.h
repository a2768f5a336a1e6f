// Takes a product's sums, while they are in cache, through its epilogue to its outputs.
//
// A reduced output takes rows one by one, in order, and a row's columns in row_sum's order. So the
// blocks that run at once must have the same rows. Each leaves a partial result for every SUM_UNIT
// of its columns, and fold_partials follows them on one thread.
#ifndef LT_CPU_KERNELS_EPILOGUE_H
#define LT_CPU_KERNELS_EPILOGUE_H

#include "cpu/kernels/ending.h"
#include "ops/kernel.h"

// A tensor of the product's shape.
typedef struct {
    float *data;
    int64_t batch_stride, row_stride, column_stride;
} product_view;

typedef struct {
    const lt_epilogue *how;
    product_view inputs[LT_PROGRAM_INPUTS], outputs[LT_PROGRAM_OUTPUTS];
    bool reduces;
    int folding_outputs; // those that fold their columns
} epilogue;

// Part of the product.
typedef struct {
    int64_t batch, row, column, rows, columns;
} region;

// [rows, folding outputs, units]
typedef struct {
    float *data;
    int64_t units;
} partials;

void plan_epilogue(epilogue *plan, const lt_call *call) PER_SET(plan_epilogue);
// Whether the epilogue is no more than an ending. If so, it fills in the block's.
bool find_ending(const epilogue *plan, const region *block, ending *found) PER_SET(find_ending);
// `folded` starts at the block's first unit.
void finish_block(const epilogue *plan, const region *block, float *sums, int64_t sums_stride,
                  partials folded) PER_SET(finish_block);
void fold_partials(const epilogue *plan, const region *rows, partials folded)
    PER_SET(fold_partials);

#endif
