// Reads a file of tensors: its list when opening, and a tensor's bytes on demand.
//
//     lt_tensor_file file;
//     LT_TRY(lt_tensor_file_open(path, &file, err));
//     const lt_stored_tensor *v = lt_tensor_file_find(&file, "v");
//     if (v)
//         code = lt_tensor_file_read(&file, v, 0, v->bytes, memory, err);
//     lt_tensor_file_close(&file);
//
// The file's contents say which format it is, whatever its name: safetensors, what torch.save wrote
// (zipped, or in the older form), NumPy's .npz or .npy, or a pickle of NumPy arrays. A pickle is
// read as data; nothing in it is imported or run.
//
// A tensor inside dicts and lists is named by its keys and indices, as in "state.layers.3", and one
// that is alone has the name "". Numbers and strings beside the tensors are passed over.
//
// Any number of threads may read an open file. Every message starts with the path.
#ifndef LT_FILES_TENSOR_FILE_H
#define LT_FILES_TENSOR_FILE_H

#include "base/dtype.h"
#include "base/map.h"

enum { LT_STORED_RANK = 8 };

typedef struct {
    int rank;
    int64_t shape[LT_STORED_RANK], strides[LT_STORED_RANK]; // in elements
} lt_strided_layout;

// Whatever its layout in the file, it reads as row-major and little-endian, and so does a copy of
// it that is given another shape.
typedef struct {
    const char *name;
    // As safetensors spells it: "F32", "I64", "BOOL". An array of NumPy's that holds no plain
    // numbers has the type "not numeric", and no bytes.
    const char *type;
    lt_dtype dtype; // LT_NO_DTYPE unless the type is F32, F16, BF16 or I32
    int rank;
    int64_t shape[LT_STORED_RANK];
    int64_t offset; // of its first element, from the start of the file or of `memory`
    int64_t bytes;  // as many as its shape needs

    const char *memory;               // that holds it, if it had to be inflated or decoded
    const lt_strided_layout *strided; // NULL if it is row-major
    int element_bytes;
    bool big_endian;
} lt_stored_tensor;

typedef struct {
    const char *path;
    lt_stored_tensor *tensors; // in the file's order
    int count;

    int fd, capacity;
    int64_t bytes, modified_ns; // when it was opened
    const char *mapping;        // of the whole file, for pickles and tensors with strides
    lt_map by_name, metadata;
    lt_arena arena;
} lt_tensor_file;

// After a failure there is nothing to close. LT_NOT_FOUND if there is no such file.
lt_code lt_tensor_file_open(const char *path, lt_tensor_file *file, lt_error *err);
// The same for a descriptor, which it takes over whatever happens. `path` is for messages.
lt_code lt_tensor_file_adopt(int fd, const char *path, lt_tensor_file *file, lt_error *err);
void lt_tensor_file_close(lt_tensor_file *file);

// After the last read. Fails if the file has been written to since it was opened.
lt_code lt_tensor_file_check_unchanged(const lt_tensor_file *file, lt_error *err);

// Each gives NULL if there is none. Only safetensors files have metadata.
const lt_stored_tensor *lt_tensor_file_find(const lt_tensor_file *file, const char *name);
const char *lt_tensor_file_metadata(const lt_tensor_file *file, const char *key);

// Copies `bytes` of the tensor, from its byte `first` on, in its own type. Outside safetensors
// files, both count whole elements.
lt_code lt_tensor_file_read(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                            int64_t first, int64_t bytes, void *to, lt_error *err);

// The tensor's own dtype, or else int32 for integers, and float32 for float64 and booleans.
// LT_NO_DTYPE for any other type.
lt_dtype lt_operand_dtype(const lt_stored_tensor *tensor);
int64_t lt_stored_count(const lt_stored_tensor *tensor);
// Copies all of it in that dtype. A number that does not fit is an error.
lt_code lt_tensor_file_read_operand(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                                    void *to, lt_error *err);

#endif
