// The fused backward kernels.
#include "check/trial.h"

typedef struct {
    int64_t rows, n;
    lt_norm_backward_attributes how;
    bool no_gain;
    double mean;
} norm_back_setup;

// A few roundings of values below 8, and a variance that loses more the larger the mean.
static void norm_back(lt_trial *trial, const void *setup) {
    const norm_back_setup *s = setup;
    const int64_t shape[] = {s->rows, s->n};
    double *values = lt_trial_noise(trial, s->rows * s->n, 1, LT_F32);
    for (int64_t i = 0; i < s->rows * s->n; i++)
        values[i] += s->mean;
    const lt_tensor x = lt_trial_tensor(trial, values, LT_F32, LT_PADDED, 2, shape);
    const lt_tensor gradient = lt_trial_random(trial, LT_F32, LT_SPACED, 2, shape);
    const lt_tensor gain =
        s->no_gain ? LT_NO_TENSOR : lt_trial_random(trial, LT_BF16, LT_DENSE, 1, &s->n);
    const lt_tensor out = lt_trial_blank(trial, LT_F32, LT_PADDED, 2, shape);
    lt_norm_backward(&trial->ctx, s->how, gradient, x, gain, out);
    lt_trial_expect(trial, "the gradient", out, (lt_tolerance){3e-6 * (1 + s->mean), 3e-6});
}

typedef struct {
    int64_t rows, n;
    bool gated;
    double scale;
} gate_back_setup;

// 1 - sigmoid is good to 2^-24, and gelu_tanh's slope multiplies it by up to 40 before it is 0.
static void gate_back(lt_trial *trial, const void *setup) {
    const gate_back_setup *s = setup;
    const int64_t shape[] = {s->rows, s->n};
    for (lt_function activation = 0; activation < LT_FUNCTION_COUNT; activation++) {
        if (!lt_is_activation(activation))
            continue;
        double *values = lt_trial_noise(trial, s->rows * s->n, s->scale, LT_F32);
        values[0] = 0;
        const lt_tensor gate = lt_trial_tensor(trial, values, LT_F32, LT_SPACED, 2, shape);
        const lt_tensor gradient = lt_trial_random(trial, LT_F32, LT_PADDED, 2, shape);
        lt_tensor up = LT_NO_TENSOR,
                  outputs[2] = {lt_trial_blank(trial, LT_F32, LT_PADDED, 2, shape)};
        if (s->gated) {
            up = lt_trial_random(trial, LT_F32, LT_SPACED, 2, shape);
            outputs[1] = lt_trial_blank(trial, LT_F32, LT_DENSE, 2, shape);
        }
        lt_gate_backward(&trial->ctx, activation, gradient, gate, up, outputs);
        for (int i = 0; i <= s->gated; i++)
            lt_trial_expect(trial, lt_function_name(activation), outputs[i],
                            (lt_tolerance){4e-6, 2e-6});
    }
}

typedef struct {
    int64_t rows, keys, heads, kv_heads, head_dim;
    lt_sequence_attributes how;
} attention_back_setup;

// A probability is off by the rounding of its score, which grows with the scale.
static void attention_back(lt_trial *trial, const void *setup) {
    static const char *const names[] = {"at the queries", "at the keys", "at the values"};
    const attention_back_setup *s = setup;
    lt_tensor inputs[4], outputs[3];
    for (int i = 0; i < LT_COUNT(inputs); i++) {
        const bool by_key = i == 1 || i == 2;
        inputs[i] = lt_trial_random(
            trial, LT_F32, i % 2 ? LT_PADDED : LT_SPACED,
            LT_SHAPE(by_key ? s->keys : s->rows, by_key ? s->kv_heads : s->heads, s->head_dim));
    }
    for (int i = 0; i < LT_COUNT(outputs); i++)
        outputs[i] = lt_trial_blank(trial, LT_F32, LT_PADDED,
                                    LT_SHAPE(i ? s->keys : s->rows, s->heads, s->head_dim));
    lt_attention_backward(&trial->ctx, s->how, inputs, outputs);
    const double growth = 1 + (double)s->how.scale * s->how.scale;
    for (int i = 0; i < LT_COUNT(outputs); i++)
        lt_trial_expect(trial, names[i], outputs[i], (lt_tolerance){4e-6 * growth, 1e-5});
}

// Whole sequences, some whose queries are only their last rows, and one of a single row.
static const lt_sequence_end ragged[] = {{5, 5}, {6, 6}, {7, 25}, {42, 60}, {45, 130}};
static const lt_sequence_end short_pair[] = {{3, 3}, {4, 7}};

const lt_op_case lt_backward_cases[] = {
    LT_QUICK_CASE("norm_backward/rms", norm_back, 3, 67, {1e-5F}),
    LT_QUICK_CASE("norm_backward/layer", norm_back, 3, 128, {1e-5F, .centres = true}),
    LT_CASE("norm_backward/gemma", norm_back, 70, 48, {1e-6F, .gemma = true}),
    LT_CASE("norm_backward/no gain", norm_back, 4, 37, {1, .gemma = true}, true),
    LT_CASE("norm_backward/one column", norm_back, 9, 1, {0.5F}),
    LT_CASE("norm_backward/wide, with a large mean", norm_back, 2, 4099, {1e-5F, true}, true, 100),
    LT_QUICK_CASE("gate_backward/gated", gate_back, 3, 45, true, 4),
    LT_CASE("gate_backward/alone", gate_back, 9, 1031, false, 8),
    LT_CASE("gate_backward/saturated", gate_back, 2, 70, true, 300),
    LT_QUICK_CASE("attention_backward/shared keys", attention_back, 5, 5, 2, 1, 16, {0.25F}),
    LT_CASE("attention_backward/one row", attention_back, 1, 1, 2, 2, 3, {1}),
    LT_CASE("attention_backward/capped", attention_back, 35, 35, 2, 1, 40, {0.5F, 1.5F}),
    LT_CASE("attention_backward/sharp", attention_back, 9, 40, 1, 1, 64, {6}),
    LT_CASE("attention_backward/window", attention_back, 101, 170, 2, 1, 10, {0.3F, .window = 34}),
    LT_CASE("attention_backward/many keys", attention_back, 7, 270, 4, 2, 8, {0.4F}),
    LT_CASE("attention_backward/wide heads", attention_back, 3, 4, 1, 1, 272, {0.06F}),
    LT_QUICK_CASE("attention_backward/two sequences", attention_back, 4, 7, 2, 1, 16,
                  {0.25F, .sequences = 2, .ends = short_pair}),
    LT_CASE("attention_backward/ragged sequences", attention_back, 45, 130, 4, 2, 64,
            {0.125F, .sequences = 5, .ends = ragged}),
    LT_CASE("attention_backward/ragged sequences, capped in a window", attention_back, 45, 130, 2,
            1, 10, {0.3F, 1.5F, 9, 5, ragged}),
    {0},
};
