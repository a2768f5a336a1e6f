// A product's innermost loop: a register tile of sums, over one block of k.
//
// Each element of a product has one order of summing. k is cut into blocks of DEPTH; a block is one
// chain of fused multiply-adds from zero; and the blocks are added up in order. Lanes are columns,
// so no other row or column, and no shape of tile, can change a bit.
#ifndef LT_CPU_KERNELS_TILE_H
#define LT_CPU_KERNELS_TILE_H

#include "cpu/kernels/storage.h"

enum { DEPTH = 256 };

// X(height) for each height up to 6, and up to TILE_ROWS.
#define LOW_HEIGHTS(X) X(1) X(2) X(3) X(4) X(5) X(6)
#if TILE_ROWS == 12
#define TILE_HEIGHTS(X) LOW_HEIGHTS(X) X(7) X(8) X(9) X(10) X(11) X(12)
#else
#define TILE_HEIGHTS(X) LOW_HEIGHTS(X)
#endif

typedef struct {
    const float *a; // [depth, height]
    const char *b;  // `depth` lines of a panel
    int64_t depth;
    int64_t panel_bytes; // from one panel to the next, in a wide tile
    float *c;
    int64_t c_stride;
    bool adds; // to what c holds
    // Prefetching, for each panel. Two streams, at `ahead` and `ahead + ahead_gap`, take turns with
    // k and move by `ahead_step`. Where a line is two cache lines, each has a twin `twin_gap` on.
    uintptr_t ahead;
    int64_t ahead_gap, twin_gap, ahead_step;
} tile;

typedef void tile_kernel(const tile *work);

// A low tile has too few sums to keep the processor busy, so it can be this many panels wide.
INLINE int wide_panels(int64_t height) {
    if (height * 6 <= TILE_ROWS)
        return 4;
    return height * 3 <= TILE_ROWS ? 2 : 1;
}

INLINE void store_sums(float *c, int64_t c_stride, bool adds, const vec *sums, int height,
                       int vectors) {
    UNROLLED for (int row = 0; row < height; row++) {
        UNROLLED for (int i = 0; i < vectors; i++) {
            float *to = c + row * c_stride + i * LANES;
            store(to, adds ? load(to) + sums[row * vectors + i] : sums[row * vectors + i]);
        }
    }
}

// A float32 tile on lines that other tiles share, and so with less to prefetch. Its two streams
// have no twins, and both move once in SHARED_STEP lines. The depth is a multiple of that.
enum { SHARED_STEP = 4 };
tile_kernel *shared_tile_for(int64_t height) PER_SET(shared_tile_for);

tile_kernel *tile_kernel_for(int64_t height, bool wide, lt_dtype dtype) PER_SET(tile_kernel_for);

// Widens lines of a 16-bit panel.
void widen_lines(float *to, const char *lines, lt_dtype dtype, int64_t count) PER_SET(widen_lines);

#endif
