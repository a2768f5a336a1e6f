// Results and operands in the scaled types. tests/engine/base holds the codec itself against
// torchao.
#include "harness.h"
#include "runtime/operands/operands.h"

#include <stdlib.h>

TestSuite(scaled, .fini = close_all);

static outcome *capture_all(lt_engine *engine, lt_format format, const char *mask) {
    return TRACE(
        engine,
        RUNS({RANDOM_PROMPT(9, 1), GENERATE(2, .ignore_eos = true),
              CAPTURES(TAP("logits", .format = format),
                       TAP("layers.1.layer_output", "x.T", "turned", .format = format),
                       TAP("layers.1.layer_output", "mean(x, dim=0)", "mean", .format = format),
                       TAP("layers.1.layer_output", mask, "masked", .format = format),
                       TAP("logits", "x[:, 0]", "by token", .format = format),
                       TAP("logits", "sum(x)", "scalar", .format = format),
                       TAP("logits", "argmax(x, dim=-1)", "ids", .format = format))}));
}

static void assert_encodes(const result *got, const result *wide, lt_format format) {
    const lt_encoding how =
        lt_encoding_of(format, LT_SCALES_IN_ROWS, (size_t)wide->rank, wide->shape);
    uint8_t *want = LT_NEW(test_arena(), uint8_t, lt_encoded_bytes(&how));
    lt_encode_tensor(&how, wide->floats, want);
    cr_assert_eq(got->rank, wide->rank);
    cr_assert_arr_eq(got->shape, wide->shape, (size_t)wide->rank * sizeof *wide->shape);
    cr_assert_eq(got->bytes, (size_t)lt_encoded_bytes(&how));
    cr_assert(memcmp(got->data, want, got->bytes) == 0, "%s as %s", got->name,
              lt_traits_of(format).name);
}

Test(scaled, a_result_is_its_floats_encoded_however_the_steps_cut_it) {
    const char *const scaled[] = {"logits", "turned", "mean", "masked"};
    const char *const unscaled[] = {"by token", "scalar", "ids"};
    lt_engine *cutting = open_engine("gpt2", (lt_engine_options){.max_step_rows = 4});
    // Only the CPU keeps its floats' bits from one size of step to another.
    lt_engine *whole = is_exact() ? open_engine("gpt2", (lt_engine_options){0}) : cutting;
    const lt_format last = is_exact() ? LT_FP8_BLOCK : LT_MXFP4;
    for (lt_format format = LT_MXFP8; format <= last; format++) {
        const bool refuses_infinity = lt_traits_of(format).element == LT_E2M1;
        const char *mask = refuses_infinity ? "where(x > 0, x, -9)" : "where(x > 0, x, -inf)";
        const outcome *wide = capture_all(whole, 0, mask),
                      *got = capture_all(cutting, format, mask);
        cr_assert_gt(result_of(got, 0, "logits")->pieces, 1);
        for (int i = 0; i < LT_COUNT(scaled); i++)
            assert_encodes(result_of(got, 0, scaled[i]), result_of(wide, 0, scaled[i]), format);
        for (int i = 0; i < LT_COUNT(unscaled); i++)
            assert_same(result_of(got, 0, unscaled[i]), result_of(wide, 0, unscaled[i]));
    }
}

Test(scaled, four_bits_refuse_an_infinity) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    for (lt_format format = LT_MXFP4; format <= LT_NVFP4; format++) {
        const outcome *got = try_trace(
            engine,
            &(lt_request){RUNS({TOKENS(1, 2), CAPTURES(TAP("layers.0.self_attn.attention_scores",
                                                           .format = format))})});
        cr_assert_eq(got->runs[0].finish.reason, LT_FINISH_ERROR);
        cr_expect(strstr(got->runs[0].finish.error, "not finite"));
    }
}

Test(scaled, a_kept_matrix_multiplies_in_float32_beside_a_bfloat16_model) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){.dtype = LT_BF16});
    const lt_encoding how = {LT_NVFP4, LT_SCALES_SWIZZLED, 20, 70};
    lt_operand_spec wide = random_operand("w", 1, LT_SHAPE(how.rows, how.columns)), narrow = wide;
    narrow.format = how.format;
    narrow.layout = how.layout;
    narrow.bytes = (size_t)lt_encoded_bytes(&how);
    void *data = malloc(narrow.bytes);
    cr_assert(data);
    lt_encode_tensor(&how, wide.data, data);
    lt_decode_elements(&how, data, 0, how.rows * how.columns, (float *)wide.data);
    lt_kept_operand *kept;
    lt_error err;
    cr_assert_eq(
        lt_operand_keep(engine, (uint8_t[LT_OPERAND_KEY_BYTES]){1}, &narrow, data, &kept, &err),
        LT_OK);
    cr_assert_eq(lt_operand_bind(kept, &narrow, &err), LT_OK);

    const lt_operand_spec a = random_operand("a", 2, LT_SHAPE(12, how.columns));
    const outcome *got = TRACE(
        engine, CAPTURES(TAP("", "a @ w.T"), TAP("", "a[:2] @ w.T"), TAP("", "a[:, :20] @ w")),
        RUNS({TOKENS(1), OPERANDS(a, narrow)}, {TOKENS(1), OPERANDS(a, wide)}));
    assert_same_run(got, 0, got, 1);
    lt_operand_unpin(engine, kept);
}
