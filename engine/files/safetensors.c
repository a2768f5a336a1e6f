#include "files/safetensors.h"

#include "base/util.h"
#include "files/formats.h"

#include <jansson.h>
#include <stdlib.h>

// Reads up to `room` integers, none so large that adding two overflows. Gives how many, or -1.
static int read_counts(const json_t *list, int64_t *counts, int room) {
    if (!json_is_array(list) || json_array_size(list) > (size_t)room)
        return -1;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        counts[i] = json_is_integer(item) ? json_integer_value(item) : -1;
        if (counts[i] < 0 || counts[i] > INT64_MAX / 16)
            return -1;
    }
    return (int)json_array_size(list);
}

static lt_code parse_tensor(lt_tensor_file *file, const char *name, const json_t *entry,
                            int64_t data_start, lt_error *err) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    lt_stored_tensor *tensor = &file->tensors[file->count++];
    const int bits = type ? lt_set_stored_type(tensor, type) : 0;
    if (bits == 0)
        return lt_fail_tensor(file, name, "has no known dtype", err);
    tensor->rank = read_counts(json_object_get(entry, "shape"), tensor->shape, LT_STORED_RANK);
    if (tensor->rank < 0)
        return lt_fail_tensor(file, name, "has no valid shape", err);
    int64_t range[2] = {0};
    if (read_counts(json_object_get(entry, "data_offsets"), range, 2) != 2 || range[0] > range[1])
        return lt_fail_tensor(file, name, "has no valid data_offsets", err);
    tensor->offset = data_start + range[0];
    tensor->bytes = range[1] - range[0];

    if (lt_times(bits, lt_stored_count(tensor)) != 8 * tensor->bytes)
        return lt_fail_tensor(file, name, "has a byte range that does not fit its shape", err);
    tensor->name = lt_arena_copy(&file->arena, name, strlen(name));
    return tensor->name ? LT_OK : lt_fail_memory(err);
}

static lt_code parse_metadata(lt_tensor_file *file, json_t *metadata, lt_error *err) {
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value))
            continue;
        void **slot = lt_map_slot(&file->metadata, &file->arena, key, strlen(key));
        if (slot)
            *slot =
                lt_arena_copy(&file->arena, json_string_value(value), json_string_length(value));
        if (!slot || !*slot)
            return lt_fail_memory(err);
    }
    return LT_OK;
}

static int by_offset(const void *left, const void *right) {
    const lt_stored_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static lt_code check_ranges(lt_tensor_file *file, lt_error *err) {
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, by_offset);
    int64_t end = 0;
    for (int i = 0; i < file->count; i++) {
        lt_stored_tensor *tensor = &file->tensors[i];
        if (tensor->offset < end)
            return lt_fail_tensor(file, tensor->name, "overlaps another", err);
        end = tensor->offset + tensor->bytes;
    }
    return end > file->bytes ? lt_fail_truncated(file, file->bytes, end, err) : LT_OK;
}

static lt_code parse_header(lt_tensor_file *file, json_t *header, int64_t data_start,
                            lt_error *err) {
    file->tensors = LT_NEW(&file->arena, lt_stored_tensor, json_object_size(header) + 1);
    if (!file->tensors)
        return lt_fail_memory(err);
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        LT_TRY(strcmp(name, "__metadata__") == 0
                   ? parse_metadata(file, entry, err)
                   : parse_tensor(file, name, entry, data_start, err));
    }
    return LT_OK;
}

// Reads the length that starts the file, and tells other kinds of file from this one.
static lt_code read_header_length(lt_tensor_file *file, int64_t *length, lt_error *err) {
    char start[sizeof *length + 1];
    if (file->bytes <= (int64_t)sizeof *length)
        return lt_fail_truncated(file, file->bytes, sizeof *length + 2, err);
    LT_TRY(lt_read_file_bytes(file, 0, sizeof start, start, err));
    memcpy(length, start, sizeof *length);
    if (*length < 2 || *length > LT_SAFETENSORS_HEADER_LIMIT || start[sizeof *length] != '{')
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: this is not a safetensors file; download it again, or convert it",
                       file->path);
    const int64_t end = (int64_t)sizeof *length + *length;
    return end > file->bytes ? lt_fail_truncated(file, file->bytes, end, err) : LT_OK;
}

static lt_code read_header_json(lt_tensor_file *file, int64_t length, json_t **header,
                                lt_error *err) {
    char *text = malloc((size_t)length);
    if (!text)
        return lt_fail_memory(err);
    lt_code code = lt_read_file_bytes(file, sizeof length, length, text, err);
    json_error_t error;
    if (code == LT_OK)
        *header = json_loadb(text, (size_t)length, JSON_REJECT_DUPLICATES, &error);
    if (code == LT_OK && !*header)
        code = lt_fail(err, LT_DATA_LOSS,
                       "%s: the header is damaged (%s); download or write the file again",
                       file->path, error.text);
    free(text);
    return code;
}

lt_code lt_list_safetensors(lt_tensor_file *file, lt_error *err) {
    int64_t length = 0;
    json_t *header = NULL;
    LT_TRY(read_header_length(file, &length, err));
    LT_TRY(read_header_json(file, length, &header, err));
    const lt_code code = parse_header(file, header, (int64_t)sizeof length + length, err);
    json_decref(header);
    return code == LT_OK ? check_ranges(file, err) : code;
}
