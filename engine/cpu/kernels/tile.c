#include "cpu/kernels/tile.h"

// A tall tile reads a too fast for the processor's own prefetching. On an Ice Lake this gave 3% at
// 512 rows and 9% at 16, and nothing to tiles of six rows.
enum { TALL = 8, A_AHEAD_BYTES = 1024 };

// The rows of `sums` are `vectors` apart.
INLINE void add_line(vec *sums, int64_t vectors, const float *a, int height, const char *line,
                     lt_dtype dtype) {
    const vec left = load_line(line, dtype, 0), right = load_line(line, dtype, 1);
    UNROLLED for (int row = 0; row < height; row++, sums += vectors) {
        sums[0] = fused(splat(a[row]), left, sums[0]);
        sums[1] = fused(splat(a[row]), right, sums[1]);
    }
}

INLINE void multiply_tile(const tile *work, int height, int panels, lt_dtype dtype) {
    const int vectors = 2 * panels;
    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < height * vectors; i++) sums[i] = splat(0);

    const float *a = work->a, *end = a + work->depth * height;
    const char *b = work->b;
    uintptr_t ahead = work->ahead, other = ahead + work->ahead_gap;
    const int64_t panel_bytes = work->panel_bytes, step = work->ahead_step, gap = work->twin_gap;
    UNROLLED_TWICE for (; a != end; a += height, b += line_bytes(dtype)) {
        if (height >= TALL)
            prefetch_near((uintptr_t)a + A_AHEAD_BYTES);
        uintptr_t now = ahead;
        ahead = other;
        other = now + step;
        UNROLLED for (int64_t panel = 0; panel < panels; panel++) {
            prefetch(now + panel * panel_bytes);
            if (line_bytes(dtype) > CACHE_LINE)
                prefetch(now + panel * panel_bytes + gap);
            add_line(sums + 2 * panel, vectors, a, height, b + panel * panel_bytes, dtype);
        }
    }
    store_sums(work->c, work->c_stride, work->adds, sums, height, vectors);
}

INLINE void multiply_shared(const tile *work, int height) {
    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * height; i++) sums[i] = splat(0);
    const float *a = work->a, *end = a + work->depth * height;
    const char *b = work->b;
    const int64_t step = work->ahead_step, gap = work->ahead_gap;
    for (uintptr_t ahead = work->ahead; a != end; ahead += step) {
        prefetch(ahead);
        prefetch(ahead + gap);
        UNROLLED for (int k = 0; k < SHARED_STEP; k++, a += height, b += line_bytes(LT_F32)) {
            if (height >= TALL)
                prefetch_near((uintptr_t)a + A_AHEAD_BYTES);
            add_line(sums, 2, a, height, b, LT_F32);
        }
    }
    store_sums(work->c, work->c_stride, work->adds, sums, height, 2);
}

#define DEFINE_SHARED_TILE(height)                       \
    static void shared_tile_##height(const tile *work) { \
        multiply_shared(work, height);                   \
    }
TILE_HEIGHTS(DEFINE_SHARED_TILE)

tile_kernel *shared_tile_for(int64_t height) {
#define LIST_SHARED_TILE(height) shared_tile_##height,
    static tile_kernel *const kernels[TILE_ROWS] = {TILE_HEIGHTS(LIST_SHARED_TILE)};
    return kernels[height - 1];
}

#define TILE_DTYPES(X, height) X(height, LT_F32) X(height, LT_F16) X(height, LT_BF16)

#define DEFINE_TILE(height, dtype)                                   \
    static void tile_##height##_##dtype(const tile *work) {          \
        multiply_tile(work, height, 1, dtype);                       \
    }                                                                \
    static void wide_tile_##height##_##dtype(const tile *work) {     \
        if (wide_panels(height) > 1)                                 \
            multiply_tile(work, height, wide_panels(height), dtype); \
    }
#define DEFINE_TILES(height) TILE_DTYPES(DEFINE_TILE, height)
TILE_HEIGHTS(DEFINE_TILES)

tile_kernel *tile_kernel_for(int64_t height, bool wide, lt_dtype dtype) {
#define LIST_TILE(height, dtype) \
    [height][dtype] = {tile_##height##_##dtype, wide_tile_##height##_##dtype},
#define LIST_TILES(height) TILE_DTYPES(LIST_TILE, height)
    static tile_kernel *const kernels[TILE_ROWS + 1][LT_DTYPE_COUNT][2] = {
        TILE_HEIGHTS(LIST_TILES)};
    return kernels[height][dtype][wide];
}

INLINE void widen_typed(float *to, const char *lines, lt_dtype dtype, int64_t count) {
    for (int64_t k = 0; k < count; k++, to += PANEL, lines += line_bytes(dtype)) {
        store(to, load_line(lines, dtype, 0));
        store(to + LANES, load_line(lines, dtype, 1));
    }
}

void widen_lines(float *to, const char *lines, lt_dtype dtype, int64_t count) {
    if (dtype == LT_F16)
        widen_typed(to, lines, LT_F16, count);
    else
        widen_typed(to, lines, LT_BF16, count);
}
