// Paths over blocks that do not all have the same values.
#include "harness.h"

TestSuite(wildcards, .fini = close_all);

// In this fixture, block 0 is a mixture of experts and block 1 is dense.
static lt_engine *open_mixed(void) {
    return open_engine("qwen3_moe", (lt_engine_options){0});
}

Test(wildcards, stand_for_the_blocks_that_have_the_value) {
    const char *const cases[][2] = {
        {"layers.*.mlp.router_logits", "layers.0.mlp.router_logits"},
        {"layers[:].mlp.mlp_neurons", "layers.1.mlp.mlp_neurons"},
        {"blocks.*.mlp.hook_post", "layers.1.mlp.mlp_neurons"},
        {"model.layers.*.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"},
    };
    lt_engine *engine = open_mixed();
    for (int i = 0; i < LT_COUNT(cases); i++) {
        const outcome *got = TRACE(engine, RUNS({RANDOM_PROMPT(5, 1)}), CAPTURES(TAP(cases[i][0])));
        const outcome *want =
            TRACE(engine, RUNS({RANDOM_PROMPT(5, 1)}), CAPTURES(TAP(cases[i][1])));
        cr_assert_eq(got->results.count, 1, "%s", cases[i][0]);
        cr_expect_str_eq(got->results.items[0].path, cases[i][1]);
        assert_same(got->results.items, want->results.items);
    }
}

Test(wildcards, edit_the_blocks_that_have_the_value) {
    const outcome *got =
        TRACE(open_mixed(), CAPTURES(TAP("logits")),
              RUNS({RANDOM_PROMPT(5, 1)},
                   {RANDOM_PROMPT(5, 1), EDITS(TAP("layers.*.mlp.mlp_neurons", "x * layer / 4"))},
                   {RANDOM_PROMPT(5, 1), EDITS(TAP("layers.1.mlp.mlp_neurons", "x / 4"))}));
    assert_same(result_of(got, 1, "logits"), result_of(got, 2, "logits"));
    assert_moved(result_of(got, 1, "logits"), result_of(got, 0, "logits"));
}

Test(wildcards, say_why_a_block_that_was_asked_for_lacks_the_value) {
    const char *const cases[][2] = {
        {"layers[[0, 1]].mlp.router_logits",
         "layers.1.mlp.router_logits is not available: this block is dense"},
        {"layers[1:].mlp.router_logits", "this block is dense"},
        {"layers.1.mlp.experts.input", "this block is dense"},
        {"model.layers.1.mlp.gate.weight", "this block is dense"},
        {"layers.*.attention_post_norm.weight", "norms before each sublayer"},
        {"layers.*.mlp.router_logitz", "unknown path \"layers.0.mlp.router_logitz\""},
        {"layers.1.mlp.down_proj.wieght", "unknown path"},
    };
    lt_engine *engine = open_mixed();
    for (int i = 0; i < LT_COUNT(cases); i++) {
        const outcome *got = try_trace(
            engine, &(lt_request){RUNS({RANDOM_PROMPT(5, 1)}), CAPTURES(TAP(cases[i][0]))});
        cr_expect_eq(got->error.code, LT_INVALID_ARGUMENT, "%s", cases[i][0]);
        cr_expect(strstr(got->error.message, cases[i][1]), "%s", got->error.message);
    }
}
