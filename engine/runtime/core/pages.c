#include "runtime/core/pages.h"

#include "base/map.h"
#include "base/util.h"
#include "ops/kernel.h"

#include <stdlib.h>

// For the prefixes that have no page themselves, and only lead to one that has.
enum { SPARE_BUCKETS = 4099 };

struct lt_prefix {
    lt_prefix *shorter, *next_in_bucket;
    lt_prefix *older, *newer; // while it has a page
    int32_t tokens[LT_PAGE_SLOTS];
    lt_cached_page kept_page;
    int longer; // prefixes that extend it
};

lt_code lt_pages_open(lt_pages *pages, int count, int most_kept, lt_error *err) {
    *pages = (lt_pages){count, count, .most_kept = most_kept,
                        .bucket_count = 2 * most_kept + SPARE_BUCKETS};
    pages->free = calloc((size_t)count + 1, sizeof *pages->free);
    pages->users = calloc((size_t)count + 1, sizeof *pages->users);
    pages->keeper = (lt_prefix **)calloc((size_t)count + 1, sizeof(lt_prefix *));
    pages->buckets = (lt_prefix **)calloc((size_t)pages->bucket_count, sizeof(lt_prefix *));
    if (!pages->free || !pages->users || !pages->keeper || !pages->buckets)
        return lt_fail_memory(err);
    for (int i = 0; i < count; i++)
        pages->free[i] = count - 1 - i;
    return LT_OK;
}

static lt_prefix **bucket_of(const lt_pages *pages, const lt_prefix *shorter,
                             const int32_t *tokens) {
    uint64_t hash = lt_mix(lt_hash(tokens, LT_PAGE_SLOTS * sizeof *tokens) ^ (uintptr_t)shorter);
    return &pages->buckets[hash % (uint64_t)pages->bucket_count];
}

static void unlist(lt_pages *pages, lt_prefix *prefix) {
    *(prefix->older ? &prefix->older->newer : &pages->oldest) = prefix->newer;
    *(prefix->newer ? &prefix->newer->older : &pages->newest) = prefix->older;
}

static void list_as_newest(lt_pages *pages, lt_prefix *prefix) {
    prefix->older = pages->newest;
    prefix->newer = NULL;
    *(pages->newest ? &pages->newest->newer : &pages->oldest) = prefix;
    pages->newest = prefix;
}

static void drop_page(lt_pages *pages, lt_prefix *prefix) {
    int32_t page = prefix->kept_page.page;
    unlist(pages, prefix);
    prefix->kept_page = (lt_cached_page){.page = -1};
    pages->keeper[page] = NULL;
    pages->kept--;
    if (pages->users[page] == 0)
        pages->free[pages->free_count++] = page;
}

// Frees a prefix, and those that it extends, while they lead to no page.
static void prune(lt_pages *pages, lt_prefix *prefix) {
    while (prefix && prefix->kept_page.page < 0 && prefix->longer == 0) {
        lt_prefix *shorter = prefix->shorter, **link = bucket_of(pages, shorter, prefix->tokens);
        while (*link != prefix)
            link = &(*link)->next_in_bucket;
        *link = prefix->next_in_bucket;
        free(prefix);
        if (shorter)
            shorter->longer--;
        prefix = shorter;
    }
}

static void evict_oldest(lt_pages *pages) {
    lt_prefix *oldest = pages->oldest;
    drop_page(pages, oldest);
    prune(pages, oldest);
}

void lt_pages_close(lt_pages *pages) {
    while (pages->kept > 0)
        evict_oldest(pages);
    free(pages->free);
    free(pages->users);
    free((void *)pages->keeper);
    free((void *)pages->buckets);
}

static int32_t use(lt_pages *pages, int32_t page) {
    pages->in_use += pages->users[page]++ == 0;
    return page;
}

int32_t lt_page_take(lt_pages *pages) {
    while (pages->free_count == 0)
        evict_oldest(pages);
    return use(pages, pages->free[--pages->free_count]);
}

