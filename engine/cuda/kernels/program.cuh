// Runs an lt_program on one element. Maps, gates, epilogues and edits all come through here, and
// the build forbids fusing a multiply with an add, so they give the same bits.
#ifndef LT_CUDA_KERNELS_PROGRAM_CUH
#define LT_CUDA_KERNELS_PROGRAM_CUH

#include "cuda/kernels/block.cuh"

enum { PROGRAM_REGISTERS = (int)LT_PROGRAM_INPUTS + (int)LT_PROGRAM_INSTRUCTIONS };

DEVICE bool has_other_sign(float rest, float divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0);
}

DEVICE float remainder_of(float a, float b) {
    const float rest = fmodf(a, b);
    return has_other_sign(rest, b) ? rest + b : rest;
}

DEVICE float floor_divide(float a, float b) {
    const float rest = fmodf(a, b), quotient = (a - rest) / b - (float)has_other_sign(rest, b);
    if (b == 0 || quotient == 0)
        return b == 0 ? a / b : copysignf(0.0F, a / b);
    return floorf(quotient) + (float)(quotient - floorf(quotient) > 0.5F);
}

DEVICE int as_integer(float a) {
    return fabsf(a) < 2147483648.0F ? (int)a : 0;
}

DEVICE unsigned stir(unsigned state, float argument) {
    state += __float_as_uint(argument) + LT_UNIFORM_STEP;
    state = (state ^ state >> 16) * LT_UNIFORM_FIRST_FACTOR;
    state = (state ^ state >> 13) * LT_UNIFORM_SECOND_FACTOR;
    return state ^ state >> 16;
}

DEVICE float uniform_of(float a, float b, float c) {
    if (is_nan(a) || is_nan(b) || is_nan(c))
        return NAN;
    return ((float)(stir(stir(stir(0, a), b), c) >> 9) + 0.5F) * (1.0F / (1 << 23));
}

DEVICE float apply(int function, float a, float b, float c) {
    switch ((lt_function)function) {
    case LT_FN_IDENTITY:
        return a;
    case LT_FN_NEGATE:
        return -a;
    case LT_FN_ABS:
        return fabsf(a);
    case LT_FN_SQRT:
        return sqrtf(a);
    case LT_FN_EXP:
        return expf(a);
    case LT_FN_LOG:
        return logf(a);
    case LT_FN_LOG1P:
        return log1pf(a);
    case LT_FN_SIN:
    case LT_FN_COS: {
        float sine, cosine;
        sincosf(a, &sine, &cosine);
        return function == LT_FN_SIN ? sine : cosine;
    }
    case LT_FN_FLOOR:
        return floorf(a);
    case LT_FN_ROUND:
        return rintf(a);
    case LT_FN_TANH:
        return tanhf(a);
    case LT_FN_SIGMOID:
        return 1.0F / (1.0F + expf(-a));
    case LT_FN_RELU:
        return a < 0 ? 0.0F : a;
    case LT_FN_SILU:
        return a / (1.0F + expf(-a));
    case LT_FN_HARDSWISH:
        return a * fminf(fmaxf(a + 3.0F, 0.0F), 6.0F) / 6.0F;
    case LT_FN_GELU:
        return 0.5F * a * erfcf(-a * 0.70710678118654752F);
    case LT_FN_GELU_TANH:
        return 0.5F * a * (1.0F + tanhf(0.79788456080286536F * (a + 0.044715F * (a * a * a))));
    case LT_FN_ADD:
        return a + b;
    case LT_FN_SUBTRACT:
        return a - b;
    case LT_FN_MULTIPLY:
        return a * b;
    case LT_FN_DIVIDE:
        return a / b;
    case LT_FN_FLOOR_DIVIDE:
        return floor_divide(a, b);
    case LT_FN_REMAINDER:
        return remainder_of(a, b);
    case LT_FN_POWER: // powf may miss by a few bits, even where the answer is exact.
        return b == 2.0F ? a * a : (float)pow((double)a, (double)b);
    case LT_FN_MAXIMUM:
        return fold(LT_MAX, a, b);
    case LT_FN_MINIMUM:
        return fold(LT_MIN, a, b);
    case LT_FN_LESS:
        return (float)(a < b);
    case LT_FN_LESS_EQUAL:
        return (float)(a <= b);
    case LT_FN_GREATER:
        return (float)(a > b);
    case LT_FN_GREATER_EQUAL:
        return (float)(a >= b);
    case LT_FN_EQUAL:
        return (float)(a == b);
    case LT_FN_NOT_EQUAL:
        return (float)(a != b);
    case LT_FN_BITWISE_AND:
        return (float)(as_integer(a) & as_integer(b));
    case LT_FN_BITWISE_OR:
        return (float)(as_integer(a) | as_integer(b));
    case LT_FN_UNIFORM:
        return uniform_of(a, b, c);
    case LT_FN_MULTIPLY_ADD:
        return a * b + c;
    case LT_FN_WHERE:
        return a != 0 ? b : c;
    case LT_FUNCTION_COUNT: // With no default, the compiler names a function that is missing.
        break;
    }
    return NAN;
}

// The caller has put the inputs in the first registers, and something in register 0 at least.
DEVICE void run_program(const lt_program &program, float (&registers)[PROGRAM_REGISTERS]) {
#pragma unroll 1
    for (int i = 0; i < program.length; i++) {
        const lt_instruction &step = program.code[i];
        registers[LT_PROGRAM_INPUTS + i] =
            step.function == LT_FN_CONSTANT
                ? step.constant
                : apply(step.function, registers[step.arguments[0]], registers[step.arguments[1]],
                        registers[step.arguments[2]]);
    }
}

#endif
