// The cache's pages of one kind, and the prefix cache, which keeps the pages of unedited rows
// between requests. Only numbers are handed out here; cache.h has the memory. For the engine's
// thread.
#ifndef LT_RUNTIME_PAGES_H
#define LT_RUNTIME_PAGES_H

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

// A multiple of LT_PAGE_SLOTS tokens, from a prompt's start. One page may be kept with it: the keys
// of its last tokens, or the state that all of them leave.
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

// The empty prefix that a caller's own prefixes extend, or NULL if the cache has none of them.
// Callers share no prefix, or one could tell from its usage or its timing what another had sent.
lt_prefix *lt_prefix_of_caller(const lt_pages *pages, const char *caller);
// `prefix` and then one more page of tokens. NULL if the cache has nothing that starts so. Taking a
// page, or keeping one, may free any prefix.
lt_prefix *lt_prefix_find(const lt_pages *pages, const lt_prefix *prefix, const int32_t *tokens);
// The stage up to which the prefix's page is good. It is 0 for NULL, and where no page is kept.
int lt_prefix_stage(const lt_prefix *prefix);
// The prefix's page, to give back later, if it is good up to `stage`; or else -1.
int32_t lt_prefix_take(lt_pages *pages, lt_prefix *prefix, int stage);

// A page that has what the stages before `stage` write. `page` may be -1.
typedef struct {
    int32_t page;
    int stage;
} lt_cached_page;

// Keeps what it has room for of `count` pages, which are those of `tokens` from page `first` on.
void lt_prefix_keep(lt_pages *pages, const char *caller, const int32_t *tokens, int first,
                    int count, const lt_cached_page *offered);

#endif
