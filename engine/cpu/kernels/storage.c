#include "cpu/kernels/storage.h"

#include "cpu/kernels/scaled.h"

enum { STAGED = 256, STORES_AHEAD = 64 };

// A checkpoint's elements need not be aligned.
INLINE float read_element(const char *data, lt_dtype dtype, int64_t at) {
    if (dtype == LT_BYTE)
        return (uint8_t)data[at];
    if (dtype == LT_F32 || dtype == LT_I32) {
        int32_t word;
        memcpy(&word, data + at * 4, sizeof word);
        return dtype == LT_F32 ? lt_bits_float((uint32_t)word) : (float)word;
    }
    uint16_t half;
    memcpy(&half, data + at * 2, sizeof half);
    return dtype == LT_F16 ? lt_f16_to_float(half) : lt_bf16_to_float(half);
}

INLINE vec read_vector(const char *data, lt_dtype dtype, int64_t at) {
    if (dtype == LT_F32)
        return load(data + at * 4);
    if (dtype == LT_I32)
        return __builtin_convertvector((ivec)load(data + at * 4), vec);
    return widen(*(const loose_hvec *)(data + at * 2), dtype);
}

INLINE void read_typed(float *to, const char *data, lt_dtype dtype, int64_t stride, int64_t count) {
    int64_t at = 0;
    if (stride == 1 && dtype != LT_BYTE)
        for (; at + LANES <= count; at += LANES)
            store(to + at, read_vector(data, dtype, at));
    if (stride == 0)
        for (; at + LANES <= count; at += LANES)
            store(to + at, splat(read_element(data, dtype, 0)));
    for (; at < count; at++)
        to[at] = read_element(data, dtype, at * stride);
}

static void read_plain(float *to, const char *data, lt_dtype dtype, int64_t stride, int64_t count) {
    if (dtype == LT_F32)
        read_typed(to, data, LT_F32, stride, count);
    else if (dtype == LT_BF16)
        read_typed(to, data, LT_BF16, stride, count);
    else if (dtype == LT_F16)
        read_typed(to, data, LT_F16, stride, count);
    else
        read_typed(to, data, dtype, stride, count);
}

static void read_packed(float *to, run from, int64_t count) {
    const storage *matrix = from.in;
    int64_t columns = matrix->packed_columns, size = lt_dtype_bytes(matrix->dtype);
    int64_t row = from.offset / columns, column = from.offset % columns;
    int64_t last = column + (count - 1) * from.stride;
    if (last >= 0 && last < columns) {
        read_plain(to, packed_line(matrix, row, column) + place_in_line(matrix->dtype, row) * size,
                   matrix->dtype, from.stride * PANEL, count);
        return;
    }
    int64_t column_step = (from.stride % columns + columns) % columns;
    int64_t row_step = (from.stride - column_step) / columns;
    for (int64_t at = 0; at < count; at++) {
        to[at] = read_element(packed_line(matrix, row, column), matrix->dtype,
                              place_in_line(matrix->dtype, row));
        column += column_step;
        row += row_step + (column >= columns);
        column -= column >= columns ? columns : 0;
    }
}

static char *start_of(run plain) {
    return plain.in->data + plain.offset * lt_dtype_bytes(plain.in->dtype);
}

void read_run(float *to, run from, int64_t count) {
    if (from.in->scaled)
        read_scaled_run(to, from, count);
    else if (from.in->packed_columns)
        read_packed(to, from, count);
    else
        read_plain(to, start_of(from), from.in->dtype, from.stride, count);
}

INLINE bool write_halves(uint16_t *to, lt_dtype dtype, int64_t stride, const float *from,
                         int64_t count) {
    ivec overflowed = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        vec x = load_part(from + at, count - at);
        hvec halves = narrow(x, dtype);
        overflowed |= (magnitude(widen(halves, dtype)) == INFINITY) & (magnitude(x) < INFINITY);
        if (stride == 1 && at + LANES <= count)
            *(loose_hvec *)(to + at) = halves;
        else
            for (int lane = 0; lane < lt_min(LANES, count - at); lane++)
                to[(at + lane) * stride] = halves[lane];
    }
    return any(overflowed);
}

