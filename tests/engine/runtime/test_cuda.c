// What only the CUDA back end has: graphs, 16-bit products, and memory that runs out.
#include "cuda/loader.h"
#include "runtime/core/engine_state.h"

// After the engine's headers, in which `format` is an attribute.
#include "harness.h"

#include <math.h>
#include <stdlib.h>

static void need_emulator(void) {
    if (!lt_cuda_is_emulated())
        cr_skip_test("needs the emulator");
}

static void need_cuda(void) {
    if (is_exact())
        cr_skip_test("needs a GPU or the emulator");
}

TestSuite(cuda, .fini = close_all);

// Rows come and go, and what is edited and captured changes every few steps.
static outcome *changing_taps(lt_engine *engine, const char *strength) {
    const char *steer = format("x + %s * v", strength);
    return TRACE(
        engine,
        RUNS({.name = "first",
              RANDOM_PROMPT(5, 1),
              GENERATE(30, .ignore_eos = true),
              EDITS(TAP("layers.0.layer_output[8:12]", steer),
                    TAP("layers.2.layer_output[11:16]", steer)),
              CAPTURES(TAP("logits"), TAP("layers.*.layer_output[10:20:3]"))},
             {RANDOM_PROMPT(9, 2),
              GENERATE(24, .ignore_eos = true, .temperature = 1, .seeded = true),
              EDITS(TAP("layers.1.layer_output[13:30:2]", format("x - %s * v", strength))),
              CAPTURES(TAP("logits"), TAP("layers.3.mlp.mlp_neurons[22:]"))},
             {RANDOM_PROMPT(5, 3), GENERATE(20, .ignore_eos = true),
              EDITS(TAP("layers.3.self_attn.attention_head_outputs[9:15, 1]", "0"),
                    TAP("layers.1.layer_output[18:22]", "first.layers.1.layer_output[2]")),
              CAPTURES(TAP("logits"))},
             {RANDOM_PROMPT(2, 4), GENERATE(7, .ignore_eos = true), CAPTURES(TAP("logits"))},
             {RANDOM_PROMPT(17, 5), GENERATE(4, .ignore_eos = true)}),
        OPERANDS(random_operand("v", 6, LT_SHAPE(32))));
}

Test(cuda, graphs_replay_changing_taps_as_eager_steps_run_them) {
    need_emulator();
    lt_engine_options options = {.prefix_cache_bytes = -1};
    lt_engine *replaying = open_engine("llama", options);
    outcome *replayed = changing_taps(replaying, "2");
    lt_engine_stats stats = lt_engine_read_stats(replaying);
    cr_assert_gt(stats.graph_steps, stats.steps / 2);
    assert_moved(result_of(replayed, 0, "logits"),
                 result_of(changing_taps(replaying, "0"), 0, "logits"));
    close_engine(replaying);

    setenv("LAYERTAP_EMULATOR_GRAPHS", "0", 1);
    lt_engine *eager = open_engine("llama", options);
    outcome *stepped = changing_taps(eager, "2");
    cr_assert_eq(lt_engine_read_stats(eager).graph_steps, 0);
    cr_expect_eq(stats.slow_paths[LT_SLOW_GRAPH_UNRECORDED], 0);
    cr_expect_gt(lt_engine_read_stats(eager).slow_paths[LT_SLOW_GRAPH_UNRECORDED], 0);
    cr_assert_eq(replayed->results.count, stepped->results.count);
    for (int i = 0; i < replayed->results.count; i++) {
        const result *got = &replayed->results.items[i];
        const result *want = result_at(stepped, (int)got->run, got->name, got->path);
        cr_assert(got->bytes == want->bytes && memcmp(got->data, want->data, got->bytes) == 0,
                  "%s of run %u", got->path, got->run);
    }
    outcome *on_cpu =
        changing_taps(open_engine("llama", (lt_engine_options){.device = "cpu"}), "2");
    for (int run = 0; run < (int)replayed->request.run_count; run++)
        assert_same_run(replayed, run, on_cpu, run);
}

// The prompt takes tensor cores, and the forced tokens graphs.
static const result *logits_in(const char *family, const char *device, lt_dtype dtype) {
    lt_engine *engine = open_engine(family, (lt_engine_options){.device = device, .dtype = dtype});
    int32_t *tokens = LT_NEW(test_arena(), int32_t, 28);
    for (int i = 0; i < 28; i++)
        tokens[i] = 1 + i * 7 % 23;
    outcome *got =
        TRACE(engine, RUNS({.tokens = tokens,
                            .token_count = 22,
                            CAPTURES(TAP("logits")),
                            GENERATE(6, .forced_tokens = tokens + 22, .forced_count = 6)}));
    close_engine(engine);
    return result_of(got, 0, "logits");
}

