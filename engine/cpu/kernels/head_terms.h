// What lt_head_terms do to one query's scores.
#ifndef LT_CPU_KERNELS_HEAD_TERMS_H
#define LT_CPU_KERNELS_HEAD_TERMS_H

#include "cpu/kernels/vector.h"
#include "ops/kernel.h"

// As row_softmax takes it. The sinks may be absent.
static inline float sink_of(const lt_tensor *sinks, int64_t head) {
    return lt_present(sinks) ? ((const float *)lt_data(sinks))[head] : -INFINITY;
}

// Of finite numbers, to the nearest even.
INLINE vec nearest_bfloat16(vec x) {
    const uvec bits = (uvec)x;
    return (vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U);
}

INLINE vec coarse_product(vec slope, vec positions) {
    return nearest_bfloat16(slope * nearest_bfloat16(positions));
}

// `scores` are of the keys from `first` to the query's own position. The slopes may be absent.
static inline void add_alibi(float *scores, int64_t first, int64_t position,
                             const lt_attention_form *form, const lt_tensor *slopes, int64_t head) {
    if (!lt_present(slopes))
        return;
    const vec slope = splat(((const float *)lt_data(slopes))[head]), own = splat((float)position);
    const vec coarse_own = coarse_product(slope, own);
    for (int64_t at = 0, count = position + 1 - first; at < count; at += LANES) {
        const vec keys = (vec){LANE_NUMBERS} + (float)(first + at);
        const vec score = load_part(scores + at, count - at);
        store_part(scores + at,
                   form->coarse_alibi
                       ? fused(coarse_product(slope, keys) - coarse_own, splat(form->scale), score)
                       : fused(keys - own, slope, score),
                   count - at);
    }
}

#endif
