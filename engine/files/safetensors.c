#include "files/safetensors.h"

#include "base/util.h"
#include "files/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

static const struct {
    const char *name;
    int bits;
    lt_dtype dtype;
} types[] = {
    {"F32", 32, LT_F32}, {"F16", 16, LT_F16}, {"BF16", 16, LT_BF16}, {"I32", 32, LT_I32},
    {"F64", 64},         {"I64", 64},         {"U64", 64},           {"C64", 64},
    {"U32", 32},         {"I16", 16},         {"U16", 16},           {"I8", 8},
    {"U8", 8},           {"BOOL", 8},         {"F8_E4M3", 8},        {"F8_E5M2", 8},
    {"F8_E8M0", 8},      {"F8_E4M3FNUZ", 8},  {"F8_E5M2FNUZ", 8},    {"F6_E2M3", 6},
    {"F6_E3M2", 6},      {"F4", 4},
};

static lt_code fail_truncated(const lt_safetensors *file, int64_t has, int64_t needs,
                              lt_error *err) {
    return lt_fail(err, LT_DATA_LOSS,
                   "%s: the file is truncated, with %" PRId64 " bytes of at least %" PRId64
                   "; download or copy it again",
                   file->path, has, needs);
}

static lt_code fail_tensor(const lt_safetensors *file, const char *name, const char *fault,
                           lt_error *err) {
    return lt_fail(err, LT_DATA_LOSS, "%s: tensor '%s' %s; download or write the file again",
                   file->path, name, fault);
}

static lt_code read_at(const lt_safetensors *file, int64_t offset, int64_t bytes, void *to,
                       lt_error *err) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(file->fd, (char *)to + done, (size_t)(bytes - done), offset + done);
        if (got == 0)
            return fail_truncated(file, offset + done, offset + bytes, err);
        if (got < 0 && errno != EINTR)
            return lt_file_failure(file->path, err);
        done += lt_max(got, 0);
    }
    return LT_OK;
}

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

static lt_code parse_tensor(lt_safetensors *file, const char *name, const json_t *entry,
                            int64_t data_start, lt_error *err) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    int kind = 0;
    while (type && kind < LT_COUNT(types) && strcmp(types[kind].name, type) != 0)
        kind++;
    if (!type || kind == LT_COUNT(types))
        return fail_tensor(file, name, "has no known dtype", err);

    lt_stored_tensor *tensor = &file->tensors[file->count++];
    *tensor = (lt_stored_tensor){.type = types[kind].name, .dtype = types[kind].dtype};
    tensor->rank = read_counts(json_object_get(entry, "shape"), tensor->shape, LT_STORED_RANK);
    if (tensor->rank < 0)
        return fail_tensor(file, name, "has no valid shape", err);
    int64_t range[2];
    if (read_counts(json_object_get(entry, "data_offsets"), range, 2) != 2 || range[0] > range[1])
        return fail_tensor(file, name, "has no valid data_offsets", err);
    tensor->offset = data_start + range[0];
    tensor->bytes = range[1] - range[0];

    int64_t bits = types[kind].bits;
    for (int axis = 0; axis < tensor->rank; axis++)
        bits = lt_times(bits, tensor->shape[axis]);
    if (bits != 8 * tensor->bytes)
        return fail_tensor(file, name, "has a byte range that does not fit its shape", err);
    tensor->name = lt_arena_copy(&file->arena, name, strlen(name));
    return tensor->name ? LT_OK : lt_fail_memory(err);
}

static lt_code parse_metadata(lt_safetensors *file, json_t *metadata, lt_error *err) {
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

static lt_code index_tensors(lt_safetensors *file, int64_t file_bytes, lt_error *err) {
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, by_offset);
    int64_t end = 0;
    for (int i = 0; i < file->count; i++) {
        lt_stored_tensor *tensor = &file->tensors[i];
        if (tensor->offset < end)
            return fail_tensor(file, tensor->name, "overlaps another", err);
        end = tensor->offset + tensor->bytes;
        void **slot = lt_map_slot(&file->by_name, &file->arena, tensor->name, strlen(tensor->name));
        if (!slot)
            return lt_fail_memory(err);
        *slot = tensor;
    }
    return end > file_bytes ? fail_truncated(file, file_bytes, end, err) : LT_OK;
}

