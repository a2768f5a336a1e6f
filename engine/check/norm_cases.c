// RMSNorm and LayerNorm, in every float type and placement.
#include "check/trial.h"

typedef enum { APART, ONTO_X, ONTO_RESIDUAL } destination;

typedef struct {
    lt_op op;
    lt_layout layout;
    int64_t shape[3];
    lt_norm_attributes how; // an epsilon or a count of axes of 0 takes the usual one
    bool bias, no_gain;
    destination onto; // ONTO_RESIDUAL is where a pre-norm's sum goes, and any other's y
    double scale, mean;
} norm_setup;

// float32 has a few roundings of values below 4, and a variance loses more the larger the mean. In
// 16 bits either rounding may fall the other way, but seldom, which tells Llama's form from
// Gemma's. Half precision does not say which intermediates are rounded.
static lt_tolerance tolerance_of(const norm_setup *s, lt_dtype dtype) {
    double gap = lt_unit_gap(dtype);
    if (dtype == LT_F32)
        return (lt_tolerance){2e-6 * (1 + s->mean), 3e-6};
    if (s->how.half_precision)
        return (lt_tolerance){4 * gap, 4 * gap};
    return (lt_tolerance){4 * gap, 2 * gap, s->mean > 0 ? 0 : 0.93};
}

static lt_norm_arguments arguments_of(lt_trial *trial, const norm_setup *s, lt_dtype dtype,
                                      lt_dtype weights) {
    lt_norm_arguments norm = {s->how};
    norm.how.epsilon = s->how.epsilon > 0 ? s->how.epsilon : 1e-5F;
    int axes = norm.how.axes = s->how.axes ? s->how.axes : 1;
    int64_t count = s->shape[0] * s->shape[1] * s->shape[2];
    double *values = lt_trial_noise(trial, count, s->scale > 0 ? s->scale : 1, LT_F32);
    for (int64_t i = 0; i < count; i++)
        values[i] += s->mean;
    norm.x = lt_trial_tensor(trial, values, dtype, s->layout, 3, s->shape);
    if (!s->no_gain)
        norm.gain = lt_trial_random(trial, weights, LT_DENSE, axes, s->shape + 3 - axes);
    if (s->bias)
        norm.bias = lt_trial_random(trial, weights, LT_DENSE, axes, s->shape + 3 - axes);
    if (s->how.placement != LT_NORM_PLAIN)
        norm.residual = lt_trial_random(trial, dtype, s->layout, 3, s->shape);
    return norm;
}

static void add_outputs(lt_trial *trial, const norm_setup *s, lt_norm_arguments *norm) {
    bool pre = s->how.placement == LT_NORM_PRE;
    norm->out = s->onto == ONTO_X ? norm->x
                : s->onto == ONTO_RESIDUAL && !pre
                    ? norm->residual
                    : lt_trial_blank(trial, norm->x.dtype, LT_DENSE, 3, s->shape);
    if (pre)
        norm->sum = s->onto == APART ? lt_trial_blank(trial, norm->x.dtype, s->layout, 3, s->shape)
                                     : norm->residual;
    if (s->how.rstd)
        norm->rstd = lt_trial_blank(trial, LT_F32, LT_DENSE,
                                    LT_SHAPE(s->shape[0], norm->how.axes > 1 ? 1 : s->shape[1], 1));
}

static lt_tensor run_norm(lt_trial *trial, lt_op op, lt_norm_arguments *arguments) {
    return (op == LT_OP_RMS_NORM ? lt_rms_norm : lt_layer_norm)(&trial->ctx, arguments);
}

static void norm(lt_trial *trial, const void *setup) {
    static const lt_dtype types[][2] = {{LT_F32, LT_F32},
                                        {LT_F32, LT_BF16},
                                        {LT_F16, LT_F16},
                                        {LT_BF16, LT_BF16},
                                        {LT_F16, LT_F32}};
    const norm_setup *s = setup;
    for (int i = 0; i < LT_COUNT(types); i++) {
        lt_dtype dtype = types[i][0];
        if (s->how.half_precision && dtype != LT_F16)
            continue;
        lt_norm_arguments arguments = arguments_of(trial, s, dtype, types[i][1]);
        add_outputs(trial, s, &arguments);
        run_norm(trial, s->op, &arguments);
        if (lt_present(&arguments.sum))
            lt_trial_expect(trial, "the sum", arguments.sum, LT_EXACT);
        if (s->how.rstd)
            lt_trial_expect(trial, "rstd", arguments.rstd,
                            (lt_tolerance){0, s->how.half_precision ? 2e-3 : 1e-5});
        lt_trial_expect(trial, "y", arguments.out, tolerance_of(s, dtype));
    }
}

typedef norm_setup unfused_setup;

// A fused add has the bits of an add and a plain norm, and a row has the same bits alone.
static void unfused(lt_trial *trial, const void *setup) {
    const unfused_setup *s = setup;
    lt_context *ctx = &trial->ctx;
    if (!trial->keeps_bits)
        return;
    lt_norm_arguments fused = arguments_of(trial, s, LT_F32, LT_BF16), plain = fused;
    bool then_add = s->how.placement == LT_NORM_THEN_ADD;
    plain.how.placement = LT_NORM_PLAIN;
    plain.residual = LT_NO_TENSOR;
    plain.gain = lt_clone(ctx, plain.gain, LT_F32);
    if (s->op == LT_OP_RMS_NORM && s->bias) {
        plain.x = lt_binary(ctx, LT_FN_ADD, plain.x, plain.bias);
        plain.bias = LT_NO_TENSOR;
    }
    if (!then_add)
        plain.x = lt_binary(ctx, LT_FN_ADD, plain.x, fused.residual);
    plain.x = lt_select(plain.x, 0, 1);
    lt_tensor y = run_norm(trial, s->op, &plain);
    if (then_add)
        y = lt_binary(ctx, LT_FN_ADD, y, lt_select(fused.residual, 0, 1));
    lt_trial_same(trial, "the fused norm", lt_select(run_norm(trial, s->op, &fused), 0, 1), y);
}

