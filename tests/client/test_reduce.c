// trace --reduce, held to transformers' values.
#include "harness.h"

TestSuite(reduce, .init = enter_with_server, .fini = leave_scratch, .timeout = 120);

// The fixture's first token, and its first two.
static const char *two_prompts(void) {
    return CLI_FORMAT("--ids %d --ids %d,%d", fixture->prompt[0], fixture->prompt[0],
                      fixture->prompt[1]);
}

static lt_expected weighted(const char *path, float first, float second) {
    const float *rows = lt_fixture_value(fixture, path).data;
    float *sum = CLI_MAKE(float, HIDDEN);
    for (int i = 0; i < HIDDEN; i++)
        sum[i] = first * rows[i] + second * rows[HIDDEN + i];
    return (lt_expected){sum, 1, {HIDDEN}, HIDDEN};
}

Test(reduce, writes_a_mean_for_each_block) {
    const char *command = CLI_FORMAT("layertap trace %s -c 'layers.*.layer_output'", two_prompts());
    expect_text(succeed("%s --reduce mean -o m.npy", command), "reduced, from 2 runs");
    cli_array means = load("m.npy");
    cr_assert(means.rank == 2 && means.shape[0] == LAYERS);
    expect_close(weighted("layers.1.layer_output", 2.F / 3, 1.F / 3),
                 (const float *)means.data + HIDDEN);
    succeed("%s --reduce mean-over-runs -o m.safetensors", command);
    expect_close(weighted("layers.2.layer_output", 0.75F, 0.25F),
                 load("m.safetensors:layers.2.layer_output").data);
    json_t *sums = parse(succeed("%s --reduce sum --json", command));
    expect_close(weighted("layers.0.layer_output", 2, 1),
                 numbers(at(sums, "reduced.0.data"), HIDDEN));
    cr_expect_eq(json_integer_value(at(sums, "reduced.0.count")), 3);
    expect_text(succeed("%s --reduce top-2 --dry-run", command), "[32, 2]");
}

Test(reduce, finds_the_top_rows_from_a_flag_or_a_file) {
    write_text("r.json",
               "{\"runs\": [{\"tokens\": [4, 9]}, {\"tokens\": [7, 1, 30]}], \"captures\":"
               "[{\"path\": \"input_ids\", \"reduction\": {\"kind\": \"KIND_TOP_K\", "
               "\"k\": 2}}]}");
    static const char *const ways[] = {"--ids 4,9 --ids 7,1,30 -c input_ids --reduce top-2",
                                       "--request r.json"};
    static const float want[][2] = {{30, 9}, {1, 0}, {2, 1}};
    for (int i = 0; i < LT_COUNT(ways); i++) {
        json_t *result = parse(succeed("layertap trace --json %s", ways[i]));
        for (int part = 0; part < 3; part++)
            for (int hit = 0; hit < 2; hit++)
                cr_expect_eq(
                    json_number_value(at(result, CLI_FORMAT("reduced.%d.data.%d", part, hit))),
                    want[part][hit]);
    }
    expect_failure(2, "top-K as in top-5", "layertap trace --ids 1 -c logits --reduce median");
    expect_failure(2, "needs a --capture", "layertap trace --ids 1 --reduce sum");
}
