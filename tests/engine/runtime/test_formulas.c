// The expression language, against PyTorch and in what it refuses.
#include "harness.h"

#include <math.h>

TestSuite(formulas, .fini = close_all);

#define STREAM "layers.1.layer_output"
#define V random_operand("v", 1, LT_SHAPE(32))

static const void *data_of(const lt_tensor_file *file, const lt_stored_tensor *tensor) {
    lt_error err;
    void *data = LT_NEW(test_arena(), char, tensor->bytes);
    cr_assert_eq(lt_tensor_file_read(file, tensor, 0, tensor->bytes, data, &err), LT_OK);
    return data;
}

Test(formulas, each_equals_pytorch_in_any_step_size) {
    static const char prefix[] = "operand ";
    lt_tensor_file file;
    lt_error err;
    cr_assert_eq(lt_safetensors_open(LT_SOURCE_DIR "/tests/engine/runtime/formulas.safetensors",
                                     &file, &err),
                 LT_OK);
    lt_operand_spec *operands = LT_NEW(test_arena(), lt_operand_spec, file.count);
    lt_tap_spec *captures = LT_NEW(test_arena(), lt_tap_spec, file.count);
    lt_request request = {RUNS({PROMPT(fixture_named("llama"))}), .operands = operands,
                          .captures = captures};
    for (int i = 0; i < file.count; i++) {
        const lt_stored_tensor *t = &file.tensors[i];
        if (strncmp(t->name, prefix, strlen(prefix)) == 0)
            operands[request.operand_count++] = (lt_operand_spec){
                t->name + strlen(prefix), t->dtype,        (size_t)t->rank, t->shape,
                data_of(&file, t),        (size_t)t->bytes};
        else
            captures[request.capture_count++] = TAP(STREAM, t->name, t->name);
    }
    cr_assert_gt(request.capture_count, 60);
    outcome *got = trace(open_engine("llama", (lt_engine_options){.max_step_rows = 3}), &request);
    for (size_t i = 0; i < request.capture_count; i++) {
        const lt_stored_tensor *want = lt_tensor_file_find(&file, captures[i].name);
        const result *value = result_of(got, 0, want->name);
        cr_assert(value->dtype == want->dtype && value->rank == want->rank &&
                      memcmp(value->shape, want->shape, (size_t)want->rank * sizeof(int64_t)) == 0,
                  "%s has another shape or type", want->name);
        if (want->dtype == LT_I32)
            cr_assert_arr_eq(value->ints, data_of(&file, want), value->bytes, "%s", want->name);
        else
            assert_close(value, (lt_expected){data_of(&file, want), .count = want->bytes / 4});
    }
    assert_same_run(trace(open_engine("llama", (lt_engine_options){0}), &request), 0, got, 0);
    lt_tensor_file_close(&file);
}

Test(formulas, results_are_named_and_captures_can_name_each_other) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const char *project =
        "def project(accum, v):\r\n    c = sum(accum * v, dim=-1, keepdim=True) / sum(v * v)\r\n"
        "    D = accum - c * v\r\n    return D, c\r\n";
    outcome *got = TRACE(
        engine, OPERANDS(V), CAPTURES(TAP("layers[1:3].layer_output[-1]", "topk(x, 2)", "top")),
        RUNS({"plain", RANDOM_PROMPT(6, 1), CAPTURES(TAP(STREAM, "x @ v / (v @ v)", "along"))},
             {RANDOM_PROMPT(6, 1), EDITS(TAP(STREAM, project, "p")),
              CAPTURES(TAP(STREAM, "abs(x @ v) + 1", "left"),
                       TAP("", "plain.along[:, None]", "theirs"),
                       TAP("layers[1:3].layer_output[-1]", "gather(x, top.indices)", "again"))}));
    assert_close(result_of(got, 1, "p.c"), as_expected(result_of(got, 1, "theirs")));
    assert_close(result_of(got, 1, "left"),
                 (lt_expected){(const float[]){1, 1, 1, 1, 1, 1}, .count = 6});
    for (int block = 1; block < 3; block++) {
        const char *path = format("layers.%d.layer_output", block);
        assert_same(result_at(got, 1, "again", path), result_at(got, 1, "top.values", path));
    }
}

