#include "properties.h"

#include <float.h>

static const float SPECIAL[] = {0,    -0.0F,  INFINITY, -INFINITY, NAN,     1,      -1,
                                2,    0.5F,   -3,       3,         88.72F,  88.73F, -103.9F,
                                -104, 0.625F, FLT_MAX,  -FLT_MAX,  FLT_MIN, 1e-45F};

// Every pair of special values, then any bits, then the range that activations are in.
static lt_tensor arguments_for(trial *t, int argument, int64_t count) {
    lt_tensor tensor = noise(t, 16, LT_SHAPE(count));
    float *data = lt_data(&tensor);
    int special = LT_COUNT(SPECIAL);
    for (int64_t i = 0; i < count / 2; i++)
        data[i] = i < special * special ? SPECIAL[(argument == 1 ? i / special : i) % special]
                                        : lt_bits_float((uint32_t)pick(t, 0, UINT32_MAX));
    return tensor;
}

// In units of the last place.
static double allowed_error(const trial *t, lt_function function, float x) {
    switch (function) {
    case LT_FN_EXP:
    case LT_FN_LOG:
    case LT_FN_LOG1P:
    case LT_FN_SIN:
    case LT_FN_COS:
    case LT_FN_TANH:
    case LT_FN_POWER:
        return 2;
    case LT_FN_SIGMOID:
    case LT_FN_SILU:
    case LT_FN_HARDSWISH:
        return 4;
    case LT_FN_GELU: // only a fused multiply-add recovers what squaring x rounds off
        return t->fused || x > 0 ? 8 : 8 + 0.5 * x * x;
    case LT_FN_GELU_TANH: // the left tail magnifies the rounding of the cubic, as it does in
                          // PyTorch
        return x > 0 ? 4 : 4 - x * (5 + 0.3 * x * x);
    default:
        return 0;
    }
}

// Where PyTorch's own formula has lost every digit, or overflows.
static bool is_beyond_pytorch(lt_function function, float x, float want, float have) {
    if (function == LT_FN_SIGMOID || function == LT_FN_SILU)
        return x < -87 && fabsf(have - want) < 1e-35F;
    if (function == LT_FN_GELU || function == LT_FN_GELU_TANH)
        return x < -6 && fabsf(have - want) < (function == LT_FN_GELU ? 1e-37F : 1e-13F);
    return function == LT_FN_HARDSWISH && x > FLT_MAX / 6;
}

void functions_are_accurate(trial *t) {
    lt_function function = t->round % LT_FUNCTION_COUNT;
    int64_t count = lt_function_arguments(function) == 1 ? 20000 : 2000;
    lt_tensor arguments[3];
    for (int i = 0; i < lt_function_arguments(function); i++)
        arguments[i] = arguments_for(t, i, count);
    lt_tensor got = lt_apply(t->ctx, function, arguments, LT_NO_TENSOR);
    lt_tensor expected = lt_apply(t->reference, function, arguments, LT_NO_TENSOR);
    if (allowed_error(t, function, 1) == 0 && function != LT_FN_MAXIMUM &&
        function != LT_FN_MINIMUM)
        expect_same_bits(t, lt_function_name(function), got, expected);
    for (int64_t i = 0; i < count && !lt_failed(t->ctx); i++) {
        float x = ((float *)lt_data(arguments))[i];
        float have = ((float *)lt_data(&got))[i], want = ((float *)lt_data(&expected))[i];
        double unit = fabsf(want) - nextafterf(fabsf(want), -1);
        if (have != want && !(isnan(have) && isnan(want)) &&
            !(isfinite(want) && fabsf(have - want) <= allowed_error(t, function, x) * unit) &&
            !is_beyond_pytorch(function, x, want, have))
            lt_context_fail(t->ctx, LT_INTERNAL, "%s of %.9g is %.9g, not %.9g",
                            lt_function_name(function), x, have, want);
    }
}

