#include "cpu/kernels/mx_row.h"

#include "cpu/kernels/codes.h"

enum { BLOCK = 32, PANELS = 2, VECTORS = 2 * PANELS, BIAS = 127 };

// A product is then a multiple of 2^-82 times its scale. With scales from 2^-40 to 1,
// and a gap of at most 2^20 left, every sum is a multiple of 2^-142 and below 2^82.
static const float least_factor = 0x1p-50F, most_factor = 0x1p24F;
enum { LEAST_SCALE = BIAS - 40, MOST_GAP = 20 };

INLINE widening widening_of(const lt_scaled_layout *layout) {
    return layout->element == LT_E2M1 ? BY_TABLES : LANES == 8 ? BY_BITS : BY_HALVES;
}

// The part of the gap that is left in the scales. The row is multiplied by the rest of the gap.
INLINE int gap_left(widening how) {
    return exponent_gap(how) < MOST_GAP ? exponent_gap(how) : MOST_GAP;
}

bool ready_mx_row(float *to, const float *row, const slab *b) {
    const lt_scaled_layout *layout = b->in->scaled;
    if (layout->scale != LT_SCALE_E8M0 || (b->offset % b->in->packed_columns | b->depth) % BLOCK)
        return false;
    const widening how = widening_of(layout);
    const float factor = lt_e8m0_to_float((uint8_t)(BIAS + exponent_gap(how) - gap_left(how)));
    ivec outside = {0};
    for (int64_t k = 0; k < b->depth; k += LANES) {
        const vec x = load(row + k), size = magnitude(x);
        outside |= ~((size <= most_factor) & ((size >= least_factor) | (size == 0)));
        store(to + k, x * factor);
    }
    return !any(outside);
}

INLINE void prefetch_next(const scaled_lines *b, int64_t at) {
    UNROLLED for (int panel = 0; panel < PANELS; panel++)
        prefetch((uintptr_t)b->panel + (b->panels_to_next + panel) * b->layout->panel_bytes + at);
}

// One cache line of each panel's codes.
INLINE void add_lines(vec sums[VECTORS], const float *a, const uint8_t *codes, int64_t panel_bytes,
                      widening how) {
    const int together = lines_at_once(how);
    UNROLLED for (int k = 0; k < CACHE_LINE / code_line_bytes(how); k += together) {
        UNROLLED for (int64_t panel = 0; panel < PANELS; panel++) {
            UNROLLED for (int i = 0; i < together; i++) {
                line w = load_codes(codes + panel * panel_bytes + k * code_line_bytes(how), i, how);
                sums[2 * panel] = fused(splat(a[k + i]), w.left, sums[2 * panel]);
                sums[2 * panel + 1] = fused(splat(a[k + i]), w.right, sums[2 * panel + 1]);
            }
        }
    }
}

INLINE bool multiply_typed(const scaled_tile *work, const float *a, widening how) {
    const scaled_lines b = work->b;
    const int64_t bytes = code_line_bytes(how), panel_bytes = b.layout->panel_bytes;
    const uint8_t *scales = b.panel + scale_line(b.layout, b.column);
    const uint8_t *codes = b.panel + b.layout->codes_at + b.column * bytes;
    const uintptr_t ahead = b.panels_to_next * panel_bytes + (b.next_column - b.column) * bytes;
    UNROLLED for (int at = 0; at <= DEPTH / BLOCK * PANEL; at += CACHE_LINE)
        prefetch_next(&b, scale_line(b.layout, b.next_column) + at);

    vec sums[VECTORS];
    uvec units[VECTORS]; // the sums' scales, as codes
    ivec outside = {0};
    UNROLLED for (int i = 0; i < VECTORS; i++) {
        sums[i] = splat(0);
        units[i] = BIAS + (uvec){0};
    }
    for (const float *end = a + b.depth; a != end; scales += PANEL) {
        UNROLLED for (int64_t i = 0; i < VECTORS; i++) {
            uvec next = (uvec)extend_bytes(scales + i / 2 * panel_bytes + i % 2 * LANES);
            outside |= (ivec)next - LEAST_SCALE; // a scale over 1 has come as negative
            sums[i] *= (vec)((units[i] - next + BIAS) << 23);
            units[i] = next;
        }
        for (const float *stop = a + BLOCK; a != stop; a += CACHE_LINE / bytes) {
            prefetch((uintptr_t)codes + ahead);
            prefetch((uintptr_t)codes + ahead + panel_bytes);
            add_lines(sums, a, codes, panel_bytes, how);
            codes += CACHE_LINE;
        }
    }
    if (any(outside < 0))
        return false;
    UNROLLED for (int i = 0; i < VECTORS; i++) sums[i] *=
        (vec)((units[i] + (uint32_t)gap_left(how)) << 23);
    store_sums(work->c, work->c_stride, work->adds, sums, 1, VECTORS);
    return true;
}

bool multiply_mx_row(const scaled_tile *work, const float *readied) {
    if (work->b.layout->element == LT_E2M1)
        return multiply_typed(work, readied, BY_TABLES);
    return multiply_typed(work, readied, LANES == 8 ? BY_BITS : BY_HALVES);
}
