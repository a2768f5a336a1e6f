// The reference against PyTorch and transformers. write_expected.py says what each tensor is.
#include "files/safetensors.h"
#include "harness.h"

#include <stdio.h>

RIG_SUITE(expected);

static const char *group;

static lt_tensor stored(const char *name) {
    char key[80];
    snprintf(key, sizeof key, "%s.%s", group, name);
    lt_tensor_file file;
    lt_error err;
    cr_assert_eq(
        lt_safetensors_open(LT_SOURCE_DIR "/tests/engine/ops/expected.safetensors", &file, &err),
        LT_OK, "%s", err.message);
    const lt_stored_tensor *entry = lt_tensor_file_find(&file, key);
    cr_assert(entry, "there is no %s", key);
    lt_tensor tensor = lt_empty(ctx, entry->dtype, entry->rank, entry->shape);
    cr_assert(!lt_failed(ctx), "%s", ctx->error.message);
    cr_assert_eq(lt_tensor_file_read(&file, entry, 0, entry->bytes, lt_data(&tensor), &err), LT_OK);
    lt_tensor_file_close(&file);
    return tensor;
}

// The tolerance is for PyTorch's own roundings, and leaves 16-bit and integer results no room.
static void expect_stored(lt_tensor got, const char *name) {
    const char *problem = difference(got, stored(name), 1e-6);
    cr_expect(!problem, "%s.%s: %s", group, name, problem);
}

Test(expected, functions) {
    group = "functions";
    lt_tensor a = stored("a");
    lt_tensor arguments[] = {a, lt_unsqueeze(a, 1), lt_slice(a, 0, a.shape[0] - 1, a.shape[0], -1)};
    for (lt_function function = 0; function < LT_FUNCTION_COUNT; function++)
        expect_stored(lt_apply(ctx, function, arguments, LT_NO_TENSOR), lt_function_name(function));
}

Test(expected, layout) {
    group = "layout";
    lt_tensor x = stored("x"), indices = stored("indices"), values = stored("values");
    expect_stored(lt_index_select(ctx, x, 2, lt_select(indices, 0, 0)), "index_select");
    expect_stored(lt_gather(ctx, x, indices), "gather");
    expect_stored(lt_scatter(ctx, x, indices, values), "scatter");
    expect_stored(lt_concat(ctx, (lt_tensor[]){x, lt_slice(x, 1, 1, 2, 1)}, 2, 1), "concat");
    lt_tensor large = lt_with_number(ctx, LT_FN_MULTIPLY, x, 300, LT_NO_TENSOR);
    for (lt_dtype dtype = LT_F16; dtype <= LT_I32; dtype++)
        expect_stored(lt_clone(ctx, large, dtype), lt_dtype_name(dtype));
    lt_index_put(ctx, x, 2, lt_select(indices, 0, 0), values);
    expect_stored(x, "index_put");
}

static void expect_reductions(lt_tensor x, unsigned axes) {
    expect_stored(lt_reduce(ctx, LT_SUM, x, axes), "sum");
    expect_stored(lt_reduce(ctx, LT_MAX, x, axes), "max");
    expect_stored(lt_reduce(ctx, LT_MIN, x, axes), "min");
    expect_stored(lt_reduce(ctx, LT_ARGMAX, x, axes), "argmax");
    expect_stored(lt_softmax(ctx, x, (lt_softmax_attributes){0}, LT_NO_TENSOR), "softmax");
    expect_stored(lt_softmax(ctx, x, (lt_softmax_attributes){true}, LT_NO_TENSOR), "log_softmax");
    lt_tensor values, indices;
    lt_topk(ctx, x, 3, &values, &indices);
    expect_stored(values, "values");
    expect_stored(indices, "indices");
    lt_ranked(ctx, x, (lt_topk_attributes){x.shape[x.rank - 1], true}, &values, &indices);
    expect_stored(indices, "argsort");
    expect_stored(lt_cumulate(ctx, x, 1, (lt_cumulate_attributes){LT_SUM, .in_double = true}),
                  "cumsum");
    expect_stored(lt_cumulate(ctx, x, 1, (lt_cumulate_attributes){LT_MAX}), "cummax");
}

