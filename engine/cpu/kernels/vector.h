// The vectors of the instruction set that this folder is being compiled for. Everything that
// differs between the sets is here.
#ifndef LT_CPU_KERNELS_VECTOR_H
#define LT_CPU_KERNELS_VECTOR_H

#include "base/dtype.h"
#include "base/util.h"

#include <math.h>
#include <stdbool.h>

// TILE_ROWS is the height of a product's register tile, which is two vectors wide. It takes most of
// the registers, and leaves some for the operands.
#if defined(LT_SET_AVX512)
#include <immintrin.h>
#define SET_NAME "avx512"
#define LANES 16
#define TILE_ROWS 12
#elif defined(LT_SET_AVX2)
#include <immintrin.h>
#define SET_NAME "avx2"
#define LANES 8
#define TILE_ROWS 6
#elif defined(LT_SET_NEON)
#include <arm_neon.h>
#define SET_NAME "neon"
#define LANES 4
#define TILE_ROWS 12
#else
#define SET_NAME "portable"
#define LANES 4
#define TILE_ROWS 6
#endif

// Follows the declaration of a function that files share, and keeps each set's build of it apart.
#define PER_SET(name) __asm__("lt_" SET_NAME "_" #name)

// For code that is specialised by constant arguments, and whose arrays are meant to be registers.
// Under a sanitizer they stay in memory anyway, and specialising would only slow the build.
#if defined(LT_SANITIZED)
#define INLINE static inline
#define UNROLLED
#define UNROLLED_TWICE
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_TWICE _Pragma("GCC unroll 2")
#if defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#endif

enum { CACHE_LINE = 64, LINE_FLOATS = 16 };

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4))); // also a mask: -1 where true
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef double dvec __attribute__((vector_size(LANES * 8))); // never a parameter or a result
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));
// For memory at any address.
typedef vec loose_vec __attribute__((aligned(1), may_alias));
typedef hvec loose_hvec __attribute__((aligned(1), may_alias));

#if LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define SWAP_PAIRS 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define SWAP_PAIRS 1, 0, 3, 2, 5, 4, 7, 6
#else
#define LANE_NUMBERS 0, 1, 2, 3
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#define SWAP_PAIRS 1, 0, 3, 2
#endif

INLINE vec splat(float value) {
    return value - (vec){0}; // adding would lose a zero's sign
}

INLINE ivec first_lanes(int64_t count) {
    return (ivec){LANE_NUMBERS} < (int32_t)lt_min(count, LANES);
}

INLINE vec choose(ivec mask, vec yes, vec no) {
#if defined(LT_SET_AVX2)
    return _mm256_blendv_ps(no, yes, (vec)mask);
#else
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
#endif
}

INLINE bool any(ivec mask) {
#if defined(LT_SET_AVX512)
    return _mm512_movepi32_mask((__m512i)mask) != 0;
#elif defined(LT_SET_AVX2)
    return _mm256_movemask_ps((vec)mask) != 0;
#elif defined(LT_SET_NEON)
    return vmaxvq_u32((uvec)mask) != 0;
#else
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

INLINE vec load(const void *from) {
    return *(const loose_vec *)from;
}

INLINE void store(void *to, vec value) {
    *(loose_vec *)to = value;
}

// These two touch only the first `count` lanes, which may be none or more than there are. The other
// lanes load as 0.
INLINE vec load_part(const float *from, int64_t count) {
    if (count >= LANES)
        return load(from);
#if defined(LT_SET_AVX512)
    return _mm512_maskz_loadu_ps((__mmask16)((1U << lt_max(count, 0)) - 1), from);
#elif defined(LT_SET_AVX2)
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
    return (vec){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

INLINE void store_part(float *to, vec value, int64_t count) {
    if (count >= LANES) {
        store(to, value);
        return;
    }
#if defined(LT_SET_AVX512)
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << lt_max(count, 0)) - 1), value);
#else
    for (int lane = 0; lane < count; lane++)
        to[lane] = value[lane];
#endif
}

INLINE vec load_padded(const float *from, int64_t count, float padding) {
    if (count >= LANES)
        return load(from);
    return choose(first_lanes(count), load_part(from, count), splat(padding));
}

// Starts a line on its way to the second-level cache. Any address will do.
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

// And to the first.
INLINE void prefetch_near(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 3); // NOLINT(performance-no-int-to-ptr)
}

