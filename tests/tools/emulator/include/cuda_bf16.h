// The emulator's stand-in for CUDA's bfloat16.
#ifndef LT_EMULATOR_CUDA_BF16_H
#define LT_EMULATOR_CUDA_BF16_H

#include "base/dtype.h"

struct __nv_bfloat16 {
    uint16_t bits;
};

inline float __bfloat162float(__nv_bfloat16 value) {
    return lt_bf16_to_float(value.bits);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    return {lt_float_to_bf16(value)};
}

#endif