#define RMS LT_OP_RMS_NORM
#define LAYER LT_OP_LAYER_NORM

const lt_op_case lt_norm_cases[] = {
    LT_QUICK_CASE("rms_norm/llama", norm, RMS, LT_DENSE, {3, 1, 128}),
    LT_QUICK_CASE("rms_norm/gemma", norm, RMS, LT_PADDED, {2, 3, 67},
                  {.gemma = true, .rstd = true}),
    LT_CASE("rms_norm/one column", norm, RMS, LT_PADDED, {9, 8, 1}, {.rstd = true}),
    LT_CASE("rms_norm/wide", norm, RMS, LT_DENSE, {2, 1, 4099}),
    LT_CASE("rms_norm/many rows", norm, RMS, LT_DENSE, {70, 3, 48}),
    LT_CASE("rms_norm/no gain", norm, RMS, LT_DENSE, {4, 1, 37}, .no_gain = true),
    LT_CASE("rms_norm/gemma with no gain", norm, RMS, LT_DENSE, {4, 1, 37}, {.gemma = true},
            .no_gain = true),
    LT_CASE("rms_norm/epsilon matters", norm, RMS, LT_DENSE, {4, 1, 37}, {1}),
    LT_CASE("rms_norm/small values", norm, RMS, LT_DENSE, {4, 1, 37}, .scale = 3e-3),
    LT_QUICK_CASE("rms_norm/heads in place", norm, RMS, LT_SPACED, {3, 4, 16}, .onto = ONTO_X),
    LT_CASE("rms_norm/two axes", norm, RMS, LT_PADDED, {3, 4, 19}, {.axes = 2, .rstd = true}),
    LT_CASE("rms_norm/two axes in place", norm, RMS, LT_SPACED, {3, 4, 16}, {.axes = 2},
            .onto = ONTO_X),
    LT_CASE("rms_norm/half precision", norm, RMS, LT_PADDED, {3, 2, 70},
            {.half_precision = true, .rstd = true}),
    LT_CASE("rms_norm/half precision past 256", norm, RMS, LT_DENSE, {3, 2, 70},
            {.gemma = true, .half_precision = true}, .scale = 2000),
    LT_QUICK_CASE("rms_norm/pre-norm", norm, RMS, LT_DENSE, {3, 1, 96}, {.placement = LT_NORM_PRE},
                  .onto = ONTO_RESIDUAL),
    LT_CASE("rms_norm/pre-norm with a bias", norm, RMS, LT_PADDED, {3, 2, 45},
            {.placement = LT_NORM_PRE, .rstd = true}, true),
    LT_CASE("rms_norm/pre-norm in place", norm, RMS, LT_DENSE, {3, 2, 45},
            {.placement = LT_NORM_PRE}, .onto = ONTO_X),
    LT_CASE("rms_norm/post-norm", norm, RMS, LT_PADDED, {3, 2, 45}, {.placement = LT_NORM_POST},
            true, .onto = ONTO_RESIDUAL),
    LT_QUICK_CASE("rms_norm/then add", norm, RMS, LT_DENSE, {3, 2, 45},
                  {.placement = LT_NORM_THEN_ADD, .gemma = true}, .onto = ONTO_RESIDUAL),
    LT_CASE("rms_norm/bits as a pre-norm", unfused, RMS, LT_PADDED, {5, 2, 301},
            {.placement = LT_NORM_PRE}, true),
    LT_CASE("rms_norm/bits over two axes", unfused, RMS, LT_PADDED, {3, 5, 19},
            {.axes = 2, .placement = LT_NORM_POST}),
    LT_CASE("rms_norm/bits before an add", unfused, RMS, LT_PADDED, {5, 2, 301},
            {.placement = LT_NORM_THEN_ADD}),
    LT_QUICK_CASE("layer_norm/plain", norm, LAYER, LT_DENSE, {3, 1, 128}, .bias = true),
    LT_CASE("layer_norm/bare", norm, LAYER, LT_PADDED, {3, 2, 37}, {.rstd = true}, .no_gain = true),
    LT_CASE("layer_norm/large mean", norm, LAYER, LT_DENSE, {3, 1, 301}, .mean = 100),
    LT_CASE("layer_norm/two axes", norm, LAYER, LT_PADDED, {3, 4, 19}, {.axes = 2}, true,
            .onto = ONTO_X),
    LT_QUICK_CASE("layer_norm/pre-norm", norm, LAYER, LT_DENSE, {3, 2, 45},
                  {.placement = LT_NORM_PRE}, true, .onto = ONTO_RESIDUAL),
    LT_CASE("layer_norm/post-norm", norm, LAYER, LT_PADDED, {3, 2, 45}, {.placement = LT_NORM_POST},
            true),
    LT_CASE("layer_norm/then add", norm, LAYER, LT_DENSE, {3, 2, 45},
            {.placement = LT_NORM_THEN_ADD}, true),
    LT_CASE("layer_norm/bits as a pre-norm", unfused, LAYER, LT_PADDED, {5, 2, 301},
            {.placement = LT_NORM_PRE}, true),
    {0},
};
