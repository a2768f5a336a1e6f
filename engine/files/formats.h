// What the readers of each format share. Only this folder sees it.
#ifndef LT_FILES_FORMATS_H
#define LT_FILES_FORMATS_H

#include "files/tensor_file.h"

// A range of bytes in the file, or in `memory` if that is set.
typedef struct {
    const char *memory;
    int64_t offset, bytes;
} lt_extent;

// Sets the tensor's type, dtype and element size from safetensors' name for the type. Returns an
// element's bits, or 0 for an unknown name.
int lt_set_stored_type(lt_stored_tensor *tensor, const char *type);

// Lists a tensor that has its name, type and shape, and its offset within `storage`, once it is
// known to lie inside that. `strides` count elements, and are NULL if it is row-major. They and the
// name are copied.
lt_code lt_add_stored_tensor(lt_tensor_file *file, lt_stored_tensor tensor, const int64_t *strides,
                             lt_extent storage, lt_error *err);

lt_code lt_read_file_bytes(const lt_tensor_file *file, int64_t offset, int64_t bytes, void *to,
                           lt_error *err);
// Points to the extent's bytes, which stay until the file is closed.
lt_code lt_map_extent(lt_tensor_file *file, lt_extent extent, const char **data, lt_error *err);

lt_code lt_fail_truncated(const lt_tensor_file *file, int64_t has, int64_t needs, lt_error *err);
lt_code lt_fail_tensor(const lt_tensor_file *file, const char *name, const char *fault,
                       lt_error *err);

// Each lists the tensors of a file that is open.
lt_code lt_list_safetensors(lt_tensor_file *file, lt_error *err);
lt_code lt_list_archive(lt_tensor_file *file, lt_error *err);
// `members` maps the names inside an archive's folder, "data.pkl" among them, to extents. It is
// NULL for a file that is no archive.
lt_code lt_list_pickle(lt_tensor_file *file, const lt_map *members, lt_error *err);
lt_code lt_list_npy(lt_tensor_file *file, const char *name, lt_extent npy, lt_error *err);

// Lists a NumPy array that has its name and shape. `descr` is its type, as in "<f4".
lt_code lt_add_numpy_array(lt_tensor_file *file, lt_stored_tensor array, const char *descr,
                           bool column_major, lt_extent data, lt_error *err);

#endif
