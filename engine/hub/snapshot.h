// Which of a repository's files a checkpoint needs, and getting those of one revision.
#ifndef LT_HUB_SNAPSHOT_H
#define LT_HUB_SNAPSHOT_H

#include "hub/cache.h"
#include "hub/hub.h"
#include "hub/settings.h"

typedef struct {
    const lt_hub_settings *settings;
    const lt_hub_name *name;
    bool has_fallback; // then a hub that is slow to give its first answer is soon given up
    lt_hub_vet *vet;   // or NULL
    FILE *notes;       // of pauses and a dropped token, or NULL
    FILE *progress;    // or NULL
} lt_hub_order;

// Whether the cache has a commit's config, all its weights, and its tokenizer or the hub's word
// that it has none.
bool lt_hub_snapshot_is_whole(const lt_hub_cache *cache, const char *commit);

// Asks the hub which commit the order's name stands for, and downloads what the cache lacks of it.
// A commit that the cache has in full needs no request. `commit` is set once it is known, also if a
// later step fails.
lt_code lt_hub_snapshot_update(const lt_hub_cache *cache, const lt_hub_order *order,
                               char commit[LT_HUB_COMMIT_BYTES], lt_error *err);

#endif
