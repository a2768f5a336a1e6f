#include "cpu/kernels/rows.h"

#include "cpu/kernels/elementary.h"

INLINE float sum_unit(const float *from, int64_t count) {
    vec unit[UNIT_VECTORS];
    UNROLLED for (int64_t i = 0; i < UNIT_VECTORS; i++) unit[i] =
        load_part(from + i * LANES, count - i * LANES);
    return add_unit(unit);
}

double row_sum(const float *row, int64_t count) {
    double total = 0;
    int64_t at = 0;
    for (; at + SUM_UNIT <= count; at += SUM_UNIT)
        total += sum_unit(row + at, SUM_UNIT);
    return at < count ? total + sum_unit(row + at, count - at) : total;
}

// The largest of sign * row, times sign. Of two zeros it takes the positive one, in any order.
INLINE float extreme(const float *row, int64_t count, float sign) {
    vec best = splat(-INFINITY), other = best;
    ivec unordered = {0};
    int64_t at = 0;
    for (; at + (int64_t)4 * LANES <= count; at += (int64_t)4 * LANES) {
        vec x[4];
        UNROLLED for (int64_t i = 0; i < 4; i++) x[i] = load(row + at + i * LANES) * sign;
        unordered |= is_nan(x[0]) | is_nan(x[1]) | is_nan(x[2]) | is_nan(x[3]);
        best = larger(larger(x[0], x[1]), best);
        other = larger(larger(x[2], x[3]), other);
    }
    for (; at < count; at += (int64_t)2 * LANES) {
        vec x = load_padded(row + at, count - at, -sign * INFINITY) * sign;
        vec y = load_padded(row + at + LANES, count - at - LANES, -sign * INFINITY) * sign;
        unordered |= is_nan(x) | is_nan(y);
        best = larger(x, best);
        other = larger(y, other);
    }
    if (any(unordered))
        return NAN;
    best = larger(best, other);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) best =
        larger(__builtin_shufflevector(best, best, ZIP_LOW),
               __builtin_shufflevector(best, best, ZIP_HIGH));
    return best[0] * sign + 0.0F;
}

float row_max(const float *row, int64_t count) {
    return extreme(row, count, 1);
}

float row_min(const float *row, int64_t count) {
    return extreme(row, count, -1);
}

int64_t row_argmax(const float *row, int64_t count) {
    float best = row_max(row, count);
    int64_t at = 0;
    while (at + LANES < count && !any((load(row + at) == best) | is_nan(load(row + at))))
        at += LANES;
    while (row[at] != best && !isnan(row[at]))
        at++;
    return at;
}

INLINE float exp_unit(float *terms, const float *from, int64_t count, float shift) {
    vec unit[UNIT_VECTORS];
    UNROLLED for (int64_t i = 0; i < UNIT_VECTORS; i++) {
        int64_t left = count - i * LANES;
        unit[i] = splat(0);
        if (left <= 0)
            continue;
        unit[i] = vec_exp(load_padded(from + i * LANES, left, -INFINITY) - shift);
        if (terms)
            store_part(terms + i * LANES, unit[i], left);
    }
    return add_unit(unit);
}

INLINE float exp_whole_unit(float *terms, const float *from, float shift) {
    vec unit[UNIT_VECTORS];
    UNROLLED for (int64_t first = 0; first < UNIT_VECTORS; first += EXP_VECTORS) {
        UNROLLED for (int64_t i = first; i < first + EXP_VECTORS; i++) unit[i] =
            load(from + i * LANES) - shift;
        exp_together(unit + first);
        UNROLLED for (int64_t i = first; i < first + EXP_VECTORS; i++) if (terms)
            store(terms + i * LANES, unit[i]);
    }
    return add_unit(unit);
}

double row_exp(float *terms, const float *row, int64_t count, float shift) {
    double total = 0;
    int64_t at = 0;
    for (; at + SUM_UNIT <= count; at += SUM_UNIT)
        total += exp_whole_unit(terms ? terms + at : NULL, row + at, shift);
    if (at < count)
        total += exp_unit(terms ? terms + at : NULL, row + at, count - at, shift);
    return total;
}

void row_softmax(float *to, const float *row, int64_t count, bool empty_is_zero, float sink) {
    float largest = row_max(row, count);
    largest = sink > largest ? sink : largest;
    if (empty_is_zero && largest == -INFINITY) {
        row_fill(to, count, 0);
        return;
    }
    const double sunk = sink == -INFINITY ? 0 : exp((double)sink - largest);
    float share = (float)(1 / (row_exp(to, row, count, largest) + sunk));
    int64_t at = 0;
    for (; at + SUM_UNIT <= count; at += SUM_UNIT)
        UNROLLED for (int64_t i = at; i < at + SUM_UNIT; i += LANES)
            store(to + i, load(to + i) * share);
    for (; at < count; at += LANES)
        store_part(to + at, load_part(to + at, count - at) * share, count - at);
}

void row_fill(float *row, int64_t count, float value) {
    int64_t at = 0;
    UNROLLED_TWICE for (; at + LANES <= count; at += LANES) store(row + at, splat(value));
    if (at < count)
        store_part(row + at, splat(value), count - at);
}
