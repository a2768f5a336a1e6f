// The pages of the key/value cache, and the prefix cache, which keeps unedited rows' pages between
// requests. Only numbers are handed out here; cache.h has the memory. It belongs to
// the engine's thread.
#ifndef LT_RUNTIME_PAGES_H
#define LT_RUNTIME_PAGES_H

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

// Some whole pages of tokens, from a prompt's start. Its last page's keys may be kept.
typedef struct lt_prefix lt_prefix;

typedef struct {
    int count, free_count;
    int32_t *free;  // the last freed goes out first, so that few pages are ever touched
    int32_t *users; // of each page, the prefix cache aside
    int in_use;

    int kept, most_kept;
    lt_prefix **keeper; // of each page, or NULL
    lt_prefix **buckets, *oldest, *newest;
    int bucket_count;
} lt_pages;

lt_code lt_pages_open(lt_pages *pages, int count, int most_kept, lt_error *err);
void lt_pages_close(lt_pages *pages);

// Fewer than `count` must be in use. Takes a page from the prefix cache if no other is free.
int32_t lt_page_take(lt_pages *pages);
void lt_page_give_back(lt_pages *pages, int32_t page);

// The empty prefix, from which all of a caller's own start, and nobody else's: otherwise one could
// tell from its usage or its timing what another had sent. NULL if the cache has none of them.
lt_prefix *lt_prefix_of_caller(const lt_pages *pages, const char *caller);
// `prefix` and then one more page of tokens. NULL if the cache has nothing that starts so. Taking a
// page, or keeping one, may free any prefix.
lt_prefix *lt_prefix_find(const lt_pages *pages, const lt_prefix *prefix, const int32_t *tokens);
// The prefix's last page, to give back later, if its keys are good up to `stage`; or else -1.
int32_t lt_prefix_take(lt_pages *pages, lt_prefix *prefix, int stage);

// The keys that a page of positions has, for the stages before `stage`. `page` may be -1.
typedef struct {
    int32_t page;
    int stage;
} lt_cached_page;

// Keeps what it has room for of `count` pages, which are those of `tokens` from page `first` on.
void lt_prefix_keep(lt_pages *pages, const char *caller, const int32_t *tokens, int first,
                    int count, const lt_cached_page *keys);

#endif