Test(formulas, the_requests_names_hide_built_in_ones) {
    lt_operand_spec layer = random_operand("layer", 1, LT_SHAPE(3)),
                    relu = random_operand("relu", 2, LT_SHAPE(3));
    outcome *got = TRACE(
        open_engine("llama", (lt_engine_options){0}), OPERANDS(relu),
        CAPTURES(TAP(STREAM, "layer + 0 * relu(relu)", "out"), TAP("", "logits[-1]", "logits")),
        RUNS({RANDOM_PROMPT(2, 1)}, {RANDOM_PROMPT(2, 1), OPERANDS(layer)}, {RANDOM_PROMPT(2, 1)}));
    cr_assert_arr_eq(result_of(got, 1, "out")->floats, layer.data, layer.bytes);
    cr_assert(result_of(got, 0, "out")->floats[2] == 1 && result_of(got, 2, "out")->floats[2] == 1);
    cr_assert_eq(result_of(got, 0, "logits")->count, 331);
}

Test(formulas, a_dataset_of_pairs_is_one_request) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_operand_spec answer = {"answer", LT_I32, .data = &(int32_t){7}, .bytes = 4};
    outcome *got = TRACE(engine, EDITS(TAP(STREAM "[2]", "clean")),
                         CAPTURES(TAP("logits[-1, answer]", "", "out")),
                         RUNS({RANDOM_PROMPT(5, 1), SOURCES({"clean", "a"}), OPERANDS(answer)},
                              {RANDOM_PROMPT(5, 1), SOURCES({"clean", "b"}), OPERANDS(answer)},
                              {"a", RANDOM_PROMPT(4, 2)}, {"b", RANDOM_PROMPT(6, 3)}));
    outcome *alone = TRACE(engine, RUNS({RANDOM_PROMPT(5, 1), EDITS(TAP(STREAM "[2]", "b")),
                                         CAPTURES(TAP("logits[-1, 7]", "", "out"))},
                                        {"b", RANDOM_PROMPT(6, 3)}));
    cr_assert_eq(got->results.count, 2);
    assert_same_run(got, 1, alone, 0);
    assert_moved(result_of(got, 0, "out"), result_of(got, 1, "out"));
}

Test(formulas, different_runs_matrices_give_what_each_gives_alone) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    lt_run_spec runs[5];
    lt_operand_spec operands[5][2];
    for (int i = 0; i < 5; i++) {
        int64_t rank = i == 3 ? 1 : 4;
        operands[i][0] = random_operand("a", (uint64_t)i, LT_SHAPE(40, rank));
        operands[i][1] = random_operand("b", 10 + (uint64_t)i, LT_SHAPE(rank, 32));
        runs[i] = (lt_run_spec){RANDOM_PROMPT(2 + i, (uint64_t)i), .operands = operands[i],
                                .operand_count = 2, GENERATE(3)};
        runs[i].generation =
            lt_arena_copy(test_arena(), runs[i].generation, sizeof(lt_generation_spec));
    }
    lt_request request = {
        runs, 5,
        EDITS(TAP("layers.1.mlp.down_proj.output", "x + layers.1.mlp.down_proj.input @ a @ b")),
        CAPTURES(TAP("logits"),
                 TAP("layers.2.mlp.mlp_neurons", "sum(relu(x @ a + b[:, 0]), dim=-1)", "probe"),
                 TAP("layers.2.mlp.mlp_neurons", "topk(x @ a @ b + x[:, :32], 2).values", "top"))};
    outcome *together = trace(engine, &request);
    request.run_count = 1;
    for (int i = 0; i < 5; i++) {
        request.runs = &runs[i];
        assert_same_run(together, i, trace(engine, &request), 0);
    }
    request.edit_count = 0;
    assert_moved(result_of(together, 4, "logits"), result_of(trace(engine, &request), 0, "logits"));
}

