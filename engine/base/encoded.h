// A scaled tensor as one run of bytes, which is how it travels and is stored. It is a matrix whose
// columns are its last axis. The bytes are the caller's and of any alignment; any thread may call.
//
//     lt_encoding how = lt_encoding_of(LT_MXFP8, LT_SCALES_IN_ROWS, rank, shape);
//     uint8_t *data = malloc(lt_encoded_bytes(&how));
//     lt_encode_tensor(&how, values, data);
//     lt_decode_elements(&how, data, 0, how.rows * how.columns, values);
#ifndef LT_BASE_ENCODED_H
#define LT_BASE_ENCODED_H

#include "base/scaled.h"
#include "base/status.h"

// A matrix is its codes, its scales, and for NVFP4 its outer scale, with nothing between.
typedef enum {
    LT_NO_SCALES,
    LT_SCALES_IN_ROWS, // each row is a matrix of its own, so rows can be cut and joined
    LT_SCALES_PLAIN,
    LT_SCALES_SWIZZLED,
} lt_scale_layout;

typedef struct {
    lt_format format;
    lt_scale_layout layout;
    int64_t rows, columns; // no rows if it has no elements, and then it has no bytes
} lt_encoding;

// No axis may be negative. A scalar is one column.
lt_encoding lt_encoding_of(lt_format format, lt_scale_layout layout, size_t rank,
                           const int64_t *shape);
// Whether the format can have the layout. The functions below take that for granted.
lt_code lt_encoding_check(const lt_encoding *how, lt_error *err);

// The tensor's size, or INT64_MAX for a shape that no memory could hold.
int64_t lt_encoded_bytes(const lt_encoding *how);
// The size of one row under LT_SCALES_IN_ROWS.
int64_t lt_encoded_row_bytes(lt_format format, int64_t columns);
// The matrix that holds `*row`, which becomes its row in that matrix. It points into `data`.
lt_scaled_matrix lt_encoded_matrix(const lt_encoding *how, const void *data, int64_t *row);

void lt_encode_tensor(const lt_encoding *how, const float *values, void *data);
// Decodes `count` elements, from the row-major index `first` on.
void lt_decode_elements(const lt_encoding *how, const void *data, int64_t first, int64_t count,
                        float *values);

// Refuses an element that is NaN, and a scale that is negative or not under LT_SCALE_LIMIT.
lt_code lt_encoded_check(const lt_encoding *how, const void *data, lt_error *err);

#endif
