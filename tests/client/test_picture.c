// lens, attention, patch and attribute: their numbers, and their pictures.
#include "harness.h"

#include <math.h>
#include <stdlib.h>

TestSuite(picture, .init = enter_with_server, .fini = leave_scratch);

static double probability(const float *logits, int id) {
    double sum = 0;
    for (int i = 0; i < VOCABULARY; i++)
        sum += exp((double)logits[i] - logits[id]);
    return 1 / sum;
}

Test(picture, the_lens_ends_in_the_models_prediction) {
    json_t *lens = parse(succeed("layertap lens \"$TEXT\" --json -o lens.npy"));
    int tokens = fixture->prompt_length;
    const float *odds = numbers(at(lens, "values"), LAYERS * tokens);
    cr_expect(memcmp(odds, load("lens.npy").data, sizeof *odds * LAYERS * tokens) == 0);
    for (int position = 0; position < tokens; position++) {
        const float *logits = lt_fixture_value(fixture, "logits").data + position * VOCABULARY;
        int top = 0;
        for (int id = 0; id < VOCABULARY; id++)
            top = logits[id] > logits[top] ? id : top;
        cr_expect_eq(json_integer_value(at(lens, CLI_FORMAT("ids.3.%d", position))), top);
        cr_expect_float_eq(odds[3 * tokens + position], probability(logits, top), 1e-4);
    }
    cr_expect_neq(odds[0], odds[3 * tokens], "the blocks differ");

    json_t *part =
        parse(succeed("layertap lens \"$TEXT\" -l -1,0 --positions -1,2 --target '#7' --json"));
    cr_expect_float_eq(numbers(at(part, "values"), 4)[0] / probability(last_row("logits").data, 7),
                       1, 1e-3);
    cr_expect_eq(json_integer_value(at(part, "axes.1.indices.0")), tokens - 1);
}

Test(picture, attention_is_transformers) {
    succeed("layertap attention \"$TEXT\" -l 1-2 --heads 3,0 -o a.safetensors");
    cli_array got = load("a.safetensors:values");
    cr_assert_str_eq(cli_format_shape(got.rank, got.shape), "[2, 2, 11, 11]");
    const float *cell = got.data;
    for (int block = 1; block <= 2; block++) {
        const char *path = CLI_FORMAT("layers.%d.self_attn.attention_probabilities", block);
        const float *want = lt_fixture_value(fixture, path).data;
        for (int head = 3; head >= 0; head -= 3)
            for (int query = 0; query < 11; query++)
                for (int key = 0; key < 11; key++, cell++)
                    cr_assert_float_eq(*cell, want[(query * HEADS + head) * 11 + key], 1e-4);
    }
    cr_expect_str_eq(succeed("layertap attention \"$TEXT\" -l 0 --heads 0 -o a.csv >/dev/null; "
                             "head -1 a.csv; wc -l <a.csv"),
                     "block,head,query,query_token,key,key_token,value\n122\n");
}

// The fixture's prompt, and the same with another token at position 4.
static const char *prompt_pair(void) {
    const char *lists[2] = {"", ""};
    for (int which = 0; which < 2; which++)
        for (int i = 0; i < fixture->prompt_length; i++)
            lists[which] =
                CLI_FORMAT("%s%d,", lists[which], fixture->prompt[i] + (which && i == 4));
    return CLI_FORMAT("--ids %s --ids %s", lists[0], lists[1]);
}

Test(picture, patching_the_changed_token_restores_everything) {
    json_t *grid = parse(
        succeed("layertap patch %s --answer '#7' --wrong '#9' --batch 10 --json", prompt_pair()));
    const float *logits = last_row("logits").data;
    cr_expect_float_eq(json_real_value(at(grid, "clean")), logits[7] - logits[9], 1e-3);
    const float *shares = numbers(at(grid, "values"), LAYERS * 11);
    for (int position = 0; position < 11; position++)
        cr_expect_float_eq(shares[position], position == 4, 1e-3);
    for (int block = 0; block < LAYERS; block++)
        cr_expect_float_eq(shares[block * 11 + 3], 0, 1e-3, "nothing earlier has changed");
    cr_expect_gt(fabsf(shares[3 * 11 + 10]), 1e-3, "the change has reached the last row");
}

Test(picture, a_cell_is_the_run_that_it_stands_for) {
    static const char *const CASES[][3] = {
        {"heads --heads 2", "self_attn.attention_head_outputs[:, 2]"},
        {"heads --heads 2 --positions -1", "self_attn.attention_head_outputs[-1, 2]"},
        {"attention --positions 2", "self_attn.attention_output[2]"},
        {"mlps --positions -1", "mlp.mlp_output[-1]"}};
    for (int i = 0; i < LT_COUNT(CASES); i++) {
        json_t *grid = parse(succeed("layertap patch 1234 1834 --metric 'logits[-1, 7]' --raw -l 1 "
                                     "--json --over %s",
                                     CASES[i][0]));
        json_t *run = parse(succeed("layertap trace 1834 --source clean=1234 -c 'logits[-1, 7]' "
                                    "-e 'layers.1.%s = clean' --json",
                                    CASES[i][1]));
        double cell = json_real_value(at(grid, "values.0.0"));
        cr_expect_float_eq(cell, json_real_value(at(run, "runs.0.values.0.data")), 1e-5);
        cr_expect_neq(cell, json_real_value(at(grid, "corrupt")));
    }
}

