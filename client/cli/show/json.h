// Writes JSON as it goes, since a tree of a large tensor would take twenty times its memory.
//
//     cli_json_out out = {stdout};
//     cli_put_open(&out, NULL, '{');
//     cli_put_string(&out, "name", name);
//     cli_put_close(&out, '}');
//
// `key` is NULL in a list and at the top.
#ifndef LT_CLI_SHOW_JSON_H
#define LT_CLI_SHOW_JSON_H

#include "layertap.h"

#include <stdio.h>

typedef struct {
    FILE *file;
    int depth;
    bool needs_comma;
} cli_json_out;

void cli_put_open(cli_json_out *out, const char *key, char bracket);
void cli_put_close(cli_json_out *out, char bracket);

void cli_put_string(cli_json_out *out, const char *key, const char *text);
void cli_put_integer(cli_json_out *out, const char *key, int64_t integer);
void cli_put_bool(cli_json_out *out, const char *key, bool truth);
// Writes enough digits to read the same float32 back. NaN and the infinities become the strings
// "NaN", "Infinity" and "-Infinity".
void cli_put_float(cli_json_out *out, const char *key, double number);

void cli_put_strings(cli_json_out *out, const char *key, const char *const *texts, size_t count);
void cli_put_shape(cli_json_out *out, const int64_t *shape, size_t rank);
// The members "ids" and "pieces".
void cli_put_tokens(cli_json_out *out, const layertap_tokens *tokens);
// Opens an object with the members "name", "path", "dtype" and "shape".
void cli_put_value_head(cli_json_out *out, const layertap_value *value);
// Writes the value's elements as nested lists.
void cli_put_data(cli_json_out *out, const char *key, const layertap_value *value);
// A text for each of the value's elements, nested as its data is.
void cli_put_labels(cli_json_out *out, const char *key, const layertap_value *value,
                    const char *const *labels);

// JSON that goes to a string, which lasts until the command ends.
typedef struct {
    cli_json_out out;
    char *data;
    size_t bytes;
} cli_json_text;

cli_json_out *cli_json_text_begin(cli_json_text *text);
const char *cli_json_text_end(cli_json_text *text);

#endif
