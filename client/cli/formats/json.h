// JSON that users write. What is parsed lasts until the command ends.
#ifndef LT_CLI_FORMATS_JSON_H
#define LT_CLI_FORMATS_JSON_H

#include "base/status.h"

#include <jansson.h>

// Parses any JSON value in which no key comes twice. Returns NULL for any other text.
json_t *cli_parse_json_text(const char *text, json_error_t *why);

// "-" is standard input.
lt_code cli_read_json_file(const char *path, json_t **json, lt_error *err);

// The parser's complaint, in a user's words.
const char *cli_json_fault(const json_error_t *why);

#endif
