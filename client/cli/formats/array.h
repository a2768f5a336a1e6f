// Tensors that are read from files or written to them.
#ifndef LT_CLI_FORMATS_ARRAY_H
#define LT_CLI_FORMATS_ARRAY_H

#include "cli/memory.h"
#include "layertap.h"

enum { LT_ARRAY_RANK = 10 };
#define LT_SCALED_TYPES "mxfp8|mxfp4|nvfp4|fp8_tensor|fp8_row|fp8_block"

// Row-major and little-endian. It borrows its name and data.
typedef struct {
    const char *name;
    layertap_dtype dtype;
    size_t rank;
    int64_t shape[LT_ARRAY_RANK];
    const void *data;
    layertap_scale_layout layout; // of a scaled one; 0 stands for scales in its rows
} lt_array;

typedef LT_LIST(lt_array) lt_arrays;

// INT64_MAX where the product would not fit.
int64_t lt_array_count(const lt_array *array);
int64_t lt_array_bytes(const lt_array *array);

layertap_scale_layout lt_array_layout(const lt_array *array);

// 0 for a name that no type has.
layertap_dtype lt_dtype_named(const char *name);
// The elements of one whose scales, if it has any, are in its rows.
void lt_array_floats(const lt_array *array, int64_t first, int64_t count, float *floats);
// Makes it a scaled one, with plain scales.
lt_code lt_array_quantise(lt_array *array, layertap_dtype dtype, lt_error *err);

// "[12, 768]"
const char *lt_format_shape(size_t rank, const int64_t *shape);

lt_code lt_array_from_value(const layertap_value *value, const char *name, lt_array *array,
                            lt_error *err);

// Joins arrays of one type and shape along a new first axis.
lt_code lt_array_stack(const lt_array *parts, int count, lt_array *stacked, lt_error *err);

#endif
