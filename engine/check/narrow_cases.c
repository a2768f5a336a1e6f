// Results that a kernel rounds to the cache's type itself, and products that keep a row's bits.
#include "check/trial.h"

typedef struct {
    int64_t rows, n;
    lt_layout layout;
} narrowing_setup;

enum { NARROWED_RESULTS = 4 };

static void norm_gate_and_project(lt_trial *trial, lt_tensor x, lt_tensor gain, lt_tensor weight,
                                  lt_tensor results[NARROWED_RESULTS]) {
    lt_context *ctx = &trial->ctx;
    const lt_norm_attributes how = {.epsilon = 1e-5F, .axes = 1};
    lt_rms_norm(ctx, &(lt_norm_arguments){how, .x = x, .gain = gain, .out = results[0]});
    lt_layer_norm(ctx,
                  &(lt_norm_arguments){how, .x = x, .gain = gain, .bias = gain, .out = results[1]});
    lt_gate(ctx, LT_FN_SILU, x, x, results[2]);
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 1}};
    epilogue.program.results[0] = (uint8_t)lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
    lt_gemm(ctx, &(lt_gemm_arguments){x, weight, .epilogue = &epilogue, .inputs = {gain},
                                      .outputs = {results[3]}});
}

// An op that writes 16 bits gives the bits of its float32 result, rounded by a copy.
static void narrowing(lt_trial *trial, const void *setup) {
    static const char *const names[] = {"rms_norm", "layer_norm", "the gate", "the product"};
    const narrowing_setup *s = setup;
    const lt_dtype dtype = trial->subject->cache_dtype == LT_F16 ? LT_F16 : LT_BF16;
    const lt_tensor x = lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(s->rows, s->n));
    const lt_tensor gain = lt_trial_random(trial, LT_F32, LT_DENSE, LT_SHAPE(s->n));
    const lt_tensor weight = lt_trial_random(trial, LT_F32, LT_DENSE, LT_SHAPE(s->n, s->n));
    lt_tensor wide[NARROWED_RESULTS], narrow[NARROWED_RESULTS];
    for (int i = 0; i < NARROWED_RESULTS; i++) {
        wide[i] = lt_empty(&trial->ctx, LT_F32, 2, x.shape);
        narrow[i] = lt_trial_blank(trial, dtype, s->layout, 2, x.shape);
    }
    norm_gate_and_project(trial, x, gain, weight, wide);
    norm_gate_and_project(trial, x, gain, weight, narrow);
    for (int i = 0; i < NARROWED_RESULTS; i++) {
        lt_trial_expect(trial, names[i], narrow[i], (lt_tolerance){1e-4, lt_unit_gap(dtype)});
        lt_trial_same(trial, names[i], narrow[i], lt_clone(&trial->ctx, wide[i], dtype));
    }
}

static void overflow(lt_trial *trial, const void *setup) {
    (void)setup;
    const lt_tensor x = lt_trial_tensor(trial, (const double[]){1, 2, 3, 4, 5, 300, 7, 8}, LT_F32,
                                        LT_DENSE, LT_SHAPE(2, 4));
    const lt_tensor out = lt_trial_blank(trial, LT_F16, LT_DENSE, 2, x.shape);
    trial->faults = LT_FAULT_OVERFLOW;
    lt_gate(&trial->ctx, LT_FN_SILU, x, x, out);
    lt_trial_expect(trial, "the gate", out, (lt_tolerance){0, lt_unit_gap(LT_F16)});
}

typedef struct {
    int64_t m, n, k;
    lt_layout b;
} range_setup, narrow_operand_setup, any_batch_setup;

static lt_tensor times(lt_trial *trial, lt_tensor a, lt_tensor b) {
    return lt_gemm(&trial->ctx, &(lt_gemm_arguments){a, b});
}

