// However rows are cut into steps and whoever they share them with, a run gets its own numbers.
#include "harness.h"

#include <math.h>

TestSuite(steps, .fini = close_all);

#define STREAM "layers.1.layer_output"
#define V random_operand("v", 1, LT_SHAPE(32))

Test(steps, the_last_token_is_the_prompts_and_not_each_chunks) {
    const int sizes[] = {64, 36, 8, 1};
    const outcome *first = NULL;
    for (int i = 0; i < LT_COUNT(sizes); i++) {
        lt_engine *engine = open_engine("llama", (lt_engine_options){.max_step_rows = sizes[i]});
        outcome *got = TRACE(engine, OPERANDS(V), RUNS({RANDOM_PROMPT(37, 1)}),
                             EDITS(TAP("layers.0.layer_output[-1]", "x + v")),
                             CAPTURES(TAP(STREAM "[-1]", "", "last"), TAP(STREAM, "", "all"),
                                      TAP(STREAM, "mean(x, dim=0)", "average")));
        cr_assert_eq(result_of(got, 0, "last")->pieces, 1);
        cr_assert_eq(result_of(got, 0, "all")->pieces, lt_div_up(37, sizes[i]), "rows stream out");
        cr_assert_arr_eq(result_of(got, 0, "last")->floats,
                         result_of(got, 0, "all")->floats + 36L * 32, 32 * sizeof(float));
        first = first ? first : got;
        assert_same_run(got, 0, first, 0);
    }
}

Test(steps, neighbours_in_any_order_change_nothing) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    const lt_run_spec runs[] = {
        {RANDOM_PROMPT(5, 1), GENERATE(3)},
        {RANDOM_PROMPT(9, 2), CAPTURES(TAP(STREAM), TAP("logits[2:4]"))},
        {RANDOM_PROMPT(7, 3), GENERATE(4), EDITS(TAP(STREAM "[2:]", "x + 3 * v")),
         CAPTURES(TAP("logits"))},
    };
    const outcome *alone[3];
    for (int i = 0; i < 3; i++)
        alone[i] = TRACE(engine, OPERANDS(V), RUNS(runs[i]));
    const int orders[6][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    for (int i = 0; i < 6; i++) {
        const int *order = orders[i];
        outcome *got =
            TRACE(engine, OPERANDS(V), RUNS(runs[order[0]], runs[order[1]], runs[order[2]]));
        for (int j = 0; j < 3; j++)
            assert_same_run(got, j, alone[order[j]], 0);
    }
}

Test(steps, a_run_that_arrives_during_decoding_gets_its_own_logits) {
    // The first job pauses after each step, so it is still decoding when the second comes.
    lt_engine *engine = open_engine("llama", (lt_engine_options){.max_unsent_bytes = 1});
    const lt_request decoding = {RUNS({RANDOM_PROMPT(5, 1), GENERATE(30, .ignore_eos = true)})};
    const lt_request late = {RUNS({RANDOM_PROMPT(9, 2), GENERATE(3)}), CAPTURES(TAP("logits"))};
    outcome *first = start(engine, &decoding);
    while (first->runs[0].tokens.count < 10)
        take_event(first);
    outcome *second = start(engine, &late);
    while (take_event(second))
        take_event(first);
    finish(first);
    assert_same_run(second, 0, trace(engine, &late), 0);
    assert_same_run(first, 0, trace(engine, &decoding), 0);
}

Test(steps, generating_under_an_edit_equals_one_prefill_under_it) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){.max_step_rows = 4});
    const lt_tap_spec edits[] = {
        TAP(STREAM "[4:]", "x + v"),
        TAP("layers.2.self_attn.attention_scores[5::2, 1, 1:3]", "x + 3"),
        TAP("layers.2.mlp.down_proj.output",
            "x + tanh(sum(layers.2.mlp.down_proj.input, dim=-1, keepdim=True))"),
    };
    lt_request request = {.edits = edits,
                          .edit_count = 3,
                          OPERANDS(V),
                          CAPTURES(TAP("logits")),
                          RUNS({RANDOM_PROMPT(6, 1), GENERATE(8, .ignore_eos = true)})};
    outcome *generated = trace(engine, &request);
    int32_t tokens[14];
    memcpy(tokens, random_tokens(6, 1), 6 * sizeof *tokens);
    memcpy(tokens + 6, generated->runs[0].tokens.items, 8 * sizeof *tokens);
    request.runs = &(lt_run_spec){.tokens = tokens, .token_count = 13};
    const result *prefilled = result_of(trace(engine, &request), 0, "logits");
    assert_same(result_of(generated, 0, "logits"), prefilled);
    for (request.edit_count = 0; request.edit_count < 3; request.edit_count++)
        assert_moved(prefilled, result_of(trace(engine, &request), 0, "logits"));

    request.runs = &(lt_run_spec){RANDOM_PROMPT(6, 1),
                                  GENERATE(0, .forced_tokens = tokens + 6, .forced_count = 8)};
    assert_same_run(trace(engine, &request), 0, generated, 0);
}

