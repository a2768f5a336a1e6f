// harvest: the right rows with the right index, whatever interrupts it.
#include "harness.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(harvest, .init = enter_with_server, .fini = leave_scratch);

#define SHARD "out/shard-00000.safetensors:"
#define HARVEST \
    "layertap harvest -c 'layers[1:3].layer_output' -c 'logits -> topk(x, 2)' --shard-size 20K "

static const int32_t *integers(const char *source, int64_t count) {
    cli_array array = load(source);
    cr_assert(array.dtype == LAYERTAP_INT32);
    cr_assert_eq(cli_array_count(&array), count, "%s", source);
    return array.data;
}

Test(harvest, indexes_each_row_by_prompt_position_and_token) {
    write_text("p.jsonl", CLI_FORMAT("[5, 6, 7]\n[8]\n{\"text\": \"%s\"}\n", fixture->text));
    succeed("layertap harvest p.jsonl -c 'layers.*.layer_output[2:]' -o out");
    int rows = 1 + fixture->prompt_length - 2;
    const int32_t *prompts = integers(SHARD "index.prompt", rows);
    const int32_t *positions = integers(SHARD "index.position", rows);
    const int32_t *tokens = integers(SHARD "index.token", rows);
    cr_expect(prompts[0] == 0 && positions[0] == 2 && tokens[0] == 7);
    for (int row = 1; row < rows; row++)
        cr_expect(prompts[row] == 2 && positions[row] == row + 1 &&
                  tokens[row] == fixture->prompt[row + 1]);
    for (int block = 0; block < LAYERS; block++) {
        const char *path = CLI_FORMAT("layers.%d.layer_output", block);
        expect_close(lt_expected_rows(lt_fixture_value(fixture, path), 2, rows - 1),
                     (const float *)load(CLI_FORMAT(SHARD "%s[2:]", path)).data + HIDDEN);
    }
    cr_expect_arr_eq(integers(SHARD "prompts.lengths", 3), ((int32_t[]){3, 1, 11}), 12);
    cr_expect_eq(integers(SHARD "prompts.ids", 15)[3], 8);
    json_t *manifest = parse(read_text("out/harvest.json"));
    cr_expect_str_eq(json_string_value(at(manifest, "layertap_format")), "harvest/1");
    cr_expect_str_eq(json_string_value(at(manifest, "request.captures.0.path")),
                     "layers.*.layer_output[2:]");
    cr_expect_eq(json_integer_value(at(manifest, "rows")), rows);
}

Test(harvest, a_prompt_may_give_one_row) {
    succeed("printf '%%s\\n' 12 \"$TEXT\" | layertap harvest - -c 'last: logits[-1]' -o out");
    expect_close(last_row("logits"), (const float *)load(SHARD "last").data + VOCABULARY);
    cr_expect_arr_eq(integers(SHARD "index.position", 2), ((int32_t[]){1, 10}), 8);

    // As many tokens as hidden units, so that only the server can say which axis is left.
    succeed("rm -r out; printf '1%%.0s' {1..32} | layertap harvest - -o out "
            "-c 'm: layers.0.layer_output -> mean(x, dim=0)'");
    cli_array means = load(SHARD "m");
    cr_expect_str_eq(cli_format_shape(means.rank, means.shape), "[1, 32]");
    cr_expect_eq(integers(SHARD "index.position", 1)[0], -1);
}

Test(harvest, a_dry_run_counts_what_would_be_written) {
    succeed("seq 100 >p.txt");
    const char *planned = succeed(HARVEST "p.txt --json --dry-run -o out");
    cr_expect_str_eq(succeed("ls"), "p.txt\nv.npy\n");
    cr_expect_str_eq(planned, succeed(HARVEST "p.txt --json -o out"));
    cr_expect_eq(json_integer_value(at(parse(planned), "rows")), 9 + 2 * 90 + 3);
}

// Starts a harvest into "out" and gives it prompts until it has written a shard. It then waits for
// more, so that what the test does next is surely in its middle.
static pid_t start_and_hold(const char *flags, FILE **feed) {
    succeed("seq 1000 1599 | sed 's/$/ is a number, and this line is long/' >p.txt; mkfifo feed");
    succeed(HARVEST "p.txt -o whole");
    pid_t harvest = launch(CLI_FORMAT(HARVEST "feed --batch 3 -o out %s >log 2>&1", flags));
    *feed = fopen("feed", "we");
    cr_assert(*feed);
    fputs(succeed("head -500 p.txt"), *feed);
    fflush(*feed);
    await_success("test -e out/shard-00001.safetensors");
    return harvest;
}

Test(harvest, resumes_after_a_kill_with_no_row_lost_or_doubled) {
    FILE *feed;
    pid_t harvest = start_and_hold("", &feed);
    expect_failure(2, "another harvest is writing", HARVEST "p.txt -o out");
    kill(harvest, SIGKILL);
    await_exit(harvest);
    fclose(feed);
    cr_expect_neq(access("out/harvest.json", F_OK), 0);
    write_text("out/shard-00099.safetensors.1.partial", "half");

    json_t *summary = parse(succeed(HARVEST "p.txt -o out --batch 7 --jobs 2 --json"));
    cr_expect_gt(json_integer_value(at(summary, "resumed_prompts")), 0);
    cr_expect_lt(json_integer_value(at(summary, "resumed_prompts")), 600);
    succeed("diff -r whole out");
    expect_text(succeed(HARVEST "p.txt -o out && diff -r whole out"), "600 prompts had been done");
}

