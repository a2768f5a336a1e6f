// The emulator's stand-in for CUDA's float16.
#ifndef LT_EMULATOR_CUDA_FP16_H
#define LT_EMULATOR_CUDA_FP16_H

#include "base/dtype.h"

struct __half {
    uint16_t bits;
};

inline float __half2float(__half value) {
    return lt_f16_to_float(value.bits);
}

inline __half __float2half_rn(float value) {
    return {lt_float_to_f16(value)};
}

#endif
