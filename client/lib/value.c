#include "base/util.h"
#include "layertap.h"
#include "lib/error.h"
#include "wire/wire.h"

#include <math.h>

static lt_dtype element_type(layertap_dtype dtype) {
    return lt_dtype_from_wire((Layertap__V1__DType)dtype);
}

static lt_format format_of(layertap_dtype dtype) {
    return lt_format_from_wire((Layertap__V1__DType)dtype);
}

bool layertap_dtype_is_scaled(layertap_dtype dtype) {
    return format_of(dtype) != LT_UNSCALED;
}

const char *layertap_dtype_name(layertap_dtype dtype) {
    if (format_of(dtype))
        return lt_traits_of(format_of(dtype)).name;
    return element_type(dtype) == LT_NO_DTYPE ? "unknown" : lt_dtype_name(element_type(dtype));
}

size_t layertap_dtype_bytes(layertap_dtype dtype) {
    return (size_t)lt_dtype_bytes(element_type(dtype));
}

static lt_code find_encoding(layertap_dtype dtype, layertap_scale_layout layout, size_t rank,
                             const int64_t *shape, lt_encoding *how, lt_error *err) {
    for (size_t axis = 0; axis < rank; axis++)
        if (shape[axis] < 0)
            return lt_fail(err, LT_INVALID_ARGUMENT, "its axis %zu is negative", axis);
    *how = lt_encoding_of(format_of(dtype), (lt_scale_layout)layout, rank, shape);
    return how->format ? lt_encoding_check(how, err) : LT_OK;
}

int64_t layertap_tensor_bytes(layertap_dtype dtype, layertap_scale_layout layout, size_t rank,
                              const int64_t *shape) {
    lt_encoding how;
    lt_error err;
    if (find_encoding(dtype, layout, rank, shape, &how, &err) != LT_OK)
        return -1;
    if (how.format)
        return lt_encoded_bytes(&how);
    const int64_t width = (int64_t)layertap_dtype_bytes(dtype);
    return width ? lt_times(lt_times(how.rows, how.columns), width) : -1;
}

layertap_code layertap_quantize(layertap_dtype dtype, layertap_scale_layout layout, size_t rank,
                                const int64_t *shape, const float *values, void *data) {
    lt_error *err = client_error();
    lt_encoding how;
    if (!format_of(dtype))
        return (layertap_code)lt_fail(err, LT_INVALID_ARGUMENT, "%s is not a scaled type",
                                      layertap_dtype_name(dtype));
    if (find_encoding(dtype, layout, rank, shape, &how, err) != LT_OK)
        return (layertap_code)lt_error_context(err, "cannot quantise the tensor");
    lt_encode_tensor(&how, values, data);
    return LAYERTAP_OK;
}

size_t layertap_value_count(const layertap_value *value) {
    int64_t count = 1;
    for (size_t axis = 0; axis < value->rank; axis++)
        count = lt_times(count, value->shape[axis]);
    return (size_t)count;
}

static void decode_scaled(const layertap_value *value, size_t first, size_t count, float *floats) {
    lt_encoding how;
    lt_error err;
    size_t held = 0; // the elements of its whole rows
    if (find_encoding(value->dtype, LAYERTAP_SCALES_IN_ROWS, value->rank, value->shape, &how,
                      &err) == LT_OK &&
        how.rows > 0)
        held = value->bytes / (size_t)lt_encoded_row_bytes(how.format, how.columns) *
               (size_t)how.columns;
    const size_t known = first >= held ? 0 : held - first < count ? held - first : count;
    lt_decode_elements(&how, value->data, (int64_t)first, (int64_t)known, floats);
    for (size_t i = known; i < count; i++)
        floats[i] = NAN;
}

void layertap_value_floats(const layertap_value *value, size_t first, size_t count, float *floats) {
    if (format_of(value->dtype))
        decode_scaled(value, first, count, floats);
    else
        for (size_t i = 0; i < count; i++)
            floats[i] = (float)layertap_value_at(value, first + i);
}

double layertap_value_at(const layertap_value *value, size_t index) {
    if (format_of(value->dtype)) {
        float element = NAN;
        decode_scaled(value, index, 1, &element);
        return element;
    }
    size_t width = layertap_dtype_bytes(value->dtype);
    union {
        float single;
        int32_t integer;
        uint16_t half;
    } element;
    if (width == 0 || width > sizeof element || index >= value->bytes / width)
        return NAN;
    memcpy(&element, (const char *)value->data + index * width, width);
    switch (value->dtype) {
    case LAYERTAP_FLOAT32:
        return element.single;
    case LAYERTAP_FLOAT16:
        return lt_f16_to_float(element.half);
    case LAYERTAP_BFLOAT16:
        return lt_bf16_to_float(element.half);
    case LAYERTAP_INT32:
        return element.integer;
    default:
        return NAN;
    }
}