void lt_page_give_back(lt_pages *pages, int32_t page) {
    if (--pages->users[page] > 0)
        return;
    pages->in_use--;
    if (!pages->keeper[page])
        pages->free[pages->free_count++] = page;
}

lt_prefix *lt_prefix_find(const lt_pages *pages, const lt_prefix *prefix, const int32_t *tokens) {
    lt_prefix *found = *bucket_of(pages, prefix, tokens);
    while (found &&
           (found->shorter != prefix || memcmp(found->tokens, tokens, sizeof found->tokens) != 0))
        found = found->next_in_bucket;
    return found;
}

// A caller's name is spelt out, with its NUL, in pages that come before its tokens and are never
// kept.
typedef struct {
    int32_t words[LT_PAGE_SLOTS];
} name_page;

static int name_pages(const char *caller) {
    return (int)(strlen(caller) / sizeof(name_page)) + 1;
}

static name_page page_of_name(const char *caller, int index) {
    name_page page = {{0}};
    const char *part = caller + (size_t)index * sizeof page;
    memcpy(&page, part, strnlen(part, sizeof page));
    return page;
}

lt_prefix *lt_prefix_of_caller(const lt_pages *pages, const char *caller) {
    lt_prefix *prefix = lt_prefix_find(pages, NULL, page_of_name(caller, 0).words);
    for (int i = 1, count = name_pages(caller); prefix && i < count; i++)
        prefix = lt_prefix_find(pages, prefix, page_of_name(caller, i).words);
    return prefix;
}

int lt_prefix_stage(const lt_prefix *prefix) {
    return prefix ? prefix->kept_page.stage : 0;
}

int32_t lt_prefix_take(lt_pages *pages, lt_prefix *prefix, int stage) {
    if (prefix->kept_page.page < 0 || prefix->kept_page.stage < stage)
        return -1;
    unlist(pages, prefix);
    list_as_newest(pages, prefix);
    return use(pages, prefix->kept_page.page);
}

static lt_prefix *extend(lt_pages *pages, lt_prefix *prefix, const int32_t *tokens) {
    lt_prefix *longer = lt_prefix_find(pages, prefix, tokens);
    if (longer || !(longer = malloc(sizeof *longer)))
        return longer;
    lt_prefix **bucket = bucket_of(pages, prefix, tokens);
    *longer = (lt_prefix){prefix, *bucket, .kept_page = {.page = -1}};
    memcpy(longer->tokens, tokens, sizeof longer->tokens);
    if (prefix)
        prefix->longer++;
    return *bucket = longer;
}

// NULL if memory runs out.
static lt_prefix *add_caller(lt_pages *pages, const char *caller) {
    lt_prefix *prefix = NULL;
    for (int i = 0, count = name_pages(caller); i < count; i++) {
        lt_prefix *longer = extend(pages, prefix, page_of_name(caller, i).words);
        if (!longer) {
            prune(pages, prefix);
            return NULL;
        }
        prefix = longer;
    }
    return prefix;
}

void lt_prefix_keep(lt_pages *pages, const char *caller, const int32_t *tokens, int first,
                    int count, const lt_cached_page *offered) {
    lt_prefix *prefix = add_caller(pages, caller);
    for (int i = 0; prefix && i < first + lt_min(count, pages->most_kept); i++) {
        lt_prefix *longer = extend(pages, prefix, tokens + (ptrdiff_t)i * LT_PAGE_SLOTS);
        if (!longer)
            break;
        prefix = longer;
        if (i < first || offered[i - first].page < 0 ||
            offered[i - first].stage <= prefix->kept_page.stage ||
            pages->keeper[offered[i - first].page])
            continue;
        if (prefix->kept_page.page >= 0)
            drop_page(pages, prefix);
        prefix->kept_page = offered[i - first];
        pages->keeper[prefix->kept_page.page] = prefix;
        pages->kept++;
        list_as_newest(pages, prefix);
    }
    prune(pages, prefix);
    while (pages->kept > pages->most_kept)
        evict_oldest(pages);
}