Test(expected, reductions) {
    group = "reductions";
    lt_tensor x = stored("x"), special = stored("special");
    group = "reductions.x";
    expect_reductions(x, 1 << 1 | 1 << 3);
    group = "reductions.special";
    expect_reductions(special, 1 << 1);
}

static lt_tensor grouped(lt_tensor a, lt_tensor b, lt_grouping along, int32_t length) {
    return lt_gemm(ctx, &(lt_gemm_arguments){a, b, .along = along, .offsets = INTS(2, 2, length)});
}

Test(expected, products) {
    group = "products";
    lt_tensor a = stored("a"), b = stored("b"), as = stored("stack_a"), bs = stored("stack_b");
    expect_stored(lt_matmul(ctx, a, b), "plain");
    expect_stored(lt_matmul(ctx, a, packed_copy(b, LT_F32)), "plain");
    expect_stored(lt_matmul(ctx, as, bs), "batched");
    expect_stored(lt_matmul(ctx, lt_unsqueeze(as, 1), bs), "crossed");
    expect_stored(lt_matmul(ctx, lt_select(a, 0, 0), bs), "vector_left");
    expect_stored(lt_matmul(ctx, as, lt_select(b, 1, 0)), "vector_right");
    expect_stored(lt_matmul(ctx, lt_select(a, 0, 0), lt_select(b, 1, 0)), "dot");
    expect_stored(grouped(a, bs, LT_ALONG_M, 5), "along_m");
    expect_stored(grouped(as, b, LT_ALONG_N, 6), "along_n");
    expect_stored(grouped(a, b, LT_ALONG_K, 7), "along_k");
}

Test(expected, routing) {
    group = "routing";
    const lt_sorted_choices sorted = lt_sort_choices(ctx, stored("choices"), 5);
    expect_stored(sorted.places, "places");
    expect_stored(sorted.ends, "ends");
    expect_stored(lt_spread(ctx, stored("x"), sorted.places), "spread");
    const lt_merge_arguments merging = {stored("y"), sorted.places, stored("weights"), stored("x")};
    expect_stored(lt_merge(ctx, &merging), "merged");
}

Test(expected, an_epilogue_stores_and_folds) {
    group = "products";
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 4}, {LT_REDUCE_NONE, LT_SUM, LT_MAX, LT_MIN}};
    int sum = lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
    memset(epilogue.program.results, lt_program_apply(&epilogue.program, LT_FN_GELU, sum, 0, 0), 3);
    lt_gemm_arguments gemm = {stored("a"), stored("b"), .epilogue = &epilogue, {stored("bias")}};
    gemm.outputs[1] = lt_full(ctx, 1, 0, NULL);
    gemm.outputs[2] = lt_full(ctx, 1, LT_SHAPE(6));
    gemm.outputs[3] = lt_full(ctx, 1, LT_SHAPE(5, 1));
    expect_stored(lt_gemm(ctx, &gemm), "activated");
    expect_stored(gemm.outputs[1], "total");
    expect_stored(gemm.outputs[2], "column_max");
    expect_stored(gemm.outputs[3], "row_min");
}

// Shape (6, 5), strides (10, 1), offset 22.
static lt_norm_arguments strided_norm(lt_dtype dtype, lt_norm_attributes how) {
    lt_tensor x = {lt_clone(ctx, stored("memory"), dtype).buffer, dtype, 2, 22, {6, 5}, {10, 1}};
    how.epsilon = 1e-2F;
    how.axes = 1;
    lt_norm_arguments norm = {how, x, lt_clone(ctx, stored("gain"), dtype)};
    if (how.placement != LT_NORM_PLAIN)
        norm.residual = stored("residual");
    return norm;
}

Test(expected, rms_norm_of_a_strided_view) {
    for (lt_dtype dtype = LT_F32; dtype <= LT_BF16; dtype++)
        for (int gemma = 0; gemma < 2; gemma++) {
            group = "norms";
            lt_norm_arguments norm = strided_norm(dtype, (lt_norm_attributes){.gemma = gemma});
            group = gemma ? "norms.gemma" : "norms.llama";
            expect_stored(lt_rms_norm(ctx, &norm), lt_dtype_name(dtype));
        }
}

