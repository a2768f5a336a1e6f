// Folds along a row of floats.
//
// Every sum but a product's has one order. The row is cut into units of SUM_UNIT elements, padded
// with zeros. A unit's upper half is added to its lower until one element is left, and those are
// added up in order, in double precision. So no vector width and no trailing zero changes a bit.
#ifndef LT_CPU_KERNELS_ROWS_H
#define LT_CPU_KERNELS_ROWS_H

#include "cpu/kernels/vector.h"

enum { SUM_UNIT = 64, UNIT_VECTORS = SUM_UNIT / LANES };

INLINE float add_unit(vec unit[UNIT_VECTORS]) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(UNIT_VECTORS); round++) {
        int half = UNIT_VECTORS >> round;
        UNROLLED for (int i = 0; i < half; i++) unit[i] += unit[i + half];
    }
    return add_lanes(unit[0]);
}

double row_sum(const float *row, int64_t count) PER_SET(row_sum);
// These two give NaN if the row holds one.
float row_max(const float *row, int64_t count) PER_SET(row_max);
float row_min(const float *row, int64_t count) PER_SET(row_min);
// The index of the first NaN, or else of the first of the largest elements.
int64_t row_argmax(const float *row, int64_t count) PER_SET(row_argmax);

// The sum of exp(row - shift). The terms go to `terms`, which may be the row or NULL.
double row_exp(float *terms, const float *row, int64_t count, float shift) PER_SET(row_exp);
// `sink` is one more entry, which the result leaves out; -inf for none.
void row_softmax(float *to, const float *row, int64_t count, bool empty_is_zero, float sink)
    PER_SET(row_softmax);
void row_fill(float *row, int64_t count, float value) PER_SET(row_fill);

INLINE void row_add(float *to, const float *row, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES)
        store_part(to + at, load_part(to + at, count - at) + load_part(row + at, count - at),
                   count - at);
}

#endif
