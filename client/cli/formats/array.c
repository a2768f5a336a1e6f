#include "cli/formats/array.h"

#include "base/dtype.h"
#include "base/util.h"

#include <math.h>
#include <stdlib.h>

int64_t cli_array_count(const cli_array *array) {
    int64_t count = 1;
    for (size_t axis = 0; axis < array->rank; axis++)
        count = lt_times(count, array->shape[axis]);
    return count;
}

int64_t cli_array_bytes(const cli_array *array) {
    return layertap_tensor_bytes(array->dtype, cli_array_layout(array), array->rank, array->shape);
}

layertap_scale_layout cli_array_layout(const cli_array *array) {
    return array->layout ? array->layout : LAYERTAP_SCALES_IN_ROWS;
}

layertap_dtype cli_dtype_named(const char *name) {
    for (layertap_dtype dtype = LAYERTAP_FLOAT32; dtype <= LAYERTAP_FP8_BLOCK; dtype++)
        if (strcmp(name, layertap_dtype_name(dtype)) == 0)
            return dtype;
    return 0;
}

void cli_array_floats(const cli_array *array, int64_t first, int64_t count, float *floats) {
    const layertap_value value = {.dtype = array->dtype,
                                  .rank = array->rank,
                                  .shape = array->shape,
                                  .data = array->data,
                                  .bytes = (size_t)cli_array_bytes(array)};
    layertap_value_floats(&value, (size_t)first, (size_t)count, floats);
}

lt_code cli_array_quantise(cli_array *array, layertap_dtype dtype, lt_error *err) {
    const int64_t count = cli_array_count(array);
    float *values = cli_must(calloc((size_t)count + 1, sizeof *values));
    cli_array_floats(array, 0, count, values);
    lt_code code = LT_OK;
    for (int64_t i = 0; i < count && code == LT_OK; i++)
        if (!isfinite(values[i]))
            code = lt_fail(err, LT_INVALID_ARGUMENT, "element %lld is %g, which %s cannot hold",
                           (long long)i, values[i], layertap_dtype_name(dtype));
    array->dtype = dtype;
    array->layout = LAYERTAP_SCALES_PLAIN;
    char *data = CLI_MAKE(char, cli_array_bytes(array));
    (void)layertap_quantize(dtype, array->layout, array->rank, array->shape, values, data);
    array->data = data;
    free(values);
    return code;
}

const char *cli_format_shape(size_t rank, const int64_t *shape) {
    cli_buffer text = {0};
    for (size_t axis = 0; axis < rank; axis++)
        cli_buffer_format(&text, "%s%lld", axis ? ", " : "", (long long)shape[axis]);
    return CLI_FORMAT("[%s]", cli_buffer_keep(&text));
}

lt_code cli_array_from_value(const layertap_value *value, const char *name, cli_array *array,
                             lt_error *err) {
    if (value->rank >= CLI_ARRAY_RANK)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s has too many axes to write", name);
    if (value->rank == 0 && layertap_dtype_is_scaled(value->dtype))
        return lt_fail(err, LT_DATA_LOSS, "%s came scaled, and has no rows", name);
    *array = (cli_array){name, value->dtype, value->rank, .data = value->data};
    for (size_t axis = 0; axis < value->rank; axis++)
        array->shape[axis] = value->shape[axis];
    return LT_OK;
}

lt_code cli_array_stack(const cli_array *parts, int count, cli_array *stacked, lt_error *err) {
    const cli_array *first = &parts[0];
    for (const cli_array *part = parts; part < parts + count; part++)
        if (part->dtype != first->dtype || part->rank != first->rank ||
            memcmp(part->shape, first->shape, first->rank * sizeof *first->shape) != 0)
            return lt_fail(err, LT_INVALID_ARGUMENT, "%s is %s %s and %s is %s %s", first->name,
                           layertap_dtype_name(first->dtype),
                           cli_format_shape(first->rank, first->shape), part->name,
                           layertap_dtype_name(part->dtype),
                           cli_format_shape(part->rank, part->shape));
    size_t bytes = (size_t)cli_array_bytes(first);
    char *data = CLI_MAKE(char, (size_t)count *bytes);
    for (int i = 0; i < count; i++)
        memcpy(data + (size_t)i * bytes, parts[i].data, bytes);
    cli_array result = {first->name, first->dtype, first->rank + 1, {count}, data};
    memcpy(result.shape + 1, first->shape, first->rank * sizeof *first->shape);
    *stacked = result;
    return LT_OK;
}
