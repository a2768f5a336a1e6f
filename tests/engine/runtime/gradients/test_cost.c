// What a pass holds, and how it shares the engine.
#include "../harness.h"

#include <stdatomic.h>

TestSuite(cost, .fini = close_all);

#define METRIC TAP("", "log_softmax(logits[-1])[5] - logits[3, 9]", "m")
#define PATTERN "layers.1.self_attn.attention_probabilities"

static void skip_unless_on_the_cpu(void) {
    if (!is_exact())
        cr_skip_test("planning and scheduling are the same on every device");
}

static lt_engine *open_with_held_memory(const char *fixture, int64_t bytes) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_held_memory = bytes;
    return open_engine(fixture, (lt_engine_options){.limits = &limits});
}

static lt_code code_with_held_memory(const lt_request *request, int64_t bytes) {
    lt_engine *engine = open_with_held_memory("llama", bytes);
    const lt_error error = try_trace(engine, request)->error;
    cr_expect(error.code == LT_OK || strstr(error.message, "max_held_memory"), "%s", error.message);
    close_engine(engine);
    return error.code;
}

// To within 2%.
static int64_t least_held_memory(lt_request request) {
    int64_t refused = 1 << 12, enough = 1 << 24;
    request.dry_run = true;
    while (enough - refused > enough / 50) {
        const int64_t middle = (refused + enough) / 2;
        *(code_with_held_memory(&request, middle) == LT_OK ? &enough : &refused) = middle;
    }
    return enough;
}

static int64_t least_for(int rows, const char *path) {
    return least_held_memory((lt_request){
        RUNS({RANDOM_PROMPT(rows, 1), CAPTURES(METRIC, TAP(format("%s[0]", path), "grad(m)"))})});
}

Test(cost, memory_grows_with_the_square_of_the_rows_only_where_a_pattern_is_tapped) {
    skip_unless_on_the_cpu();
    cr_expect_lt(least_for(256, "token_embeddings"),
                 4.2 * (double)least_for(64, "token_embeddings"));
    cr_expect_gt(least_for(256, PATTERN), 8 * least_for(64, PATTERN));
}

// Each would fit alone. The first run's values wait for the second's gradient.
Test(cost, what_a_pass_saves_counts_with_what_the_request_holds) {
    skip_unless_on_the_cpu();
    const lt_run_spec waiting = {"a", RANDOM_PROMPT(40, 2)};
    const lt_run_spec plain = {RANDOM_PROMPT(40, 1),
                               CAPTURES(METRIC, TAP("token_embeddings", "grad(m)"))};
    const lt_run_spec reading = {RANDOM_PROMPT(40, 1),
                                 CAPTURES(METRIC, TAP("layers.*.mlp.gate_up_proj.output",
                                                      "a * sum(grad(m, token_embeddings))"))};
    const int64_t least = least_held_memory((lt_request){RUNS(plain)});
    cr_expect_eq(code_with_held_memory(&(lt_request){RUNS(plain)}, least + least / 20), LT_OK);
    const lt_request both = {RUNS(waiting, reading)};
    cr_expect_lt(least_held_memory(both), least + least / 20);
    cr_expect_eq(code_with_held_memory(&both, least + least / 20), LT_RESOURCE_EXHAUSTED);
    cr_expect_eq(code_with_held_memory(&both, 2 * least), LT_OK);
}

// With little memory a pass multiplies again, in all blocks or some; with short slices, every op
// waits in its queue.
Test(cost, neither_memory_nor_slices_change_a_bit) {
    const char *const fixtures[] = {"gemma2", "gpt2", "gpt_neox", "olmo2"};
    for (int i = 0; i < (is_exact() ? LT_COUNT(fixtures) : 1); i++) {
        lt_engine *engines[] = {
            open_engine(fixtures[i], (lt_engine_options){0}),
            open_with_held_memory(fixtures[i], 200000), open_with_held_memory(fixtures[i], 600000),
            open_engine(fixtures[i], (lt_engine_options){.short_slices = true})};
        const lt_request request = {
            OPERANDS(fixture_operand(LT_SHAPE(1))),
            RUNS({RANDOM_PROMPT(7, 1),
                  EDITS(TAP("layers.0.self_attn.o_proj.output", "x * v"),
                        TAP("layers.0.self_attn.k_proj.output[2:]", "tanh(x)"),
                        TAP("layers.1.mlp_input", "x - gather(x, [3]) * mean(x, dim=0)")),
                  CAPTURES(METRIC, TAP("layers.*.layer_input", "grad(m)", "streams"),
                           TAP("", "grad(m, v)", "operand"),
                           TAP("", "grad(m, layers.1.mlp.down_proj.weight)", "weight"),
                           TAP(PATTERN, "grad(2 * m)", "pattern"))})};
        const outcome *want = trace(engines[0], &request);
        for (int j = 1; j < LT_COUNT(engines); j++)
            assert_same_run(trace(engines[j], &request), 0, want, 0);
    }
}

