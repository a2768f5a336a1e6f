// Widening the codes and the scales of a scaled matrix's panel, whose order is in
// ops/scaled_layout.h.
#ifndef LT_CPU_KERNELS_CODES_H
#define LT_CPU_KERNELS_CODES_H

#include "cpu/kernels/storage.h"

// A float for each row of a panel.
typedef struct {
    vec left, right;
} line;

// The ways to widen a code. Some give its value over a power of two, which goes into its scale.
typedef enum {
    // Tables give the two bytes of an E2M1 code's bfloat16.
    BY_TABLES,
    // An E4M3 code's bits become a float16's, which the processor widens, subnormals and all.
    BY_HALVES,
    // They become a float32's. That is quicker with AVX2 (1.2 ns a line on a Zen 3, against 1.6),
    // but only where subnormals are as rare as in MXFP8, and the scales leave room for 2^120.
    BY_BITS,
} widening;

typedef uint8_t bytes_vec __attribute__((vector_size(LANES * 4)));

INLINE int exponent_gap(widening how) {
    return how == BY_TABLES ? 0 : how == BY_HALVES ? 8 : 120;
}

// How many lines load_codes gives at once.
INLINE int lines_at_once(widening how) {
    return how == BY_TABLES ? LT_GROUPED_LINES : 1;
}

INLINE int64_t code_line_bytes(widening how) {
    return how == BY_TABLES ? PANEL / 2 : PANEL;
}

INLINE ivec extend_bytes(const uint8_t *bytes) {
#if defined(LT_SET_AVX512)
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
#elif defined(LT_SET_AVX2)
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
#else
    return (ivec){(int8_t)bytes[0], (int8_t)bytes[1], (int8_t)bytes[2], (int8_t)bytes[3]};
#endif
}

// The masks here keep a code's sign, and drop its copies.
INLINE vec e4m3_by_bits(const uint8_t *codes) {
    return (vec)((uvec)extend_bytes(codes) << 20 & 0x87f00000U);
}

INLINE line e4m3_by_halves(const uint8_t *codes) {
    typedef uint16_t line_halves __attribute__((vector_size(PANEL * 2)));
#if defined(LT_SET_AVX512)
    line_halves all = (line_halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)codes));
#elif defined(LT_SET_AVX2)
    line_halves all = (line_halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)codes));
#else
    typedef int8_t line_codes __attribute__((vector_size(PANEL), aligned(1), may_alias));
    line_halves all = __builtin_convertvector(*(const line_codes *)codes, line_halves);
#endif
    all = all << 7 & 0xbf80;
#if defined(LT_SET_AVX512)
    hvec low = (hvec)_mm512_castsi512_si256((__m512i)all);
    hvec high = (hvec)_mm512_extracti64x4_epi64((__m512i)all, 1);
#elif defined(LT_SET_AVX2)
    hvec low = (hvec)_mm256_castsi256_si128((__m256i)all);
    hvec high = (hvec)_mm256_extracti128_si256((__m256i)all, 1);
#else
    hvec low = __builtin_shufflevector(all, all, 0, 1, 2, 3);
    hvec high = __builtin_shufflevector(all, all, 4, 5, 6, 7);
#endif
    return (line){widen(low, LT_F16), widen(high, LT_F16)};
}

// Looks each byte up in a table of 16 bytes.
INLINE bytes_vec look_up(const uint8_t *table, bytes_vec places) {
#if defined(LT_SET_AVX512)
    __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (bytes_vec)_mm512_shuffle_epi8(repeated, (__m512i)places);
#elif defined(LT_SET_AVX2)
    __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (bytes_vec)_mm256_shuffle_epi8(repeated, (__m256i)places);
#elif defined(LT_SET_NEON)
    return vqtbl1q_u8(vld1q_u8(table), places);
#else
    bytes_vec found = {0};
    for (int i = 0; i < (int)sizeof found; i++)
        found[i] = table[places[i]];
    return found;
#endif
}

// Pairs the first 8 of each 16 bytes of one with the other's, or the last 8.
INLINE bytes_vec interleave(bytes_vec low, bytes_vec high, bool last) {
#if defined(LT_SET_AVX512)
    return (bytes_vec)(last ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                            : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#elif defined(LT_SET_AVX2)
    return (bytes_vec)(last ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                            : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
#else
    if (last)
        return __builtin_shufflevector(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
                                       30, 15, 31);
    return __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                   23);
#endif
}

INLINE line e2m1_by_tables(const uint8_t *group, int which) {
    static const uint8_t low[16] = {0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0,
                                    0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0};
    static const uint8_t high[16] = {0,    0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40,
                                     0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0};
    bytes_vec codes = (bytes_vec)((uvec)load(group) >> (which / 2 * 4) & 0x0f0f0f0fU);
    uvec pairs = (uvec)interleave(look_up(low, codes), look_up(high, codes), which % 2);
    return (line){(vec)(pairs << 16), (vec)(pairs & 0xffff0000U)};
}

// Widens line `which` of the lines_at_once at `codes`. Once inlined, the calls for those lines
// share their work.
INLINE line load_codes(const uint8_t *codes, int which, widening how) {
    if (how == BY_TABLES)
        return e2m1_by_tables(codes, which);
    return how == BY_HALVES ? e4m3_by_halves(codes)
                            : (line){e4m3_by_bits(codes), e4m3_by_bits(codes + LANES)};
}

INLINE line times(line a, line b) {
    return (line){a.left * b.left, a.right * b.right};
}

INLINE line floats_times(const uint8_t *floats, float factor) {
    return (line){load(floats) * factor, load(floats + sizeof(vec)) * factor};
}

INLINE vec e8m0_raised(const uint8_t *codes, int by) {
    vec powers = (vec)((((uvec)extend_bytes(codes) & 0xff) + (uint32_t)by) << 23);
    return by > 0 ? powers : larger(powers, splat(0x1p-127F));
}

// Where the scales of a column are, in bytes from its panel's start.
INLINE int64_t scale_line(const lt_scaled_layout *layout, int64_t column) {
    int64_t bytes = layout->scale == LT_SCALE_F32 ? 2 * sizeof(vec) : PANEL;
    return layout->scales_at + (column >> layout->block_shift) * bytes;
}

// What to multiply load_codes's lines by.
INLINE line load_scales(const lt_scaled_layout *layout, const uint8_t *panel, int64_t column,
                        widening how) {
    const uint8_t *scales = panel + scale_line(layout, column);
    const int gap = exponent_gap(how);
    const float halves_gap = (float)(1 << exponent_gap(BY_HALVES));
    if (how == BY_BITS || layout->scale == LT_SCALE_E8M0)
        return (line){e8m0_raised(scales, gap), e8m0_raised(scales + LANES, gap)};
    if (how == BY_HALVES)
        return floats_times(scales, halves_gap);
    return times(e4m3_by_halves(scales), floats_times(panel, halves_gap));
}

#endif
