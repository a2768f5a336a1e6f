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

static FILE *begin(cli_json_out *out, const char *key) {
    if (out->needs_comma)
        fputs(", ", out->file);
    if (key) {
        write_string(out->file, key);
        fputs(": ", out->file);
    }
    out->needs_comma = true;
    return out->file;
}

void cli_put_open(cli_json_out *out, const char *key, char bracket) {
    fputc(bracket, begin(out, key));
    out->needs_comma = false;
    out->depth++;
}

void cli_put_close(cli_json_out *out, char bracket) {
    fputc(bracket, out->file);
    out->needs_comma = --out->depth > 0;
    if (out->depth == 0)
        fputc('\n', out->file);
}

void cli_put_string(cli_json_out *out, const char *key, const char *text) {
    write_string(begin(out, key), text);
}

void cli_put_integer(cli_json_out *out, const char *key, int64_t integer) {
    fprintf(begin(out, key), "%lld", (long long)integer);
}

void cli_put_bool(cli_json_out *out, const char *key, bool truth) {
    fputs(truth ? "true" : "false", begin(out, key));
}

void cli_put_float(cli_json_out *out, const char *key, double number) {
    if (!isfinite(number)) {
        cli_put_string(out, key, isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
        return;
    }
    char text[32];
    snprintf(text, sizeof text, "%.7g", number);
    if ((float)strtod(text, NULL) != (float)number)
        snprintf(text, sizeof text, "%.9g", number);
    fprintf(begin(out, key), "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

void cli_put_strings(cli_json_out *out, const char *key, const char *const *texts, size_t count) {
    cli_put_open(out, key, '[');
    for (size_t i = 0; i < count; i++)
        cli_put_string(out, NULL, texts[i]);
    cli_put_close(out, ']');
}

void cli_put_shape(cli_json_out *out, const int64_t *shape, size_t rank) {
    cli_put_open(out, "shape", '[');
    for (size_t axis = 0; axis < rank; axis++)
        cli_put_integer(out, NULL, shape[axis]);
    cli_put_close(out, ']');
}

void cli_put_tokens(cli_json_out *out, const layertap_tokens *tokens) {
    cli_put_open(out, "ids", '[');
    for (size_t i = 0; i < tokens->count; i++)
        cli_put_integer(out, NULL, tokens->ids[i]);
    cli_put_close(out, ']');
    cli_put_strings(out, "pieces", tokens->pieces, tokens->pieces ? tokens->count : 0);
}

void cli_put_value_head(cli_json_out *out, const layertap_value *value) {
    cli_put_open(out, NULL, '{');
    cli_put_string(out, "name", value->name);
    cli_put_string(out, "path", value->path);
    cli_put_string(out, "dtype", layertap_dtype_name(value->dtype));
    cli_put_shape(out, value->shape, value->rank);
}

static void put_axis(cli_json_out *out, const char *key, const layertap_value *value, size_t axis,
                     const char *const *labels, size_t *index) {
    if (axis < value->rank) {
        cli_put_open(out, key, '[');
        for (int64_t i = 0; i < value->shape[axis]; i++)
            put_axis(out, NULL, value, axis + 1, labels, index);
        cli_put_close(out, ']');
    } else if (labels) {
        cli_put_string(out, key, labels[(*index)++]);
    } else if (value->dtype == LAYERTAP_INT32) {
        cli_put_integer(out, key, (int64_t)layertap_value_at(value, (*index)++));
    } else {
        cli_put_float(out, key, layertap_value_at(value, (*index)++));
    }
}

void cli_put_data(cli_json_out *out, const char *key, const layertap_value *value) {
    put_axis(out, key, value, 0, NULL, &(size_t){0});
}

void cli_put_labels(cli_json_out *out, const char *key, const layertap_value *value,
                    const char *const *labels) {
    put_axis(out, key, value, 0, labels, &(size_t){0});
}

cli_json_out *cli_json_text_begin(cli_json_text *text) {
    *text = (cli_json_text){0};
    text->out.file = cli_must(open_memstream(&text->data, &text->bytes));
    return &text->out;
}

const char *cli_json_text_end(cli_json_text *text) {
    cli_defer(free, cli_must(fclose(text->out.file) == 0 ? text->data : NULL));
    text->data[strcspn(text->data, "\n")] = '\0';
    return text->data;
}