static lt_code parse_header(lt_safetensors *file, json_t *header, int64_t data_start,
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
static lt_code read_header_length(lt_safetensors *file, int64_t file_bytes, int64_t *length,
                                  lt_error *err) {
    char start[32] = {0};
    const int64_t known = lt_min(file_bytes, sizeof start);
    LT_TRY(read_at(file, 0, known, start, err));
    LT_TRY(lt_file_check_real(file->path, start, (size_t)known, err));
    if (known <= (int64_t)sizeof *length)
        return fail_truncated(file, file_bytes, sizeof *length + 2, err);
    memcpy(length, start, sizeof *length);
    if (*length < 2 || *length > LT_SAFETENSORS_HEADER_LIMIT || start[sizeof *length] != '{')
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: this is not a safetensors file; download it again, or convert it",
                       file->path);
    const int64_t end = (int64_t)sizeof *length + *length;
    return end > file_bytes ? fail_truncated(file, file_bytes, end, err) : LT_OK;
}

static lt_code read_header_json(lt_safetensors *file, int64_t length, json_t **header,
                                lt_error *err) {
    char *text = malloc((size_t)length);
    if (!text)
        return lt_fail_memory(err);
    lt_code code = read_at(file, sizeof length, length, text, err);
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

static int64_t modified_ns(const struct stat *facts) {
    return (int64_t)((uint64_t)facts->st_mtim.tv_sec * 1000000000 +
                     (uint64_t)facts->st_mtim.tv_nsec);
}

static lt_code read_header(lt_safetensors *file, lt_error *err) {
    struct stat facts;
    if (fstat(file->fd, &facts) != 0)
        return lt_file_failure(file->path, err);
    if (!S_ISREG(facts.st_mode))
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: this is not a regular file", file->path);
    file->file_bytes = facts.st_size;
    file->modified_ns = modified_ns(&facts);
    int64_t length = 0;
    json_t *header = NULL;
    LT_TRY(read_header_length(file, facts.st_size, &length, err));
    LT_TRY(read_header_json(file, length, &header, err));
    const lt_code code = parse_header(file, header, (int64_t)sizeof length + length, err);
    json_decref(header);
    return code == LT_OK ? index_tensors(file, facts.st_size, err) : code;
}

lt_code lt_safetensors_adopt(int fd, const char *path, lt_safetensors *file, lt_error *err) {
    *file = (lt_safetensors){.fd = fd};
    file->path = lt_arena_copy(&file->arena, path, strlen(path));
    const lt_code code = file->path ? read_header(file, err) : lt_fail_memory(err);
    if (code != LT_OK)
        lt_safetensors_close(file);
    return code;
}

lt_code lt_safetensors_open(const char *path, lt_safetensors *file, lt_error *err) {
    *file = (lt_safetensors){.fd = -1};
    // Without O_NONBLOCK, opening a named pipe would wait for its writer.
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return fd < 0 ? lt_file_failure(path, err) : lt_safetensors_adopt(fd, path, file, err);
}

void lt_safetensors_close(lt_safetensors *file) {
    if (file->fd >= 0)
        close(file->fd);
    lt_arena_free(&file->arena);
    *file = (lt_safetensors){.fd = -1};
}

lt_code lt_safetensors_check_unchanged(const lt_safetensors *file, lt_error *err) {
    struct stat facts;
    if (fstat(file->fd, &facts) != 0)
        return lt_file_failure(file->path, err);
    if (facts.st_size == file->file_bytes && modified_ns(&facts) == file->modified_ns)
        return LT_OK;
    return lt_fail(err, LT_ABORTED,
                   "%s: it was written to while it was being read; start again once it is whole",
                   file->path);
}

const lt_stored_tensor *lt_safetensors_find(const lt_safetensors *file, const char *name) {
    return lt_map_get(&file->by_name, name, strlen(name));
}

const char *lt_safetensors_metadata(const lt_safetensors *file, const char *key) {
    return lt_map_get(&file->metadata, key, strlen(key));
}

lt_code lt_safetensors_read(const lt_safetensors *file, const lt_stored_tensor *tensor,
                            int64_t first, int64_t bytes, void *to, lt_error *err) {
    if (first < 0 || bytes < 0 || bytes > tensor->bytes - first)
        return lt_fail(err, LT_OUT_OF_RANGE, "%s: a read passes the end of tensor '%s'", file->path,
                       tensor->name);
    return read_at(file, tensor->offset + first, bytes, to, err);
}
