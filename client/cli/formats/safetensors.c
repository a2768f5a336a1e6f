#include "cli/formats/safetensors.h"

#include "base/util.h"

#include <jansson.h>
#include <stdlib.h>

static const char *const TYPE_NAMES[] = {[LAYERTAP_FLOAT32] = "F32",
                                         [LAYERTAP_FLOAT16] = "F16",
                                         [LAYERTAP_BFLOAT16] = "BF16",
                                         [LAYERTAP_INT32] = "I32"};

// Wide elements go first, so that every tensor is aligned for a reader that maps the file.
static const size_t WIDTHS[] = {4, 2, 0};

// A scaled tensor is stored as U8, with each row as it is on the wire. The metadata key made of
// this prefix and the tensor's name gives its type and its last axis's length: "mxfp8 768".
#define SCALED "scaled:"

static void set(json_t *object, const char *key, json_t *value) {
    cli_must(json_object_set_new(object, key, value) == 0 ? object : NULL);
}

static int64_t row_bytes(const cli_array *scaled) {
    return layertap_tensor_bytes(scaled->dtype, LAYERTAP_SCALES_IN_ROWS, 1,
                                 &scaled->shape[scaled->rank - 1]);
}

static void note_scaled(json_t *notes, const cli_array *array) {
    json_t *key = cli_must(json_sprintf(SCALED "%s", array->name));
    set(notes, json_string_value(key),
        json_sprintf("%s %lld", layertap_dtype_name(array->dtype),
                     (long long)array->shape[array->rank - 1]));
    json_decref(key);
}

static json_t *describe_array(const cli_array *array, int64_t offset) {
    json_t *shape = cli_must(json_array());
    const bool scaled = layertap_dtype_is_scaled(array->dtype);
    for (size_t axis = 0; axis < array->rank; axis++) {
        const int64_t length =
            scaled && axis + 1 == array->rank ? row_bytes(array) : array->shape[axis];
        cli_must(json_array_append_new(shape, json_integer(length)) == 0 ? shape : NULL);
    }
    return json_pack("{sssos[II]}", "dtype", scaled ? "U8" : TYPE_NAMES[array->dtype], "shape",
                     shape, "data_offsets", (json_int_t)offset,
                     (json_int_t)(offset + cli_array_bytes(array)));
}

static lt_code fill_header(json_t *header, const cli_array *arrays, int count,
                           const char *const *metadata, lt_error *err) {
    json_t *notes = cli_must(json_object());
    set(header, "__metadata__", notes);
    for (; *metadata; metadata += 2)
        set(notes, metadata[0], json_string(metadata[1]));
    int64_t offset = 0;
    for (int w = 0; w < LT_COUNT(WIDTHS); w++) {
        for (const cli_array *array = arrays; array < arrays + count; array++) {
            if (layertap_dtype_bytes(array->dtype) != WIDTHS[w])
                continue;
            if (json_object_get(header, array->name))
                return lt_fail(err, LT_INVALID_ARGUMENT,
                               "two tensors would be named '%s'; name one, as in 'NAME: PATH'",
                               array->name);
            if (layertap_dtype_is_scaled(array->dtype))
                note_scaled(notes, array);
            set(header, array->name, describe_array(array, offset));
            offset += cli_array_bytes(array);
        }
    }
    return LT_OK;
}

lt_code cli_safetensors_write(FILE *file, const cli_array *arrays, int count,
                              const char *const *metadata, lt_error *err) {
    json_t *header = cli_must(json_object());
    lt_code code = fill_header(header, arrays, count, metadata, err);
    char *text = cli_must(json_dumps(header, JSON_COMPACT));
    json_decref(header);
    int64_t length = lt_round_up((int64_t)strlen(text), sizeof length);
    if (code == LT_OK && length > LT_SAFETENSORS_HEADER_LIMIT)
        code =
            lt_fail(err, LT_INVALID_ARGUMENT, "these are too many tensors for one file; harvest");
    if (code == LT_OK) {
        fwrite(&length, sizeof length, 1, file);
        fprintf(file, "%-*s", (int)length, text);
        for (int w = 0; w < LT_COUNT(WIDTHS); w++)
            for (const cli_array *array = arrays; array < arrays + count; array++)
                if (layertap_dtype_bytes(array->dtype) == WIDTHS[w] && cli_array_bytes(array) > 0)
                    fwrite(array->data, 1, (size_t)cli_array_bytes(array), file);
    }
    free(text);
    return code;
}

// Gives an array of stored bytes the type and the last axis that the note states.
static bool take_as_scaled(const char *note, cli_array *array) {
    const char *space = strchr(note, ' ');
    if (!space || array->rank == 0)
        return false;
    char *end;
    int64_t *columns = &array->shape[array->rank - 1];
    const int64_t stored = *columns;
    *columns = strtoll(space + 1, &end, 10);
    array->dtype = cli_dtype_named(cli_substring(note, (size_t)(space - note)));
    return !*end && layertap_dtype_is_scaled(array->dtype) && row_bytes(array) == stored;
}

lt_code cli_stored_array(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                         cli_array *array, lt_error *err) {
    static const layertap_dtype TYPES[] = {[LT_F32] = LAYERTAP_FLOAT32,
                                           [LT_F16] = LAYERTAP_FLOAT16,
                                           [LT_BF16] = LAYERTAP_BFLOAT16,
                                           [LT_I32] = LAYERTAP_INT32};
    const lt_dtype dtype = lt_operand_dtype(tensor);
    *array =
        (cli_array){CLI_FORMAT("%s", tensor->name),
                    dtype == LT_NO_DTYPE ? LAYERTAP_FLOAT32 : TYPES[dtype], (size_t)tensor->rank};
    memcpy(array->shape, tensor->shape, array->rank * sizeof *array->shape);
    const char *note = lt_tensor_file_metadata(file, CLI_FORMAT(SCALED "%s", tensor->name));
    if (note && (strcmp(tensor->type, "U8") != 0 || !take_as_scaled(note, array)))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: '%s' is not the '%.40s' that its metadata says", file->path,
                       tensor->name, note);
    const int64_t bytes = note ? tensor->bytes : cli_array_bytes(array);
    if (bytes > INT32_MAX)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: '%s' is over a request's 2 GiB", file->path,
                       tensor->name);
    char *data = CLI_MAKE(char, bytes);
    array->data = data;
    return note ? lt_tensor_file_read(file, tensor, 0, bytes, data, err)
                : lt_tensor_file_read_operand(file, tensor, data, err);
}