Test(harvest, three_replicas_with_one_killed_equal_one_server) {
    lt_test_server doomed, third;
    cr_assert(lt_test_server_start(&doomed, fixture->folder, LT_FLAGS("--log", "requests")));
    cr_assert(lt_test_server_start(&third, fixture->folder,
                                   LT_FLAGS("--log", "requests", "--max-step-rows", "7")));
    FILE *feed;
    pid_t harvest = start_and_hold(
        CLI_FORMAT("-s %s,%s -s %s", server.address, doomed.address, third.address), &feed);
    // Frozen first, so that it surely dies holding requests.
    kill(doomed.pid, SIGSTOP);
    fputs(succeed("tail -n +501 p.txt"), feed);
    fclose(feed);
    usleep(300000);
    cr_expect_neq(access("out/harvest.json", F_OK), 0, "the frozen replica holds no request");
    kill(doomed.pid, SIGKILL);
    cr_assert_eq(await_exit(harvest), 0, "%s", read_text("log"));
    succeed("diff -r whole out");

    char *log = lt_test_server_log(&third);
    expect_text(log, "Trace");
    free(log);
    lt_test_server_wait(&doomed);
    lt_test_server_stop(&doomed);
    cr_expect_eq(lt_test_server_stop(&third), 0);
}

Test(harvest, never_mixes_two_harvests) {
    succeed("seq 100 >p.txt; seq 2 200 >q.txt; seq 120 >longer.txt;" HARVEST "p.txt -o out");
    expect_failure(2, "another request", HARVEST "p.txt -o out --dtype float16");
    expect_failure(2, "does not start with the 100 prompts", HARVEST "q.txt -o out");
    expect_text(succeed(HARVEST "longer.txt -o out"), "from 120 prompts");
    expect_failure(2, "remove shard 1 and those after it",
                   "truncate -s 100 out/shard-00001.safetensors;" HARVEST "p.txt -o out");
}

Test(harvest, names_the_line_of_a_prompt_that_fails) {
    succeed(
        "{ echo a; echo; printf '1%%.0s' {1..300}; } >long.txt; printf '[1]\\n[331]' >ids.jsonl");
    expect_failure(2, "long.txt line 3: the prompt has 300 tokens", HARVEST "long.txt -o out");
    cr_expect_neq(access("out", F_OK), 0);
    expect_text(succeed(HARVEST "long.txt -o cut --max-tokens 5"), "6 rows");
    expect_failure(2, "ids.jsonl line 2", HARVEST "ids.jsonl -o out");
    expect_failure(2, "holds no prompts", "echo | " HARVEST "- -o out");

    succeed("printf '1\\n123\\n' >p.txt");
    expect_failure(9, "p.txt line 1",
                   "layertap harvest p.txt -o out -c 'logits -> x + 70000' --dtype float16");
    expect_failure(2, "depends on the prompt's length",
                   "layertap harvest p.txt -o out -c layers.0.self_attn.attention_scores");
    expect_failure(2, "harvest them apart",
                   "layertap harvest p.txt -o out -c logits -c 'logits[-1]'");
    expect_failure(2, "the same rows",
                   "layertap harvest p.txt -o out -c 'logits[:1]' -c 'logits[-1:]'");
    cr_expect_str_eq(succeed("ls out"), "");
}

Test(harvest, never_adopts_another_harvest_s_shard) {
    succeed("seq 100 399 >p.txt; seq 400 699 >q.txt;" HARVEST "p.txt -o out;" HARVEST
            "q.txt -o other; cp other/shard-00001.safetensors out; test -e out/shard-00002.*");
    expect_failure(2, "shard-00001.safetensors holds other prompts", HARVEST "p.txt -o out");
}

// The server is frozen until the file has been cut. Nothing is surveyed before it has answered.
Test(harvest, is_not_complete_if_its_file_changed) {
    succeed("seq 100 129 >p.txt; seq 100 109 >short.txt");
    kill(server.pid, SIGSTOP);
    pid_t harvest = launch(HARVEST "p.txt -o out 2>log");
    await_success(CLI_FORMAT("ls -l /proc/%d/fd | grep -q socket", (int)harvest));
    succeed("cat short.txt >p.txt");
    kill(server.pid, SIGCONT);
    cr_expect_eq(await_exit(harvest), 2);
    expect_text(read_text("log"), "p.txt changed during the harvest");
    cr_expect_neq(access("out/harvest.json", F_OK), 0);
}

Test(harvest, cuts_a_line_that_is_too_long_to_tokenise) {
    lt_test_server strict;
    cr_assert(
        lt_test_server_start(&strict, fixture->folder, LT_FLAGS("--max-tokenize-bytes", "1001")));
    succeed("{ echo a; printf 'é 語%%.0s' {1..500}; printf '\\nb\\n'; } >p.txt");
    succeed(HARVEST "p.txt --max-tokens 9 -o whole");
    succeed(HARVEST "p.txt --max-tokens 9 -o out -s %s && diff -r whole out", strict.address);
    expect_failure(2, "p.txt line 2: the prompt has over",
                   CLI_FORMAT(HARVEST "p.txt -o uncut -s %s", strict.address));
    cr_expect_eq(lt_test_server_stop(&strict), 0);
}

Test(harvest, takes_a_model_at_a_named_revision) {
#define COMMIT "0123456789abcdef0123456789abcdef01234567"
    succeed("mkdir -p hub/models--a--b/{refs,snapshots}; cd hub/models--a--b; printf " COMMIT
            " >refs/v1; cp -rL $MODEL snapshots/" COMMIT);
    succeed("echo a | HF_HUB_OFFLINE=1 HF_HUB_CACHE=$PWD/hub " HARVEST "- -m a/b@v1 -o out");
    cr_expect_str_eq(json_string_value(at(parse(read_text("out/harvest.json")), "revision")),
                     COMMIT);
}
