// Expressions at the edges of the language, where a slip gives a plausible number.
#include "harness.h"

TestSuite(corners, .fini = close_all);

#define STREAM "layers.1.layer_output"
#define FIVE TOKENS(11, 12, 13, 14, 15)
#define ASSERT_NUMBERS(value, ...) \
    assert_numbers(value, (const float[]){__VA_ARGS__}, LT_COUNT(((const float[]){__VA_ARGS__})))

static void assert_numbers(const result *got, const float *want, int count) {
    cr_assert_eq(got->count, count);
    for (int i = 0; i < count; i++)
        cr_assert_eq(got->dtype == LT_I32 ? (float)got->ints[i] : got->floats[i], want[i],
                     "element %d of %s", i, got->name);
}

// Of the ids 11 to 15.
static const result *evaluate(lt_engine *engine, const char *expr) {
    return result_of(TRACE(engine, RUNS({FIVE}), CAPTURES(TAP("input_ids", expr, "c"))), 0, "c");
}

Test(corners, arithmetic_on_numbers_alone) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    ASSERT_NUMBERS(evaluate(engine, "1 / 2 + 1"), 1.5F);
    ASSERT_NUMBERS(evaluate(engine, "maximum(sqrt(16) / 8, 0.25)"), 0.5F);
    ASSERT_NUMBERS(evaluate(engine, "x * (1 / sqrt(64))"), 1.375F, 1.5F, 1.625F, 1.75F, 1.875F);
}

Test(corners, an_edit_that_indexes_by_prompt_is_not_shared_with_a_longer_run) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    const lt_run_spec three = {TOKENS(11, 12, 13), CAPTURES(TAP("logits[1]"))};
    const lt_run_spec five = {FIVE, CAPTURES(TAP("logits[1]"))};
    outcome *both =
        TRACE(engine, RUNS(three, five), EDITS(TAP(STREAM, "x + transformer.wpe.weight[prompt]")));
    assert_same_run(
        both, 1, TRACE(engine, RUNS(five), EDITS(TAP(STREAM, "x + transformer.wpe.weight[5]"))), 0);
    assert_moved(result_of(both, 1, "logits[1]"), result_of(both, 0, "logits[1]"));
}

Test(corners, a_heads_own_input_may_not_go_round_an_edit) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_tap_spec own = TAP("blocks.1.hook_k_input[:, 1]", "x + 1");
    const lt_tap_spec common = TAP("layers.1.attention_norm_output", "2 * x");
    const lt_tap_spec slope = TAP("blocks.1.hook_q_input", "grad(logits[-1, 3])");
    const outcome *refused[] = {
        try_trace(engine, &(lt_request){RUNS({FIVE}), EDITS(own, common)}),
        try_trace(engine, &(lt_request){RUNS({FIVE}), EDITS(common), CAPTURES(slope)})};
    for (int i = 0; i < LT_COUNT(refused); i++)
        cr_expect(
            strstr(refused[i]->error.message, "round the edit of layers.1.attention_norm_output"));

    const outcome *apart =
        TRACE(engine, RUNS({FIVE, EDITS(own)}, {FIVE, EDITS(common)}), CAPTURES(TAP("logits")));
    assert_same_run(apart, 1, TRACE(engine, RUNS({FIVE, EDITS(common)}), CAPTURES(TAP("logits"))),
                    0);
    assert_moved(result_of(apart, 0, "logits"), result_of(apart, 1, "logits"));
}

// A run named "short" whose ids are 11, 12, 13 and 14, where 8 rows were planned.
static lt_run_spec stops_early(void) {
    static const int32_t prompt[] = {11, 12, 13}, forced[] = {14};
    static const lt_generation_spec generation = {6, .forced_tokens = forced, .forced_count = 1};
    static const lt_tap_spec end_of_text = {"logits[3, 0]", "1000"};
    return (lt_run_spec){"short",          .tokens = prompt,
                         .token_count = 3, .edits = &end_of_text,
                         .edit_count = 1,  .generation = &generation};
}

static void assert_stopped_short(const outcome *got, int run) {
    cr_assert_eq(got->error.code, LT_OK, "%s", got->error.message);
    cr_assert_eq(got->runs[run].finish.reason, LT_FINISH_ERROR);
    cr_assert(strstr(got->runs[run].finish.error, "stopped short"));
}

