// Many matrix products in one launch, by CUTLASS's grouped kernel. Their sizes and addresses are on
// the device, so a kernel can write them and a graph can replay the launch. This is all that we use
// of CUTLASS, and the emulator implements it as it does cuBLAS.
//
// An element's sum runs along k in one order, whatever m, n, the tiles and the other products.
#ifndef LT_CUDA_CUTLASS_PRODUCTS_H
#define LT_CUDA_CUTLASS_PRODUCTS_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/dtype.h"

// A 16-bit operand's address and leading dimension are multiples of this many elements, and so is
// k. Where b's rows are contiguous, each is read up to the next such multiple.
enum { LT_CUTLASS_ALIGNMENT = 8 };

typedef struct {
    int32_t m, n, k; // m or n may be 0, for no product; k may not
} lt_cutlass_size;

// c [m, n] = a [m, k] b [k, n]. a and c are row-major, and c is float32.
typedef struct {
    lt_dtype dtype;      // of a and b
    bool b_column_major; // as a weight's transpose is
    bool adds;           // onto what c holds, with the bits of a separate addition
    bool few_rows;       // a hint: most products would leave a large tile nearly empty
    int count;
    // Each of these is an array of `count` on the device.
    lt_cutlass_size *sizes;
    void **a, **b, **c;
    int64_t *a_leading, *b_leading, *c_leading;
} lt_cutlass_products;

// Queues one kernel. It takes no memory and does not wait.
cudaError_t lt_cutlass_multiply(const lt_cutlass_products *products, int multiprocessors,
                                cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