Test(cuda, sixteen_bit_models_stay_near_the_cpus_float32) {
    need_cuda();
    static const char *const families[] = {"gpt2", "gemma2"};
    for (int i = 0; i < LT_COUNT(families); i++)
        for (lt_dtype dtype = LT_F16; dtype <= LT_BF16; dtype++) {
            lt_expected want = as_expected(logits_in(families[i], "cpu", dtype));
            double error = lt_expected_error(&want, logits_in(families[i], "cuda", dtype)->floats);
            cr_expect_lt(error, dtype == LT_F16 ? 5e-3 : 4e-2, "%s", families[i]);
            cr_expect_gt(error, LT_FIXTURE_TOLERANCE, "%s ran in float32", families[i]);
        }
}

// Each edit makes what comes next too large: the gate's result, a cached value, and a query.
Test(cuda, a_float16_overflow_fails_its_own_run_alone) {
    static const char *const paths[] = {"layers.1.mlp.up_proj.input",
                                        "layers.2.self_attn.v_proj.output",
                                        "layers.0.self_attn.q_proj.output[6:]"};
    need_cuda();
    lt_engine *engine = open_engine("llama", (lt_engine_options){.dtype = LT_F16});
    // An invariant engine scales the gate's result into range.
    for (int i = keeps_bits(); i < LT_COUNT(paths); i++) {
        outcome *got = try_trace(
            engine,
            &(lt_request){RUNS(
                {RANDOM_PROMPT(7, 1), CAPTURES(TAP("layers.0.layer_output"))},
                {RANDOM_PROMPT(4, 2), GENERATE(6, .ignore_eos = true), CAPTURES(TAP("logits"))},
                {RANDOM_PROMPT(3, 3), GENERATE(6, .ignore_eos = true),
                 EDITS(TAP(paths[i], "1e9 * x")), CAPTURES(TAP("logits"))})});
        cr_assert_eq(got->error.code, LT_OK, "%s", got->error.message);
        cr_expect_neq(got->runs[0].finish.reason, LT_FINISH_ERROR);
        cr_expect_eq(got->runs[1].tokens.count, 6);
        cr_assert_eq(got->runs[2].finish.reason, LT_FINISH_ERROR, "%s", paths[i]);
        cr_expect(strstr(got->runs[2].finish.error, "too large for float16"), "%s",
                  got->runs[2].finish.error);
    }
}

// A tapped value reaches its product in float32, and that scales each row into float16's range.
Test(cuda, float16_takes_large_edits_and_small_gradients) {
    need_cuda();
    const lt_request request = {
        RUNS({RANDOM_PROMPT(5, 1), EDITS(TAP("layers.1.mlp.mlp_neurons", "1e7 * x")),
              CAPTURES(TAP("layers.1.layer_output", "", "large"))},
             {RANDOM_PROMPT(5, 1),
              CAPTURES(TAP("layers.0.layer_output", "grad(1e-9 * logits[-1, 5])", "small"))})};
    outcome *want = trace(
        open_engine("llama", (lt_engine_options){.device = "cpu", .dtype = LT_F16}), &request);
    outcome *got = trace(open_engine("llama", (lt_engine_options){.dtype = LT_F16}), &request);
    for (int run = 0; run < 2; run++) {
        const result *right = result_of(want, run, run ? "small" : "large");
        const result *found = result_of(got, run, run ? "small" : "large");
        double error = 0, size = 0;
        for (int64_t i = 0; i < right->count; i++) {
            error += pow(found->floats[i] - right->floats[i], 2);
            size += pow(right->floats[i], 2);
        }
        cr_expect_lt(sqrt(error / size), 5e-3, "%s", right->name);
    }
}

// One run's logits: generated beside others that tap its blocks, and then read alone in small
// steps.
static bool has_one_set_of_bits(const char *family, lt_engine_options options) {
    options.prefix_cache_bytes = -1;
    lt_engine *engine = open_engine(family, options);
    const int32_t *tokens = random_tokens(24, 1);
    outcome *crowded =
        TRACE(engine, RUNS({.tokens = tokens,
                            .token_count = 19,
                            CAPTURES(TAP("logits")),
                            GENERATE(5, .forced_tokens = tokens + 19, .forced_count = 5)},
                           {RANDOM_PROMPT(30, 2), GENERATE(2, .ignore_eos = true),
                            CAPTURES(TAP("layers.*.self_attn.attention_head_outputs"),
                                     TAP("layers.*.mlp.input"))},
                           {RANDOM_PROMPT(3, 3), GENERATE(4, .ignore_eos = true)}));
    close_engine(engine);
    options.max_step_rows = 9;
    engine = open_engine(family, options);
    outcome *alone =
        TRACE(engine, RUNS({.tokens = tokens, .token_count = 23, CAPTURES(TAP("logits"))}));
    close_engine(engine);
    const result *one = result_of(crowded, 0, "logits"), *other = result_of(alone, 0, "logits");
    cr_assert_eq(one->bytes, other->bytes);
    return memcmp(one->data, other->data, one->bytes) == 0;
}

