#include "runtime/core/cache.h"

#include "base/util.h"
#include "ops/kernel.h"

#include <inttypes.h>
#include <stdlib.h>

// By default the cache has room for no more runs of the longest kind than this.
enum { MOST_LONG_RUNS = 256 };
enum { MOST_PAGES = INT32_MAX / LT_PAGE_SLOTS / 4 };

// A block's tensor of so many pages, without its memory; or LT_NO_TENSOR.
static lt_tensor shape_of(const lt_block_spec *block, lt_dtype dtype, int64_t pages) {
    if (block->mixer == LT_MIXER_RECURRENT || block->keys_from != block->index)
        return LT_NO_TENSOR;
    return lt_view(NULL, dtype,
                   LT_SHAPE(pages, block->kv_heads, LT_PAGE_SLOTS,
                            (int64_t)block->key_dim + block->value_dim));
}

static int64_t page_bytes(const lt_model *model, const lt_backend *backend) {
    int64_t bytes = 0;
    for (int i = 0; i < lt_model_facts_of(model)->blocks; i++) {
        const lt_tensor page = shape_of(lt_model_block(model, i), backend->cache_dtype, 1);
        bytes += lt_present(&page) ? lt_bytes(&page) : 0;
    }
    return bytes;
}

int64_t lt_cache_most_bytes(const lt_model *model, const lt_backend *backend) {
    const int64_t run_pages = lt_div_up(lt_model_facts_of(model)->max_tokens, LT_PAGE_SLOTS);
    return lt_times(MOST_LONG_RUNS, run_pages * page_bytes(model, backend));
}

static void release_tensors(lt_cache *cache) {
    for (int i = 0; i < cache->blocks; i++)
        lt_release(&cache->tensors[i]);
}

static lt_code allocate(lt_cache *cache, const lt_model *model, lt_context *ctx, int64_t pages,
                        lt_error *err) {
    const lt_scope scope = lt_scope_open(ctx);
    for (int i = 0; i < cache->blocks; i++) {
        const lt_tensor like = shape_of(lt_model_block(model, i), ctx->backend->cache_dtype, pages);
        if (lt_present(&like))
            cache->tensors[i] = lt_retain(lt_empty(ctx, like.dtype, like.rank, like.shape));
    }
    lt_scope_close(ctx, scope);
    *err = ctx->error;
    ctx->error.code = LT_OK;
    if (err->code != LT_OK)
        release_tensors(cache);
    return err->code;
}

lt_code lt_cache_open(lt_cache *cache, const lt_model *model, lt_context *ctx, lt_cache_size size,
                      lt_error *err) {
    const int blocks = lt_model_facts_of(model)->blocks;
    if (!(cache->tensors = calloc((size_t)blocks, sizeof *cache->tensors)))
        return lt_fail_memory(err);
    cache->blocks = blocks;
    const int64_t bytes = page_bytes(model, ctx->backend);
    int64_t pages = lt_min(size.bytes / bytes, MOST_PAGES);
    if (pages < 1)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "a cache of %" PRId64 " bytes has no room for one page, of %" PRId64,
                       size.bytes, bytes);
    // What is free may not be in one piece.
    for (; allocate(cache, model, ctx, pages, err) != LT_OK; pages /= 2)
        if (!size.may_be_smaller || pages == 1 || err->code != LT_RESOURCE_EXHAUSTED)
            return lt_error_context(err, "the key/value cache does not fit");
    return lt_pages_open(&cache->pages, (int)pages, (int)lt_min(pages, size.kept_bytes / bytes),
                         err);
}

void lt_cache_close(lt_cache *cache) {
    lt_pages_close(&cache->pages);
    release_tensors(cache);
    free(cache->tensors);
}

int64_t lt_cache_bytes(const lt_cache *cache) {
    int64_t bytes = 0;
    for (int i = 0; i < cache->blocks; i++)
        bytes += lt_present(&cache->tensors[i]) ? lt_bytes(&cache->tensors[i]) : 0;
    return bytes;
}

int64_t lt_cache_most_tokens(const lt_cache *cache) {
    return (int64_t)cache->pages.count * LT_PAGE_SLOTS;
}
