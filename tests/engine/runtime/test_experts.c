// Routing through the whole engine. test_families.c holds its values and edits against
// transformers.
#include "harness.h"

TestSuite(experts, .fini = close_all);

#define LOGITS "layers.0.mlp.router_logits"
#define INDICES "layers.0.mlp.expert_indices"
#define WEIGHTS "layers.0.mlp.expert_weights"
#define OUTPUT "layers.0.mlp.mlp_output"

// OLMoE's fixture has five experts of width 12, and a token takes two.
static lt_engine *open_olmoe(void) {
    return open_engine("olmoe", (lt_engine_options){.max_step_rows = 7});
}

static lt_operand_spec integers(const char *name, const int32_t *numbers, int64_t count) {
    lt_operand_spec spec = random_operand(name, 0, LT_SHAPE(count));
    spec.dtype = LT_I32;
    spec.data = numbers;
    return spec;
}

Test(experts, indices_are_integers_with_the_best_first) {
    const outcome *got =
        TRACE(open_olmoe(), RUNS({RANDOM_PROMPT(9, 1), GENERATE(3, .ignore_eos = true)}),
              CAPTURES(TAP(INDICES), TAP(WEIGHTS), TAP(LOGITS, "topk(x, 2).indices", "best"),
                       TAP(INDICES, "gather(softmax(" LOGITS "), x)", "chances")));
    const result *indices = result_of(got, 0, INDICES);
    cr_assert(indices->dtype == LT_I32 && indices->count == 11 * 2);
    cr_assert_arr_eq(indices->ints, result_of(got, 0, "best")->ints, indices->bytes);
    assert_same(result_of(got, 0, WEIGHTS), result_of(got, 0, "chances"));
}

Test(experts, a_forced_expert_gives_what_its_weights_compute) {
    const char *alone = "h = x @ layers.0.mlp.experts.gate_up_proj[3].T\n"
                        "(silu(h[:, :12]) * h[:, 12:]) @ layers.0.mlp.experts.down_proj[3].T";
    const outcome *got = TRACE(
        open_olmoe(), CAPTURES(TAP(OUTPUT), TAP("layers.0.mlp_input", alone, "alone")),
        RUNS({RANDOM_PROMPT(6, 1), EDITS(TAP(INDICES "[:, 0]", "3"), TAP(WEIGHTS, "[1, 0]"))},
             {RANDOM_PROMPT(6, 1), EDITS(TAP(INDICES, "[3, 3]"), TAP(WEIGHTS, "0.5"))},
             {RANDOM_PROMPT(6, 1), EDITS(TAP(LOGITS "[:, 3]", "1000"))}, {RANDOM_PROMPT(6, 1)}));
    for (int run = 0; run < 3; run++)
        assert_close(result_of(got, run, OUTPUT), as_expected(result_of(got, 3, "alone")));
    assert_moved(result_of(got, 0, OUTPUT), result_of(got, 3, OUTPUT));
}

Test(experts, one_can_be_ablated_or_banned) {
    const outcome *got =
        TRACE(open_olmoe(), CAPTURES(TAP(INDICES), TAP(WEIGHTS), TAP("logits")),
              RUNS({RANDOM_PROMPT(9, 1)},
                   {RANDOM_PROMPT(9, 1), EDITS(TAP(WEIGHTS, "where(" INDICES " == 2, 0, x)"))},
                   {RANDOM_PROMPT(9, 1), EDITS(TAP(LOGITS "[:, 2]", "-inf"))}));
    for (int i = 0; i < 9 * 2; i++) {
        const bool ablated = result_of(got, 0, INDICES)->ints[i] == 2;
        cr_expect_eq(result_of(got, 1, WEIGHTS)->floats[i] == 0, ablated);
        cr_expect_neq(result_of(got, 2, INDICES)->ints[i], 2);
    }
    assert_moved(result_of(got, 1, "logits"), result_of(got, 0, "logits"));
    assert_moved(result_of(got, 2, "logits"), result_of(got, 1, "logits"));
}

Test(experts, renormalising_survives_forcing_the_unlikeliest) {
    const outcome *got =
        TRACE(open_engine("mixtral", (lt_engine_options){0}),
              RUNS({TOKENS(5), CAPTURES(TAP(WEIGHTS)),
                    EDITS(TAP(LOGITS, "[0, 0, -500, -500]"), TAP(INDICES, "[2, 3]"))}));
    cr_assert_arr_eq(result_of(got, 0, WEIGHTS)->floats, ((float[]){0.5F, 0.5F}), 8);
}

Test(experts, routing_can_be_patched_from_another_run) {
    const outcome *got =
        TRACE(open_olmoe(), CAPTURES(TAP(INDICES), TAP("logits")),
              RUNS({"other", RANDOM_PROMPT(6, 2)}, {RANDOM_PROMPT(6, 1)},
                   {RANDOM_PROMPT(6, 1), EDITS(TAP(INDICES, "other"), TAP(WEIGHTS, "other"))},
                   {RANDOM_PROMPT(6, 1), EDITS(TAP(LOGITS, "other"))},
                   {RANDOM_PROMPT(6, 1), EDITS(TAP(INDICES, "topk(other." LOGITS ", 2).indices"),
                                               TAP(WEIGHTS, "other"))}));
    assert_moved(result_of(got, 2, "logits"), result_of(got, 1, "logits"));
    for (int run = 2; run < 5; run++) {
        cr_assert_arr_eq(result_of(got, run, INDICES)->ints, result_of(got, 0, INDICES)->ints,
                         6 * 2 * sizeof(int32_t));
        assert_same(result_of(got, run, "logits"), result_of(got, 2, "logits"));
    }
}

