// Writes JSON as it goes, since a tree of a large tensor would take twenty times its memory.
//
//     lt_json_out out = {stdout};
//     lt_put_open(&out, NULL, '{');
//     lt_put_string(&out, "name", name);
//     lt_put_close(&out, '}');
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
} lt_json_out;

void lt_put_open(lt_json_out *out, const char *key, char bracket);
void lt_put_close(lt_json_out *out, char bracket);

void lt_put_string(lt_json_out *out, const char *key, const char *text);
void lt_put_integer(lt_json_out *out, const char *key, int64_t integer);
void lt_put_bool(lt_json_out *out, const char *key, bool truth);
// With the digits that give the float32 back. "NaN", "Infinity" and "-Infinity" are strings.
void lt_put_float(lt_json_out *out, const char *key, double number);

void lt_put_strings(lt_json_out *out, const char *key, const char *const *texts, size_t count);
void lt_put_shape(lt_json_out *out, const int64_t *shape, size_t rank);
// The members "ids" and "pieces".
void lt_put_tokens(lt_json_out *out, const layertap_tokens *tokens);
// Opens an object with the members "name", "path", "dtype" and "shape".
void lt_put_value_head(lt_json_out *out, const layertap_value *value);
// As nested lists.
void lt_put_data(lt_json_out *out, const char *key, const layertap_value *value);
// A text for each of the value's elements, nested as its data is.
void lt_put_labels(lt_json_out *out, const char *key, const layertap_value *value,
                   const char *const *labels);

// JSON that goes to a string, which lasts until the command ends.
typedef struct {
    lt_json_out out;
    char *data;
    size_t bytes;
} lt_json_text;

lt_json_out *lt_json_text_begin(lt_json_text *text);
const char *lt_json_text_end(lt_json_text *text);

#endif