Test(steps, generated_rows_are_edited_in_whatever_order_they_are_listed) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const char *rows[] = {"[[7, 1, 5, 2]]", "[7:0:-2]"};
    const char *formulas[] = {
        "x + m", "tanh(x * positions[:, None]) + m - other",
        "(x.T * m[:, 0]).T / norm(layers.1.layer_input%s, dim=1, keepdim=True)"};
    const lt_run_spec other = {"other", RANDOM_PROMPT(9, 2)};
    for (int i = 0; i < LT_COUNT(rows) * LT_COUNT(formulas); i++) {
        const char *index = rows[i % 2], *formula = formulas[i / 2], *hole = strchr(formula, '%');
        if (hole)
            formula = format("%.*s%s%s", (int)(hole - formula), formula, index, hole + 2);
        const lt_tap_spec edit = TAP(format(STREAM "%s", index), formula);
        const int32_t *tokens = random_tokens(10, 1);
        outcome *got =
            TRACE(engine, OPERANDS(random_operand("m", 1, LT_SHAPE(4, 32))), CAPTURES(TAP(STREAM)),
                  RUNS({.tokens = tokens, .token_count = 9, EDITS(edit)},
                       {.tokens = tokens,
                        .token_count = 3,
                        EDITS(edit),
                        GENERATE(0, .forced_tokens = tokens + 3, .forced_count = 7)},
                       {.tokens = tokens, .token_count = 9}, other));
        assert_same(result_of(got, 1, STREAM), result_of(got, 0, STREAM));
        assert_moved(result_of(got, 1, STREAM), result_of(got, 2, STREAM));
    }
    outcome *mixing =
        try_trace(engine, &(lt_request){RUNS({RANDOM_PROMPT(3, 1), GENERATE(7)}),
                                        EDITS(TAP(STREAM "[[7, 1, 5]]", "x + x[::-1]"))});
    cr_assert(strstr(mixing->error.message, "generated"), "%s", mixing->error.message);
}

Test(steps, a_forced_token_gets_its_own_log_probability) {
    lt_fixture *fixture = fixture_named("gpt2");
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    lt_expected logits = lt_fixture_value(fixture, "logits");
    outcome *got = TRACE(engine, RUNS({.tokens = fixture->prompt,
                                       .token_count = 3,
                                       GENERATE(6, .forced_tokens = fixture->prompt + 3,
                                                .forced_count = 4, .ignore_eos = true)}));
    cr_assert_eq(got->runs[0].tokens.count, 6);
    for (int i = 0; i < 4; i++) {
        const float *row = lt_expected_rows(logits, 2 + i, 1).data;
        double total = 0;
        for (int64_t j = 0; j < logits.shape[1]; j++)
            total += exp((double)row[j]);
        cr_assert_eq(got->runs[0].tokens.items[i], fixture->prompt[3 + i]);
        cr_assert_float_eq(got->runs[0].logprobs.items[i], row[fixture->prompt[3 + i]] - log(total),
                           1e-4);
    }
}

Test(steps, a_seed_repeats_and_a_fresh_one_is_reported) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    const lt_run_spec fresh = {RANDOM_PROMPT(4, 1),
                               GENERATE(12, .temperature = 1.5F, .ignore_eos = true)};
    outcome *got = TRACE(engine, RUNS(fresh, fresh));
    cr_assert_arr_neq(got->runs[0].tokens.items, got->runs[1].tokens.items, 12 * sizeof(int32_t));
    outcome *again = TRACE(
        engine,
        RUNS({RANDOM_PROMPT(4, 1), GENERATE(12, .temperature = 1.5F, .ignore_eos = true,
                                            .seeded = true, .seed = got->runs[1].finish.seed)}));
    assert_same_run(again, 0, got, 1);
}

