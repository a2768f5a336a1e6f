#include "cpu/kernels/block.h"

#include "cpu/kernels/mx_row.h"
#include "cpu/kernels/turned.h"

// From this many tiles on, widening a panel's lines once is cheaper than widening them in each.
enum { TILES_WORTH_WIDENING = 4 };
// The distance to prefetch. An Ice Lake does equally well with anything up to 1 KiB. A Zen 3 is 5%
// slower with 512 bytes, and 20% with 2 KiB.
enum { WIDE_AHEAD_BYTES = 256 };

bool lies_in_panels(const slab *b) {
    int64_t columns = b->in->packed_columns;
    return columns && b->depth > 0 && (b->rows == 1 || b->row_stride == columns) &&
           (b->depth == 1 || b->depth_stride == 1) && b->offset % columns + b->depth <= columns;
}

void lay_out_tile(float *block, const slab *a, int64_t row) {
    slab rows = slab_rows(*a, row, tile_height(a->rows));
    for (int64_t k = 0; k < a->depth; k += DEPTH) {
        slab piece = slab_depth(rows, k, DEPTH);
        read_panel(block + k * a->rows + row * piece.depth, piece.rows, &piece);
    }
}

// One DEPTH of a's rows, laid out.
static const float *rows_at(const factors *block, int64_t k, block_memory *memory) {
    if (block->laid_out)
        return block->laid_out + k * block->a.rows;
    slab a = slab_depth(block->a, k, DEPTH);
    for (int64_t row = 0, height = tile_height(a.rows); row < a.rows; row += height)
        lay_out_tile(memory->a, &a, row);
    return memory->a;
}

// What the tiles on some lines do beside multiplying, with an equal share for each.
typedef struct {
    // They prefetch so many bytes at the tile's `ahead`, in several streams, which memory serves
    // faster than one.
    int64_t ahead_bytes;
    // If the lines complete their sums, those go through this ending.
    const ending *ending;
    int64_t column, columns;
} chores;

static chores chores_at(const factors *block, int64_t column, int64_t k) {
    return (chores){.ending = k + DEPTH >= block->a.depth ? block->ending : NULL,
                    .column = column,
                    .columns = lt_min(PANEL, block->b.rows - column)};
}

// Runs every tile of the rows on the same lines.
static void multiply_lines(tile work, int64_t rows, lt_dtype dtype, const chores *also) {
    const int64_t height = tile_height(rows), tiles = lt_div_up(rows, height);
    const bool shared = dtype == LT_F32 && work.depth % SHARED_STEP == 0 &&
                        2 * tiles * (work.depth / SHARED_STEP) * CACHE_LINE > also->ahead_bytes;
    const int64_t moves =
        lt_max(1, work.depth / (shared ? SHARED_STEP : 2)); // a stream's, in a tile
    work.ahead_gap = also->ahead_bytes / (!shared && line_bytes(dtype) > CACHE_LINE ? 4 : 2);
    work.twin_gap = 2 * work.ahead_gap;
    work.ahead_step = lt_div_up(work.ahead_gap, tiles * moves);
    for (int64_t row = 0; row < rows; row += height) {
        const tile_place place = {row, also->column, lt_min(height, rows - row), also->columns};
        if (also->ending)
            prepare_ending(also->ending, &place);
        (shared ? shared_tile_for(place.rows) : tile_kernel_for(place.rows, false, dtype))(&work);
        if (also->ending)
            end_tile(also->ending, &place, (float_rows){work.c, work.c_stride});
        work.a += height * work.depth;
        work.c += height * work.c_stride;
        work.ahead += work.ahead_step * moves;
    }
}

// A wide tile's panels are its streams, and it prefetches just ahead in each.
static void multiply_wide(tile work, int64_t rows, lt_dtype dtype) {
    work.ahead += WIDE_AHEAD_BYTES;
    work.ahead_gap = line_bytes(dtype);
    work.twin_gap = CACHE_LINE;
    work.ahead_step = 2 * line_bytes(dtype);
    tile_kernel_for(rows, true, dtype)(&work);
}

// Copies all of a plain b whose rows are its fast axis, a few k at a time, to read it in order.
static void copy_across(float *to, const slab *b) {
    for (int64_t k = 0; k < b->depth; k += LINE_FLOATS) {
        for (int64_t column = 0; column < b->rows; column += PANEL) {
            slab piece = slab_rows(slab_depth(*b, k, LINE_FLOATS), column, PANEL);
            read_panel(to + column * b->depth + k * PANEL, PANEL, &piece);
        }
    }
}

