// PTX's mma.sync, ldmatrix and cp.async, which the emulator models. Unlike wmma's, their layouts
// are published, so a kernel can work on a matrix while it is in registers.
//
// A register holds two 16-bit elements, the first in its low half. With `row` = lane / 4 and
// `pair` = lane % 4 * 2, a lane holds:
//
//   left  [16, 16]  register i: row + i % 2 * 8, columns pair + i / 2 * 8 and the next
//   right [16, 8]   register i: column `row`, rows pair + i * 8 and the next
//   sums  [16, 8]   element i:  row + i / 2 * 8, column pair + i % 2
#ifndef LT_CUDA_KERNELS_TENSOR_CORES_CUH
#define LT_CUDA_KERNELS_TENSOR_CORES_CUH

#include "cuda/kernels/elements.cuh"

#include <type_traits>

#ifdef __CUDACC__
#define LT_PTX(model, ...) asm volatile(__VA_ARGS__)
#define LT_SHARED_ADDRESS(pointer) "r"((uint32_t)__cvta_generic_to_shared(pointer))
#else
#include <ptx.h>
#define LT_PTX(model, ...) emulator::model
#endif

#define LT_MMA(type)                                                         \
    LT_PTX(mma_##type(sums, left, right0, right1),                           \
           "mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "  \
           "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
           : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
           : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))

// sums += left x right, where T is __half or __nv_bfloat16. Every lane calls it.
template <typename T>
DEVICE void mma(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1) {
    if constexpr (std::is_same_v<T, __half>)
        LT_MMA(f16);
    else
        LT_MMA(bf16);
}

#define LT_LDMATRIX(transposed, suffix)                                                 \
    LT_PTX(ldmatrix(to, row, transposed),                                               \
           "ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
           : LT_SHARED_ADDRESS(row)                                                     \
           : "memory")

// Four 8 x 8 matrices from shared memory. Every lane calls it, and names the 16 aligned bytes of
// row lane % 8 of matrix lane / 8. It gets matrix i's [lane / 4][pair and the next] in to[i].
DEVICE void ldmatrix(uint32_t (&to)[4], const void *row) {
    LT_LDMATRIX(false, "");
}

// The same, but a lane gets [pair and the next][lane / 4].
DEVICE void ldmatrix_transposed(uint32_t (&to)[4], const void *row) {
    LT_LDMATRIX(true, ".trans");
}

// Starts to fill 16 bytes of shared memory: `bytes` from global memory, and then zeros. Both
// addresses are aligned to 16.
DEVICE void copy_async(void *to, const void *from, int bytes = 16) {
    LT_PTX(cp_async(to, from, bytes),
           "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::LT_SHARED_ADDRESS(to),
           "l"(__cvta_generic_to_global(from)), "r"(bytes)
           : "memory");
}

// Makes a group, which may be empty, of the copies that this thread has started since the last.
DEVICE void commit_copies() {
    LT_PTX(cp_async_commit_group(), "cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest PENDING groups. Other threads need a barrier after it.
template <int PENDING> DEVICE void wait_for_copies() {
    LT_PTX(cp_async_wait_group(PENDING), "cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Two values as one register of T, each rounded to nearest even.
template <typename T> DEVICE uint32_t pack_pair(float first, float second) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, __half>)
        LT_PTX(cvt_f16x2(pair, second, first), "cvt.rn.f16x2.f32 %0, %1, %2;"
               : "=r"(pair)
               : "f"(second), "f"(first));
    else
        LT_PTX(cvt_bf16x2(pair, second, first), "cvt.rn.bf16x2.f32 %0, %1, %2;"
               : "=r"(pair)
               : "f"(second), "f"(first));
    return pair;
}

#endif