Test(formulas, an_edit_writes_where_its_index_says) {
    lt_fixture *fixture = fixture_named("llama");
    const char *heads = "layers.1.self_attn.attention_head_outputs";
    const lt_operand_spec m = random_operand("m", 1, LT_SHAPE(3, 2));
    outcome *got = TRACE(open_engine("llama", (lt_engine_options){.max_step_rows = 2}), OPERANDS(m),
                         RUNS({PROMPT(fixture)}), CAPTURES(TAP(heads, "", "out")),
                         EDITS(TAP(format("%s[[5, 0, 2], 1, 6:2:-2]", heads), "m"),
                               TAP(format("%s[1::3, [3, 0, 2], -1]", heads), "x + m[:, 0]"),
                               TAP(format("%s[:3, 2, :2]", heads), "m * positions[:, None]")));
    lt_expected plain = lt_fixture_value(fixture, heads);
    float(*want)[4][8] =
        lt_arena_copy(test_arena(), plain.data, (size_t)plain.count * sizeof(float));
    const float(*values)[2] = (const float(*)[2])m.data;
    const int rows[] = {5, 0, 2}, listed[] = {3, 0, 2};
    for (int i = 0; i < 3; i++) {
        for (int j = 0; j < 2; j++) {
            want[rows[i]][1][6 - 2 * j] = values[i][j];
            want[i][2][j] = values[i][j] * (float)i;
        }
        for (int row = 1; row < fixture->prompt_length; row += 3)
            want[row][listed[i]][7] += values[i][0];
    }
    plain.data = want[0][0];
    assert_close(result_of(got, 0, "out"), plain);
}

Test(formulas, a_masked_key_stays_unseen_and_an_empty_row_attends_to_nothing) {
    const char *attention = "layers.1.self_attn.attention_";
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){0}), RUNS({RANDOM_PROMPT(3, 1)}),
              EDITS(TAP(format("%sscores[1]", attention), "-inf"),
                    TAP(format("%sprobabilities[0]", attention), "2")),
              CAPTURES(TAP(format("%sprobabilities[:2, 0]", attention), "", "pattern"),
                       TAP(format("%shead_outputs[0, 0]", attention), "", "doubled"),
                       TAP(format("%shead_outputs[1]", attention), "sum(abs(x))", "nothing"),
                       TAP(format("%svalues[0, 0]", attention), "2 * x", "value")));
    cr_assert_arr_eq(result_of(got, 0, "pattern")->floats, ((float[]){2, 0, 0, 0, 0, 0}),
                     6 * sizeof(float));
    cr_assert_eq(result_of(got, 0, "nothing")->floats[0], 0);
    assert_same(result_of(got, 0, "doubled"), result_of(got, 0, "value"));
}

Test(formulas, a_batch_axis_and_sixteen_bits_on_the_wire) {
    outcome *got =
        TRACE(open_engine("llama", (lt_engine_options){.max_step_rows = 2}), .batch_axis = true,
              RUNS({RANDOM_PROMPT(5, 1)}),
              CAPTURES(TAP(STREAM), TAP(STREAM, "", "half", LT_F16), TAP(STREAM, "x", "formula"),
                       TAP("layers.1.self_attn.attn.key"), TAP("input_ids", "", "", LT_BF16)));
    const result *full = result_of(got, 0, STREAM), *half = result_of(got, 0, "half");
    cr_assert(full->rank == 3 && full->shape[0] == 1 && full->shape[1] == 5 &&
              half->dtype == LT_F16);
    cr_assert_eq(result_of(got, 0, "formula")->rank, 2);
    cr_assert_eq(result_of(got, 0, "layers.1.self_attn.attn.key")->rank, 2);
    cr_assert_eq(result_of(got, 0, "input_ids")->dtype, LT_I32);
    for (int i = 0; i < full->count; i++)
        cr_assert_eq(((const uint16_t *)half->data)[i], lt_float_to_f16(full->floats[i]));
}

