// The order inside a page of the cache. A head's keys are [key_dim, LT_PAGE_SLOTS], so that a
// vector holds one element of several keys; its values are [LT_PAGE_SLOTS, value_dim].
#ifndef LT_CPU_KERNELS_CACHE_H
#define LT_CPU_KERNELS_CACHE_H

#include "ops/kernel.h"

// One key/value head of a block's cache.
typedef struct {
    float *keys, *values; // on page 0
    int64_t page_floats, key_dim, value_dim;
} head_cache;

static inline head_cache head_cache_of(const lt_tensor *cache, const lt_attention_attributes *how,
                                       int64_t kv_head) {
    const int64_t head_floats = LT_PAGE_SLOTS * cache->shape[3], key_dim = lt_key_dim(cache, how);
    float *keys = (float *)lt_data(cache) + kv_head * head_floats;
    return (head_cache){keys, keys + LT_PAGE_SLOTS * key_dim, cache->shape[1] * head_floats,
                        key_dim, lt_value_dim(cache, how)};
}

// The start of a key, whose elements are LT_PAGE_SLOTS apart.
static inline float *key_at(const head_cache *cache, uint32_t slot) {
    return cache->keys + slot / LT_PAGE_SLOTS * cache->page_floats + slot % LT_PAGE_SLOTS;
}

static inline float *value_at(const head_cache *cache, uint32_t slot) {
    return cache->values + slot / LT_PAGE_SLOTS * cache->page_floats +
           slot % LT_PAGE_SLOTS * cache->value_dim;
}

#endif
