// The names that become parts of URLs and of paths in the cache. Nothing from a user, the hub or
// the cache is used as one before it has passed here, so none can lead out of the cache.
#ifndef LT_HUB_NAMES_H
#define LT_HUB_NAMES_H

#include <stdbool.h>
#include <stddef.h>

enum { LT_HUB_NAME_BYTES = 200, LT_HUB_COMMIT_BYTES = 41 };

typedef struct {
    char id[LT_HUB_NAME_BYTES];       // owner/name, or name
    char revision[LT_HUB_NAME_BYTES]; // a branch, tag or commit; "main" if none was given
} lt_hub_name;

// Reads `id` or `id@revision`.
bool lt_hub_parse_name(const char *text, lt_hub_name *name);

bool lt_hub_is_hex(const char *text, size_t digits);
bool lt_hub_is_commit(const char *text);
bool lt_hub_is_etag(const char *text);

// A file of a repository, perhaps in a folder, whose name has this ending.
bool lt_hub_is_file_name(const char *text, const char *ending);

#endif
