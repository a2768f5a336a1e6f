// JSON files as people save them: in UTF-8 with or without a byte-order mark, or in UTF-16 with
// one, as Windows tools write.
//
//     json_t *config;
//     LT_TRY(lt_json_read(path, &config, err));
//     json_decref(config);
#ifndef LT_FILES_JSON_H
#define LT_FILES_JSON_H

#include "base/status.h"

#include <jansson.h>

enum { LT_JSON_FILE_LIMIT = 256 << 20 };

// Gives an object or an array. Strings may hold NUL. If any integer is too large for 64 bits, all
// are read as reals. Python's NaN, Infinity and -Infinity are read as those strings, so they harm
// only an option that is read as a number. LT_NOT_FOUND if there is no such file; messages start
// with the path.
lt_code lt_json_read(const char *path, json_t **json, lt_error *err);
// The same for text in UTF-8. `name` is for messages.
lt_code lt_json_parse(const char *name, const char *text, size_t bytes, json_t **json,
                      lt_error *err);

#endif
