// One repository's part of the cache, laid out as huggingface_hub lays it out:
//
//     models--OWNER--NAME/blobs/ETAG                 a file's bytes
//                         snapshots/COMMIT/FILE      a link to its blob
//                         .no_exist/COMMIT/FILE      says that the commit has no such file
//                         refs/REVISION              holds a commit
//     .locks/models--OWNER--NAME/ETAG.lock           held by whoever writes that blob
//
// Each entry appears whole or not at all, so readers take no lock.
#ifndef LT_HUB_CACHE_H
#define LT_HUB_CACHE_H

#include "hub/files.h"
#include "hub/names.h"

#include <stdio.h>

typedef struct {
    char folder[PATH_MAX];
    char locks[PATH_MAX];
} lt_hub_cache;

// Creates nothing.
lt_code lt_hub_cache_open(lt_hub_cache *cache, const char *root, const char *id, lt_error *err);

// The commit that a revision last stood for; a commit stands for itself.
bool lt_hub_cache_read_ref(const lt_hub_cache *cache, const char *revision,
                           char commit[LT_HUB_COMMIT_BYTES]);
lt_code lt_hub_cache_write_ref(const lt_hub_cache *cache, const char *revision, const char *commit,
                               lt_error *err);

lt_code lt_hub_cache_snapshot(const lt_hub_cache *cache, const char *commit, char *folder,
                              lt_error *err);

// Where a snapshot has `file`, or would.
lt_code lt_hub_cache_path(const lt_hub_cache *cache, const char *commit, const char *file,
                          char *path, lt_error *err);
bool lt_hub_cache_has(const lt_hub_cache *cache, const char *commit, const char *file);

bool lt_hub_cache_is_absent(const lt_hub_cache *cache, const char *commit, const char *file);
void lt_hub_cache_mark_absent(const lt_hub_cache *cache, const char *commit, const char *file);

// Makes a whole blob the snapshot's `file`.
lt_code lt_hub_cache_link(const lt_hub_cache *cache, const char *commit, const char *file,
                          const char *etag, lt_error *err);

// Waits for a blob's lock, and says so on `notes` unless that is NULL. Closing `descriptor`
// releases it. It is -1 on a file system that has no locks. Some others give it to everybody at
// once, so it only spares a second download.
lt_code lt_hub_cache_lock(const lt_hub_cache *cache, const char *etag, FILE *notes, int *descriptor,
                          lt_error *err);

// A name beside `path` that no other process, on this machine or another, will choose.
lt_code lt_hub_private_path(const char *path, char *private_path, lt_error *err);
// Whether a folder's entry is such a name for the entry `stem`.
bool lt_hub_is_private_name(const char *name, const char *stem);

#endif
