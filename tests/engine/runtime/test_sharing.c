// Only the rows that a request depends on are computed, and each of them once.
#include "harness.h"

TestSuite(sharing, .fini = close_all);

enum { BLOCKS = 4 };
#define METRIC TAP("", "logits[-1, 5] - logits[-1, 9]", "metric")
#define V random_operand("v", 1, LT_SHAPE(32))

static lt_engine *without_prefix_cache(void) {
    return open_engine("llama", (lt_engine_options){.prefix_cache_bytes = -1});
}

static uint64_t rows_to_read(lt_engine *engine, const char *path) {
    return TRACE(engine, RUNS({RANDOM_PROMPT(16, 1)}), CAPTURES(TAP(path)))->block_rows;
}

Test(sharing, rows_stop_after_the_last_value_read) {
    lt_engine *engine = without_prefix_cache();
    cr_assert_eq(rows_to_read(engine, "layers.1.layer_output[:10]"), 2 * 10);
    cr_assert_eq(rows_to_read(engine, "layers.2.layer_input[3]"), 2 * 4);
    cr_assert_eq(rows_to_read(engine, "layers.0.self_attn.attention_keys[7]"), 1);
    cr_assert_eq(rows_to_read(engine, "token_embeddings"), 0);
    cr_assert_eq(rows_to_read(engine, "lm_head.weight[3]"), 0);
}

Test(sharing, prefixes_are_shared_token_by_token_with_their_edits) {
    lt_engine *engine = without_prefix_cache();
    const lt_run_spec a = {TOKENS(1, 2, 3, 4, 5)}, b = {TOKENS(1, 2, 3, 9, 9, 9)},
                      c = {TOKENS(1, 7)};
    cr_assert_eq(TRACE(engine, RUNS(a, b, c, a), CAPTURES(METRIC))->block_rows,
                 BLOCKS * (5 + 3 + 1));
    outcome *steered = TRACE(engine, RUNS(a, b, c, a), CAPTURES(METRIC), OPERANDS(V),
                             EDITS(TAP("layers.*.layer_output[1:]", "x + v")));
    cr_assert_eq(steered->block_rows, BLOCKS * (5 + 3 + 1));
}

Test(sharing, a_twin_that_is_not_listed_is_computed_once) {
    outcome *got = TRACE(without_prefix_cache(), CAPTURES(METRIC),
                         RUNS({RANDOM_PROMPT(10, 1), EDITS(TAP("layers.1.layer_output[6]", "0"))},
                              {RANDOM_PROMPT(10, 1), EDITS(TAP("layers.2.layer_output[6]", "0"))},
                              {RANDOM_PROMPT(10, 1), EDITS(TAP("layers.2.layer_output[8]", "0"))}));
    int twin = BLOCKS * 8 + 3 * 2;
    cr_assert_eq(got->block_rows, twin + 2 * 4 + 4 + 2);
}

Test(sharing, a_patch_inside_a_common_prefix_costs_nothing) {
    lt_engine *engine = without_prefix_cache();
    const lt_run_spec clean = {"clean", TOKENS(1, 2, 3, 4, 5, 6)},
                      corrupt = {TOKENS(1, 2, 3, 9, 5)};
    lt_run_spec patched = corrupt;
    patched.edits = &TAP("layers.0.layer_output[:3]", "clean");
    patched.edit_count = 1;
    outcome *got = TRACE(engine, RUNS(clean, corrupt, patched), CAPTURES(METRIC));
    assert_same_run(got, 2, got, 1);
    cr_assert_leq(got->block_rows, BLOCKS * (6 + 2 + 2));
    patched.edits = &TAP("layers.0.layer_output[:4]", "clean");
    got = TRACE(engine, RUNS(clean, corrupt, patched), CAPTURES(METRIC));
    assert_moved(result_of(got, 2, "metric"), result_of(got, 1, "metric"));
    cr_assert_eq(got->block_rows, BLOCKS * (6 + 2) + (BLOCKS - 1) * 2);
}

