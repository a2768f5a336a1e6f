#include "files/json.h"

#include "base/util.h"
#include "files/file.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static json_t *load(const char *text, size_t bytes, json_error_t *error) {
    json_t *json = json_loadb(text, bytes, JSON_ALLOW_NUL, error);
    if (!json && json_error_code(error) == json_error_numeric_overflow)
        json = json_loadb(text, bytes, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, error);
    return json;
}

// The length of the word for a number that is not finite, if the text starts with one.
static size_t special_length(const char *text, size_t bytes) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (int i = 0; i < LT_COUNT(words); i++)
        if (bytes >= strlen(words[i]) && memcmp(text, words[i], strlen(words[i])) == 0)
            return strlen(words[i]);
    return 0;
}

// Python writes NaN and Infinity without quotes, which jansson refuses. This quotes them.
static size_t quote_specials(const char *text, size_t bytes, char *to) {
    char *const start = to;
    bool in_string = false;
    for (size_t at = 0; at < bytes;) {
        const size_t special = in_string ? 0 : special_length(text + at, bytes - at);
        const size_t length = special ? special : text[at] == '\\' && at + 1 < bytes ? 2 : 1;
        in_string ^= text[at] == '"';
        if (special)
            *to++ = '"';
        to = mempcpy(to, text + at, length);
        if (special)
            *to++ = '"';
        at += length;
    }
    return (size_t)(to - start);
}

lt_code lt_json_parse(const char *name, const char *text, size_t bytes, json_t **json,
                      lt_error *err) {
    json_error_t error;
    *json = load(text, bytes, &error);
    if (!*json && bytes > 0) {
        char *quoted = malloc(2 * bytes);
        if (!quoted)
            return lt_fail_memory(err);
        *json = load(quoted, quote_specials(text, bytes, quoted), &error);
        free(quoted);
    }
    if (*json)
        return LT_OK;
    if (bytes == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: it is empty, and should hold JSON; download or copy it again", name);
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "%s: not valid JSON at line %d, column %d: %s; mend it, or if it is cut short, "
                   "download or copy it again",
                   name, error.line, error.column, error.text);
}

lt_code lt_json_read(const char *path, json_t **json, lt_error *err) {
    char *text;
    size_t bytes;
    *json = NULL;
    LT_TRY(lt_file_read_text(path, LT_JSON_FILE_LIMIT, &text, &bytes, err));
    const lt_code code = lt_json_parse(path, text, bytes, json, err);
    free(text);
    return code;
}
