#include "hub/names.h"

#include <stdio.h>
#include <string.h>

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static bool is_made_of(const char *text, const char *characters) {
    size_t length = strlen(text);
    return length > 0 && length < LT_HUB_NAME_BYTES && strspn(text, characters) == length;
}

// Whether every part between slashes starts with neither a dot nor a dash, and is not empty.
static bool has_plain_parts(const char *text) {
    for (const char *part = text;; part++) {
        if (*part == '\0' || strchr("/.-", *part))
            return false;
        part = strchr(part, '/');
        if (!part)
            return true;
    }
}

// The cache writes an id's slash as two dashes, so the hub allows no id to hold them.
static bool is_id(const char *text) {
    return is_made_of(text, WORD "./-") && has_plain_parts(text) && !strstr(text, "--") &&
           strchr(text, '/') == strrchr(text, '/');
}

bool lt_hub_parse_name(const char *text, lt_hub_name *name) {
    size_t id_length = strcspn(text, "@");
    const char *revision = text[id_length] ? text + id_length + 1 : "main";
    if (id_length >= sizeof name->id || !is_made_of(revision, WORD "./-+=@,") ||
        !has_plain_parts(revision))
        return false;
    snprintf(name->id, sizeof name->id, "%.*s", (int)id_length, text);
    snprintf(name->revision, sizeof name->revision, "%s", revision);
    return is_id(name->id);
}

bool lt_hub_is_hex(const char *text, size_t digits) {
    return strlen(text) == digits && is_made_of(text, "0123456789abcdef");
}

bool lt_hub_is_commit(const char *text) {
    return lt_hub_is_hex(text, LT_HUB_COMMIT_BYTES - 1);
}

bool lt_hub_is_etag(const char *text) {
    return is_made_of(text, WORD "-");
}

bool lt_hub_is_file_name(const char *text, const char *ending) {
    return is_made_of(text, WORD "./-+=, ()") && has_plain_parts(text) &&
           strlen(text) > strlen(ending) &&
           strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}
