#include "cli/show/json.h"

#include "base/utf8.h"
#include "cli/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void write_string(FILE *file, const char *text) {
    fputc('"', file);
    for (size_t left = strlen(text), bytes; left > 0; text += bytes, left -= bytes) {
        uint32_t character = 0;
        bytes = lt_utf8_decode(text, left, &character);
        if (bytes == 0 || lt_is_control(character))
            fprintf(file, character == '\n' ? "\\n" : "\\u%04x", bytes ? character : 0xfffd);
        else
            fprintf(file, "%s%.*s", *text == '"' || *text == '\\' ? "\\" : "", (int)bytes, text);
        bytes += bytes == 0;
    }
    fputc('"', file);
}

static FILE *begin(lt_json_out *out, const char *key) {
    if (out->needs_comma)
        fputs(", ", out->file);
    if (key) {
        write_string(out->file, key);
        fputs(": ", out->file);
    }
    out->needs_comma = true;
    return out->file;
}

void lt_put_open(lt_json_out *out, const char *key, char bracket) {
    fputc(bracket, begin(out, key));
    out->needs_comma = false;
    out->depth++;
}

void lt_put_close(lt_json_out *out, char bracket) {
    fputc(bracket, out->file);
    out->needs_comma = --out->depth > 0;
    if (out->depth == 0)
        fputc('\n', out->file);
}

void lt_put_string(lt_json_out *out, const char *key, const char *text) {
    write_string(begin(out, key), text);
}

void lt_put_integer(lt_json_out *out, const char *key, int64_t integer) {
    fprintf(begin(out, key), "%lld", (long long)integer);
}

void lt_put_bool(lt_json_out *out, const char *key, bool truth) {
    fputs(truth ? "true" : "false", begin(out, key));
}

void lt_put_float(lt_json_out *out, const char *key, double number) {
    if (!isfinite(number)) {
        lt_put_string(out, key, isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
        return;
    }
    char text[32];
    snprintf(text, sizeof text, "%.7g", number);
    if ((float)strtod(text, NULL) != (float)number)
        snprintf(text, sizeof text, "%.9g", number);
    fprintf(begin(out, key), "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

void lt_put_strings(lt_json_out *out, const char *key, const char *const *texts, size_t count) {
    lt_put_open(out, key, '[');
    for (size_t i = 0; i < count; i++)
        lt_put_string(out, NULL, texts[i]);
    lt_put_close(out, ']');
}

void lt_put_shape(lt_json_out *out, const int64_t *shape, size_t rank) {
    lt_put_open(out, "shape", '[');
    for (size_t axis = 0; axis < rank; axis++)
        lt_put_integer(out, NULL, shape[axis]);
    lt_put_close(out, ']');
}

void lt_put_tokens(lt_json_out *out, const layertap_tokens *tokens) {
    lt_put_open(out, "ids", '[');
    for (size_t i = 0; i < tokens->count; i++)
        lt_put_integer(out, NULL, tokens->ids[i]);
    lt_put_close(out, ']');
    lt_put_strings(out, "pieces", tokens->pieces, tokens->pieces ? tokens->count : 0);
}

void lt_put_value_head(lt_json_out *out, const layertap_value *value) {
    lt_put_open(out, NULL, '{');
    lt_put_string(out, "name", value->name);
    lt_put_string(out, "path", value->path);
    lt_put_string(out, "dtype", layertap_dtype_name(value->dtype));
    lt_put_shape(out, value->shape, value->rank);
}

static void put_axis(lt_json_out *out, const char *key, const layertap_value *value, size_t axis,
                     const char *const *labels, size_t *index) {
    if (axis < value->rank) {
        lt_put_open(out, key, '[');
        for (int64_t i = 0; i < value->shape[axis]; i++)
            put_axis(out, NULL, value, axis + 1, labels, index);
        lt_put_close(out, ']');
    } else if (labels) {
        lt_put_string(out, key, labels[(*index)++]);
    } else if (value->dtype == LAYERTAP_INT32) {
        lt_put_integer(out, key, (int64_t)layertap_value_at(value, (*index)++));
    } else {
        lt_put_float(out, key, layertap_value_at(value, (*index)++));
    }
}

void lt_put_data(lt_json_out *out, const char *key, const layertap_value *value) {
    put_axis(out, key, value, 0, NULL, &(size_t){0});
}

void lt_put_labels(lt_json_out *out, const char *key, const layertap_value *value,
                   const char *const *labels) {
    put_axis(out, key, value, 0, labels, &(size_t){0});
}

lt_json_out *lt_json_text_begin(lt_json_text *text) {
    *text = (lt_json_text){0};
    text->out.file = lt_must(open_memstream(&text->data, &text->bytes));
    return &text->out;
}

const char *lt_json_text_end(lt_json_text *text) {
    lt_defer(free, lt_must(fclose(text->out.file) == 0 ? text->data : NULL));
    text->data[strcspn(text->data, "\n")] = '\0';
    return text->data;
}
