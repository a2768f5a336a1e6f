// Functions, programs and the gate.
#include "check/trial.h"

// Arithmetic is exact. The rest may be a few units in the last place off, and flush what is near
// the subnormals. Both GELUs, like PyTorch's, lose their relative accuracy in the negative tail,
// and a power's error grows with its logarithm.
static lt_tolerance tolerance_of(lt_function function) {
    switch (function) {
    case LT_FN_EXP:
    case LT_FN_LOG:
    case LT_FN_LOG1P:
    case LT_FN_SIN:
    case LT_FN_COS:
    case LT_FN_TANH:
    case LT_FN_SIGMOID:
    case LT_FN_SILU:
        return (lt_tolerance){1e-35, 2e-6};
    case LT_FN_HARDSWISH:
    case LT_FN_GELU:
    case LT_FN_GELU_TANH:
        return (lt_tolerance){1e-6, 2e-6};
    case LT_FN_POWER:
        return (lt_tolerance){1e-35, 1e-5};
    default:
        return LT_EXACT;
    }
}

static void apply_each(lt_trial *trial, const lt_tensor *arguments, int rank,
                       const int64_t *shape) {
    trial->allows_nan = true;
    for (lt_function function = 0; function < LT_FUNCTION_COUNT; function++) {
        lt_tensor out = lt_trial_blank(trial, LT_F32, LT_DENSE, rank, shape);
        lt_apply(&trial->ctx, function, arguments, out);
        lt_trial_expect(trial, lt_function_name(function), out, tolerance_of(function));
    }
}

typedef struct {
    int64_t count;
    double scale;
} functions_setup;

static void functions(lt_trial *trial, const void *setup) {
    const functions_setup *s = setup;
    lt_tensor arguments[3];
    for (int i = 0; i < 3; i++)
        arguments[i] = lt_trial_tensor(trial, lt_trial_noise(trial, s->count, s->scale, LT_F32),
                                       LT_F32, LT_DENSE, 1, &s->count);
    apply_each(trial, arguments, 1, &s->count);
}

static void special_values(lt_trial *trial, const void *setup) {
    (void)setup;
    static const double values[] = {0,     -0.0,  1,     -1,       0.5,       -2.5, 2,    3,
                                    -3,    1e-40, 1e-20, 88.5,     -87,       100,  -110, 1e10,
                                    -1e10, 1e30,  -1e30, INFINITY, -INFINITY, NAN};
    const int64_t n = LT_COUNT(values);
    lt_tensor row = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 1, &n);
    lt_tensor arguments[] = {row, lt_unsqueeze(row, 1), lt_slice(row, 0, n - 1, n, -1)};
    apply_each(trial, arguments, LT_SHAPE(n, n));
}

// As long as a program can be, with every input, and an output that is one of them. Its values
// stay near 1, so its errors only add.
static lt_program longest_program(void) {
    static const lt_function cycle[] = {LT_FN_MULTIPLY_ADD, LT_FN_TANH,    LT_FN_SUBTRACT,
                                        LT_FN_GELU,         LT_FN_MAXIMUM, LT_FN_SILU};
    lt_program program = {.inputs = LT_PROGRAM_INPUTS, .outputs = LT_PROGRAM_OUTPUTS};
    int last = lt_program_constant(&program, 0.75F);
    for (int i = 0; program.length < LT_PROGRAM_INSTRUCTIONS; i++) {
        lt_function function = cycle[i % LT_COUNT(cycle)];
        int count = lt_function_arguments(function);
        last = lt_program_apply(&program, function, last, count > 1 ? i / 2 % LT_PROGRAM_INPUTS : 0,
                                count > 2 ? 5 : 0);
    }
    memcpy(program.results, (uint8_t[]){(uint8_t)last, 0, (uint8_t)(last - 9), 7}, 4);
    return program;
}

static void run_unfused(lt_trial *trial, const lt_program *program, lt_tensor *registers) {
    for (int i = 0; i < program->length; i++) {
        const lt_instruction *step = &program->code[i];
        const uint8_t *from = step->arguments;
        lt_tensor arguments[] = {registers[from[0]], registers[from[1]], registers[from[2]]};
        registers[LT_PROGRAM_INPUTS + i] =
            step->function == LT_FN_CONSTANT
                ? lt_full(&trial->ctx, step->constant, registers[0].rank, registers[0].shape)
                : lt_apply(&trial->ctx, step->function, arguments, LT_NO_TENSOR);
    }
}

typedef struct {
    lt_layout layout;
    int rank;
    int64_t shape[LT_MAX_RANK];
    bool broadcast, in_place;
} fused_setup;

