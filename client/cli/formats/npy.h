// Writes NumPy's .npy files.
#ifndef LT_CLI_FORMATS_NPY_H
#define LT_CLI_FORMATS_NPY_H

#include "cli/formats/array.h"

#include <stdio.h>

#define CLI_NPY_MAGIC "\x93NUMPY"

// bfloat16, which NumPy lacks, is written as float32.
void cli_npy_write(FILE *file, const cli_array *array);

#endif