Test(corners, a_list_counts_back_from_the_rows_that_there_are) {
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){0}), RUNS(stops_early()),
              CAPTURES(TAP("input_ids", "x[1:][[-1, 0]]", "sliced"),
                       TAP("input_ids", "concat([x, x])[[-1, 4]]", "joined"),
                       TAP("input_ids", "reshape(concat([x, x]), [2, -1])[:, [-1]]", "reshaped"),
                       TAP("input_ids", "(x[:, None] - x[None, :])[:, [-1]]", "outer"),
                       TAP("input_ids", "(x[:, None] - (input_ids)[2:]).T", "gathered"),
                       TAP("input_ids", "diagonal(x[:, None] + x[None, :])[[-1]]", "diagonal")));
    cr_assert_eq(got->runs[0].finish.reason, LT_FINISH_EOS);
    ASSERT_NUMBERS(result_of(got, 0, "sliced"), 14, 12);
    ASSERT_NUMBERS(result_of(got, 0, "joined"), 14, 11);
    ASSERT_NUMBERS(result_of(got, 0, "reshaped"), 14, 14);
    ASSERT_NUMBERS(result_of(got, 0, "outer"), -3, -2, -1, 0);
    ASSERT_NUMBERS(result_of(got, 0, "gathered"), -2, -1, 0, 1, -3, -2, -1, 0);
    ASSERT_NUMBERS(result_of(got, 0, "diagonal"), 28);
}

Test(corners, the_one_row_that_is_left_is_not_stretched) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_run_spec readers[] = {
        {FIVE, CAPTURES(TAP("", "(short.input_ids)[3:] + [1, 2, 3, 4, 5]"))},
        {FIVE, CAPTURES(TAP(STREAM "[:, :5]", "x + (short.input_ids)[3:]"))},
        {FIVE, CAPTURES(TAP("logits")), EDITS(TAP(STREAM "[0, :5]", "(short.input_ids)[3:]"))},
    };
    for (int i = 0; i < LT_COUNT(readers); i++)
        assert_stopped_short(try_trace(engine, &(lt_request){RUNS(stops_early(), readers[i])}), 1);
}

Test(corners, an_integer_index_lets_one_row_stand_for_all) {
    outcome *got = TRACE(open_engine("llama", (lt_engine_options){0}),
                         RUNS({"base", TOKENS(1, 2)},
                              {FIVE, CAPTURES(TAP("input_ids", "x - base.input_ids[-1]", "other"),
                                              TAP("input_ids", "x - x[:1]", "own"))}));
    ASSERT_NUMBERS(result_of(got, 1, "other"), 9, 10, 11, 12, 13);
    ASSERT_NUMBERS(result_of(got, 1, "own"), 0, 1, 2, 3, 4);
}

static lt_tap_spec reduced(const char *path, const char *expr, const char *name,
                           const lt_reduction_spec *how) {
    return (lt_tap_spec){path, expr, name, .reduction = how};
}

Test(corners, positions_that_do_not_rise_keep_the_token_axis) {
    static const lt_reduction_spec sum = {LT_REDUCTION_SUM}, top = {LT_REDUCTION_TOP_K, 2};
    static const struct {
        const char *path;
        float sum, positions[2];
    } cases[] = {
        {"input_ids[[-1, 0]]", 26, {4, 0}},
        {"input_ids[[1, 1]]", 24, {1, 1}},
        {"input_ids[::-1]", 65, {4, 3}},
        {"input_ids[[2, 0, 3, 2]]", 51, {3, 2}},
    };
    lt_engine *engine = open_engine("llama", (lt_engine_options){.max_step_rows = 2});
    for (int i = 0; i < LT_COUNT(cases); i++) {
        outcome *got = TRACE(engine, RUNS({FIVE}),
                             CAPTURES(reduced(cases[i].path, "", "sum", &sum),
                                      reduced(cases[i].path, "2 * x", "top", &top)));
        ASSERT_NUMBERS(result_of(got, 0, "sum"), cases[i].sum);
        assert_numbers(result_of(got, 0, "top.positions"), cases[i].positions, 2);
    }
    outcome *got = TRACE(engine, RUNS(stops_early()),
                         CAPTURES(reduced("input_ids[::-1]", "1 * x", "top", &top)));
    ASSERT_NUMBERS(result_of(got, 0, "top.values"), 14, 13);
    ASSERT_NUMBERS(result_of(got, 0, "top.positions"), 3, 2);
}