Test(steps, a_run_ends_at_eos_or_a_stop_string_and_its_rows_are_clipped) {
    lt_engine *engine = open_engine("gpt2", (lt_engine_options){0});
    const lt_tap_spec paris = TAP("logits[4, \" Paris\"]", "1000"),
                      is = TAP("logits[5, \" is\"]", "1000");
    outcome *got =
        TRACE(engine, EDITS(TAP("logits[:, 0]", "-inf")),
              CAPTURES(TAP(STREAM), TAP(STREAM, "sum(x, dim=0) / 6 - mean(x, dim=0)", "zero"),
                       TAP("input_ids"), TAP(STREAM "[8:]")),
              RUNS({RANDOM_PROMPT(4, 1), GENERATE(9), EDITS(TAP("logits[5, 0]", "1000"))},
                   {RANDOM_PROMPT(4, 1),
                    GENERATE(9, .stop = (const char *[]){"nowhere", "ris i"}, .stop_count = 2),
                    EDITS(paris, is)}));
    cr_assert_eq(got->runs[0].finish.reason, LT_FINISH_EOS);
    cr_assert_eq(got->runs[1].finish.reason, LT_FINISH_STOP);
    cr_assert_not_null(strstr(got->runs[1].text, " Paris is"));
    for (int run = 0; run < 2; run++) {
        cr_assert_eq(got->runs[run].tokens.count, 3);
        cr_assert_eq(result_of(got, run, STREAM)->shape[0], 6);
        cr_assert_eq(result_of(got, run, STREAM "[8:]")->shape[0], 0);
        cr_assert_eq(result_of(got, run, "input_ids")->count, 6);
        cr_assert_eq(result_of(got, run, "input_ids")->ints[5], got->runs[run].tokens.items[1]);
        cr_assert_eq(result_of(got, run, "zero")->floats[7], 0);
    }
}

static void assert_failed(const outcome *got, int run, const char *cause) {
    cr_assert_eq(got->runs[run].finish.reason, LT_FINISH_ERROR, "run %d", run);
    cr_assert_not_null(strstr(got->runs[run].finish.error, cause), "%s",
                       got->runs[run].finish.error);
}

Test(steps, what_fails_while_running_ends_that_run_alone) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_run_spec good = {RANDOM_PROMPT(6, 1), GENERATE(3), CAPTURES(TAP("logits"))};
    outcome *got = try_trace(
        engine,
        &(lt_request){RUNS(
            good, {RANDOM_PROMPT(6, 1), GENERATE(3), EDITS(TAP(STREAM "[2]", "log(-abs(x) - 1)"))},
            {RANDOM_PROMPT(6, 1), CAPTURES(TAP(STREAM, "x + 70000", "large", LT_F16))},
            {RANDOM_PROMPT(6, 1),
             CAPTURES(TAP(STREAM, "gather(x, reshape(input_ids * 100, [-1, 1]))", "far"))},
            {"bad", RANDOM_PROMPT(6, 1), EDITS(TAP(STREAM, "embed_tokens.weight[input_ids + 400]")),
             CAPTURES(TAP("logits"))},
            {RANDOM_PROMPT(6, 1), EDITS(TAP("layers.2.layer_output", "bad")),
             CAPTURES(TAP("logits"))},
            {"brief", RANDOM_PROMPT(6, 2), GENERATE(5), EDITS(TAP("logits[6, 0]", "1000"))},
            {RANDOM_PROMPT(6, 1), GENERATE(5, .ignore_eos = true), EDITS(TAP(STREAM, "brief"))},
            {RANDOM_PROMPT(10, 1), CAPTURES(TAP(STREAM, "x - brief", "gap"))},
            {RANDOM_PROMPT(4, 1),
             CAPTURES(TAP(STREAM, "x - mean(x) - brief." STREAM "[6:] * mean(x)", "late"))})});
    cr_assert_eq(got->error.code, LT_OK, "%s", got->error.message);
    assert_same_run(got, 0, TRACE(engine, RUNS(good)), 0);
    assert_failed(got, 1, "NaN");
    assert_failed(got, 2, "too large");
    assert_failed(got, 3, "index");
    assert_failed(got, 4, "index");
    cr_assert_eq(got->runs[6].finish.reason, LT_FINISH_EOS);
    for (int run = 5; run < 10; run++)
        if (run != 6)
            assert_failed(got, run, "stopped short");
    for (int i = 0; i < got->results.count; i++)
        cr_assert(got->results.items[i].run < 2 || got->results.items[i].run > 5,
                  "a value that is known to be wrong has left");
}