static int32_t saturate(float x) {
    if (x >= 0x1p31F)
        return INT32_MAX;
    if (x < -0x1p31F)
        return INT32_MIN;
    return isnan(x) ? 0 : (int32_t)x;
}

INLINE void move_bits(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                      int64_t size, int64_t count) {
    if (to_stride == 1 && from_stride == 1)
        memmove(to, from, (size_t)(count * size));
    else
        for (int64_t at = 0; at < count; at++)
            memmove(to + at * to_stride * size, from + at * from_stride * size, (size_t)size);
}

bool write_run(run to, const float *from, int64_t count) {
    void *start = start_of(to);
    if (to.in->dtype == LT_F16)
        return write_halves(start, LT_F16, to.stride, from, count);
    if (to.in->dtype == LT_BF16)
        return write_halves(start, LT_BF16, to.stride, from, count);
    if (to.in->dtype == LT_F32)
        move_bits(start, to.stride, (const char *)from, 1, 4, count);
    else if (to.in->dtype == LT_I32)
        for (int64_t at = 0; at < count; at++)
            ((int32_t *)start)[at * to.stride] = saturate(from[at]);
    else
        for (int64_t at = 0; at < count; at++)
            ((uint8_t *)start)[at * to.stride] = (uint8_t)saturate(from[at]);
    return false;
}

bool move_run(run to, run from, int64_t count) {
    lt_dtype dtype = to.in->dtype;
    if (dtype == LT_F32 && to.stride == 1 && (from.stride != 1 || from.in->dtype != LT_F32)) {
        read_run((float *)start_of(to), from, count);
        return false;
    }
    if (dtype == from.in->dtype && !from.in->packed_columns) {
        if (lt_dtype_bytes(dtype) == 4)
            move_bits(start_of(to), to.stride, start_of(from), from.stride, 4, count);
        else if (lt_dtype_bytes(dtype) == 2)
            move_bits(start_of(to), to.stride, start_of(from), from.stride, 2, count);
        else
            move_bits(start_of(to), to.stride, start_of(from), from.stride, 1, count);
        return false;
    }
    bool overflowed = false;
    for (int64_t at = 0; at < count; at += STAGED) {
        float staged[STAGED];
        int64_t length = lt_min(STAGED, count - at);
        read_run(staged, from, length);
        overflowed |= write_run(to, staged, length);
        from.offset += length * from.stride;
        to.offset += length * to.stride;
    }
    return overflowed;
}

// Transposes the whole squares of a slab whose runs are contiguous, and gives the depth done. A
// vector may spill into the places of later k, so the last rows go first.
INLINE int64_t transpose_runs(float *to, int64_t width, const slab *from, int64_t first_k,
                              lt_dtype dtype) {
    const char *data = from->in->data;
    int64_t depth = from->depth / LANES * LANES, rows = from->rows, stride = from->row_stride;
    for (int64_t k = first_k; k < depth; k += LANES) {
        for (int64_t at = 0; at < LANES * width; at += LINE_FLOATS)
            prefetch((uintptr_t)to + ((k + STORES_AHEAD) * width + at) * sizeof *to);
        for (int64_t row = (width - 1) / LANES * LANES; row >= 0; row -= LANES) {
            int64_t first = from->offset + row * stride + k, room = (depth - k) * width - row;
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] =
                row + i < rows ? read_vector(data, dtype, first + i * stride) : splat(0);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                store_part(to + (k + i) * width + row, square[i], room - i * width);
        }
    }
    return depth;
}

// The same for a whole tile's rows of floats, which is most of what a product lays out. The spills
// stay inside the slab, since the last square is left to the general case.
static int64_t transpose_tile(float *to, const slab *from) {
    const float *rows = (const float *)(const void *)from->in->data + from->offset;
    const int64_t depth = (from->depth - 1) / LANES * LANES, stride = from->row_stride;
    for (int64_t k = 0; k < depth; k += LANES, to += LANES * TILE_ROWS) {
        UNROLLED for (int64_t row = (TILE_ROWS - 1) / LANES * LANES; row >= 0; row -= LANES) {
            vec square[LANES];
            UNROLLED for (int64_t i = 0; i < LANES; i++) square[i] =
                row + i < TILE_ROWS ? load(rows + (row + i) * stride + k) : splat(0);
            transpose(square);
            UNROLLED for (int64_t i = 0; i < LANES; i++) store(to + i * TILE_ROWS + row, square[i]);
        }
    }
    return depth;
}

