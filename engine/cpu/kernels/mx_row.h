// One row times a matrix in an MX format, as in decoding, where widening is most of the work.
//
// The scales are powers of two, so a sum can be kept in units of the current block's scale, and no
// code need be multiplied by one. That changes no rounding unless something overflows or
// underflows, which the limits in mx_row.c rule out. Outside them these decline.
#ifndef LT_CPU_KERNELS_MX_ROW_H
#define LT_CPU_KERNELS_MX_ROW_H

#include "cpu/kernels/scaled.h"

// Copies the row to `to` as multiply_mx_row needs it, if it and b qualify.
bool ready_mx_row(float *to, const float *row, const slab *b) PER_SET(ready_mx_row);

// Computes a wide tile of one row, from the copy `readied`. Returns false if it has done nothing.
bool multiply_mx_row(const scaled_tile *work, const float *readied) PER_SET(multiply_mx_row);

#endif