// a * b + c, rounded once wherever the processor can.
INLINE vec fused(vec a, vec b, vec c) {
#if defined(LT_SET_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(LT_SET_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(LT_SET_NEON)
    return vfmaq_f32(c, a, b);
#elif defined(FP_FAST_FMAF)
    return (vec){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                 fmaf(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

// These two give b where either is NaN.
INLINE vec larger(vec a, vec b) {
#if defined(LT_SET_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(LT_SET_AVX2)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec smaller(vec a, vec b) {
#if defined(LT_SET_AVX512)
    return _mm512_min_ps(a, b);
#elif defined(LT_SET_AVX2)
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE vec square_root(vec x) {
#if defined(LT_SET_AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(LT_SET_AVX2)
    return _mm256_sqrt_ps(x);
#elif defined(LT_SET_NEON)
    return vsqrtq_f32(x);
#else
    return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
}

// x * 2^n, rounded once, for x near 1 and a whole n of at most 250 in size.
INLINE vec times_power_of_two(vec x, vec n) {
#if defined(LT_SET_AVX512)
    return _mm512_scalef_ps(x, n);
#else
    // Adding 1.5 * 2^23 leaves a whole number in the low bits, and is harmless to a NaN.
    ivec whole = (ivec)((uvec)(n + 0x1.8p23F) - 0x4b400000U), half = whole >> 1;
    return x * (vec)((uvec)(half + 127) << 23) * (vec)((uvec)(whole - half + 127) << 23);
#endif
}

INLINE ivec is_nan(vec x) {
    return x != x; // NOLINT(misc-redundant-expression)
}

INLINE vec magnitude(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

INLINE vec widen(hvec half, lt_dtype dtype) {
#if defined(LT_SET_AVX512)
    return dtype == LT_F16 ? (vec)_mm512_cvtph_ps((__m256i)half)
                           : (vec)((uvec)_mm512_cvtepu16_epi32((__m256i)half) << 16);
#elif defined(LT_SET_AVX2)
    return dtype == LT_F16 ? (vec)_mm256_cvtph_ps((__m128i)half)
                           : (vec)((uvec)_mm256_cvtepu16_epi32((__m128i)half) << 16);
#elif defined(LT_SET_NEON)
    return dtype == LT_F16 ? (vec)vcvt_f32_f16((float16x4_t)half) : (vec)vshll_n_u16(half, 16);
#else
    uvec bits = __builtin_convertvector(half, uvec), size = (bits & 0x7fff) << 13;
    if (dtype == LT_BF16)
        return (vec)(bits << 16);
    uvec special = (uvec)(size >= 0x7c00U << 13) & 0x7f800000U;
    return (vec)((uvec)((vec)size * 0x1p112F) | special | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest even.
INLINE hvec narrow(vec x, lt_dtype dtype) {
    if (dtype == LT_BF16) {
        uvec bits = (uvec)x, rounded = bits + 0x7fffU + (bits >> 16 & 1);
        bits = (uvec)choose(is_nan(x), (vec)(bits | 0x400000U), (vec)rounded);
        return __builtin_convertvector(bits >> 16, hvec);
    }
#if defined(LT_SET_AVX512)
    return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(LT_SET_AVX2)
    return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(LT_SET_NEON)
    return (hvec)vcvt_f16_f32(x);
#else
    return (hvec){lt_float_to_f16(x[0]), lt_float_to_f16(x[1]), lt_float_to_f16(x[2]),
                  lt_float_to_f16(x[3])};
#endif
}

// Adds the upper half of the lanes to the lower, again and again.
INLINE float add_lanes(vec x) {
    typedef float four_floats __attribute__((vector_size(16)));
#if LANES == 16
    typedef float eight_floats __attribute__((vector_size(32)));
    eight_floats eight = __builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7) +
                         __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15);
#elif LANES == 8
    vec eight = x;
#endif
#if LANES == 4
    four_floats four = x;
#else
    four_floats four = __builtin_shufflevector(eight, eight, 0, 1, 2, 3) +
                       __builtin_shufflevector(eight, eight, 4, 5, 6, 7);
#endif
    four += __builtin_shufflevector(four, four, 2, 3, 2, 3);
    return four[0] + four[1];
}

enum { MOST_UNZIPPED = 16 };

// The vectors hold LANES rows of `width` elements, end to end, and each becomes a column. `width`
// is even, and at most MOST_UNZIPPED.
INLINE void unzip_columns(vec *vectors, int width) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[MOST_UNZIPPED];
        UNROLLED for (int64_t i = 0; i < width / 2; i++) {
            const vec first = vectors[i], second = vectors[i + width / 2];
            zipped[2 * i] = __builtin_shufflevector(first, second, ZIP_LOW);
            zipped[2 * i + 1] = __builtin_shufflevector(first, second, ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < width; i++) vectors[i] = zipped[i];
    }
}

INLINE void transpose(vec square[LANES]) {
#if defined(LT_SET_AVX2)
    // A zip crosses the halves of a vector, which is slow. Only the last round here does.
    vec pairs[LANES], fours[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        const int at = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(pairs[at], pairs[at + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[at], pairs[at + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
        square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    unzip_columns(square, LANES);
#endif
}

#endif