// The function as an edit of a copy of its first argument.
static lt_tensor as_edit(trial *t, lt_function function, const lt_tensor *arguments) {
    lt_program program = {.inputs = 3, .outputs = 1};
    int count = lt_function_arguments(function);
    program.results[0] =
        (uint8_t)lt_program_apply(&program, function, 0, count > 1, (count > 2) * 2);
    int32_t rows = 9, width = (int32_t)arguments->shape[0] / rows;
    lt_row_input inputs[] = {{lt_data(&arguments[1]), {1, rows}},
                             {lt_data(&arguments[2]), {1, rows}}};
    lt_row_op op = {LT_ROW_EDIT, 0, {rows, width}, {1, rows}, NULL, &program, inputs};
    lt_tensor value = lt_clone(t->ctx, lt_unsqueeze(arguments[0], 0), LT_F32);
    lt_row_ops(t->ctx, value, lt_upload(t->ctx, (int32_t[]){0, 1}, LT_I32, LT_SHAPE(2)),
               lt_upload(t->ctx, &op, LT_BYTE, LT_SHAPE(sizeof op)));
    return value;
}

void functions_ignore_their_path(trial *t) {
    lt_context *ctx = t->ctx;
    lt_function function = t->round % LT_FUNCTION_COUNT;
    int64_t count = 9 * 131, first = pick(t, 0, 300), step = pick(t, 1, 3),
            length = pick(t, 1, 290);
    lt_tensor arguments[3], parts[3];
    for (int i = 0; i < 3; i++) {
        arguments[i] = arguments_for(t, i, count);
        parts[i] = lt_slice(arguments[i], 0, first, length, step);
    }
    lt_tensor whole = lt_apply(ctx, function, arguments, LT_NO_TENSOR);
    expect_same_bits(t, "a part", lt_apply(ctx, function, parts, LT_NO_TENSOR),
                     lt_slice(whole, 0, first, length, step));
    expect_same_bits(t, "an edit", as_edit(t, function, arguments), whole);
    if (lt_function_arguments(function) == 1)
        expect_same_bits(t, "a gate",
                         lt_gate(ctx, function, lt_unsqueeze(arguments[0], 0),
                                 lt_unsqueeze(arguments[1], 0), LT_NO_TENSOR),
                         lt_binary(ctx, LT_FN_MULTIPLY, whole, arguments[1]));
}

void folds_ignore_their_neighbours(trial *t) {
    lt_context *ctx = t->ctx;
    int64_t rows = pick(t, 2, 40), n = pick(t, 1, t->round % 8 < 4 ? 70 : 1500);
    lt_reduction reduction = LT_SUM + t->round % 4;
    lt_tensor x = noise(t, 8, LT_SHAPE(rows, n));
    ((float *)lt_data(&x))[pick(t, 0, n - 1)] = NAN;
    lt_tensor along = lt_reduce(ctx, reduction, x, 2);
    expect_close(t, "reference", along, lt_reduce(t->reference, reduction, x, 2), 1e-4F);
    lt_tensor columns = lt_clone(ctx, lt_transpose(x, 0, 1), LT_F32);
    expect_same_bits(t, "down columns", lt_reduce(ctx, reduction, columns, 1), along);

    lt_softmax_attributes how = {.log = t->round % 3 == 0};
    lt_tensor masked[] = {x, lt_full(ctx, -INFINITY, LT_SHAPE(rows, pick(t, 1, 130)))};
    lt_tensor plain = lt_softmax(t->alone, x, how, LT_NO_TENSOR);
    lt_tensor longer = lt_softmax(ctx, lt_concat(ctx, masked, 2, 1), how, LT_NO_TENSOR);
    expect_close(t, "softmax", plain, lt_softmax(t->reference, x, how, LT_NO_TENSOR), 1e-6F);
    expect_same_bits(t, "masked softmax", lt_slice(longer, 1, 0, n, 1), plain);
}

