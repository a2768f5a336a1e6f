#include "base/encoded.h"

#include "base/util.h"

#include <inttypes.h>

// This bound keeps every count of bytes from overflowing, however much the swizzle pads.
#define MOST_ELEMENTS ((int64_t)1 << 52)

lt_encoding lt_encoding_of(lt_format format, lt_scale_layout layout, size_t rank,
                           const int64_t *shape) {
    lt_encoding how = {format, layout, 1, rank ? shape[rank - 1] : 1};
    for (size_t axis = 0; axis + 1 < rank; axis++)
        how.rows = lt_times(how.rows, shape[axis]);
    how.rows = how.columns ? how.rows : 0;
    return how;
}

lt_code lt_encoding_check(const lt_encoding *how, lt_error *err) {
    const lt_format_traits traits = lt_traits_of(how->format);
    if (how->layout < LT_SCALES_IN_ROWS || how->layout > LT_SCALES_SWIZZLED)
        return lt_fail(err, LT_INVALID_ARGUMENT, "it is %s, and has no scale layout", traits.name);
    if (how->layout == LT_SCALES_SWIZZLED && traits.scale == LT_SCALE_F32)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the scales of %s cannot be swizzled, only those of mxfp8, mxfp4 and nvfp4",
                       traits.name);
    return LT_OK;
}

// The matrix's format and shape, with no addresses yet.
static lt_scaled_matrix matrix_of(const lt_encoding *how) {
    return (lt_scaled_matrix){.format = how->format,
                              .swizzled = how->layout == LT_SCALES_SWIZZLED,
                              .rows = how->layout == LT_SCALES_IN_ROWS ? 1 : how->rows,
                              .columns = how->columns,
                              .outer = 1};
}

static int64_t matrix_bytes(const lt_scaled_matrix *matrix) {
    return matrix->rows * lt_scaled_row_bytes(matrix) + lt_scale_bytes(matrix) +
           (matrix->format == LT_NVFP4 ? (int64_t)sizeof(float) : 0);
}

int64_t lt_encoded_bytes(const lt_encoding *how) {
    if (how->rows == 0)
        return 0;
    if (lt_times(how->rows, how->columns) > MOST_ELEMENTS)
        return INT64_MAX;
    const lt_scaled_matrix matrix = matrix_of(how);
    return how->rows / matrix.rows * matrix_bytes(&matrix);
}

int64_t lt_encoded_row_bytes(lt_format format, int64_t columns) {
    const lt_encoding row = lt_encoding_of(format, LT_SCALES_IN_ROWS, 1, &columns);
    return lt_encoded_bytes(&row);
}

static lt_scaled_matrix locate(const lt_encoding *how, const void *data, int64_t row) {
    lt_scaled_matrix matrix = matrix_of(how);
    matrix.codes = (uint8_t *)data + row / matrix.rows * matrix_bytes(&matrix);
    matrix.scales = matrix.codes + matrix.rows * lt_scaled_row_bytes(&matrix);
    return matrix;
}

lt_scaled_matrix lt_encoded_matrix(const lt_encoding *how, const void *data, int64_t *row) {
    lt_scaled_matrix matrix = locate(how, data, *row);
    if (matrix.format == LT_NVFP4)
        memcpy(&matrix.outer, matrix.scales + lt_scale_bytes(&matrix), sizeof matrix.outer);
    *row %= matrix.rows;
    return matrix;
}

void lt_encode_tensor(const lt_encoding *how, const float *values, void *data) {
    for (int64_t row = 0; row < how->rows;) {
        lt_scaled_matrix matrix = locate(how, data, row);
        lt_quantise_matrix(&matrix, values + row * how->columns);
        if (matrix.format == LT_NVFP4)
            memcpy(matrix.scales + lt_scale_bytes(&matrix), &matrix.outer, sizeof matrix.outer);
        row += matrix.rows;
    }
}

void lt_decode_elements(const lt_encoding *how, const void *data, int64_t first, int64_t count,
                        float *values) {
    for (int64_t done = 0; done < count;) {
        int64_t row = (first + done) / how->columns, column = (first + done) % how->columns;
        const int64_t part = lt_min(count - done, how->columns - column);
        const lt_scaled_matrix matrix = lt_encoded_matrix(how, data, &row);
        lt_dequantise_part(&matrix, row, column, part, values + done);
        done += part;
    }
}

static bool is_usable_scale(float scale) {
    return scale >= 0 && scale < LT_SCALE_LIMIT;
}

static lt_code check_row(const lt_encoding *how, const void *data, int64_t row, lt_error *err) {
    const lt_format_traits traits = lt_traits_of(how->format);
    const int64_t first = row * how->columns;
    const lt_scaled_matrix matrix = lt_encoded_matrix(how, data, &row);
    if (!is_usable_scale(matrix.outer))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "its outer scale is %g; it must be 0 or more, and under 2^100",
                       matrix.outer);
    const int64_t width = traits.block_columns ? traits.block_columns : how->columns;
    for (int64_t column = 0; column < how->columns; column += width) {
        const float scale = lt_scale_at(&matrix, row, column);
        if (!is_usable_scale(scale))
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "the scale of its element %" PRId64
                           " is %g; it must be 0 or more, and under 2^100",
                           first + column, scale);
    }
    const uint8_t *codes = matrix.codes + row * lt_scaled_row_bytes(&matrix);
    for (int64_t column = 0; traits.element == LT_E4M3 && column < how->columns; column++)
        if ((codes[column] & 0x7f) == LT_E4M3_NAN)
            return lt_fail(err, LT_INVALID_ARGUMENT, "its element %" PRId64 " is NaN",
                           first + column);
    return LT_OK;
}

lt_code lt_encoded_check(const lt_encoding *how, const void *data, lt_error *err) {
    for (int64_t row = 0; row < how->rows; row++)
        LT_TRY(check_row(how, data, row, err));
    return LT_OK;
}