Test(corners, a_gradient_at_positions_that_do_not_rise_keeps_the_token_axis) {
    static const lt_reduction_spec sum = {LT_REDUCTION_SUM};
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){0}), RUNS({FIVE}),
              CAPTURES(reduced(STREAM "[[4, 0]]", "grad(logits[-1, 3])", "falling", &sum),
                       reduced(STREAM "[[0, 4]]", "grad(logits[-1, 3])", "rising", &sum)));
    assert_same(result_of(got, 0, "falling"), result_of(got, 0, "rising"));
}

Test(corners, a_run_that_stops_does_not_cut_the_sum_of_another) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_run_spec whole = {"whole", TOKENS(1, 2, 3, 4, 5, 6, 7, 8)};
    lt_run_spec reader = stops_early();
    reader.capture_count = 1;
    reader.captures = &TAP("input_ids", "d = x - whole; s = sum(whole); return d, s", "c");
    outcome *got = TRACE(engine, RUNS(whole, reader));
    ASSERT_NUMBERS(result_of(got, 1, "c.d"), 10, 10, 10, 10);
    ASSERT_NUMBERS(result_of(got, 1, "c.s"), 36);
    // Here both take their rows from one read.
    reader.captures = &TAP("input_ids", "w = whole; d = x - w; s = sum(w); return d, s", "c");
    assert_stopped_short(try_trace(engine, &(lt_request){RUNS(whole, reader)}), 1);
}

Test(corners, a_mask_is_never_taken_for_rows_1_and_0) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const char *masks[] = {"x[x > 12]",
                           "x[(x > 11) * (x < 15)]",
                           "x[maximum(x < 12, x > 14)]",
                           "x[(x > 12)[::-1]]",
                           "x[max(x[:, None] == [11, 13], dim=1)]",
                           "x[[True, False, True, False, False]]"};
    for (int i = 0; i < LT_COUNT(masks); i++) {
        outcome *got =
            try_trace(engine, &(lt_request){RUNS({FIVE}), CAPTURES(TAP("input_ids", masks[i]))});
        cr_assert_eq(got->error.code, LT_INVALID_ARGUMENT, "%s", masks[i]);
        cr_assert(strstr(got->error.message, "a mask cannot index"), "%s", got->error.message);
    }
    ASSERT_NUMBERS(evaluate(engine, "x[(x > 13) * 2]"), 11, 11, 11, 13, 13);
    ASSERT_NUMBERS(evaluate(engine, "x[sum(x > 12)]"), 14);
    ASSERT_NUMBERS(evaluate(engine, "x[argmax(x > 12)]"), 13);
}

static lt_engine *holding_at_most(int64_t bytes) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_held_memory = bytes;
    return open_engine("llama", (lt_engine_options){.max_step_rows = 16, .limits = &limits});
}

Test(corners, what_expressions_keep_counts_as_held) {
    lt_engine *engine = holding_at_most(200 << 10);
    lt_tap_spec captures[20]; // each with 16 KiB or more of constants
    for (int i = 0; i < LT_COUNT(captures); i++)
        captures[i] = TAP(STREAM, format("sum(x * max(v[:, None] * v + %d))", i), format("c%d", i));
    lt_request request = {RUNS({FIVE}), .captures = captures, .capture_count = LT_COUNT(captures),
                          OPERANDS(random_operand("v", 1, LT_SHAPE(64)))};
    trace(engine, &request); // One step has all the rows, so they take turns.
    request.runs = &(lt_run_spec){RANDOM_PROMPT(20, 1)};
    outcome *got = try_trace(engine, &request);
    cr_assert_eq(got->error.code, LT_RESOURCE_EXHAUSTED);
    cr_assert(strstr(got->error.message, "max_held_memory"), "%s", got->error.message);
    request.capture_count = 4;
    trace(engine, &request);
}