// If b runs down a packed matrix's columns, points `work` at the panel that holds k, so that the
// block's lines of that panel are prefetched. Returns their bytes.
static int64_t aim_down(tile *work, const slab *b, int64_t k) {
    int64_t columns = b->in->packed_columns;
    work->ahead = (uintptr_t)work->b;
    if (!columns || b->in->scaled || b->depth_stride != columns || b->row_stride != 1 ||
        k >= b->depth)
        return 0;
    work->ahead = (uintptr_t)packed_line(b->in, b->offset / columns + k, b->offset % columns);
    return b->rows * line_bytes(b->in->dtype);
}

static void multiply_copied(const factors *block, block_memory *memory) {
    bool across = block->b.row_stride == 1 && !block->b.in->packed_columns;
    int64_t k = 0;
    do { // once even if there is no depth, to clear the sums
        slab b = slab_depth(block->b, k, DEPTH);
        const float *a = b.depth ? rows_at(block, k, memory) : memory->a;
        if (across)
            copy_across(memory->b, &b);
        for (int64_t column = 0; column < b.rows; column += PANEL) {
            float *lines = memory->b + (across ? column * b.depth : 0);
            slab piece = slab_rows(b, column, PANEL);
            if (!across)
                read_panel(lines, PANEL, &piece);
            tile work = {a, (char *)lines, b.depth, 0, memory->sums + column, SUMS_STRIDE, k > 0};
            chores also = chores_at(block, column, k);
            also.ahead_bytes = aim_down(&work, &block->b, k + DEPTH + column);
            multiply_lines(work, block->a.rows, LT_F32, &also);
        }
    } while ((k += DEPTH) < block->a.depth);
}

// The panels that a block reads where they lie.
typedef struct {
    const char *first;
    lt_dtype dtype;
    int64_t count, depth, panel_bytes;
} panel_run;

// A tile's work on one DEPTH of a panel, with nothing to prefetch.
static tile tile_at(const panel_run *panels, int64_t panel, int64_t k, const float *a,
                    block_memory *memory) {
    const char *b = panels->first + panel * panels->panel_bytes + k * line_bytes(panels->dtype);
    return (tile){.a = a,
                  .b = b,
                  .depth = lt_min(DEPTH, panels->depth - k),
                  .panel_bytes = panels->panel_bytes,
                  .c = memory->sums + panel * PANEL,
                  .c_stride = SUMS_STRIDE,
                  .adds = k > 0,
                  .ahead = (uintptr_t)b};
}

static void multiply_streaming(const factors *block, const panel_run *panels,
                               block_memory *memory) {
    int64_t rows = block->a.rows, line = line_bytes(panels->dtype);
    for (int64_t panel = 0, width; panel < panels->count; panel += width) {
        width = panel + wide_panels(rows) <= panels->count ? wide_panels(rows) : 1;
        for (int64_t k = 0; k < panels->depth; k += DEPTH) {
            tile work = tile_at(panels, panel, k, rows_at(block, k, memory), memory);
            if (width > 1) {
                multiply_wide(work, rows, panels->dtype);
                continue;
            }
            work.ahead += work.depth * line; // Past the block lies the thread's next one.
            multiply_lines(work, rows, panels->dtype, &(chores){work.depth * line});
        }
    }
}

static void multiply_blocked(const factors *block, const panel_run *panels, block_memory *memory) {
    int64_t rows = block->a.rows;
    bool widens = panels->dtype != LT_F32 && rows > (TILES_WORTH_WIDENING - 1) * TILE_ROWS;
    for (int64_t k = 0; k < panels->depth; k += DEPTH) {
        const float *a = rows_at(block, k, memory);
        for (int64_t panel = 0; panel < panels->count; panel++) {
            tile work = tile_at(panels, panel, k, a, memory);
            tile next = work;
            if (panel + 1 < panels->count)
                next = tile_at(panels, panel + 1, k, a, memory);
            else if (k + DEPTH < panels->depth)
                next = tile_at(panels, 0, k + DEPTH, a, memory);
            work.ahead = next.ahead;
            if (widens) {
                widen_lines(memory->b, work.b, panels->dtype, work.depth);
                work.b = (const char *)memory->b;
            }
            chores also = chores_at(block, panel * PANEL, k);
            also.ahead_bytes = next.depth * line_bytes(panels->dtype);
            multiply_lines(work, rows, widens ? LT_F32 : panels->dtype, &also);
        }
    }
}