static void assert_refused(lt_engine *engine, lt_request request, lt_code code, const char *cause) {
    const lt_error *err = &try_trace(engine, &request)->error;
    cr_expect(err->code == code && strstr(err->message, cause), "wanted \"%s\", got %d: %s", cause,
              err->code, err->message);
}

Test(formulas, wrong_taps_are_refused_with_their_cause) {
    static const struct {
        bool edit;
        const char *path, *expr, *cause;
    } cases[] = {
        {0, "layers.1.layer_ouput", "", "nearest known: layers.1.layer_output"},
        {0, "layers.1.mlp_output", "", "layers.1.mlp.mlp_output"},
        {0, "layers.9.layer_output", "", "no layers.9"},
        {0, "layers[7:].layer_output", "", "none of the 4 blocks"},
        {0, STREAM "[7]", "", "index 7 is outside the tokens axis"},
        {0, STREAM "[-4]", "", "index -4"},
        {0, STREAM "[0, 1, 2]", "", "too many indices"},
        {0, STREAM "[[0, 1], [1, 2, 3]]", "", "cannot broadcast"},
        {0, STREAM "[0][1]", "", "one index"},
        {0, STREAM "[::0]", "", "step"},
        {0, STREAM "[0.5]", "", "integer"},
        {0, STREAM "[x]", "", "what it selects"},
        {0, STREAM " + 1", "", "not a path"},
        {0, "logits[-1, \" zebra\"]", "", "zebra"},
        {0, "layers.0.mlp.router_logits", "", "not available"},
        {0, "", "", "a path or an expression"},
        {0, "", "x", "no path"},
        {0, "", "other", "which of its values"},
        {0, "", "layers.*.layer_output", "block at hand"},
        {0, STREAM, "x + (", "column 6: expected a value"},
        {0, STREAM, "y = x\nz = y $ 2", "line 2, column 7: '$'"},
        {0, STREAM, "x + nowhere", "column 5: unknown name \"nowhere\""},
        {0, STREAM, "rleu(x)", "nearest known: relu"},
        {0, STREAM, "x.summ()", "nearest known: sum"},
        {0, STREAM, "sum(x, dims=0)", "only a, dim, keepdim"},
        {0, STREAM, "sum(x, dim=2)", "no axis 2"},
        {0, STREAM, "norm(x, v)", "p must be a number"},
        {0, STREAM, "x & v", "not floats"},
        {0, STREAM, "~x", "not floats"},
        {0, STREAM, "positions % 0", "divided by 0"},
        {0, STREAM, "clamp(x)", "min, max or both"},
        {0, STREAM, "gelu(x, \"fast\")", "\"none\" or \"tanh\""},
        {0, STREAM, "std(x, 0, True, False, 1)", "correction and what follows it by keyword"},
        {0, STREAM, "std(x, unbiased=True, correction=0)", "not both"},
        {0, STREAM, "layer_norm(x, 31)", "last lengths of [4, 32]"},
        {0, STREAM, "cross_entropy(x, v)", "neither classes of [4] nor"},
        {0, STREAM, "cross_entropy(x, x @ v)", "integers"},
        {0, STREAM, "kl(x, v[:1])", "last axis"},
        {0, STREAM, "one_hot(input_ids, -1)", "num_classes"},
        {0, STREAM, "arange(3, 1)", "a step that leads there"},
        {0, STREAM, "arange(1e9)", "at most 16777216"},
        {0, STREAM, "roll(x, [1, 2], 0)", "one shift for each"},
        {0, STREAM, "outer(x, v)", "two vectors"},
        {0, STREAM, "tril(v)", "matrices"},
        {0, STREAM, "median(v[:0])", "no elements"},
        {0, STREAM, "einsum(\"ab,b\", x)", "has 2 operands"},
        {0, STREAM, "einsum(\"abc\", x)", "does not label the axes of [4, 32]"},
        {0, STREAM, "einsum(\"ab,a\", x, v)", "both 4 and 32"},
        {0, STREAM, "einsum(\"ab->ac\", x)", "labels an operand"},
        {0, STREAM, "einsum(\"aa\", x)", "different lengths"},
        {0, STREAM, "randn_like(x, 0.5)", "seed must be an integer"},
        {0, STREAM, "x + layers[:2].layer_output", "stack"},
        {0, STREAM, "stack(layers.*.layer_output)", "layers[:]"},
        {1, STREAM "[[0, 1, 0], [2, 2, 2]]", "0", "one element twice"},
        {0, STREAM, "max(x, v)", "dim must be an integer"},
        {0, STREAM, "x + v[:5]", "column 3: +: cannot broadcast"},
        {0, STREAM, "x @ x", "@ cannot multiply [4, 32] by [4, 32]"},
        {0, STREAM, "reshape(x, [5, -1])", "cannot reshape"},
        {0, STREAM, "topk(x, 33)", "k is 33"},
        {0, STREAM, "topk(x, 2) + 1", ".values"},
        {0, STREAM, "gather(x, v)", "integers"},
        {0, STREAM, "x[x > 0]", "mask"},
        {0, STREAM, "unembed(x.T)", "32 wide"},
        {0, STREAM, "rms_norm(x, eps=2)", "epsilon"},
        {0, STREAM, "0 < x < 1", "do not chain"},
        {0, STREAM, "x; x + 1", "neither assigned"},
        {0, STREAM, "a = x; a = x + 1; a", "assigned once"},
        {0, STREAM, "v = x; v", "an operand"},
        {0, STREAM, "x * 1e39", "too large"},
        {0, STREAM, "def f(accum, u): return accum + u", "no operand named \"u\""},
        {0, STREAM "[\".\"]", "", "span"},
        {0, STREAM "[:\".\"]", "", "span"},
        {0, STREAM "[[0, \".\"]]", "", "span"},
        {0, STREAM, "(2 * x[1:])[\".\"]", "span"},
        {0, "layers.1.self_attn.attention_scores[-1, 0, \".\"]", "", "span"},
        {0, "layers.1.self_attn.attention_scores[-1]", "softmax(x, dim=0).T[\".\"]", "span"},
        {0, "logits[-1:]", "x - other.logits[-1:]", "never stretched"},
        {0, STREAM "[:2]", "x - other[-1:]", "never stretched"},
        {0, STREAM "[:2]", "x - relu(other[[1]])", "never stretched"},
        {0, STREAM "[[2, 0, 1]]", "x - other." STREAM "[:1]", "never stretched"},
        {0, STREAM "[:1]", "x * v[:3, None]", "never stretched"},
        {0, STREAM "[:3]", "unembed(x, frozen=other." STREAM "[-1:])", "never stretched"},
        {1, STREAM "[\".\"]", "0", "span"},
        {1, "layers.1.self_attn.attention_scores[0]", "x[:, \".\"]", "span"},
        {1, STREAM "[:2]", "x + other[-1:]", "never stretched"},
        {1, STREAM "[:2]", "2 * other[-1:]", "never stretched"},
        {1, "input_ids", "0", "input_ids is read-only"},
        {1, "lm_head.weight", "0", "read-only"},
        {1, STREAM, "", "both a path and an expression"},
        {1, STREAM, "v[:5]", "does not fit [4, 32]"},
        {1, STREAM "[[1, 1]]", "0", "twice"},
        {1, STREAM "[:3]", "other." STREAM "[-1:]", "never stretched"},
        {1, STREAM "[:3]", "x + other." STREAM "[-1:]", "never stretched"},
        {1, STREAM "[:2]", "other[-1:]", "never stretched"},
        {1, STREAM "[:2]", "other[[1]]", "never stretched"},
        {1, STREAM, "other", "does not fit"},
        {1, STREAM, "layers.3.layer_output", "layers.3.layer_output, which does not come earlier"},
        {1, STREAM, "self", "cycle"},
        {1, STREAM, "mean(x, dim=0)", "generated"},
        {1, STREAM "[0]", "token_embeddings[3]", "generated"},
        {1, STREAM "[1:]", "token_embeddings[:3] + token_embeddings[1:][::-1]", "generated"},
        {1, STREAM, "a = x; b = x; return a, b", "named D"},
    };
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_tap_spec tap = TAP(cases[i].path, cases[i].expr);
        lt_request request = {
            OPERANDS(V),
            RUNS({"other", TOKENS(1, 2)},
                 {"self", TOKENS(1, 2, 3), GENERATE(2), .edits = &tap, .captures = &tap,
                  .edit_count = cases[i].edit, .capture_count = !cases[i].edit})};
        assert_refused(engine, request, LT_INVALID_ARGUMENT, cases[i].cause);
        assert_refused(engine, request, LT_INVALID_ARGUMENT, "run 1 (\"self\"): ");
    }
}