void fused_norms_are_their_steps(trial *t) {
    lt_context *ctx = t->ctx;
    bool rms = t->round % 2;
    lt_tensor (*norm)(lt_context *, lt_norm_arguments *) = rms ? lt_rms_norm : lt_layer_norm;
    int64_t rows = pick(t, 1, 60), heads = pick(t, 1, 4), width = pick(t, 1, 100);
    lt_norm_arguments fused = {{1e-5F, (int)pick(t, 1, 2), t->round / 2 % 4, rms && pick(t, 0, 1)}};
    const int64_t normed[] = {heads, width}, *shape = normed + 2 - fused.how.axes;
    fused.x = lt_slice(noise(t, 3, LT_SHAPE(rows, heads, width + 5)), 2, 3, width, 1);
    fused.gain = noise(t, 1, fused.how.axes, shape);
    fused.gain = lt_clone(ctx, fused.gain, pick_float_type(t));
    bool adds_first = fused.how.placement == LT_NORM_PRE || fused.how.placement == LT_NORM_POST;
    if (!rms || adds_first)
        fused.bias = noise(t, 1, fused.how.axes, shape);
    lt_norm_arguments plain = fused;
    plain.how.placement = LT_NORM_PLAIN;
    if (fused.how.placement != LT_NORM_PLAIN)
        fused.residual = noise(t, 1, LT_SHAPE(rows, heads, width));
    lt_norm_arguments checked = fused;
    expect_close(t, "reference", norm(ctx, &fused), norm(t->reference, &checked), 1e-4F);

    plain.x = lt_clone(ctx, plain.x, LT_F32);
    if (adds_first && rms) {
        plain.x = lt_binary(ctx, LT_FN_ADD, plain.x, plain.bias);
        plain.bias = LT_NO_TENSOR;
    }
    if (adds_first)
        plain.x = lt_binary(ctx, LT_FN_ADD, plain.x, fused.residual);
    lt_tensor steps = norm(t->alone, &plain);
    if (fused.how.placement == LT_NORM_THEN_ADD)
        steps = lt_binary(ctx, LT_FN_ADD, fused.residual, steps);
    expect_same_bits(t, "the result", fused.out, steps);
    if (fused.how.placement == LT_NORM_PRE)
        expect_same_bits(t, "the sum", fused.sum, plain.x);
}

// Rounding to bfloat16 makes many ties.
void choices_are_the_references(trial *t) {
    enum { ROWS = 8 };
    int64_t vocab = pick(t, 1, 1500), k = pick(t, 1, vocab);
    lt_tensor logits = lt_clone(t->ctx, noise(t, 8, LT_SHAPE(ROWS, vocab)), LT_BF16);
    logits = lt_clone(t->ctx, logits, LT_F32);
    lt_sampling settings[ROWS] = {0};
    for (int row = 0; row < ROWS; row++) {
        settings[row].temperature = (float)pick(t, 0, 4) / 2;
        settings[row].top_p = (float)pick(t, 0, 10) * 0.0973F;
        settings[row].draw = (float)pick(t, 0, 999) * 0.000997F;
        settings[row].top_k = row % 2 * (int32_t)pick(t, 1, 100);
        settings[row].forced = -1;
        settings[row].min_p = row % 3 == 0 ? (float)pick(t, 0, 10) * 0.0931F : 0;
    }
    lt_tensor results[2][4];
    for (int side = 0; side < 2; side++) {
        lt_context *ctx = side ? t->reference : t->ctx;
        lt_tensor *result = results[side];
        lt_topk(ctx, logits, k, &result[0], &result[1]);
        result[2] = lt_empty(ctx, LT_I32, LT_SHAPE(ROWS));
        result[3] = lt_empty(ctx, LT_F32, LT_SHAPE(ROWS));
        lt_sample(ctx, logits, lt_upload(ctx, settings, LT_BYTE, LT_SHAPE(sizeof settings)),
                  result[2], result[3]);
    }
    expect_same_bits(t, "top values", results[0][0], results[1][0]);
    expect_same_bits(t, "top indices", results[0][1], results[1][1]);
    expect_same_bits(t, "tokens", results[0][2], results[1][2]);
    expect_close(t, "log-probabilities", results[0][3], results[1][3], 1e-6F);
}

// A softmax takes a short cut for neighbours whose exponentials are all normal numbers. Here every
// term but one is too small to count in the total, so the shares are the exponentials themselves.
void exponentials_ignore_their_neighbours(trial *t) {
    const int64_t count = pick(t, 500, 700);
    const float reach = (float[]){25, 28, 40}[t->round % 3];
    lt_tensor row = noise(t, reach, LT_SHAPE(1, count));
    lt_with_number(t->ctx, LT_FN_SUBTRACT, row, reach + 32, row);
    ((float *)lt_data(&row))[pick(t, 0, count - 1)] = 0;
    expect_same_bits(t, "the shares",
                     lt_softmax(t->ctx, row, (lt_softmax_attributes){0}, LT_NO_TENSOR),
                     lt_unary(t->ctx, LT_FN_EXP, row));
}
