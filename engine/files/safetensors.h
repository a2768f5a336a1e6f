// Reads safetensors files: the header when opening, and a tensor's bytes on demand.
//
//     lt_safetensors file;
//     LT_TRY(lt_safetensors_open(path, &file, err));
//     const lt_stored_tensor *v = lt_safetensors_find(&file, "v");
//     if (v)
//         code = lt_safetensors_read(&file, v, 0, v->bytes, memory, err);
//     lt_safetensors_close(&file);
//
// Any number of threads may read an open file. Every message starts with the path.
#ifndef LT_FILES_SAFETENSORS_H
#define LT_FILES_SAFETENSORS_H

#include "base/dtype.h"
#include "base/map.h"

enum { LT_STORED_RANK = 8, LT_SAFETENSORS_HEADER_LIMIT = 100 * 1000 * 1000 };

// Its bytes lie inside the file, overlap no other tensor's, and are as many as its shape needs.
typedef struct {
    const char *name;
    const char *type; // as the file spells it: "F32", "I64", "BOOL"
    lt_dtype dtype;   // LT_NO_DTYPE unless the type is F32, F16, BF16 or I32
    int rank;
    int64_t shape[LT_STORED_RANK];
    int64_t offset, bytes; // from the start of the file
} lt_stored_tensor;

typedef struct {
    const char *path;
    lt_stored_tensor *tensors; // in the order of their bytes
    int count;

    int fd;
    int64_t file_bytes, modified_ns; // when it was opened
    lt_map by_name, metadata;
    lt_arena arena;
} lt_safetensors;

// After a failure there is nothing to close. LT_NOT_FOUND if there is no such file.
lt_code lt_safetensors_open(const char *path, lt_safetensors *file, lt_error *err);
// The same for a descriptor, which it takes over whatever happens. `path` is for messages.
lt_code lt_safetensors_adopt(int fd, const char *path, lt_safetensors *file, lt_error *err);
void lt_safetensors_close(lt_safetensors *file);

// After the last read. Fails if the file has been written to since it was opened.
lt_code lt_safetensors_check_unchanged(const lt_safetensors *file, lt_error *err);

// Each gives NULL if there is none.
const lt_stored_tensor *lt_safetensors_find(const lt_safetensors *file, const char *name);
const char *lt_safetensors_metadata(const lt_safetensors *file, const char *key);

// Copies `bytes` of the tensor, from its byte `first` on, as they are stored.
lt_code lt_safetensors_read(const lt_safetensors *file, const lt_stored_tensor *tensor,
                            int64_t first, int64_t bytes, void *to, lt_error *err);

#endif