Test(formulas, only_near_names_are_suggested) {
    static const struct {
        const char *expr, *suggested;
    } cases[] = {
        {"clmap(x)", "clamp"},
        {"cumsun(x)", "cumsum"},
        {"fourier(x)", NULL},
        {"q", NULL},
        {"layers.1.resid", NULL},
        {"sofmax(x)", "softmax"},
        {"logit", "logits"},
        {"layers.1.layer_ouput", "layers.1.layer_output"},
        {"layers.1.attention_scores", "layers.1.self_attn.attention_scores"},
    };
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    for (int i = 0; i < LT_COUNT(cases); i++) {
        const outcome *got = try_trace(
            engine, &(lt_request){RUNS({TOKENS(1)}), CAPTURES(TAP(STREAM, cases[i].expr))});
        const char *offer = strstr(got->error.message, "nearest known: ");
        cr_assert(strstr(got->error.message, "unknown"), "%s", got->error.message);
        cr_expect_str_eq(offer ? offer + strlen("nearest known: ") : "",
                         cases[i].suggested ? cases[i].suggested : "");
    }
}

Test(formulas, wrong_requests_are_refused_with_their_cause) {
    lt_engine *engine = open_engine("llama", (lt_engine_options){0});
    const lt_run_spec one = {TOKENS(1)};
    const struct {
        lt_request request;
        const char *cause;
    } cases[] = {
        {{0}, "no runs"},
        {{RUNS({.text = ""})}, "empty"},
        {{RUNS({TOKENS(1, 331)})}, "331"},
        {{RUNS({TOKENS(-1)})}, "-1"},
        {{RUNS({TOKENS(1), GENERATE(1, .temperature = NAN)})}, "temperature"},
        {{RUNS({TOKENS(1), GENERATE(1, .top_p = 2)})}, "top_p"},
        {{RUNS({TOKENS(1), GENERATE(1, .stop = (const char *[]){""}, .stop_count = 1)})},
         "stop string"},
        {{RUNS({"v", TOKENS(1)}), OPERANDS(V)}, "given twice"},
        {{RUNS({TOKENS(1), OPERANDS(V)}), OPERANDS(V)}, "given twice"},
        {{RUNS({TOKENS(1), SOURCES({"clean", "absent"})})}, "absent"},
        {{RUNS(one), CAPTURES(TAP("logits"), TAP("logits", "x + 1"))}, "two results named"},
        {{RUNS(one), CAPTURES(TAP("logits", "", "", LT_I32))}, "int32"},
        {{RUNS(one), CAPTURES(TAP("", "b", "a"), TAP("", "a", "b"))}, "cycle"},
        {{RUNS(one), OPERANDS({"n", LT_F32, .data = &(float){NAN}, .bytes = 4})}, "NaN"},
        {{RUNS(one), OPERANDS({"n", LT_F32, .data = &(float){1}, .bytes = 3})}, "takes 4 bytes"},
        {{RUNS({"a", TOKENS(1), EDITS(TAP(STREAM, "b"))},
               {"b", TOKENS(1), EDITS(TAP(STREAM, "a"))})},
         "cycle"},
        {{RUNS({TOKENS(1), OPERANDS(V)}, one), EDITS(TAP(STREAM, "v"))}, "run 1: edit"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++)
        assert_refused(engine, cases[i].request, LT_INVALID_ARGUMENT, cases[i].cause);
}

static const char *repeated(const char *text, int times) {
    size_t length = strlen(text);
    char *all = LT_NEW(test_arena(), char, length *(size_t)times + 1);
    for (size_t i = 0; i < length * (size_t)times; i++)
        all[i] = text[i % length];
    return all;
}

Test(formulas, what_is_past_a_limit_is_refused_by_its_name) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_runs = 3;
    limits.max_request_tokens = 300;
    limits.max_run_taps = 40;
    limits.max_read_rows = 500;
    limits.max_held_memory = 5000;
    lt_engine *engine = open_engine("llama", (lt_engine_options){.limits = &limits});
    const lt_run_spec one = {TOKENS(1)}, lengthy = {RANDOM_PROMPT(200, 1)};
    const lt_operand_spec column = random_operand("c", 1, LT_SHAPE(20000, 1));
    lt_tap_spec doubling[30];
    for (int i = 0; i < 30; i++)
        doubling[i] = TAP("", i < 29 ? format("d%d + d%d", i + 1, i + 1) : "1", format("d%d", i));
    const struct {
        lt_request request;
        const char *limit;
    } cases[] = {
        {{RUNS(one, one, one, one)}, "max_runs is 3"},
        {{RUNS({TOKENS(1), GENERATE(256)})}, "max_tokens is 256"},
        {{RUNS(lengthy, lengthy)}, "max_request_tokens"},
        {{RUNS({repeated("n", 2000), TOKENS(1)})}, "max_name_bytes"},
        {{RUNS(lengthy), CAPTURES(TAP("layers.*.layer_output"))}, "max_read_rows"},
        {{RUNS(lengthy), CAPTURES(TAP(STREAM, "x - " STREAM "[-1]"))}, "max_held_memory"},
        {{RUNS(one), CAPTURES(TAP(STREAM, format("%sx", repeated("-(", 150))))},
         "max_expression_depth"},
        {{RUNS(one), CAPTURES(TAP(STREAM, format("%sx", repeated("x+", 5000))))},
         "max_expression_nodes"},
        {{RUNS(one), CAPTURES(TAP(STREAM, format("%sx", repeated(" ", 70000))))},
         "max_expression_bytes"},
        {{RUNS(one), .captures = doubling, .capture_count = 30}, "max_expression_bytes"},
        {{RUNS(one), OPERANDS(column), CAPTURES(TAP("", "c * c.T * c[:, :, None]"))},
         "max_expression_memory"},
        {{RUNS(one), OPERANDS(column), CAPTURES(TAP("", "s = c * c.T; sum(s @ s)"))},
         "max_expression_work"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++)
        assert_refused(engine, cases[i].request, LT_RESOURCE_EXHAUSTED, cases[i].limit);
    TRACE(engine, RUNS(one),
          CAPTURES(TAP(STREAM, format("%sx%s", repeated("relu(1+", 190), repeated(")", 190)))));
    limits.max_plan_memory = 2000;
    assert_refused(open_engine("llama", (lt_engine_options){.limits = &limits}),
                   (lt_request){RUNS(lengthy), CAPTURES(TAP(STREAM))}, LT_RESOURCE_EXHAUSTED,
                   "max_plan_memory");
}