Test(experts, indices_that_are_plainly_wrong_are_refused) {
    static const char *const wrong[][2] = {
        {"5", "no expert 5: the experts are 0 to 4"},
        {"[0, -1]", "no expert -1"},
        {"1.5", "must be integers"},
        {"x / 2", "must be integers"},
        {"inf", "must be integers"},
        {LOGITS "[:, :2]", "must be integers"},
    };
    lt_engine *engine = open_olmoe();
    for (int i = 0; i < LT_COUNT(wrong); i++) {
        const lt_request request = {RUNS({TOKENS(1, 2), EDITS(TAP(INDICES, wrong[i][0]))})};
        const lt_error error = try_trace(engine, &request)->error;
        cr_expect(error.code == LT_INVALID_ARGUMENT && strstr(error.message, wrong[i][1]), "%s: %s",
                  wrong[i][0], error.message);
    }
}

Test(experts, an_index_that_turns_out_wrong_ends_its_run_alone) {
    lt_engine *engine = open_olmoe();
    const lt_request bystander = {
        RUNS({RANDOM_PROMPT(4, 1), GENERATE(8, .ignore_eos = true), CAPTURES(TAP("logits"))})};
    const outcome *alone = trace(engine, &bystander);
    outcome *beside = start(engine, &bystander);
    const outcome *got = try_trace(
        engine,
        &(lt_request){CAPTURES(TAP("logits", "", "_all")),
                      OPERANDS(integers("given", (int32_t[]){0, 5}, 2)),
                      RUNS(bystander.runs[0], {RANDOM_PROMPT(4, 1), EDITS(TAP(INDICES, "x + 4"))},
                           {RANDOM_PROMPT(4, 1), EDITS(TAP(INDICES "[2, 0]", "x - 5"))},
                           {RANDOM_PROMPT(4, 1), EDITS(TAP(INDICES, "x * 1e20 * 1e20"))},
                           {RANDOM_PROMPT(4, 1), GENERATE(8, .ignore_eos = true),
                            EDITS(TAP(INDICES "[8:]", "given"))})});
    cr_assert_eq(got->error.code, LT_OK, "%s", got->error.message);
    for (int run = 1; run < 5; run++) {
        const lt_finish_event *end = &got->runs[run].finish;
        cr_expect(end->reason == LT_FINISH_ERROR && strstr(end->error, "expert_indices") &&
                      strstr(end->error, "out of range"),
                  "run %d", run);
    }
    assert_same_run(got, 0, alone, 0);
    assert_same_run(finish(beside), 0, alone, 0);
}

// The two logits are equal but for rounding, which a replay does otherwise than a step. A logit
// that was not chosen has no gradient.
Test(experts, a_gradient_follows_the_choice_that_the_step_made) {
    const char *tie = "layers.0.mlp_input[:, :1]";
    const outcome *got = TRACE(
        open_engine("mixtral", (lt_engine_options){0}),
        RUNS({"plain", RANDOM_PROMPT(12, 1)},
             {RANDOM_PROMPT(12, 1),
              EDITS(TAP(LOGITS, format("[9, 0, 0, -9] + ([0, 1, -1, 0] * (%s - plain.%s)) * 1000",
                                       tie, tie)),
                    TAP(WEIGHTS, "x * [1, 1000]")),
              CAPTURES(TAP(INDICES), TAP(LOGITS, "grad(sum(" OUTPUT " ** 2))", "g"))}));
    const int32_t *indices = result_of(got, 1, INDICES)->ints;
    const float *gradient = result_of(got, 1, "g")->floats;
    for (ptrdiff_t row = 0; row < 12; row++) {
        const int32_t second = indices[2 * row + 1];
        cr_expect(gradient[4 * row + second] != 0 && gradient[4 * row + 3 - second] == 0);
    }
}

static outcome *rerouted_generation(lt_engine *engine) {
    return TRACE(engine, CAPTURES(TAP("logits"), TAP(WEIGHTS)),
                 OPERANDS(integers("given", (int32_t[]){4, 0}, 2)),
                 RUNS({RANDOM_PROMPT(3, 1), GENERATE(14, .ignore_eos = true),
                       EDITS(TAP(INDICES "[5::2]", "given"), TAP(WEIGHTS "[5:, 1]", "0"))},
                      {RANDOM_PROMPT(3, 2), GENERATE(14, .ignore_eos = true),
                       EDITS(TAP("layers.1.mlp.router_logits[5:, 2]", "-inf"))},
                      {RANDOM_PROMPT(3, 3), GENERATE(14, .ignore_eos = true)}));
}

Test(experts, routing_and_its_edits_stay_inside_a_graph) {
    if (is_exact())
        cr_skip_test("needs a GPU or the emulator");
    lt_engine *engine = open_engine("olmoe", (lt_engine_options){.dtype = LT_F32});
    const outcome *replayed = rerouted_generation(engine);
    const lt_engine_stats stats = lt_engine_read_stats(engine);
    cr_assert_gt(stats.graph_steps, stats.steps / 2);
    const outcome *on_cpu =
        rerouted_generation(open_engine("olmoe", (lt_engine_options){.device = "cpu"}));
    for (int run = 0; run < 3; run++)
        assert_same_run(replayed, run, on_cpu, run);
}
