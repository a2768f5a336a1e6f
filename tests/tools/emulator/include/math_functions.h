// CUDA's mathematical functions are less exact than libm's. These miss by as many units in the last
// place as its programming guide allows, so a tolerance that only libm meets fails here first.
#ifndef LT_EMULATOR_MATH_FUNCTIONS_H
#define LT_EMULATOR_MATH_FUNCTIONS_H

#include "base/dtype.h"
#include "base/util.h"

#include <math.h>

namespace emulator {

// The same argument always misses alike. Whole numbers, as exp(0) is, stay exact.
inline float inexact(float argument, float result, int units) {
    if (!isnormal(result) || result == truncf(result))
        return result;
    int miss = (int)(lt_mix(lt_float_bits(argument)) % 3) - 1;
    return lt_bits_float(lt_float_bits(result) + (uint32_t)(miss * units));
}

inline float card_expf(float x) {
    return inexact(x, expf(x), 2);
}

inline float card_exp2f(float x) {
    return inexact(x, exp2f(x), 2);
}

inline float card_logf(float x) {
    return inexact(x, logf(x), 1);
}

inline float card_log1pf(float x) {
    return inexact(x, log1pf(x), 1);
}

inline float card_tanhf(float x) {
    return inexact(x, tanhf(x), 2);
}

inline float card_erfcf(float x) {
    return inexact(x, erfcf(x), 4);
}

inline void card_sincosf(float x, float *sine, float *cosine) {
    *sine = inexact(x, sinf(x), 2);
    *cosine = inexact(-x, cosf(x), 2);
}

} // namespace emulator

#define expf emulator::card_expf
#define exp2f emulator::card_exp2f
#define logf emulator::card_logf
#define log1pf emulator::card_log1pf
#define tanhf emulator::card_tanhf
#define erfcf emulator::card_erfcf
#define sincosf emulator::card_sincosf

#endif
