// Rows of floats into codes and scales, to the bits of base/narrow.h.
#include "cpu/kernels/kernels.h"

typedef uint8_t byte_vec __attribute__((vector_size(LANES)));
typedef uint64_t pair_vec __attribute__((vector_size(LANES * 4)));
typedef uint8_t half_byte_vec __attribute__((vector_size(LANES / 2)));

// The largest finite magnitude. `finite` says whether all are.
INLINE float survey(const float *from, int64_t count, bool *finite) {
    vec most = {0};
    ivec special = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        const vec size = magnitude(load_part(from + at, count - at));
        const ivec beyond = (ivec)size >= 0x7f800000;
        special |= beyond;
        most = larger(most, (vec)((ivec)size & ~beyond));
    }
    *finite = !any(special);
    float largest = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) largest =
        most[lane] > largest ? most[lane] : largest;
    return largest;
}

// lt_float_to_e4m3 or lt_float_to_e2m1, in each lane.
INLINE ivec codes_of(vec x, lt_element_type type) {
    const bool wide = type == LT_E4M3;
    const int dropped = wide ? 20 : 22;
    const uint32_t rebias = (wide ? 120U : 126U) << 23;
    const vec size = smaller(magnitude(x), splat(wide ? LT_E4M3_MAX : LT_E2M1_MAX));
    const vec spacer = splat(wide ? 0x1p14F : 0x1p22F);
    const uvec bits = (uvec)size, subnormal = (uvec)(size + spacer) - (uvec)spacer;
    const uvec normal =
        (bits - rebias + ((1U << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    const uvec sign = (uvec)x >> 31 << (wide ? 7 : 3);
    const uvec code =
        sign | (uvec)choose(size < (wide ? 0x1p-6F : 1.0F), (vec)subnormal, (vec)normal);
    return (ivec)choose((ivec)magnitude(x) >= 0x7f800000,
                        (vec)((ivec){0} + (wide ? LT_E4M3_NAN : 0)), (vec)code);
}

// Writes the first `count` lanes. The lane after them holds 0, which ends an odd row of E2M1.
INLINE void store_codes(uint8_t *to, ivec codes, int64_t count, lt_element_type type) {
    if (type == LT_E4M3) {
        const byte_vec bytes = __builtin_convertvector(codes, byte_vec);
        memcpy(to, &bytes, (size_t)count);
    } else {
        const pair_vec pairs = (pair_vec)codes | (pair_vec)codes >> 28;
        const half_byte_vec bytes = __builtin_convertvector(pairs, half_byte_vec);
        memcpy(to, &bytes, (size_t)lt_code_bytes(type, count));
    }
}

INLINE void encode_block(uint8_t *to, const float *from, int64_t count, float scale,
                         lt_element_type type) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        store_codes(to + lt_code_bytes(type, at), codes_of(load(from + at) / scale, type), LANES,
                    type);
    if (at < count)
        store_codes(to + lt_code_bytes(type, at),
                    codes_of(load_part(from + at, count - at) / scale, type), count - at, type);
}

// Gives whether every element is finite.
INLINE bool encode_row(uint8_t *codes, const float *row, int64_t columns, lt_format format,
                       lt_element_type type) {
    const lt_format_traits traits = lt_traits_of(format);
    const int64_t width = traits.block_columns ? traits.block_columns : columns;
    uint8_t *scales = codes + lt_code_bytes(type, columns);
    bool finite, all_finite = true;
    const float outer =
        format == LT_NVFP4 ? lt_float_scale(format, survey(row, columns, &finite)) : 1;
    for (int64_t first = 0; first < columns; first += width) {
        const int64_t count = lt_min(width, columns - first);
        const float largest = survey(row + first, count, &finite);
        all_finite &= finite;
        float scale;
        if (traits.scale == LT_SCALE_F32) {
            scale = lt_float_scale(format, largest);
            memcpy(scales, &scale, sizeof scale);
            scales += sizeof scale;
        } else {
            *scales = lt_block_scale_code(format, largest, finite, outer);
            scale = lt_block_scale(format, *scales++, outer);
        }
        encode_block(codes + lt_code_bytes(type, first), row + first, count, scale, type);
    }
    if (format == LT_NVFP4)
        memcpy(scales, &outer, sizeof outer);
    return all_finite;
}

static void quantise_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const lt_format format = ((const lt_quantise_attributes *)call->attributes)->format;
    const lt_tensor *source = &call->inputs[0], *out = &call->outputs[0];
    for (int64_t at = begin; at < end; at++)
        if (lt_traits_of(format).element == LT_E4M3)
            encode_row(row_of(out, at), row_of(source, at), source->shape[1], format, LT_E4M3);
        else if (!encode_row(row_of(out, at), row_of(source, at), source->shape[1], format,
                             LT_E2M1))
            lt_cpu_fault(call, LT_FAULT_NOT_FINITE);
}

lt_code KERNEL(QUANTISE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->inputs[0].shape;
    return split_call(backend, call, shape[0], 2.0 * (double)shape[1], quantise_range);
}
