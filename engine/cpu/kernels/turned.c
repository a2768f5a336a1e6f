// A line of the packed matrix holds one of the product's columns at PANEL values of k. So here the
// lanes are a's rows, and b's elements are broadcast from where they lie. It is the small sums that
// get transposed, and not b, and each still has the order of tile.h.
#include "cpu/kernels/turned.h"

#include "cpu/kernels/scaled.h"

enum { MOST_ROWS = 64, GROUP_FLOATS = BLOCK_COLUMNS * PANEL };

// One panel of b, and one group of PANEL rows of a.
typedef struct {
    const float *a;     // [depth, PANEL]
    const float *lines; // [columns, PANEL], from the first k on
    int64_t depth, columns;
    float *chains; // [columns, PANEL]
    bool goes_on;  // from what those hold
    uintptr_t ahead;
    int64_t ahead_step; // bytes to prefetch for each column
} sweep;

INLINE void multiply_columns(const sweep *work, int64_t first, int columns, int vectors) {
    float *chains = work->chains + first * PANEL;
    const float *a = work->a, *b = work->lines + first * PANEL, *end = b + work->depth;
    vec sums[2 * TILE_ROWS];
    UNROLLED for (int64_t i = 0; i < (int64_t)columns * vectors; i++) sums[i] =
        work->goes_on ? load(chains + i / vectors * PANEL + i % vectors * LANES) : splat(0);
    for (int64_t at = 0; at < columns * work->ahead_step; at += CACHE_LINE)
        prefetch(work->ahead + (uintptr_t)(first * work->ahead_step + at));
    UNROLLED_TWICE for (; b != end; b++, a += PANEL) {
        UNROLLED for (int64_t i = 0; i < (int64_t)columns * vectors; i++) sums[i] =
            fused(load(a + i % vectors * LANES), splat(b[i / vectors * PANEL]), sums[i]);
    }
    UNROLLED for (int64_t i = 0; i < (int64_t)columns * vectors; i++)
        store(chains + i / vectors * PANEL + i % vectors * LANES, sums[i]);
}

INLINE void sweep_with(sweep work, int vectors) {
    int64_t column = 0;
    for (; column + TILE_ROWS <= work.columns; column += TILE_ROWS)
        multiply_columns(&work, column, TILE_ROWS, vectors);
    for (; column + 4 <= work.columns; column += 4)
        multiply_columns(&work, column, 4, vectors);
    for (; column < work.columns; column++)
        multiply_columns(&work, column, 1, vectors);
}

// The block's lines of the panel that holds a row of the matrix, as floats, from that row on. It
// aims the prefetching at the next panel's.
static void find_lines(sweep *work, const slab *b, int64_t row, float *widened) {
    const storage *matrix = b->in;
    const int64_t column = b->offset % matrix->packed_columns;
    work->lines = widened + row % PANEL;
    if (matrix->scaled) {
        widen_scaled(widened, &(scaled_lines){matrix->scaled, scaled_panel(matrix, row), column,
                                              b->rows, 1, column});
        return;
    }
    const char *lines = packed_line(matrix, row, column);
    work->ahead_step = line_bytes(matrix->dtype);
    work->ahead = (uintptr_t)lines + (uintptr_t)(matrix->packed_columns * work->ahead_step);
    if (matrix->dtype == LT_F32)
        work->lines = (const float *)(const void *)lines + row % PANEL;
    else
        widen_lines(widened, lines, matrix->dtype, b->rows);
}

// Runs the chains of one DEPTH, into sums of the shape [groups, BLOCK_COLUMNS, PANEL].
static void run_chains(const slab *a, const slab *b, block_memory *memory) {
    const int64_t top = b->offset / b->in->packed_columns;
    for (int64_t row = 0; row < a->rows; row += PANEL) {
        const slab group = slab_rows(*a, row, PANEL);
        read_panel(memory->a + row * DEPTH, PANEL, &group);
    }
    for (int64_t k = 0, depth; k < b->depth; k += depth) {
        depth = lt_min(PANEL - (top + k) % PANEL, b->depth - k);
        sweep work = {.depth = depth, .columns = b->rows, .goes_on = k > 0};
        find_lines(&work, b, top + k, memory->b + (int64_t)MOST_ROWS * BLOCK_COLUMNS);
        for (int64_t row = 0; row < a->rows; row += PANEL, work.ahead_step = 0) {
            work.a = memory->a + row * DEPTH + k * PANEL;
            work.chains = memory->b + row * BLOCK_COLUMNS;
            if (a->rows - row > LANES)
                sweep_with(work, 2);
            else
                sweep_with(work, 1);
        }
    }
}

static void add_chains(int64_t rows, int64_t columns, bool adds, block_memory *memory) {
    for (int64_t row = 0; row < rows; row += LANES) {
        const float *chains = memory->b + row / PANEL * GROUP_FLOATS + row % PANEL;
        for (int64_t column = 0; column < columns; column += LANES) {
            vec square[LANES];
            UNROLLED for (int64_t i = 0; i < LANES; i++) square[i] =
                column + i < columns ? load(chains + (column + i) * PANEL) : splat(0);
            transpose(square);
            store_sums(memory->sums + row * SUMS_STRIDE + column, SUMS_STRIDE, adds, square, LANES,
                       1);
        }
    }
}

bool multiply_turned(const factors *block, block_memory *memory) {
    const slab *b = &block->b;
    const int64_t columns = b->in->packed_columns;
    if (!columns || b->depth == 0 || b->row_stride != 1 || b->depth_stride != columns ||
        b->offset % columns + b->rows > columns || block->a.rows > MOST_ROWS)
        return false;
    for (int64_t k = 0; k < b->depth; k += DEPTH) {
        const slab a_part = slab_depth(block->a, k, DEPTH), b_part = slab_depth(*b, k, DEPTH);
        run_chains(&a_part, &b_part, memory);
        add_chains(block->a.rows, b->rows, k > 0, memory);
    }
    return true;
}
