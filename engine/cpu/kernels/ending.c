#include "cpu/kernels/ending.h"

INLINE float *row_at(float_rows all, const tile_place *at, int64_t row) {
    return all.data + (at->row + row) * all.stride + at->column;
}

INLINE void prefetch_rows(float_rows all, const tile_place *at) {
    for (int64_t row = 0; row < (all.stride ? at->rows : 1); row++)
        UNROLLED for (int64_t column = 0; column < PANEL; column += LINE_FLOATS)
            prefetch((uintptr_t)row_at(all, at, row) + column * sizeof(float));
}

void prepare_ending(const ending *how, const tile_place *at) {
    prefetch_rows(how->out, at);
    for (int i = 0; i < how->addend_count; i++)
        if (how->addends[i].data != how->out.data)
            prefetch_rows(how->addends[i], at);
}

INLINE void end_columns(const ending *how, tile_place at, float_rows sums, int64_t columns) {
    _Alignas(CACHE_LINE) float staged[TILE_ROWS * PANEL];
    for (int64_t row = 0; row < at.rows; row++) {
        const float *sum = sums.data + row * sums.stride;
        vec left = load(sum), right = load(sum + LANES);
        for (int i = 0; i < how->addend_count; i++) {
            const float *addend = row_at(how->addends[i], &at, row);
            left += load_part(addend, columns);
            right += load_part(addend + LANES, columns - LANES);
        }
        store(staged + row * PANEL, left);
        store(staged + row * PANEL + LANES, right);
    }
    if (how->function != LT_FN_IDENTITY)
        apply_in_place(how->function, staged, at.rows * PANEL);
    const float_rows out = how->out;
    for (int64_t row = 0; row < at.rows; row++) {
        float *to = row_at(out, &at, row);
        store_part(to, load(staged + row * PANEL), columns);
        store_part(to + LANES, load(staged + row * PANEL + LANES), columns - LANES);
    }
}

void end_tile(const ending *how, const tile_place *at, float_rows sums) {
    if (at->columns == PANEL)
        end_columns(how, *at, sums, PANEL);
    else
        end_columns(how, *at, sums, at->columns);
}
