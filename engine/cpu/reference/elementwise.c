#include "cpu/reference/reference.h"

// The remainder has the divisor's sign.
static double remainder_of(double a, double b) {
    const double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// It agrees with the remainder, as floor(a / b) may not. Each step rounds as PyTorch's does.
static float floor_divide(float a, float b) {
    const float rest = fmodf(a, b);
    const float quotient = (a - rest) / b - (float)(rest != 0 && (rest < 0) != (b < 0));
    if (b == 0 || quotient == 0)
        return b == 0 ? a / b : copysignf(0, a / b);
    return floorf(quotient) + (float)(quotient - floorf(quotient) > 0.5F);
}

static int32_t as_integer(double a) {
    return fabs(a) < 0x1p31 ? (int32_t)a : 0;
}

static double uniform(const double arguments[3]) {
    uint32_t state = 0;
    for (int i = 0; i < 3; i++) {
        if (isnan(arguments[i]))
            return NAN;
        state += lt_float_bits((float)arguments[i]) + LT_UNIFORM_STEP;
        state = (state ^ state >> 16) * LT_UNIFORM_FIRST_FACTOR;
        state = (state ^ state >> 13) * LT_UNIFORM_SECOND_FACTOR;
        state ^= state >> 16;
    }
    return ((state >> 9) + 0.5) * 0x1p-23;
}

static double exactly(lt_function function, double a, double b, double c) {
    switch (function) {
    case LT_FN_IDENTITY:
    case LT_FN_CONSTANT:
        break;
    case LT_FN_NEGATE:
        return -a;
    case LT_FN_ABS:
        return fabs(a);
    case LT_FN_SQRT:
        return sqrt(a);
    case LT_FN_EXP:
        return exp(a);
    case LT_FN_LOG:
        return log(a);
    case LT_FN_LOG1P:
        return log1p(a);
    case LT_FN_SIN:
        return sin(a);
    case LT_FN_COS:
        return cos(a);
    case LT_FN_FLOOR:
        return floor(a);
    case LT_FN_ROUND:
        return rint(a);
    case LT_FN_TANH:
        return tanh(a);
    case LT_FN_SIGMOID:
        return 1 / (1 + exp(-a));
    case LT_FN_RELU:
        return a < 0 ? 0 : a;
    case LT_FN_SILU:
        return a / (1 + exp(-a));
    case LT_FN_HARDSWISH:
        return a * fmin(fmax(a + 3, 0), 6) / 6;
    case LT_FN_GELU:
        return a / 2 * erfc(-a * M_SQRT1_2);
    case LT_FN_GELU_TANH:
        return a / 2 * (1 + tanh(sqrt(M_2_PI) * (a + 0.044715 * a * a * a)));
    case LT_FN_ADD:
        return a + b;
    case LT_FN_SUBTRACT:
        return a - b;
    case LT_FN_MULTIPLY:
        return a * b;
    case LT_FN_DIVIDE:
        return a / b;
    case LT_FN_FLOOR_DIVIDE:
        return floor_divide((float)a, (float)b);
    case LT_FN_REMAINDER:
        return remainder_of(a, b);
    case LT_FN_POWER:
        return pow(a, b);
    case LT_FN_MAXIMUM:
        return lt_reference_combine(LT_MAX, a, b);
    case LT_FN_MINIMUM:
        return lt_reference_combine(LT_MIN, a, b);
    case LT_FN_LESS:
        return a < b;
    case LT_FN_LESS_EQUAL:
        return a <= b;
    case LT_FN_GREATER:
        return a > b;
    case LT_FN_GREATER_EQUAL:
        return a >= b;
    case LT_FN_EQUAL:
        return a == b;
    case LT_FN_NOT_EQUAL:
        return a != b;
    case LT_FN_BITWISE_AND:
        return as_integer(a) & as_integer(b);
    case LT_FN_BITWISE_OR:
        return as_integer(a) | as_integer(b);
    case LT_FN_UNIFORM:
        return uniform((double[]){a, b, c});
    case LT_FN_MULTIPLY_ADD:
        return (float)(a * b) + c;
    case LT_FN_WHERE:
        return a != 0 ? b : c;
    }
    return a;
}

float lt_reference_function(lt_function function, float a, float b, float c) {
    return (float)exactly(function, a, b, c);
}

void lt_reference_program(const lt_program *program, const float *inputs, float *outputs) {
    float registers[LT_PROGRAM_INPUTS + LT_PROGRAM_INSTRUCTIONS] = {0};
    memcpy(registers, inputs, program->inputs * sizeof *inputs);
    for (int i = 0; i < program->length; i++) {
        const lt_instruction *step = &program->code[i];
        const uint8_t *from = step->arguments;
        registers[LT_PROGRAM_INPUTS + i] =
            step->function == LT_FN_CONSTANT
                ? step->constant
                : lt_reference_function(step->function, registers[from[0]], registers[from[1]],
                                        registers[from[2]]);
    }
    for (int i = 0; i < program->outputs; i++)
        outputs[i] = registers[program->results[i]];
}

LT_REFERENCE_KERNEL(MAP) {
    const lt_program *program = call->attributes;
    float inputs[LT_PROGRAM_INPUTS], outputs[LT_PROGRAM_OUTPUTS];
    for (int64_t i = 0, count = lt_elements(&call->outputs[0]); i < count; i++) {
        for (int j = 0; j < program->inputs; j++)
            inputs[j] = (float)lt_reference_get(&call->inputs[j], i);
        lt_reference_program(program, inputs, outputs);
        for (int j = 0; j < program->outputs; j++)
            lt_reference_set(&call->outputs[j], i, outputs[j]);
    }
    return LT_OK;
}

LT_REFERENCE_KERNEL(GATE) {
    lt_function activation = ((const lt_gate_attributes *)call->attributes)->activation;
    const lt_tensor *out = &call->outputs[0];
    for (int64_t i = 0, count = lt_elements(out); i < count; i++) {
        float gate = (float)lt_reference_get(&call->inputs[0], i);
        double up = lt_reference_get(&call->inputs[1], i);
        lt_reference_set(out, i, lt_reference_function(activation, gate, 0, 0) * up);
    }
    return LT_OK;
}
