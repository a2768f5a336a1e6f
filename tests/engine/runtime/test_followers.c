// A run that is fed another's tokens, and a condition that ends them both.
#include "harness.h"

TestSuite(followers, .fini = close_all);

enum { NEW_TOKENS = 9, LEADER_PROMPT = 7, FOLLOWER_PROMPT = 4 };

// The leader is run 1.
static outcome *guided(lt_engine *engine, lt_tap_spec edit, const char *stop_when) {
    return try_trace(
        engine,
        &(lt_request){RUNS({"weak", RANDOM_PROMPT(FOLLOWER_PROMPT, 2), .follows = "leader",
                            CAPTURES(TAP("logits"))},
                           {"leader", RANDOM_PROMPT(LEADER_PROMPT, 1), EDITS(edit),
                            CAPTURES(TAP("logits[-1:]", "", "logits")),
                            GENERATE(NEW_TOKENS, .ignore_eos = true, .stop_when = stop_when)})});
}

static uint64_t steps_of(lt_engine *engine) {
    return lt_engine_read_stats(engine).steps;
}

Test(followers, a_follower_is_its_prompt_and_then_the_leaders_tokens) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const outcome *got = guided(engine, TAP("logits[-1:]", "x + 2 * (x - weak)"), NULL);
    cr_assert_eq(got->runs[1].tokens.count, NEW_TOKENS, "%s", got->error.message);
    cr_expect_eq(steps_of(engine), NEW_TOKENS, "the two do not share their steps");
    cr_expect(got->runs[0].tokens.count == 0 && got->runs[0].finish.reason == LT_FINISH_PROMPT);
    const outcome *forced =
        TRACE(engine, RUNS({RANDOM_PROMPT(FOLLOWER_PROMPT, 2), CAPTURES(TAP("logits")),
                            GENERATE(0, .forced_tokens = got->runs[1].tokens.items,
                                     .forced_count = NEW_TOKENS)}));
    assert_same(result_of(got, 0, "logits"), result_of(forced, 0, "logits"));
    assert_moved(result_of(got, 1, "logits"),
                 result_of(guided(engine, TAP("logits[-1:]", "x"), NULL), 1, "logits"));
}

Test(followers, a_later_value_of_a_follower_takes_a_step_of_its_own) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_tap_spec edit =
        TAP("layers.0.layer_output[-1:]", "x + weak.layers.1.layer_output[-1:]");
    const outcome *got = guided(engine, edit, NULL);
    cr_expect_eq(steps_of(engine), 2 * (uint64_t)NEW_TOKENS);
    const lt_generation_spec *forced = &(lt_generation_spec){
        .forced_tokens = got->runs[1].tokens.items, .forced_count = NEW_TOKENS};
    const outcome *want =
        TRACE(engine, RUNS({"weak", RANDOM_PROMPT(FOLLOWER_PROMPT, 2), .generation = forced},
                           {RANDOM_PROMPT(LEADER_PROMPT, 1), EDITS(edit), .generation = forced,
                            CAPTURES(TAP("logits[-1:]", "", "logits"))}));
    assert_same(result_of(got, 1, "logits"), result_of(want, 1, "logits"));
}

Test(followers, a_condition_ends_the_follower_too) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const outcome *got = guided(engine, TAP("logits[-1:]", "x - weak"), "positions == prompt + 1");
    cr_assert(got->runs[1].finish.reason == LT_FINISH_CONDITION && got->runs[1].tokens.count == 3);
    cr_expect_eq(result_of(got, 0, "logits")->shape[0], FOLLOWER_PROMPT + 2);
    cr_expect_eq(result_of(got, 1, "logits")->shape[0], 3);
}

Test(followers, a_failure_of_either_ends_both) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_tap_spec broken = TAP("logits[prompt + 2]", "x[input_ids[0] + 9999] + x");
    for (int failing = 0; failing < 2; failing++) {
        const outcome *got = try_trace(
            engine, &(lt_request){RUNS({"weak", RANDOM_PROMPT(3, 2), .follows = "leader",
                                        .edits = &broken, .edit_count = failing == 0},
                                       {"leader", RANDOM_PROMPT(5, 1),
                                        EDITS(TAP("logits[-1:]", "x - weak"),
                                              failing == 1 ? broken : TAP("logits[0]", "x")),
                                        GENERATE(NEW_TOKENS, .ignore_eos = true)})});
        cr_assert_eq(got->error.code, LT_OK, "%s", got->error.message);
        for (int run = 0; run < 2; run++)
            cr_expect(strstr(got->runs[run].finish.error, "out of range"), "run %d", run);
        cr_expect_eq(got->runs[1].tokens.count, 3);
    }
}

Test(followers, many_followers_of_one_run_start_in_the_smallest_steps) {
    enum { FOLLOWERS = 12 };
    lt_engine *engine = open_engine("llama", (lt_engine_options){.max_step_rows = 1});
    lt_run_spec runs[FOLLOWERS + 1] = {
        [FOLLOWERS] = {"leader", TOKENS(1, 2), GENERATE(3, .ignore_eos = true)}};
    const lt_tap_spec capture = TAP("input_ids");
    for (int i = 0; i < FOLLOWERS; i++)
        runs[i] = (lt_run_spec){RANDOM_PROMPT(2, (uint64_t)i), .captures = &capture,
                                .capture_count = 1, .follows = "leader"};
    const outcome *got = TRACE(engine, runs, FOLLOWERS + 1);
    for (int i = 0; i < FOLLOWERS; i++)
        cr_expect_eq(result_of(got, i, "input_ids")->ints[3], got->runs[FOLLOWERS].tokens.items[1]);
}

Test(followers, a_pair_that_the_cache_cannot_hold_is_refused) {
    lt_engine *roomy = open_engine("llama", (lt_engine_options){0});
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.cache_bytes = cache_bytes_of(roomy, 3)});
    const outcome *got = try_trace(
        engine, &(lt_request){RUNS({RANDOM_PROMPT(20, 2), CAPTURES(TAP("logits")), .follows = "a"},
                                   {"a", RANDOM_PROMPT(20, 1), GENERATE(4)})});
    cr_expect(got->error.code == LT_RESOURCE_EXHAUSTED && strstr(got->error.message, "cache_bytes"),
              "%s", got->error.message);
}