Test(sharing, a_large_sweep_goes_in_waves_through_a_small_cache) {
    int count = is_exact() ? 10000 : 100;
    lt_engine *roomy = without_prefix_cache();
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.cache_bytes = cache_bytes_of(roomy, 12)});
    lt_run_spec *runs = LT_NEW(test_arena(), lt_run_spec, count);
    lt_tap_spec *edits = LT_NEW(test_arena(), lt_tap_spec, count);
    for (int i = 0; i < count; i++) {
        edits[i] = TAP(format("layers.2.layer_output[-1, %d]", i % 32), format("%d / 100", i));
        runs[i] = (lt_run_spec){RANDOM_PROMPT(20, 1), .edits = &edits[i], .edit_count = 1};
    }
    outcome *got = TRACE(engine, runs, (size_t)count, CAPTURES(METRIC));
    cr_assert_eq(got->block_rows, BLOCKS * 19 + 3 + count);
    for (int i = 0; i < count; i += count / 7)
        assert_same_run(got, i, TRACE(roomy, RUNS(runs[i]), CAPTURES(METRIC)), 0);
}

Test(sharing, the_prefix_cache_spares_rows_but_never_shortens_a_capture) {
    lt_engine *cold = without_prefix_cache(),
              *engine = open_engine("llama", (lt_engine_options){0});
    const lt_request last = {RUNS({RANDOM_PROMPT(40, 1), GENERATE(3)}),
                             CAPTURES(TAP("logits[-1]"))};
    const lt_request whole = {RUNS({RANDOM_PROMPT(40, 1)}), CAPTURES(TAP("logits"))};
    const lt_request shallow = {RUNS({RANDOM_PROMPT(40, 1)}),
                                CAPTURES(TAP("layers.0.layer_output[-1]"))};
    trace(engine, &shallow); // Its pages lack the later blocks' keys.
    cr_assert_eq(trace(engine, &last)->block_rows, BLOCKS * 42);
    outcome *warm = trace(engine, &last);
    cr_assert_eq(warm->block_rows, BLOCKS * (42 - 32));
    assert_same_run(warm, 0, trace(cold, &last), 0);
    assert_same_run(trace(engine, &whole), 0, trace(cold, &whole), 0);
    cr_assert_eq(trace(cold, &last)->block_rows, BLOCKS * 42);
}

Test(sharing, the_prefix_cache_never_holds_an_edited_row) {
    lt_engine *cold = without_prefix_cache(),
              *engine = open_engine("llama", (lt_engine_options){0});
    const char *const strengths[] = {"x + v", NULL, "x + v", NULL, "x + 2 * v"};
    const result *before = NULL;
    for (int i = 0; i < 2 * LT_COUNT(strengths); i++) {
        const char *expr = strengths[i % LT_COUNT(strengths)];
        lt_request request = {
            RUNS({RANDOM_PROMPT(40, 1)}), CAPTURES(TAP("logits[-1]")), OPERANDS(V),
            EDITS(TAP(i < 5 ? "layers.0.layer_output[3]" : "layers.1.layer_input[20]", expr))};
        request.edit_count = expr != NULL;
        const result *got = result_of(trace(engine, &request), 0, "logits[-1]");
        assert_same(got, result_of(trace(cold, &request), 0, "logits[-1]"));
        if (before)
            assert_moved(got, before);
        before = got;
    }
}

Test(sharing, the_prefix_cache_is_bounded) {
    lt_engine *sizing = without_prefix_cache();
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.prefix_cache_bytes = cache_bytes_of(sizing, 3)});
    for (uint64_t seed = 0; seed < 4; seed++)
        TRACE(engine, RUNS({RANDOM_PROMPT(70, seed)}), CAPTURES(METRIC));
    cr_assert_eq(lt_engine_read_stats(engine).pages_cached, 3);
    cr_assert_eq(TRACE(engine, RUNS({RANDOM_PROMPT(70, 3)}), CAPTURES(METRIC))->block_rows,
                 BLOCKS * (70 - 48));
}
