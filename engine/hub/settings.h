// The environment variables that Hugging Face's own tools read.
#ifndef LT_HUB_SETTINGS_H
#define LT_HUB_SETTINGS_H

#include "base/status.h"

#include <limits.h>
#include <stdbool.h>

enum { LT_HUB_TOKEN_BYTES = 4096 };

// Its pointers are into the environment.
typedef struct {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX];        // without a slash at its end
    char token[LT_HUB_TOKEN_BYTES]; // empty for none
    char token_source[PATH_MAX];    // its variable or file
    const char *ca_bundle;          // a file or a folder, or NULL for the system's
    const char *ca_folder;          // or NULL
    const char *http_proxy;         // from HTTP_PROXY, the one proxy variable that libcurl ignores
    bool offline;
    bool quiet;          // show no progress
    long answer_seconds; // to wait for a file's size and hash
    long stall_seconds;  // to wait for a download's next bytes
} lt_hub_settings;

lt_code lt_hub_read_settings(lt_hub_settings *settings, lt_error *err);

#endif
