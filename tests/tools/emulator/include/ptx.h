// Models of the PTX instructions that kernels/tensor_cores.cuh wraps, with operands in PTX's order.
#ifndef LT_EMULATOR_PTX_H
#define LT_EMULATOR_PTX_H

#include "cuda_runtime.h"

namespace emulator {

// mma.sync.m16n8k16, into float32. The sums are cut short, where a float32 addition would round.
void mma_f16(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1);
void mma_bf16(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1);

// ldmatrix.x4. A lane reads its row before it waits for the warp, so a missing __syncwarp shows.
void ldmatrix(uint32_t (&to)[4], const void *row, bool transposed);

// The 16 bytes at `to` are NaN from the start of a copy until the wait that covers it.
void cp_async(void *to, const void *from, int bytes);
void cp_async_commit_group();
void cp_async_wait_group(int pending);

inline void cvt_f16x2(uint32_t &to, float high, float low) {
    to = (uint32_t)lt_float_to_f16(high) << 16 | lt_float_to_f16(low);
}

inline void cvt_bf16x2(uint32_t &to, float high, float low) {
    to = (uint32_t)lt_float_to_bf16(high) << 16 | lt_float_to_bf16(low);
}

} // namespace emulator

#endif