Test(expected, half_precision_combines_with_gemma_and_rstd) {
    group = "norms";
    lt_norm_arguments norm = strided_norm(
        LT_F16, (lt_norm_attributes){.gemma = true, .half_precision = true, .rstd = true});
    lt_tensor y = lt_rms_norm(ctx, &norm);
    EXPECT_NO_PROBLEM(difference(y, stored("gemma.float16"), 2e-3));
    EXPECT_NO_PROBLEM(difference(norm.rstd, stored("rstd"), 1e-3));
    cr_expect(difference(y, stored("gemma.float16"), 0), "the mode changed nothing");
}

Test(expected, norm_placements) {
    group = "norms";
    lt_norm_arguments norm = strided_norm(LT_F32, (lt_norm_attributes){.rstd = true});
    norm.gain = lt_unsqueeze(norm.gain, 0);
    expect_stored(lt_rms_norm(ctx, &norm), "llama.float32");
    expect_stored(norm.rstd, "rstd");
    for (lt_norm_placement placement = LT_NORM_POST; placement >= LT_NORM_PRE; placement--) {
        norm = strided_norm(LT_F32, (lt_norm_attributes){.placement = placement});
        norm.bias = stored("bias");
        expect_stored(lt_rms_norm(ctx, &norm), "pre");
        cr_expect_eq(lt_present(&norm.sum), placement == LT_NORM_PRE);
    }
    expect_stored(norm.sum, "sum");
    norm = strided_norm(LT_F32, (lt_norm_attributes){.placement = LT_NORM_THEN_ADD, .gemma = true});
    expect_stored(lt_rms_norm(ctx, &norm), "then_add");
    norm = (lt_norm_arguments){
        {1e-2F, 2}, lt_split_axis(norm.x, 0, 3), lt_slice(norm.residual, 0, 0, 3, 1)};
    expect_stored(lt_rms_norm(ctx, &norm), "two_axes");
    for (int pre = 0; pre < 2; pre++) {
        norm = strided_norm(LT_F32, (lt_norm_attributes){.placement = pre ? LT_NORM_PRE : 0});
        norm.bias = stored("bias");
        expect_stored(lt_layer_norm(ctx, &norm), pre ? "layer_pre" : "layer");
    }
}

Test(expected, attention) {
    enum { ROWS = 19 };
    group = "attention";
    int32_t slots[ROWS], positions[ROWS];
    lt_key_row rows[ROWS];
    for (int32_t i = 0; i < ROWS; i++) {
        slots[i] = (i + LT_PAGE_SLOTS) % (2 * LT_PAGE_SLOTS);
        positions[i] = i;
        rows[i] = (lt_key_row){slots, i};
    }
    lt_attending at = {
        lt_upload(ctx, rows, LT_BYTE, LT_SHAPE(sizeof rows)),
        lt_full(ctx, NAN, LT_SHAPE(2, 2, LT_PAGE_SLOTS, 6 + 6)),
        {.form = {.scale = 0.4F}, .heads = 4, .host_rows = rows, .rotary = {.scale = 1.25F}}};
    lt_tensor queries = stored("queries"), frequencies = stored("frequencies");
    expect_stored(lt_rotary(ctx, queries, lt_upload(ctx, positions, LT_I32, LT_SHAPE(ROWS)),
                            frequencies, at.how.rotary, LT_NO_TENSOR),
                  "turned");
    lt_cache_write(ctx, &at, stored("keys"), stored("values"), frequencies, queries);
    expect_stored(queries, "turned");
    expect_stored(lt_attention(ctx, &at, queries, LT_NO_TENSOR), "causal");
    at.how.form.window = 5;
    at.how.form.soft_cap = 2;
    expect_stored(lt_attention_scores(ctx, &at, queries, ROWS), "scores");
    expect_stored(lt_attention(ctx, &at, queries, LT_NO_TENSOR), "windowed");
    lt_tensor pattern = lt_with_number(ctx, LT_FN_MAXIMUM, stored("scores"), -9, LT_NO_TENSOR);
    lt_attention_mask(ctx, &at, pattern, -INFINITY);
    expect_stored(pattern, "scores");
    at.how.first_head = 2;
    EXPECT_NO_PROBLEM(
        difference(lt_attention(ctx, &at, lt_slice(queries, 1, 2, 1, 1), LT_NO_TENSOR),
                   lt_slice(stored("windowed"), 1, 2, 1, 1), 1e-6));
}