Test(cuda, an_invariant_run_has_the_same_bits_in_any_batch) {
    static const char *const families[] = {"gpt2", "gemma2", "qwen3_moe"};
    need_cuda();
    for (int i = 0; i < LT_COUNT(families); i++)
        for (lt_dtype dtype = LT_F32; dtype <= LT_BF16; dtype++)
            cr_expect(
                has_one_set_of_bits(families[i],
                                    (lt_engine_options){.dtype = dtype, .batch_invariant = true}),
                "%s in %s", families[i], lt_dtype_name(dtype));
    cr_expect(has_one_set_of_bits(
        "llama",
        (lt_engine_options){.dtype = LT_BF16, .quantise = LT_MXFP8, .batch_invariant = true}));
    if (lt_cuda_is_emulated() && !keeps_bits())
        cr_expect_not(has_one_set_of_bits("gpt2", (lt_engine_options){0}), "so the test can tell");
}

Test(cuda, running_out_of_memory_fails_one_request) {
    need_emulator();
    setenv("LAYERTAP_EMULATOR_MEMORY_MIB", "200", 1); // which leaves about 30 free
    lt_engine *engine = open_engine("llama", (lt_engine_options){.prefix_cache_bytes = -1});
    const lt_request bystander = {
        RUNS({RANDOM_PROMPT(6, 1), GENERATE(150, .ignore_eos = true), CAPTURES(TAP("logits"))})};
    outcome *alone = trace(engine, &bystander), *beside = start(engine, &bystander);

    // Each takes 64 MiB: as an operand, in a capture, and inside a step.
    const char *square = "softmax(reshape(u, [-1, 1]) * u * sum(x))";
    const lt_request greedy[] = {
        {RUNS({TOKENS(1, 2), CAPTURES(TAP("layers.1.layer_output", "x @ w"))}),
         OPERANDS(random_operand("w", 1, LT_SHAPE(32, 1 << 19)))},
        {RUNS({TOKENS(1, 2), CAPTURES(TAP("layers.1.layer_output", square))}),
         OPERANDS(random_operand("u", 2, LT_SHAPE(4096)))},
        {RUNS({TOKENS(1, 2), CAPTURES(TAP("logits")),
               EDITS(TAP("layers.1.layer_output", format("x * sum(%s)", square)))}),
         OPERANDS(random_operand("u", 2, LT_SHAPE(4096)))},
    };
    for (int i = 0; i < LT_COUNT(greedy); i++) {
        outcome *got = try_trace(engine, &greedy[i]);
        cr_expect_eq(got->error.code, LT_RESOURCE_EXHAUSTED, "%d: %s", i, got->error.message);
        cr_expect(strstr(got->error.message, "memory"), "%s", got->error.message);
    }
    cr_assert_eq(finish(beside)->error.code, LT_OK, "%s", beside->error.message);
    assert_same_run(beside, 0, alone, 0);
    assert_same_run(trace(engine, &bystander), 0, alone, 0);
}

// The workspace has no room for every head's contribution in each row of a full step.
Test(cuda, wide_taps_take_temporary_memory_or_smaller_steps) {
    need_emulator();
    setenv("LAYERTAP_EMULATOR_MEMORY_MIB", "200", 1);
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.max_step_rows = 640, .prefix_cache_bytes = -1});
    lt_run_spec runs[16];
    for (int i = 0; i < LT_COUNT(runs); i++)
        runs[i] = (lt_run_spec){RANDOM_PROMPT(40, (uint64_t)i + 1)};
    const lt_request request = {
        runs, LT_COUNT(runs), CAPTURES(TAP("layers.1.self_attn.attention_head_contributions[-1]"))};
    const outcome *roomy = trace(engine, &request);
    cr_assert_eq(lt_engine_read_stats(engine).steps, 1);

    lt_backend *card = engine->backend; // The engine is idle.
    const int64_t ballast_bytes = card->free_bytes(card) - (512 << 10);
    void *ballast = card->allocate(card, ballast_bytes);
    cr_assert_not_null(ballast);
    const outcome *tight = trace(engine, &request);
    card->free(card, ballast, ballast_bytes);
    cr_assert_gt(lt_engine_read_stats(engine).steps, 2);
    cr_assert_eq(tight->block_rows, roomy->block_rows);
    for (int i = 0; i < LT_COUNT(runs); i++)
        assert_same_run(tight, i, roomy, i);
}
