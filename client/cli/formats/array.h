// Tensors that are read from files or written to them.
#ifndef LT_CLI_FORMATS_ARRAY_H
#define LT_CLI_FORMATS_ARRAY_H

#include "cli/memory.h"
#include "layertap.h"

enum { CLI_ARRAY_RANK = 10 };
#define CLI_SCALED_TYPES "mxfp8|mxfp4|nvfp4|fp8_tensor|fp8_row|fp8_block"

// Row-major and little-endian. It borrows its name and data.
typedef struct {
    const char *name;
    layertap_dtype dtype;
    size_t rank;
    int64_t shape[CLI_ARRAY_RANK];
    const void *data;
    layertap_scale_layout layout; // of a scaled one; 0 stands for scales in its rows
} cli_array;

typedef LT_LIST(cli_array) cli_arrays;

// The number of elements, or INT64_MAX if that would not fit.
int64_t cli_array_count(const cli_array *array);
int64_t cli_array_bytes(const cli_array *array);

layertap_scale_layout cli_array_layout(const cli_array *array);

// The type with that name, or 0 if there is none.
layertap_dtype cli_dtype_named(const char *name);
// The array's elements as floats. A scaled array must have its scales in its rows.
void cli_array_floats(const cli_array *array, int64_t first, int64_t count, float *floats);
// Turns the array into a scaled one, with plain scales.
lt_code cli_array_quantise(cli_array *array, layertap_dtype dtype, lt_error *err);

// "[12, 768]"
const char *cli_format_shape(size_t rank, const int64_t *shape);

lt_code cli_array_from_value(const layertap_value *value, const char *name, cli_array *array,
                             lt_error *err);

// Joins arrays of one type and shape along a new first axis.
lt_code cli_array_stack(const cli_array *parts, int count, cli_array *stacked, lt_error *err);

#endif
