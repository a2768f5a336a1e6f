// Computes one block of a product, on one thread, into memory that stays in its cache.
#ifndef LT_CPU_KERNELS_BLOCK_H
#define LT_CPU_KERNELS_BLOCK_H

#include "cpu/kernels/ending.h"
#include "cpu/kernels/tile.h"

enum {
    // A block's largest size. Its sums and one DEPTH of its rows must fit the second-level cache.
    BLOCK_ROWS = 264,
    BLOCK_COLUMNS = 256,
    // Up to this many rows, a block's time goes on reading b, and it reads each panel end to end.
    STREAMING_ROWS = 32,
    // There is room for a panel that the block only begins in. The odd line spreads the rows over
    // the cache's sets.
    SUMS_STRIDE = BLOCK_COLUMNS + 2 * 32 + LINE_FLOATS,
};

// Element (i, j) of the product is row i of `a` times row j of `b`.
typedef struct {
    slab a, b;
    const float *laid_out; // a as lay_out_tile leaves it, or NULL
    const ending *ending;  // whose tensors start at the block's first element, or NULL
} factors;

typedef struct {
    float sums[BLOCK_ROWS * SUMS_STRIDE];
    float a[BLOCK_ROWS * DEPTH];
    float b[BLOCK_COLUMNS * DEPTH];
} block_memory;

static inline slab slab_rows(slab whole, int64_t first, int64_t count) {
    whole.offset += first * whole.row_stride;
    whole.rows = lt_min(count, whole.rows - first);
    return whole;
}

static inline slab slab_depth(slab whole, int64_t first, int64_t count) {
    whole.offset += first * whole.depth_stride;
    whole.depth = lt_min(count, whole.depth - first);
    return whole;
}

// The height of a block's tiles, the last aside.
static inline int64_t tile_height(int64_t rows) {
    return lt_div_up(rows, lt_div_up(rows, TILE_ROWS));
}

// Whether tiles can read b where it lies: its rows are a packed matrix's.
bool lies_in_panels(const slab *b) PER_SET(lies_in_panels);

// Lays out the tile that starts at `row` of a block's rows, within `a->rows * a->depth` floats.
void lay_out_tile(float *block, const slab *a, int64_t row) PER_SET(lay_out_tile);

// Gives the first of the sums, whose rows are SUMS_STRIDE apart, or NULL if they have gone through
// the block's ending.
float *multiply_block(const factors *block, block_memory *memory) PER_SET(multiply_block);

#endif