Test(steps, a_slow_reader_pauses_its_own_job_and_loses_nothing) {
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.max_step_rows = 8, .max_unsent_bytes = 20000});
    const lt_request large = {RUNS({RANDOM_PROMPT(100, 1)}), CAPTURES(TAP("logits"))};
    outcome *slow = start(engine, &large);
    take_event(slow);
    TRACE(engine, RUNS({RANDOM_PROMPT(4, 2), GENERATE(40, .ignore_eos = true)}));
    cr_assert_lt(lt_engine_read_stats(engine).step_rows, 43 + 40);
    assert_same_run(finish(slow), 0, trace(engine, &large), 0);
}

Test(steps, a_cancelled_job_gives_everything_back) {
    lt_engine *sizing = open_engine("llama", (lt_engine_options){0});
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.max_step_rows = 8,
                                                 .max_unsent_bytes = 1,
                                                 .cache_bytes = cache_bytes_of(sizing, 4)});
    const lt_request request = {
        RUNS({"a", RANDOM_PROMPT(30, 1), GENERATE(20, .ignore_eos = true)},
             {RANDOM_PROMPT(30, 1), EDITS(TAP(STREAM, "a." STREAM "[:prompt] * 2"))}),
        CAPTURES(TAP(STREAM), TAP("logits", "x - mean(x)", "centred"))};
    for (int events = 0; events < 40; events += 3) {
        outcome *running = start(engine, &request), *queued = start(engine, &request);
        for (int i = 0; i < events; i++)
            take_event(running);
        cr_assert(running->job && queued->job, "%s", running->error.message);
        lt_job_cancel(queued->job);
        lt_job_cancel(running->job);
        cr_assert_eq(finish(queued)->error.code, LT_CANCELLED);
        cr_assert_eq(finish(running)->error.code, LT_CANCELLED);
        lt_engine_stats stats = lt_engine_read_stats(engine);
        cr_assert(stats.pages_in_use == 0 && stats.held_bytes == 0 && stats.jobs == 0);
    }
    trace(engine, &request);
}

Test(steps, a_small_job_gets_its_share_beside_a_sweep) {
    lt_engine *engine =
        open_engine("llama", (lt_engine_options){.max_step_rows = 16, .max_unsent_bytes = 4000});
    lt_run_spec *runs = LT_NEW(test_arena(), lt_run_spec, 300);
    for (int i = 0; i < 300; i++)
        runs[i] = (lt_run_spec){RANDOM_PROMPT(20, (uint64_t)i)};
    outcome *sweep = start(engine, &(lt_request){runs, 300, CAPTURES(TAP("logits[-1, 1]"))});
    take_event(sweep);
    outcome *small = TRACE(engine, RUNS({RANDOM_PROMPT(20, 1000)}), CAPTURES(TAP("logits[-1, 1]")));
    cr_assert(small->results.count == 1 && lt_engine_read_stats(engine).steps < 30);
    lt_job_cancel(sweep->job);
    finish(sweep);
}

Test(steps, a_row_mixing_edit_takes_its_prompt_in_one_step) {
    lt_fixture *fixture = fixture_named("llama");
    lt_engine *engine = open_engine("llama", (lt_engine_options){.max_step_rows = 2});
    outcome *got = TRACE(engine, RUNS({PROMPT(fixture)}), EDITS(TAP(STREAM, "x[::-1]")),
                         CAPTURES(TAP(STREAM "[::-1]", "", "out")));
    assert_close(result_of(got, 0, "out"), lt_fixture_value(fixture, STREAM));
    cr_assert_eq(lt_engine_read_stats(engine).steps, 1);
}
