// The paged cache as kernels see it. Inside a page, each slot of a head has its key and then its
// value.
#ifndef LT_CUDA_KERNELS_CACHE_CUH
#define LT_CUDA_KERNELS_CACHE_CUH

#include "cuda/kernels/block.cuh"

#include <type_traits>

enum { KEYS, VALUES };

struct paged_cache {
    void *data;
    lt_dtype dtype;
    int kv_heads, key_dim, value_dim;
};

static inline paged_cache as_cache(const lt_tensor *cache, const lt_attention_attributes *how) {
    return {address(cache), cache->dtype, (int)cache->shape[1], (int)lt_key_dim(cache, how),
            (int)lt_value_dim(cache, how)};
}

// The offset of a slot's key or value.
DEVICE int64_t vector_at(const paged_cache &cache, int32_t slot, int which, int kv_head) {
    const int64_t page = slot / LT_PAGE_SLOTS, head = page * cache.kv_heads + kv_head;
    return (head * LT_PAGE_SLOTS + slot % LT_PAGE_SLOTS) * (cache.key_dim + cache.value_dim) +
           which * cache.key_dim;
}

// lt_head_terms. Each is NULL if absent.
struct head_terms {
    const float *slopes, *sinks;
};

static inline head_terms as_head_terms(const lt_tensor *inputs) {
    return {(const float *)address(&inputs[0]), (const float *)address(&inputs[1])};
}

DEVICE float nearest_bfloat16(float value) {
    __nv_bfloat16 rounded;
    put(&rounded, value);
    return widen(rounded);
}

DEVICE float with_alibi(float score, const lt_attention_form &form, float slope, int key,
                        int position) {
    if (!form.coarse_alibi)
        return fmaf(slope, (float)(key - position), score);
    const float far = nearest_bfloat16(slope * nearest_bfloat16((float)key));
    const float near = nearest_bfloat16(slope * nearest_bfloat16((float)position));
    return fmaf(far - near, form.scale, score);
}

// What the ops that read the cache have in common.
struct attention_task {
    const lt_key_row *rows;
    paged_cache cache;
    rows_of<const float> in;      // queries or probabilities
    rows_of<float> out;           // The fused kernel's may have the cache's type instead.
    int heads, first_head, group; // `heads` are here, and `group` of the model's share a key head
    lt_attention_form form;
    head_terms terms;
};

static inline attention_task as_attention(const lt_call *call) {
    const lt_attention_attributes *how = (const lt_attention_attributes *)call->attributes;
    paged_cache cache = as_cache(&call->inputs[1], how);
    return {(const lt_key_row *)address(&call->inputs[0]),
            cache,
            as_rows<const float>(&call->inputs[2]),
            as_rows<float>(&call->outputs[0]),
            (int)call->inputs[2].shape[1],
            how->first_head,
            how->heads / cache.kv_heads,
            how->form,
            as_head_terms(&call->inputs[LT_SLOPES_INPUT])};
}

// Whether a finite value becomes infinite as a T. bfloat16 has all but float32's very last numbers.
template <typename T> DEVICE bool overflows(float value) {
    return std::is_same_v<T, __half> && fabsf(value) >= 65520.0F && is_finite(value);
}

// The keys that a row sees, or the rows that see a key.
struct seen_range {
    int first, last;
};

HOST_DEVICE int first_seen(int position, int window) {
    return window > 0 && position >= window ? position - window + 1 : 0;
}

#endif