// The same for a slab whose runs go down a packed matrix's columns, as in a backward pass. It is
// `whole` if it cuts no square.
INLINE void transpose_lines(float *to, const slab *from, lt_dtype dtype, bool whole) {
    int64_t top = from->offset / from->in->packed_columns, rows = from->rows;
    int64_t column = from->offset % from->in->packed_columns, depth = from->depth;
    for (int64_t k = -(top % LANES); k < depth; k += LANES) {
        const char *lines = packed_line(from->in, top + k, column);
        int64_t half = (top + k) % PANEL / LANES;
        for (int64_t row = 0; row < PANEL; row += LANES) {
            // Prefetch a quarter of the lines of the next slab to the right.
            int64_t bytes = PANEL * line_bytes(dtype), quarter = 2 * half + row / LANES;
            UNROLLED for (int64_t at = 0; at < bytes / 4; at += CACHE_LINE)
                prefetch((uintptr_t)lines + bytes + quarter * bytes / 4 + at);
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] =
                whole || row + i < rows
                    ? load_line(lines + (row + i) * line_bytes(dtype), dtype, half)
                    : splat(0);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) if (whole || (k + i >= 0 && k + i < depth))
                store(to + (k + i) * PANEL + row, square[i]);
        }
    }
}

INLINE void read_lines(float *to, const slab *from, lt_dtype dtype) {
    const char *data = from->in->data;
    int64_t offset = from->offset, stride = from->depth_stride, depth = from->depth;
    for (int64_t k = 0; k < depth; k++, offset += stride) {
        store(to + k * PANEL, read_vector(data, dtype, offset));
        store(to + k * PANEL + LANES, read_vector(data, dtype, offset + LANES));
    }
}

// Does as much of the depth as it can with vectors, and says how much.
INLINE int64_t read_panel_typed(float *to, int64_t width, const slab *from, lt_dtype dtype) {
    int64_t columns = from->in->packed_columns;
    if (!columns && from->depth_stride == 1) {
        const bool is_tile = dtype == LT_F32 && width == TILE_ROWS && from->rows == width;
        return transpose_runs(to, width, from, is_tile ? transpose_tile(to, from) : 0, dtype);
    }
    if (width != PANEL || from->row_stride != 1)
        return 0;
    if (!columns && from->rows == PANEL)
        read_lines(to, from, dtype);
    else if (!columns || from->depth_stride != columns ||
             from->offset % columns + from->rows > columns)
        return 0;
    else if (from->rows == PANEL && (from->offset / columns | from->depth) % LANES == 0)
        transpose_lines(to, from, dtype, true);
    else
        transpose_lines(to, from, dtype, false);
    return from->depth;
}

void read_panel(float *to, int64_t width, const slab *from) {
    if (width == 1) {
        read_run(to, (run){from->in, from->offset, from->depth_stride}, from->depth);
        return;
    }
    int64_t k = 0;
    if (from->in->scaled)
        k = width == PANEL && read_scaled_panel(to, from) ? from->depth : 0;
    else if (from->in->dtype == LT_F32)
        k = read_panel_typed(to, width, from, LT_F32);
    else if (from->in->dtype == LT_BF16)
        k = read_panel_typed(to, width, from, LT_BF16);
    else if (from->in->dtype == LT_F16)
        k = read_panel_typed(to, width, from, LT_F16);
    for (; k < from->depth; k++) {
        run across = {from->in, from->offset + k * from->depth_stride, from->row_stride};
        read_run(to + k * width, across, from->rows);
        for (int64_t row = from->rows; row < width; row += LANES)
            store_part(to + k * width + row, splat(0), width - row);
    }
}
