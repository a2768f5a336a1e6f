// --model: a server that lasts as long as the command and no longer.
#include "harness.h"

#include <signal.h>
#include <stdlib.h>

TestSuite(private, .init = enter_scratch, .fini = leave_scratch);

Test(private, serves_the_command_and_leaves_nothing) {
    outcome ended = shell("LAYERTAP_TOKEN_FILE=absent LAYERTAP_LOG=prompts "
                          "https_proxy=http://127.0.0.1:1 "
                          "layertap trace -m \"$MODEL\" --threads 1 \"$TEXT\" -c logits -o l.npy");
    cr_assert_eq(ended.status, 0, "%s", ended.err);
    cr_expect_str_eq(ended.err, "");
    expect_close(lt_fixture_value(fixture, "logits"), load("l.npy").data);
    cr_expect_str_eq(succeed("ls"), "l.npy\nv.npy\n");
    succeed("LAYERTAP_MODEL=\"$MODEL\" layertap tokens a");
}

Test(private, a_quantised_model_is_another_model) {
    json_t *model = parse(succeed("layertap describe -m \"$MODEL\" --quantize nvfp4 --json"));
    cr_expect_str_eq(json_string_value(at(model, "weight_dtype")), "nvfp4");
    expect_text(json_string_value(at(model, "model")), "+nvfp4-blocks");
    model = parse(succeed(
        "layertap describe -m \"$MODEL\" --quantize nvfp4 --dense-embeddings=false --json"));
    cr_expect_str_eq(strchr(json_string_value(at(model, "model")), '+'), "+nvfp4");
    expect_failure(2, "add --quantize", "layertap describe -m \"$MODEL\" --dense-embeddings=false");
#define HARVEST_LOGITS "layertap harvest p.txt -m \"$MODEL\" -c 'logits[-1]' -o out --quantize "
    succeed("seq 3 >p.txt && " HARVEST_LOGITS "mxfp4 && grep -q '\"quantisation\": *\"mxfp4' "
            "out/harvest.json");
    expect_failure(2, "another model", HARVEST_LOGITS "mxfp8");
    expect_failure(2, "another model", HARVEST_LOGITS "mxfp4 --dense-embeddings=false");
}

Test(private, passes_on_the_servers_failures) {
    expect_failure(3, "absent", "layertap describe -m ./absent");
    expect_failure(4, "lab/model",
                   "HF_HOME=$PWD/hub HF_HUB_CACHE=$PWD/hub HF_HUB_OFFLINE=1 "
                   "layertap describe -m lab/model");
    expect_failure(7, "--device cpu needs no card",
                   "CUDA_VISIBLE_DEVICES= layertap describe -m \"$MODEL\" --device cuda");
    expect_failure(1, "install it beside layertap",
                   "cp '" LT_BUILD_DIR
                   "/layertap' . && PATH=/absent ./layertap describe -m \"$MODEL\"");
    cr_expect_str_eq(succeed("ls -d layertap-* 2>/dev/null || true"), "");
}

Test(private, says_why_a_card_goes_unused) {
    // Any library will do as a driver that cannot be used.
    outcome ended =
        shell("ln -s \"$(grep -om1 '/.*/libc[.]so.*' /proc/self/maps)\" libcuda.so.1 && "
              "LD_LIBRARY_PATH=$PWD layertap describe -m \"$MODEL\" --device auto");
    cr_assert_eq(ended.status, 0, "%s", ended.err);
    expect_text(ended.err, "layertap-server: using the CPU (--device cpu silences this), because ");
    ended = shell("LD_LIBRARY_PATH=$PWD layertap describe -m \"$MODEL\" --device cpu");
    cr_expect(ended.status == 0 && !*ended.err, "%s", ended.err);
}

// Sends the signal in the middle of a long request, and gives the command's status.
static int stop_midway(int signal_number) {
    succeed("seq 100000 >p.txt");
    pid_t command =
        launch("layertap harvest p.txt -m \"$MODEL\" -c logits --shard-size 1 -o out 2>log");
    await_success("test -e out/shard-00000.safetensors");
    cr_expect_str_eq(succeed("stat -c %%a layertap-*"), "700\n");
    // The server is the one process that has our private folder among its arguments.
    const char *find = "grep -lsa \"listen[=]unix:$PWD\" /proc/[0-9]*/cmdline | grep -q . ";
    cr_assert_eq(shell("set +o pipefail; %s", find).status, 0);
    kill(command, signal_number);
    int status = await_exit(command);
    await_success(CLI_FORMAT("set +o pipefail; ! %s && ! ls -d layertap-*", find));
    return status;
}

Test(private, dies_with_a_killed_command) {
    cr_expect_eq(stop_midway(SIGKILL), 128 + SIGKILL);
}

Test(private, ctrl_c_cancels_cleanly) {
    cr_expect_eq(stop_midway(SIGINT), 128 + SIGINT);
    cr_expect_str_eq(read_text("log"), "layertap: interrupted\n");
    cr_expect_str_eq(succeed("find out -type f ! -name '*.safetensors'"), "");
}

// Pausing them makes the process that cleans up start its wait after the server has started.
Test(private, keeps_its_socket_when_its_processes_are_paused) {
    succeed("seq 100000 >p.txt");
    pid_t command =
        launch("layertap harvest p.txt -m \"$MODEL\" -c logits --shard-size 1 -o out 2>log");
    await_success("test -e out/shard-00000.safetensors");
    succeed("set +o pipefail; children=$(grep -lsx 'PPid:.%d' /proc/[0-9]*/status | cut -d/ -f3); "
            "kill -STOP $children && sleep 0.1 && kill -CONT $children && sleep 0.2",
            command);
    cr_expect_eq(shell("test -S layertap-*/socket").status, 0);
    kill(command, SIGKILL);
    await_exit(command);
}