// A small limit has the steps take such a formula a few rows at a time.
Test(cost, neither_the_burst_limit_nor_the_step_size_changes_a_weight_s_bits) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_burst_work = 400000;
    const lt_request request = {RUNS(
        {RANDOM_PROMPT(30, 1), EDITS(TAP("layers.0.layer_output", "x + unembed(x)[:, :32] / 4")),
         CAPTURES(TAP("", "mean(log_softmax(unembed(layers.1.layer_mid))[:, 5])", "m"),
                  TAP("", "grad(m, lm_head.weight)", "first"),
                  TAP("", "grad(sum(grad(m, lm_head.weight) ** 2), lm_head.weight)", "second"))})};
    lt_engine *tight =
        open_engine("llama", (lt_engine_options){.limits = &limits, .max_step_rows = 7});
    assert_same_run(trace(tight, &request), 0,
                    trace(open_engine("llama", (lt_engine_options){0}), &request), 0);
}

// A job's news, as the engine's thread announces it.
typedef struct {
    outcome *got;
    atomic_int count;
    const atomic_int *others;
    int others_at_first, others_at_last;
} news;

static void note(void *user) {
    news *its = user;
    if (its->others) {
        its->others_at_last = *its->others;
        if (its->count == 0)
            its->others_at_first = its->others_at_last;
    }
    its->count++;
    sem_post(&its->got->woken);
}

static void start_noting(lt_engine *engine, const lt_request *request, news *its) {
    its->got = LT_NEW(test_arena(), outcome, 1);
    its->got->runs = LT_NEW(test_arena(), run_outcome, request->run_count);
    its->got->request = *request;
    sem_init(&its->got->woken, 0, 0);
    cr_assert_eq(lt_job_prepare(engine, &its->got->request, &its->got->job, &its->got->error),
                 LT_OK, "%s", its->got->error.message);
    lt_job_start(its->got->job, note, its);
}

// The edit's ops are constants, so they lengthen the replay of one block and nothing else.
static int steps_beside_a_replay(lt_engine *engine, const news *decoding, int extra_ops) {
    const char *extra = "detach(x)";
    for (int i = 0; i < extra_ops; i++)
        extra = format("softmax(%s)", extra);
    const lt_request request = {
        RUNS({"", TOKENS(1), EDITS(TAP("layers.0.layer_mid", format("x + %s", extra), "")),
              CAPTURES(TAP("token_embeddings", "grad(sum(layers.0.layer_output))", ""))})};
    news differentiating = {.others = &decoding->count};
    start_noting(engine, &request, &differentiating);
    cr_assert_eq(finish(differentiating.got)->error.code, LT_OK);
    return differentiating.others_at_last - differentiating.others_at_first;
}

Test(cost, others_go_on_decoding_in_the_middle_of_a_block) {
    enum { RUNS_TO_DECODE = 1000, EXTRA_OPS = 60 };
    skip_unless_on_the_cpu();
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.max_step_rows = 2, .short_slices = true});
    const lt_generation_spec endless = {250, .ignore_eos = true, .forced_text = ""};
    lt_run_spec *runs = LT_NEW(test_arena(), lt_run_spec, RUNS_TO_DECODE);
    for (int i = 0; i < RUNS_TO_DECODE; i++)
        runs[i] = (lt_run_spec){"", RANDOM_PROMPT(1, 1), .generation = &endless};
    news decoding = {0};
    start_noting(engine, &(lt_request){.runs = runs, .run_count = RUNS_TO_DECODE}, &decoding);
    while (decoding.got->runs[0].tokens.count == 0 && take_event(decoding.got))
        continue;
    const int few = steps_beside_a_replay(engine, &decoding, 1);
    cr_expect_geq(steps_beside_a_replay(engine, &decoding, EXTRA_OPS), few + EXTRA_OPS - 5);
    lt_job_cancel(decoding.got->job);
    cr_expect_eq(finish(decoding.got)->error.code, LT_CANCELLED);
}
