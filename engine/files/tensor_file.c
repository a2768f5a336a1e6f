// Opens a file of tensors, and keeps the list that its format's reader makes.
#include "base/util.h"
#include "files/file.h"
#include "files/formats.h"
#include "files/safetensors.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// How much larger than its storage a tensor that repeats elements, as `expand` makes, may be.
enum { EXPANSION_LIMIT = 1 << 30 };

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

int lt_set_stored_type(lt_stored_tensor *tensor, const char *type) {
    for (int i = 0; i < LT_COUNT(types); i++) {
        if (strcmp(types[i].name, type) == 0) {
            tensor->type = types[i].name;
            tensor->dtype = types[i].dtype;
            tensor->element_bytes = types[i].bits / 8;
            return types[i].bits;
        }
    }
    return 0;
}

int64_t lt_stored_count(const lt_stored_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count = lt_times(count, tensor->shape[axis]);
    return count;
}

lt_code lt_fail_truncated(const lt_tensor_file *file, int64_t has, int64_t needs, lt_error *err) {
    return lt_fail(err, LT_DATA_LOSS,
                   "%s: the file is truncated, with %" PRId64 " bytes of at least %" PRId64
                   "; download or copy it again",
                   file->path, has, needs);
}

lt_code lt_fail_tensor(const lt_tensor_file *file, const char *name, const char *fault,
                       lt_error *err) {
    return lt_fail(err, LT_DATA_LOSS, "%s: tensor '%s' %s; download or write the file again",
                   file->path, name, fault);
}

lt_code lt_map_extent(lt_tensor_file *file, lt_extent extent, const char **data, lt_error *err) {
    if (!extent.memory && !file->mapping) {
        const void *mapping = mmap(NULL, (size_t)file->bytes, PROT_READ, MAP_PRIVATE, file->fd, 0);
        if (mapping == MAP_FAILED)
            return lt_file_failure(file->path, err);
        file->mapping = mapping;
    }
    *data = (extent.memory ? extent.memory : file->mapping) + extent.offset;
    return LT_OK;
}

static bool is_row_major(const lt_stored_tensor *tensor, const int64_t *strides) {
    int64_t expected = 1;
    for (int axis = tensor->rank; strides && axis-- > 0;) {
        if (tensor->shape[axis] != 1 && strides[axis] != expected)
            return false;
        expected = lt_times(expected, tensor->shape[axis]);
    }
    return true;
}

static bool lies_inside(const lt_stored_tensor *tensor, const int64_t *strides,
                        int64_t storage_bytes) {
    int64_t room = storage_bytes - tensor->offset;
    if (!strides)
        return tensor->bytes <= room;
    room -= tensor->element_bytes;
    for (int axis = 0; axis < tensor->rank && room >= 0; axis++)
        room -= lt_times(lt_times(tensor->shape[axis] - 1, strides[axis]), tensor->element_bytes);
    return room >= 0;
}

lt_code lt_add_stored_tensor(lt_tensor_file *file, lt_stored_tensor tensor, const int64_t *strides,
                             lt_extent storage, lt_error *err) {
    tensor.bytes = lt_times(lt_stored_count(&tensor), tensor.element_bytes);
    if (tensor.bytes == 0)
        tensor.offset = 0;
    if (tensor.bytes == 0 || is_row_major(&tensor, strides))
        strides = NULL;
    if (tensor.offset > storage.bytes || !lies_inside(&tensor, strides, storage.bytes))
        return lt_fail_tensor(file, tensor.name, "passes the end of its data", err);
    if (tensor.bytes - storage.bytes > EXPANSION_LIMIT)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "%s: tensor '%s' repeats its elements to over 1 GiB; save it unexpanded",
                       file->path, tensor.name);
    tensor.memory = storage.memory;
    tensor.offset += storage.offset;
    if (strides) {
        const char *mapped;
        LT_TRY(lt_map_extent(file, storage, &mapped, err));
        lt_strided_layout layout = {tensor.rank};
        memcpy(layout.shape, tensor.shape, sizeof layout.shape);
        memcpy(layout.strides, strides, (size_t)tensor.rank * sizeof *strides);
        if (!(tensor.strided = lt_arena_copy(&file->arena, &layout, sizeof layout)))
            return lt_fail_memory(err);
    }
    tensor.name = lt_arena_copy(&file->arena, tensor.name, strlen(tensor.name));
    if (!tensor.name ||
        !lt_arena_grow(&file->arena, &file->tensors, file->count, &file->capacity, sizeof tensor))
        return lt_fail_memory(err);
    file->tensors[file->count++] = tensor;
    return LT_OK;
}

