// The files in released/ were written by the first release. They open whole, and its harvest
// resumes.
#include "harness.h"

#include <math.h>
#include <stdlib.h>

#define RELEASED LT_SOURCE_DIR "/tests/client/released/"
#define TOY LT_SOURCE_DIR "/share/toy"
#define HARVEST "layertap harvest p.txt -c layers.1.layer_output --dtype float16 --shard-size 1KiB "

static void set_up(void) {
    enter_scratch();
    cr_assert(lt_test_server_start(&server, TOY, LT_FLAGS("--threads", "1")));
    setenv("LAYERTAP_ADDRESS", server.address, true);
    succeed("cp -r '" RELEASED "harvest-1' out; { cat '" RELEASED
            "prompts.txt'; echo a b; } >p.txt");
}

TestSuite(released, .init = set_up, .fini = leave_scratch);

static void expect_same(const char *released, const char *fresh, float tolerance) {
    cli_array then = load(released), now = load(fresh);
    cr_assert_str_eq(cli_format_shape(now.rank, now.shape),
                     cli_format_shape(then.rank, then.shape));
    for (int64_t i = 0; i < cli_array_count(&now); i++) {
        float a, b;
        cli_array_floats(&then, i, 1, &a);
        cli_array_floats(&now, i, 1, &b);
        cr_assert_leq(fabsf(a - b), tolerance * (1 + fabsf(a)), "%s", released);
    }
}

Test(released, a_trace_and_a_picture_hold_what_is_written_today) {
    succeed("layertap trace 'one two three one' -c 'layers.*.layer_output[-1]' -o t.safetensors;"
            "layertap lens 'one two three one' -o p.safetensors");
    expect_same(RELEASED "trace-1.safetensors:layers.*.layer_output[-1]",
                "t.safetensors:layers.*.layer_output[-1]", 1e-4f);
    expect_same(RELEASED "picture-1.safetensors:values", "p.safetensors:values", 1e-4f);
    expect_same(RELEASED "picture-1.safetensors:ids", "p.safetensors:ids", 0);
}

Test(released, a_harvest_resumes_on_the_model_that_gives_its_rows) {
    expect_text(succeed("rm out/shard-00002.safetensors;" HARVEST "-o out"), "2 prompts had been");
    succeed("cmp out/shard-00001.safetensors '" RELEASED "harvest-1/shard-00001.safetensors'");
    expect_same(RELEASED "harvest-1/shard-00002.safetensors:layers.1.layer_output",
                "out/shard-00002.safetensors:layers.1.layer_output", 2e-3f);
    expect_text(succeed(HARVEST "-o out"), "4 prompts had been");
}

Test(released, a_harvest_does_not_resume_on_another) {
    lt_test_server rounder;
    cr_assert(lt_test_server_start(
        &rounder, TOY, LT_FLAGS("--dtype", "bfloat16", "--model-name", "tests/toy/repeater")));
    expect_failure(2, "gives other rows", CLI_FORMAT(HARVEST "-o out -s %s", rounder.address));
    succeed("diff -r out '" RELEASED "harvest-1'");
    cr_expect_eq(lt_test_server_stop(&rounder), 0);
}