// One DEPTH of a panel of a scaled b. The next lines may lie past the block's.
static scaled_lines scaled_lines_at(const slab *b, int64_t panel, int64_t k, int64_t next_panel,
                                    int64_t next_k) {
    int64_t row = b->offset / b->in->packed_columns, column = b->offset % b->in->packed_columns;
    return (scaled_lines){b->in->scaled,      scaled_panel(b->in, row + panel * PANEL),
                          column + k,         lt_min(DEPTH, b->depth - k),
                          next_panel - panel, column + next_k};
}

// One panel, by any number of tiles.
static void multiply_widened(const scaled_tile *work, int64_t rows, chores also,
                             block_memory *memory) {
    widen_scaled(memory->b, &work->b);
    tile widened = {work->a, (char *)memory->b, work->b.depth, 0,
                    work->c, work->c_stride,    work->adds,    (uintptr_t)memory->b};
    multiply_lines(widened, rows, LT_F32, &also);
}

static void multiply_scaled_streaming(const factors *block, int64_t panels, block_memory *memory) {
    int64_t rows = block->a.rows, depth = block->b.depth;
    bool readied = rows == 1 && depth <= LT_COUNT(memory->a) &&
                   ready_mx_row(memory->a, block->laid_out, &block->b);
    for (int64_t panel = 0, width; panel < panels; panel += width) {
        int64_t taken = lt_min(scaled_tile_panels(rows, &block->b), panels - panel);
        width = lt_max(taken, 1);
        for (int64_t k = 0; k < depth; k += DEPTH) {
            bool last = k + DEPTH >= depth;
            scaled_tile work = {
                rows_at(block, k, memory),
                scaled_lines_at(&block->b, panel, k, panel + last * width, last ? 0 : k + DEPTH),
                memory->sums + panel * PANEL, SUMS_STRIDE, k > 0};
            if (taken == 0)
                multiply_widened(&work, rows, (chores){0}, memory);
            else if (!readied || taken < 2 || !multiply_mx_row(&work, memory->a + k))
                multiply_scaled_tile(&work, rows, taken > 1);
        }
    }
}

static void multiply_scaled_blocked(const factors *block, int64_t panels, block_memory *memory) {
    for (int64_t k = 0; k < block->b.depth; k += DEPTH) {
        const float *a = rows_at(block, k, memory);
        for (int64_t panel = 0; panel < panels; panel++) {
            bool last = panel + 1 == panels;
            scaled_tile work = {
                a, scaled_lines_at(&block->b, panel, k, last ? 0 : panel + 1, k + last * DEPTH),
                memory->sums + panel * PANEL, SUMS_STRIDE, k > 0};
            multiply_widened(&work, block->a.rows, chores_at(block, panel * PANEL, k), memory);
        }
    }
}

float *multiply_block(const factors *given, block_memory *memory) {
    if (!lies_in_panels(&given->b)) {
        if (multiply_turned(given, memory))
            return memory->sums;
        multiply_copied(given, memory);
        return given->ending ? NULL : memory->sums;
    }
    factors block = *given;
    const storage *matrix = block.b.in;
    const int64_t row = block.b.offset / matrix->packed_columns, skipped = row % PANEL;
    const int64_t count = lt_div_up(skipped + block.b.rows, PANEL);
    const bool streams = block.a.rows <= STREAMING_ROWS && block.laid_out;
    if (streams || skipped > 0)
        block.ending = NULL;
    if (matrix->scaled) {
        (streams ? multiply_scaled_streaming : multiply_scaled_blocked)(&block, count, memory);
    } else {
        const panel_run panels = {packed_line(matrix, row, block.b.offset % matrix->packed_columns),
                                  matrix->dtype, count, block.b.depth,
                                  matrix->packed_columns * line_bytes(matrix->dtype)};
        (streams ? multiply_streaming : multiply_blocked)(&block, &panels, memory);
    }
    return block.ending ? NULL : memory->sums + skipped;
}