Test(expected, sampling) {
    enum { DRAWS = 32 };
    group = "sampling";
    lt_sampling settings[DRAWS];
    for (int i = 0; i < DRAWS; i++)
        settings[i] = (lt_sampling){1.5F, 0.8F, ((float)i + 0.5F) / DRAWS, 6, -1};
    lt_tensor logits = stored("logits"), tokens = lt_empty(ctx, LT_I32, LT_SHAPE(DRAWS));
    lt_tensor logprobs = lt_empty(ctx, LT_F32, LT_SHAPE(DRAWS));
    cr_assert(lt_try_broadcast(&logits, LT_SHAPE(DRAWS, 12)));
    lt_sample(ctx, logits, lt_upload(ctx, settings, LT_BYTE, LT_SHAPE(sizeof settings)), tokens,
              logprobs);
    expect_stored(tokens, "tokens");
    expect_stored(logprobs, "logprobs");
}

// What follows has no counterpart in PyTorch, and is worked out from kernel.h.

Test(expected, sampling_ties_forced_skipped_and_broken_rows) {
    lt_sampling settings[] = {
        {0, .forced = -1}, {1, .draw = 0.99F, .top_k = 2, -1},
        {1, .forced = 0},  {.forced = -1, .skip = 1},
        {1, .forced = -1},
    };
    lt_tensor logits = FLOATS(0, 2, 2, 2, 0, 2, 2, 2, 0, 2, 2, 2, NAN, 2, 2, 2, 0, 2, INFINITY, 2);
    lt_tensor tokens = INTS(9, 9, 9, 9, 9);
    lt_sample(ctx, lt_split_axis(logits, 0, 4),
              lt_upload(ctx, settings, LT_BYTE, LT_SHAPE(sizeof settings)), tokens, LT_NO_TENSOR);
    EXPECT_VALUES(tokens, 1, 2, 0, 0, -1);
}

Test(expected, row_ops_run_in_order) {
    lt_program add = {.inputs = 2, .outputs = 1};
    add.results[0] = (uint8_t)lt_program_apply(&add, LT_FN_ADD, 0, 1, 0);
    lt_tensor value = counting(LT_SHAPE(2, 4)), saved = FLOATS(0, 0, 0, 0);
    lt_row_op ops[] = {
        {LT_ROW_EDIT, 0, {2, 2}, {2, 1}, NULL, &add, &(lt_row_input){(float[]){10, 20}, {1, 0}}},
        {LT_ROW_SAVE, 0, {2, 2}, {1, 2}, lt_data(&saved)},
        {LT_ROW_LOAD, 3, {1, 2}, {0, -2}, (float[]){-1, -2}},
    };
    lt_row_ops(ctx, value, INTS(0, 2, 3), lt_upload(ctx, ops, LT_BYTE, LT_SHAPE(sizeof ops)));
    EXPECT_VALUES(saved, 10, 22, 11, 23);
    EXPECT_VALUES(value, 10, 11, 22, 23, 4, -2, 6, -1);
}

Test(expected, conversions_saturate_and_bad_indices_give_zeros) {
    int32_t faults = 0;
    ctx->faults = &faults;
    EXPECT_SAME(lt_clone(ctx, FLOATS(1.9F, -1.9F, 3e9F, -INFINITY, NAN), LT_I32),
                INTS(1, -1, INT32_MAX, INT32_MIN, 0));
    EXPECT_VALUES(lt_scatter(ctx, FLOATS(1, 2, 3), INTS(1, 1), FLOATS(7, 8)), 1, 8, 3);
    cr_expect_eq(faults, 0);
    EXPECT_VALUES(lt_gather(ctx, FLOATS(1, 2, 3), INTS(-1, 2, 3)), 0, 3, 0);
    cr_expect_eq(faults, LT_FAULT_INDEX);
    EXPECT_VALUES(lt_clone(ctx, FLOATS(70000), LT_F16), INFINITY);
    cr_expect_eq(faults, LT_FAULT_INDEX | LT_FAULT_OVERFLOW);
}
