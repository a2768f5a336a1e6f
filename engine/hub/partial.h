// The file that a download grows in, beside its blob.
//
// On Lustre, GPFS and some NFS mounts every process gets the blob's lock, so each writes a file of
// its own, BLOB.MARK.incomplete. One that gives up leaves it as BLOB.incomplete for the next.
#ifndef LT_HUB_PARTIAL_H
#define LT_HUB_PARTIAL_H

#include "hub/cache.h"

typedef struct {
    const char *blob; // borrowed
    char path[PATH_MAX];
    int descriptor;
} lt_hub_partial;

// The file starts with what an earlier download left, which is not yet checked. End it with one of
// the calls below.
lt_code lt_hub_partial_open(lt_hub_partial *partial, const char *blob, lt_error *err);

// Makes the partial file the blob, and removes what other downloads of that blob left.
lt_code lt_hub_partial_publish(lt_hub_partial *partial, lt_error *err);
void lt_hub_partial_abandon(lt_hub_partial *partial, bool worth_resuming);

#endif
