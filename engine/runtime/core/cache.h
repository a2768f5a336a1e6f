// The memory in which rows leave what later positions need of them. Each block that writes keys has
// a tensor of its own shape, and a page's number means the same page in all of them. For the
// engine's thread, or the one that opens or closes it.
#ifndef LT_RUNTIME_CORE_CACHE_H
#define LT_RUNTIME_CORE_CACHE_H

#include "model/model.h"
#include "ops/context.h"
#include "runtime/core/pages.h"

typedef struct {
    // By block. A block that shares another's keys has none, and neither has a recurrent one.
    lt_tensor *tensors;
    int blocks;
    lt_pages pages;
} lt_cache;

typedef struct {
    int64_t bytes;
    bool may_be_smaller; // if the back end has no room for so many
    int64_t kept_bytes;  // of those, for the prefix cache
} lt_cache_size;

// A larger cache would serve no purpose.
int64_t lt_cache_most_bytes(const lt_model *model, const lt_backend *backend);

// Close it even if this fails.
lt_code lt_cache_open(lt_cache *cache, const lt_model *model, lt_context *ctx, lt_cache_size size,
                      lt_error *err);
void lt_cache_close(lt_cache *cache);

int64_t lt_cache_bytes(const lt_cache *cache);
// The most positions that one run can have.
int64_t lt_cache_most_tokens(const lt_cache *cache);

#endif
