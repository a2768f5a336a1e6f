// Opens a file that must be in safetensors, as those that layertap wrote are. For one that a user
// brings, see tensor_file.h.
#ifndef LT_FILES_SAFETENSORS_H
#define LT_FILES_SAFETENSORS_H

#include "files/tensor_file.h"

enum { LT_SAFETENSORS_HEADER_LIMIT = 100 * 1000 * 1000 };

// As lt_tensor_file_open and lt_tensor_file_adopt. The tensors lie in the order of their bytes, and
// none overlaps another.
lt_code lt_safetensors_open(const char *path, lt_tensor_file *file, lt_error *err);
lt_code lt_safetensors_adopt(int fd, const char *path, lt_tensor_file *file, lt_error *err);

#endif