// A gradient may be far below float16's range, and an edited activation far above it. Each row here
// is exact in float16 but for a power of two of its own.
static void range(lt_trial *trial, const void *setup) {
    static const int exponents[] = {0, -24, -40, -100, 20, 90};
    const range_setup *s = setup;
    double *values = lt_trial_noise(trial, s->m * s->k, 1, LT_F16);
    for (int64_t i = 0; i < s->m * s->k; i++)
        values[i] = ldexp(values[i], exponents[i / s->k % LT_COUNT(exponents)]);
    const lt_tensor product =
        times(trial, lt_trial_tensor(trial, values, LT_F32, LT_DENSE, LT_SHAPE(s->m, s->k)),
              lt_trial_random(trial, LT_F16, s->b, LT_SHAPE(s->k, s->n)));
    for (int64_t row = 0; row < s->m; row++)
        lt_trial_expect(trial, "a row", lt_select(product, 0, row),
                        (lt_tolerance){ldexp(2e-5, exponents[row % LT_COUNT(exponents)]), 1e-5});
}

static void narrow_operand(lt_trial *trial, const void *setup) {
    const narrow_operand_setup *s = setup;
    const lt_dtype dtype = trial->subject->cache_dtype == LT_F16 ? LT_F16 : LT_BF16;
    const lt_tensor a = lt_trial_random(trial, dtype, LT_SPACED, LT_SHAPE(s->m, s->k));
    const lt_dtype weights[] = {dtype, LT_F32};
    for (int i = 0; i < LT_COUNT(weights); i++)
        lt_trial_expect(
            trial, lt_dtype_name(weights[i]),
            times(trial, a, lt_trial_random(trial, weights[i], s->b, LT_SHAPE(s->k, s->n))),
            (lt_tolerance){2e-7 * (double)s->k + 2e-6, 1e-5});
}

// The counts of rows fall on both sides of each choice of kernel and tile, and the last product has
// them as a group.
static void any_batch(lt_trial *trial, const void *setup) {
    static const int64_t slices[][2] = {{0, 1}, {7, 9}, {63, 66}};
    const any_batch_setup *s = setup;
    if (!trial->keeps_bits)
        return;
    const lt_tensor a = lt_trial_random(trial, LT_F32, LT_DENSE, LT_SHAPE(s->m, s->k));
    const lt_tensor b =
        lt_trial_random(trial, trial->subject->cache_dtype, s->b, LT_SHAPE(s->k, s->n));
    const lt_tensor whole = times(trial, a, b);
    for (int i = 0; i < LT_COUNT(slices); i++)
        lt_trial_same(trial, "some rows",
                      times(trial, lt_slice(a, 0, slices[i][0], slices[i][1], 1), b),
                      lt_slice(whole, 0, slices[i][0], slices[i][1], 1));
    lt_gemm_arguments grouped = {a, b, .along = LT_ALONG_M};
    lt_try_broadcast(&grouped.b, LT_SHAPE(3, s->k, s->n));
    grouped.offsets = lt_trial_tensor(trial, (const double[]){1, 70, (double)s->m}, LT_I32,
                                      LT_DENSE, LT_SHAPE(3));
    lt_trial_same(trial, "the groups", lt_gemm(&trial->ctx, &grouped), whole);
}

const lt_op_case lt_narrow_cases[] = {
    LT_QUICK_CASE("narrow/results", narrowing, 3, 64, LT_SPACED),
    LT_CASE("narrow/ragged results", narrowing, 35, 37, LT_PADDED),
    {"narrow/overflow", true, overflow},
    LT_QUICK_CASE("narrow/rows outside float16's range", range, 6, 19, 40, LT_PACKED_TRANSPOSED),
    LT_CASE("narrow/gradients outside float16's range", range, 13, 24, 51, LT_PACKED),
    LT_QUICK_CASE("narrow/left operand", narrow_operand, 5, 33, 48, LT_PACKED_TRANSPOSED),
    LT_CASE("narrow/ragged left operand", narrow_operand, 5, 33, 45, LT_PACKED),
    LT_QUICK_CASE("gemm/bits in any batch", any_batch, 530, 40, 200, LT_PACKED_TRANSPOSED),
    LT_CASE("gemm/bits backward in any batch", any_batch, 140, 24, 75, LT_PACKED),
    {0},
};
