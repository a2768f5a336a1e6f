// Writing safetensors files, and reading the tensors of those and other files as arrays.
#ifndef LT_CLI_FORMATS_SAFETENSORS_H
#define LT_CLI_FORMATS_SAFETENSORS_H

#include "cli/formats/array.h"
#include "files/safetensors.h"

#include <stdio.h>

// `metadata` is keys and values in turn, and ends with NULL. The arrays' names must differ.
lt_code cli_safetensors_write(FILE *file, const cli_array *arrays, int count,
                              const char *const *metadata, lt_error *err);

lt_code cli_stored_array(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                         cli_array *array, lt_error *err);

#endif