static void fused(lt_trial *trial, const void *setup) {
    const fused_setup *s = setup;
    lt_program program = longest_program();
    lt_tensor registers[LT_PROGRAM_INPUTS + LT_PROGRAM_INSTRUCTIONS], outputs[LT_PROGRAM_OUTPUTS];
    for (int i = 0; i < LT_PROGRAM_INPUTS; i++) {
        registers[i] =
            lt_trial_random(trial, LT_F32, i % 2 ? LT_DENSE : s->layout, s->rank, s->shape);
        for (int axis = 0; s->broadcast && axis < s->rank; axis++)
            if ((i + 2) >> axis & 1 && i > 0)
                registers[i].strides[axis] = 0;
    }
    run_unfused(trial, &program, registers);
    lt_tensor inputs[LT_PROGRAM_INPUTS];
    memcpy(inputs, registers, sizeof inputs);
    registers[0] = lt_clone(&trial->ctx, registers[0], LT_F32);
    for (int i = 0; i < LT_PROGRAM_OUTPUTS; i++)
        outputs[i] = s->in_place ? inputs[i]
                                 : lt_trial_blank(trial, LT_F32, i == 2 ? LT_DENSE : s->layout,
                                                  s->rank, s->shape);
    lt_run_program(&trial->ctx, &program, inputs, outputs);
    for (int i = 0; i < LT_PROGRAM_OUTPUTS; i++) {
        lt_trial_expect(trial, "an output", outputs[i], (lt_tolerance){1e-5, 1e-5});
        lt_trial_same(trial, "the fused output", outputs[i], registers[program.results[i]]);
    }
}

typedef struct {
    lt_layout layout;
    int64_t rows, n;
    int onto; // 1: the output is the gate; 2: it is up
} gated_setup;

static void gated(lt_trial *trial, const void *setup) {
    static const lt_function activations[] = {LT_FN_SILU, LT_FN_GELU, LT_FN_GELU_TANH, LT_FN_RELU,
                                              LT_FN_SIGMOID};
    const gated_setup *s = setup;
    for (int i = 0; i < LT_COUNT(activations); i++) {
        lt_tensor both =
            lt_trial_tensor(trial, lt_trial_noise(trial, 2 * s->rows * s->n, 4, LT_F32), LT_F32,
                            s->layout, LT_SHAPE(s->rows, 2 * s->n));
        lt_tensor gate = lt_slice(both, 1, 0, s->n, 1), up = lt_slice(both, 1, s->n, s->n, 1);
        lt_tensor unfused =
            lt_binary(&trial->ctx, LT_FN_MULTIPLY, lt_unary(&trial->ctx, activations[i], gate), up);
        lt_tensor out = s->onto == 1   ? gate
                        : s->onto == 2 ? up
                                       : lt_trial_blank(trial, LT_F32, s->layout, 2, gate.shape);
        lt_gate(&trial->ctx, activations[i], gate, up, out);
        lt_trial_expect(trial, lt_function_name(activations[i]), out, (lt_tolerance){4e-6, 2e-6});
        lt_trial_same(trial, "the fused gate", out, unfused);
    }
}

const lt_op_case lt_elementwise_cases[] = {
    LT_QUICK_CASE("map/functions", functions, 131, 6),
    LT_CASE("map/functions near zero", functions, 67, 1e-3),
    LT_CASE("map/functions far out", functions, 259, 90),
    {"map/special values", false, special_values},
    LT_QUICK_CASE("map/program", fused, LT_DENSE, 2, {3, 45}),
    LT_CASE("map/scalar", fused, LT_DENSE, 0),
    LT_CASE("map/broadcast", fused, LT_PADDED, 3, {3, 4, 19}, .broadcast = true),
    LT_CASE("map/transposed", fused, LT_TRANSPOSED, 2, {18, 21}),
    LT_CASE("map/six axes", fused, LT_STEPPED, 6, {2, 3, 1, 2, 3, 2}, .broadcast = true),
    LT_CASE("map/in place", fused, LT_SPACED, 2, {5, 70}, .in_place = true),
    LT_CASE("map/long", fused, LT_DENSE, 1, {9001}),
    LT_QUICK_CASE("gate/aligned", gated, LT_DENSE, 3, 64),
    LT_CASE("gate/ragged", gated, LT_PADDED, 5, 301),
    LT_CASE("gate/onto the gate", gated, LT_DENSE, 2, 37, 1),
    LT_CASE("gate/onto up", gated, LT_SPACED, 1, 48, 2),
    {0},
};
