// The elementary functions, lane by lane, to a few units in the last place. Each polynomial is a
// minimax fit for relative error, with its highest power first.
#ifndef LT_CPU_KERNELS_ELEMENTARY_H
#define LT_CPU_KERNELS_ELEMENTARY_H

#include "cpu/kernels/vector.h"

// The logarithm of 2, in a part whose whole multiples are exact, and the rest.
static const float LN2_HIGH = 0x1.62e4p-1F, LN2_LOW = 0x1.7f7d1cp-20F;

INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec sum = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) sum = fused(sum, x, splat(coefficients[i]));
    return sum;
}

enum { EXP_VECTORS = 4 };

// Adding this to a small number leaves the nearest whole one in the low bits.
static const float ROUNDER = 0x1.8p23F;

// exp(x) is the result times 2^n, and `rounded` is n + ROUNDER. Each step goes over all the
// vectors, since a processor does not look far enough ahead to overlap their long chains.
INLINE void exp_parts(vec *x, vec *rounded, int count) {
    static const float series[] = {
        0.0013814558F, 0.00836873613F, 0.041668389F, 0.166665211F, 0.49999994F, 1, 1};
    vec rest[EXP_VECTORS];
    UNROLLED for (int i = 0; i < count; i++) {
        rounded[i] = fused(x[i], splat((float)M_LOG2E), splat(ROUNDER));
        const vec n = rounded[i] - ROUNDER;
        rest[i] = fused(n, splat(-LN2_LOW), fused(n, splat(-LN2_HIGH), x[i]));
        x[i] = splat(series[0]);
    }
    UNROLLED for (int term = 1; term < LT_COUNT(series); term++) {
        UNROLLED for (int i = 0; i < count; i++) x[i] = fused(x[i], rest[i], splat(series[term]));
    }
}

INLINE vec vec_exp(vec x) {
    // Lanes that come to 0 are not computed: an underflow costs some processors a hundred cycles.
    const ivec vanishes = x < -104.0F;
    vec rounded;
    x = smaller(splat(89), (vec)((ivec)x & ~vanishes));
    exp_parts(&x, &rounded, 1);
    return (vec)((ivec)times_power_of_two(x, rounded - ROUNDER) & ~vanishes);
}

// vec_exp of EXP_VECTORS vectors, in place. Where every result is a normal number, a power of two
// can be added to its exponent's bits.
INLINE void exp_together(vec x[EXP_VECTORS]) {
    ivec normal = ~(ivec){0};
    UNROLLED for (int i = 0; i < EXP_VECTORS; i++) normal &= magnitude(x[i]) < 86.0F;
    if (__builtin_expect(any(~normal), 0)) {
        UNROLLED for (int i = 0; i < EXP_VECTORS; i++) x[i] = vec_exp(x[i]);
        return;
    }
    vec rounded[EXP_VECTORS];
    exp_parts(x, rounded, EXP_VECTORS);
    UNROLLED for (int i = 0; i < EXP_VECTORS; i++) x[i] =
        (vec)((uvec)x[i] + ((uvec)rounded[i] << 23));
}

INLINE vec vec_log(vec x) {
    static const float series[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3};
    const uint32_t root_half = 0x3f3504f3;
    ivec subnormal = x < 0x1p-126F;
    uvec bits = (uvec)choose(subnormal, x * 0x1p24F, x) - root_half;
    vec n = __builtin_convertvector(((ivec)bits >> 23) - (subnormal & 24), vec);
    // x is 2^n (1 + f), and log(1 + f) is 2 atanh(s).
    vec f = (vec)((bits & 0x7fffffU) + root_half) - 1.0F, s = f / (f + 2.0F);
    vec tail = s * s * polynomial(s * s, series, LT_COUNT(series));
    vec result = fused(n, splat(LN2_HIGH), fused(n, splat(LN2_LOW), fused(s, tail - f, f)));
    result = choose(x < INFINITY, result, x);
    return choose(x <= 0.0F, choose(x < 0.0F, splat(NAN), splat(-INFINITY)), result);
}