Test(corners, sources_that_are_listed_first_are_not_all_held_at_once) {
    enum { PAIRS = 60, ROWS = 8 };
    lt_run_spec runs[2 * PAIRS];
    lt_tap_spec patches[PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        runs[i] = (lt_run_spec){format("source%d", i), RANDOM_PROMPT(ROWS, (uint64_t)i + 1)};
        patches[i] = TAP(STREAM, runs[i].name);
        runs[PAIRS + i] = (lt_run_spec){RANDOM_PROMPT(ROWS, (uint64_t)i + 100),
                                        .edits = &patches[i], .edit_count = 1};
    }
    outcome *got = TRACE(holding_at_most(PAIRS / 4 * ROWS * 32L * 4), .runs = runs,
                         .run_count = LT_COUNT(runs), CAPTURES(TAP("logits[-1, :4]")));
    for (int i = 0; i < PAIRS; i++)
        assert_same_run(got, PAIRS + i, got, i);
}

Test(corners, integer_operands_are_known_before_the_run) {
    const int32_t two = 2, span[] = {1, 4};
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){0}), RUNS({FIVE}),
              OPERANDS({"k", LT_I32, 0, NULL, &two, sizeof two},
                       {"span", LT_I32, 1, (const int64_t[]){2}, span, sizeof span}),
              CAPTURES(TAP("input_ids[k + 1]"), TAP("input_ids[-k]"), TAP("input_ids[k:2 * k]"),
                       TAP("input_ids[span[0]:span[-1]]"), TAP("input_ids", "topk(x, k)", "top")));
    ASSERT_NUMBERS(result_of(got, 0, "input_ids[k + 1]"), 14);
    ASSERT_NUMBERS(result_of(got, 0, "input_ids[-k]"), 14);
    ASSERT_NUMBERS(result_of(got, 0, "input_ids[k:2 * k]"), 13, 14);
    ASSERT_NUMBERS(result_of(got, 0, "input_ids[span[0]:span[-1]]"), 12, 13, 14);
    ASSERT_NUMBERS(result_of(got, 0, "top.values"), 15, 14);
}

Test(corners, a_fused_output_shows_the_edits_of_its_views) {
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){0}),
              RUNS({FIVE}, {FIVE, EDITS(TAP("layers.1.self_attn.q_proj.output[:, 0]",
                                            "layers.1.self_attn.qkv_proj.output[:, 1]"),
                                        TAP("layers.1.mlp.up_proj.output[:, -1]", "7"))}),
              CAPTURES(TAP("layers.1.self_attn.qkv_proj.output[2, :2]", "", "qkv"),
                       TAP("layers.1.mlp.gate_up_proj.output[2, -1]", "", "up")));
    float second = result_of(got, 0, "qkv")->floats[1];
    cr_assert_float_eq(result_of(got, 1, "qkv")->floats[0], second, 1e-5);
    assert_moved(result_of(got, 1, "qkv"), result_of(got, 0, "qkv"));
    ASSERT_NUMBERS(result_of(got, 1, "up"), 7);
}

Test(corners, a_long_expression_counts_for_each_run_that_has_it) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_plan_memory = 1 << 20;
    lt_engine *engine = open_engine("llama", (lt_engine_options){.limits = &limits});
    lt_run_spec runs[40];
    for (int i = 0; i < LT_COUNT(runs); i++)
        runs[i] = (lt_run_spec){RANDOM_PROMPT(1, 1)};
    lt_request request = {runs, 10, CAPTURES(TAP("input_ids", format("%60000s", "x"), "c"))};
    trace(engine, &request);
    request.run_count = LT_COUNT(runs);
    outcome *got = try_trace(engine, &request);
    cr_assert_eq(got->error.code, LT_RESOURCE_EXHAUSTED);
    cr_assert(strstr(got->error.message, "max_plan_memory"), "%s", got->error.message);
}

Test(corners, a_patch_of_another_column_is_no_copy) {
    outcome *got = TRACE(
        open_engine("llama", (lt_engine_options){0}),
        RUNS({"clean", TOKENS(11, 12, 13)}, {FIVE, EDITS(TAP(STREAM "[0, prompt]", "clean"))}),
        CAPTURES(TAP(STREAM "[0]", "", "row")));
    cr_assert_eq(result_of(got, 1, "row")->floats[5], result_of(got, 0, "row")->floats[3]);
    assert_moved(result_of(got, 1, "row"), result_of(got, 0, "row"));
}