static lt_code index_by_name(lt_tensor_file *file, lt_error *err) {
    for (int i = 0; i < file->count; i++) {
        const char *name = file->tensors[i].name;
        void **slot = lt_map_slot(&file->by_name, &file->arena, name, strlen(name));
        if (!slot)
            return lt_fail_memory(err);
        if (*slot)
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "%s: two tensors are named '%s'; save them under different keys",
                           file->path, name);
        *slot = &file->tensors[i];
    }
    return LT_OK;
}

static int64_t modified_ns(const struct stat *facts) {
    return (int64_t)((uint64_t)facts->st_mtim.tv_sec * 1000000000 +
                     (uint64_t)facts->st_mtim.tv_nsec);
}

lt_code lt_tensor_file_check_unchanged(const lt_tensor_file *file, lt_error *err) {
    struct stat facts;
    if (fstat(file->fd, &facts) != 0)
        return lt_file_failure(file->path, err);
    if (facts.st_size == file->bytes && modified_ns(&facts) == file->modified_ns)
        return LT_OK;
    return lt_fail(err, LT_ABORTED,
                   "%s: it was written to while it was being read; start again once it is whole",
                   file->path);
}

static lt_code list_tensors(lt_tensor_file *file, bool only_safetensors, lt_error *err) {
    struct stat facts;
    if (fstat(file->fd, &facts) != 0)
        return lt_file_failure(file->path, err);
    if (!S_ISREG(facts.st_mode))
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: this is not a regular file", file->path);
    file->bytes = facts.st_size;
    file->modified_ns = modified_ns(&facts);
    char start[32] = {0};
    const int64_t known = lt_min(file->bytes, sizeof start);
    LT_TRY(lt_read_file_bytes(file, 0, known, start, err));
    LT_TRY(lt_file_check_real(file->path, start, (size_t)known, err));
    // The length that starts a safetensors file can spell another format's signature.
    if (only_safetensors || known <= 1 || memcmp(start + 4, "\0\0\0\0{", 5) == 0)
        return lt_list_safetensors(file, err);
    if (memcmp(start, "PK", 2) == 0)
        return lt_list_archive(file, err);
    if (memcmp(start, "\x93NUMPY", 6) == 0)
        return lt_list_npy(file, "", (lt_extent){.bytes = file->bytes}, err);
    if (start[0] == '\x80')
        return lt_list_pickle(file, NULL, err);
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "%s: this is not a safetensors file, nor one that torch.save or NumPy wrote; "
                   "download it again, or convert it",
                   file->path);
}

static lt_code adopt(int fd, const char *path, bool only_safetensors, lt_tensor_file *file,
                     lt_error *err) {
    *file = (lt_tensor_file){.fd = fd};
    if (fd < 0)
        return lt_file_failure(path, err);
    file->path = lt_arena_copy(&file->arena, path, strlen(path));
    lt_code code = file->path ? list_tensors(file, only_safetensors, err) : lt_fail_memory(err);
    if (code == LT_OK)
        code = index_by_name(file, err);
    if (code != LT_OK)
        lt_tensor_file_close(file);
    return code;
}

static int open_for_reading(const char *path) {
    // Without O_NONBLOCK, opening a named pipe would wait for its writer.
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

lt_code lt_tensor_file_adopt(int fd, const char *path, lt_tensor_file *file, lt_error *err) {
    return adopt(fd, path, false, file, err);
}

lt_code lt_tensor_file_open(const char *path, lt_tensor_file *file, lt_error *err) {
    return adopt(open_for_reading(path), path, false, file, err);
}

lt_code lt_safetensors_adopt(int fd, const char *path, lt_tensor_file *file, lt_error *err) {
    return adopt(fd, path, true, file, err);
}

lt_code lt_safetensors_open(const char *path, lt_tensor_file *file, lt_error *err) {
    return adopt(open_for_reading(path), path, true, file, err);
}

void lt_tensor_file_close(lt_tensor_file *file) {
    if (file->mapping)
        munmap((void *)file->mapping, (size_t)file->bytes);
    if (file->fd >= 0)
        close(file->fd);
    lt_arena_free(&file->arena);
    *file = (lt_tensor_file){.fd = -1};
}

const lt_stored_tensor *lt_tensor_file_find(const lt_tensor_file *file, const char *name) {
    return lt_map_get(&file->by_name, name, strlen(name));
}

const char *lt_tensor_file_metadata(const lt_tensor_file *file, const char *key) {
    return lt_map_get(&file->metadata, key, strlen(key));
}