// The slope of a patch that goes a little way towards the clean value, and as far away from it.
static double slope_of_patching(const char *path) {
    double ends[2];
    for (int i = 0; i < 2; i++)
        ends[i] = json_real_value(
            at(parse(succeed("layertap trace 1834 --source clean=1234 -c 'logits[-1, 7]' "
                             "-e 'layers.1.%s = x %c (clean - x) / 64' --json",
                             path, "+-"[i])),
               "runs.0.values.0.data"));
    return (ends[0] - ends[1]) * 32;
}

Test(picture, attribution_is_the_slope_of_patching) {
    static const char *const CASES[][2] = {
        {"stream", "layer_input[2]"},
        {"heads", "self_attn.attention_head_outputs[:, 2]"},
        {"heads --heads 0,1,3 --positions -1", "self_attn.attention_head_outputs[-1, 3]"},
        {"mlps --positions 0,1,3", "mlp.mlp_output[3]"}};
    for (int i = 0; i < LT_COUNT(CASES); i++) {
        json_t *grid = parse(
            succeed("layertap attribute 1234 1834 --metric 'logits[-1, 7]' --json --over %s %s",
                    CASES[i][0], i % 2 ? "-l 0,1" : ""));
        const double gap =
            json_real_value(at(grid, "clean")) - json_real_value(at(grid, "corrupt"));
        const double want = slope_of_patching(CASES[i][1]);
        cr_expect_gt(fabs(want), 2e-3, "%s", CASES[i][0]);
        cr_expect_float_eq(json_real_value(at(grid, "values.1.2")) * gap, want,
                           1e-4 + fabs(want) / 100, "%s", CASES[i][0]);
    }
    expect_failure(2, "scalar", "layertap attribute 1 2 --metric 'logits[-1]'");
    expect_text(succeed("layertap attribute 12 13 --answer 1 --dry-run"), "2 runs");
}

// The cells of a drawing are its rectangles with a title. Each has three numbers in `want`.
static void expect_colours(const char *svg, const json_t *want, const char *command) {
    static const char AFTER_COLOUR[] = "\"><title>";
    size_t seen = 0;
    for (const char *end = svg; (end = strstr(end + 1, AFTER_COLOUR));) {
        const long colour = strtol(end - strlen("rrggbb"), NULL, 16);
        for (int shift = 16; shift >= 0; shift -= 8, seen++)
            cr_expect_leq(
                llabs((colour >> shift & 255) - json_integer_value(json_array_get(want, seen))), 1,
                "%s: cell %zu", command, seen / 3);
    }
    cr_expect_eq(seen, json_array_size(want), "%s", command);
}

// Python's test_pictures.py reads the same cases.
Test(picture, gives_the_values_and_colours_that_python_gives) {
    json_t *cases = parse(read_text(LT_SOURCE_DIR "/tests/client/studies.json"));
    cr_assert_gt(json_array_size(cases), 0);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        json_t *study = json_array_get(cases, i), *want = at(study, "values");
        const char *command = json_string_value(at(study, "command"));
        json_t *got = parse(succeed("layertap %s --json -o %zu.svg", command, i));
        const float *values = numbers(at(got, "values"), (int64_t)json_array_size(want));
        for (size_t cell = 0; cell < json_array_size(want); cell++)
            cr_expect_float_eq(values[cell], json_number_value(json_array_get(want, cell)), 1e-4,
                               "%s: cell %zu", command, cell);
        expect_colours(read_text(CLI_FORMAT("%zu.svg", i)), at(study, "colours"), command);
    }
}

Test(picture, refuses_what_cannot_be_drawn) {
    expect_failure(2, "must line up", "layertap patch 123 12 --answer 1");
    expect_failure(2, "takes one token, and '123' is 3", "layertap patch 1 2 --answer 123");
    expect_failure(2, "no share to restore", "layertap patch 1 2 --metric 'logits[-1, 1] * 0'");
    expect_failure(2, "one number, and is [331]", "layertap patch 1 2 --metric 'logits[-1]'");
    expect_failure(2, "from 0 to 3", "layertap lens a --layers 4");
    expect_failure(2, "from 0 to 3", "layertap attention a --heads 2-1");
    expect_failure(2, "ids end at 330", "layertap lens a --target '#331'");
    expect_text(succeed("layertap patch 12 13 --answer 1 --dry-run"), "10 runs");
}

Test(picture, colour_is_for_terminals_that_want_it) {
    const char *terminal = "TERM=xterm %s script -qec 'layertap lens abc' /dev/null";
    cr_expect_null(strchr(succeed("layertap lens abc"), '\033'));
    expect_text(succeed("layertap lens abc --color always"), "\033[48;5;");
    expect_text(succeed(terminal, "COLORTERM=truecolor"), "\033[48;2;");
    cr_expect_null(strchr(succeed(terminal, "NO_COLOR=1"), '\033'));
    cr_expect_str_eq(succeed("COLUMNS=60 layertap lens \"$TEXT\" | tail -n +3 | LC_ALL=C.UTF-8 "
                             "grep -c '.\\{61\\}' || true"),
                     "0\n");
}

Test(picture, tokens_stay_text_in_pages_and_sheets) {
    write_text("prompt", "</svg><script>alert(1)</script>&\"'=\001");
    succeed("for out in a.svg a.html a.csv; do layertap lens \"$(cat prompt)\" -o $out; done");
    const char *svg = read_text("a.svg"), *page = read_text("a.html");
    expect_text(svg, "&#60;/svg&#62;&#60;script&#62;");
    expect_text(svg, "<title>block 3&#10;position 0 &#34;&#60;&#34;&#10;");
    cr_expect(!strstr(svg, "<script") && !strchr(svg, '\001') && !strstr(page, "<script>alert"));
    cr_expect(!strstr(page, "src=") && !strstr(page, "href="), "the page needs nothing else");
    expect_text(read_text("a.csv"), ",\"'=\",");
}