// The second term restores what rounding 1 + x has lost.
INLINE vec vec_log1p(vec x) {
    vec sum = x + 1.0F, plain = vec_log(sum);
    vec mended = plain + (x - (sum - 1.0F)) / sum;
    return choose(sum == 1.0F, x, choose((sum > 0.0F) & (sum < 0x1p24F), mended, plain));
}

// To the nearest whole number, and a half to the even one.
INLINE vec vec_nearest(vec x) {
    vec size = magnitude(x), whole = size + 0x1p23F - 0x1p23F;
    return choose(size < 0x1p23F, (vec)((ivec)whole | ((ivec)x & INT32_MIN)), x);
}

INLINE vec vec_floor(vec x) {
    vec nearest = vec_nearest(x);
    return choose(nearest > x, nearest - 1.0F, nearest);
}

// sin(x + quarters * pi / 2), for x below 2^20 in size. Its series are Taylor's.
INLINE vec vec_sine(vec x, int quarters) {
    static const float odd[] = {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6};
    static const float even[] = {-1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1};
    // Half of pi, in a part whose whole multiples are exact, and the rest.
    const double high = 0x1.921fb544p0, low = 0x1.0b4611a626331p-34;
    dvec wide = __builtin_convertvector(x, dvec), n = wide * M_2_PI + 0x1.8p52 - 0x1.8p52;
    vec rest = __builtin_convertvector(wide - n * high - n * low, vec), square = rest * rest;
    ivec quadrant = __builtin_convertvector(n, ivec) + quarters;
    vec sine = fused(rest * square, polynomial(square, odd, LT_COUNT(odd)), rest);
    vec size = choose((quadrant & 1) != 0, polynomial(square, even, LT_COUNT(even)), sine);
    return choose((quadrant & 2) != 0, -size, size);
}

INLINE vec vec_tanh(vec x) {
    static const float series[] = {-0.00571703678F, 0.0206505787F, -0.0537434965F, 0.133314908F,
                                   -0.333332837F};
    vec size = smaller(splat(10), magnitude(x)), square = size * size;
    vec near = fused(size * square, polynomial(square, series, LT_COUNT(series)), size);
    vec far = 1.0F - 2.0F / (vec_exp(size + size) + 1.0F);
    return (vec)((ivec)choose(size < 0.625F, near, far) | ((ivec)x & INT32_MIN));
}

// weight * sigmoid(x)
INLINE vec vec_gated(vec weight, vec x) {
    return weight / (1.0F + vec_exp(-larger(splat(-100), smaller(splat(30), x))));
}

// gelu_tanh(x) is x * sigmoid(GELU_LINEAR x + GELU_CUBIC x^3).
#define GELU_LINEAR ((float)(2 * M_2_SQRTPI * M_SQRT1_2))
#define GELU_CUBIC ((float)(GELU_LINEAR * 0.044715))

INLINE vec vec_gelu_tanh(vec x) {
    return vec_gated(x, x * fused(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR)));
}

// The normal distribution's tail beyond z is exp(-z^2 / 2) t series(t), with t = 1 / (1 + 0.3 z).
INLINE vec vec_normal_below(vec x) {
    static const float series[] = {-0.0206249654F, 0.112444006F,  -0.228234023F, 0.191812813F,
                                   -0.0794479772F, 0.0961705446F, 0.07838469F,   0.11023654F,
                                   0.119571671F,   0.1196867F};
    vec z = smaller(splat(15), magnitude(x)), t = 1.0F / fused(z, splat(0.3F), splat(1));
    vec half = z * -0.5F, exponent = z * half, lost = fused(z, half, -exponent);
    vec tail = t * polynomial(t, series, LT_COUNT(series));
    tail = fused(tail, lost, tail) * vec_exp(exponent);
    return choose(x < 0.0F, tail, 1.0F - tail);
}

INLINE vec vec_gelu(vec x) {
    return x * vec_normal_below(x);
}

INLINE vec vec_maximum(vec a, vec b) {
    return choose(is_nan(a), a, larger(a, b));
}

INLINE vec vec_minimum(vec a, vec b) {
    return choose(is_nan(a), a, smaller(a, b));
}

// x as the given float type would hold it.
INLINE vec vec_round(vec x, lt_dtype dtype) {
    return dtype == LT_F32 ? x : widen(narrow(x, dtype), dtype);
}

#endif
