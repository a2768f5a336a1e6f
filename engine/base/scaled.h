// A matrix in one of narrow.h's formats, in host memory that the caller owns. Blocks at its right
// and lower edges may be ragged. Nothing needs to be aligned, and any thread may call.
//
//     lt_scaled_matrix m = {.format = LT_NVFP4, .rows = rows, .columns = columns, .outer = 1};
//     m.codes = malloc(rows * lt_scaled_row_bytes(&m)), m.scales = malloc(lt_scale_bytes(&m));
//     lt_quantise_matrix(&m, values);
//     lt_dequantise_row(&m, 3, row);
#ifndef LT_BASE_SCALED_H
#define LT_BASE_SCALED_H

#include "base/narrow.h"

// The bound on a matrix's scales. Kernels read a code as a smaller number than it is, and raise its
// scale by 2^8 to match, which must not overflow.
#define LT_SCALE_LIMIT 0x1p100F

typedef struct {
    lt_format format;
    bool swizzled; // the scales are in Swizzle32x4x4, and else row-major
    int64_t rows, columns;
    uint8_t *codes;
    uint8_t *scales; // a byte each, or for FP8 a float
    float outer;     // of NVFP4
} lt_scaled_matrix;

// LT_UNSCALED for a name that no format has.
lt_format lt_format_named(const char *name);

// These read the format, the layout and the shape.
int64_t lt_scaled_row_bytes(const lt_scaled_matrix *matrix);
int64_t lt_scale_rows(const lt_scaled_matrix *matrix);
int64_t lt_scale_columns(const lt_scaled_matrix *matrix);
int64_t lt_scale_bytes(const lt_scaled_matrix *matrix);

// The largest finite magnitude, or 0.
float lt_largest_of(const float *values, int64_t count);

// Writes the codes, the scales and `outer` for row-major values.
void lt_quantise_matrix(lt_scaled_matrix *matrix, const float *values);
// Writes one row's codes and scales in MXFP8, MXFP4, NVFP4 or FP8 by rows. For NVFP4, set `outer`
// first, from lt_float_scale. Threads may write different rows at once.
void lt_quantise_row(const lt_scaled_matrix *matrix, int64_t row, const float *values);

// Where the scale of the element at (row, column) is.
uint8_t *lt_stored_scale(const lt_scaled_matrix *matrix, int64_t row, int64_t column);
// What multiplies the element at (row, column), the outer scale included.
float lt_scale_at(const lt_scaled_matrix *matrix, int64_t row, int64_t column);
void lt_dequantise_row(const lt_scaled_matrix *matrix, int64_t row, float *values);
void lt_dequantise_part(const lt_scaled_matrix *matrix, int64_t row, int64_t column, int64_t count,
                        float *values);

#endif
