// Requests to the hub over one kept-alive connection, and what its answers mean.
//
// Redirects are followed here and not by libcurl, so that the token goes to the endpoint's own
// scheme, host and port and to nothing else, and never off this machine in the clear. One thread at
// a time may use a client.
#ifndef LT_HUB_HTTP_H
#define LT_HUB_HTTP_H

#include "hub/names.h"
#include "hub/settings.h"

#include <stdint.h>
#include <stdio.h>

typedef struct lt_hub_client lt_hub_client;

enum { LT_HUB_UNKNOWN_SIZE = -1 };

typedef struct {
    char commit[LT_HUB_COMMIT_BYTES];
    char etag[LT_HUB_NAME_BYTES]; // the file's SHA-256, or git's SHA-1 of it
    int64_t bytes;                // or LT_HUB_UNKNOWN_SIZE, from some mirrors
} lt_hub_file_info;

// Takes the bytes of a file that start at `offset`. A failure ends the transfer with its code.
typedef lt_code lt_hub_sink(void *context, int64_t offset, const char *data, size_t bytes,
                            lt_error *err);

// The client borrows `settings` and `id`. It reports pauses and a dropped token on `notes`, unless
// that is NULL.
lt_code lt_hub_client_open(const lt_hub_settings *settings, const char *id, FILE *notes,
                           lt_hub_client **client, lt_error *err);
void lt_hub_client_close(lt_hub_client *client);

// These fail with LT_UNAVAILABLE when the hub could not be reached or could not answer.
lt_code lt_hub_ask(lt_hub_client *client, const char *revision, const char *file, long seconds,
                   lt_hub_file_info *info, lt_error *err);

// Asks for a file from `offset` on, or for the next part of a huge one. A server may start at 0 all
// the same. On success, `info` has a size.
lt_code lt_hub_get(lt_hub_client *client, lt_hub_file_info *info, const char *file, int64_t offset,
                   lt_hub_sink *sink, void *context, lt_error *err);

// Gets the JSON list of a folder's entries. LT_NOT_FOUND also from a mirror that lists nothing.
lt_code lt_hub_list(lt_hub_client *client, const char *commit, const char *folder, long seconds,
                    lt_hub_sink *sink, void *context, lt_error *err);

// Whether the last answer was the hub's own word that a commit has no such file. A mirror's bare
// 404 may only mean that it does not hold it.
bool lt_hub_said_absent(const lt_hub_client *client);

// Call this after the given number of failures in a row. If the last one may be temporary, it
// pauses and returns true. The pause is as long as the hub asked, or else grows each time.
bool lt_hub_wait_to_retry(const lt_hub_client *client, int failures);

#endif
