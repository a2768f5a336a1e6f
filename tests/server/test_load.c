// Clients that are many, slow or gone.
#include "traces.h"

#include "server/workers.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

SERVER_SUITE(load);

Test(load, past_the_queue_a_request_is_refused_at_once) {
    serve(LT_FLAGS("--max-active-requests", "1", "--max-queued-requests", "1"));
    wire_request *request = tiny_request();
    trace_result alone = good_trace(request);
    stream blocker = stall(bulky_request(16)), waiting = start_trace(request);
    EVENTUALLY(metric("layertap_queued_requests") == 1);
    outcome refused = trace(request).ending;
    ASSERT_FAILS(refused, LT_RESOURCE_EXHAUSTED, "max_queued_requests is 1");
    cr_assert(refused.may_retry);
    cr_assert(health("") == SERVING && describe()->layers == BLOCKS);
    poll(NULL, 0, 50);
    abandon(&blocker);
    trace_result waited = read_trace(&waiting, request);
    cr_assert(same_results(&waited, &alone));
    cr_assert_geq(waited.usage->queue_seconds, 0.025);
    assert_idle();
}

Test(load, one_caller_cannot_take_every_place) {
    const char *tokens = write_text("tokens", "greedy 0123456789abcdef\nmodest fedcba9876543210\n");
    serve(LT_FLAGS("--token-file", tokens, "--max-active-requests", "2", "--max-queued-requests",
                   "0", "--max-caller-percent", "50"));
    bearer = "Bearer 0123456789abcdef";
    stream blocker = stall(bulky_request(16));
    ASSERT_FAILS(trace(tiny_request()).ending, LT_RESOURCE_EXHAUSTED, "max_caller_percent");
    bearer = "Bearer fedcba9876543210";
    good_trace(tiny_request());
    abandon(&blocker);
}

Test(load, calls_that_send_nothing_lose_their_turns) {
    serve(LT_FLAGS("--max-caller-uploads", "1"));
    stream silent[2];
    for (int i = 0; i < LT_COUNT(silent); i++)
        silent[i] = open_stream(LT_METHOD_TRACE, 60);
    EVENTUALLY(metric("layertap_queued_requests") == LT_COUNT(silent));
    good_trace(tiny_request());
    for (int i = 0; i < LT_COUNT(silent); i++) {
        send_message(&silent[i], &tiny_request()->base, true);
        ASSERT_OK(close_stream(&silent[i]));
    }
    assert_idle();
}

Test(load, planning_stops_with_its_request) {
    enum { RUNS = 100 };
    lt_rig *rig = make_rig();
    serve_rigged(NULL);
    rig->hold_runs = RUNS;
    stream call = open_stream(LT_METHOD_TRACE, 60);
    send_message(&call, &make_request(RUNS, 1, 0, "logits")->base, true);
    EVENTUALLY(rig->held == 1);
    abandon(&call);
    for (int i = 0; i < 3; i++) // By now the server has seen the cancel.
        cr_assert_eq(health(""), SERVING);
    rig->hold_runs = 0;
    assert_idle();
    cr_assert_eq(rig->prepared_as, LT_CANCELLED);
}

static bool warned_of(const char *cause) {
    char *said = lt_test_server_log(&server);
    const bool found = strstr(said, cause);
    free(said);
    return found;
}

Test(load, running_out_of_descriptors_is_survived_and_logged) {
    enum { FILES = 64 };
    serve(NULL);
    good_trace(tiny_request());
    cr_assert_eq(prlimit(server.pid, RLIMIT_NOFILE, &(struct rlimit){FILES, FILES}, NULL), 0);
    int crowd[FILES + 16];
    for (int i = 0; i < LT_COUNT(crowd); i++)
        crowd[i] = connect_to_port((int)strtol(strchr(server.address, ':') + 1, NULL, 10));
    EVENTUALLY(warned_of("ulimit -n"));
    good_trace(tiny_request()); // on the connection that it had
    for (int i = 0; i < LT_COUNT(crowd); i++)
        close(crowd[i]);
    EVENTUALLY(health_check(server.address, NULL) == 0);
    cr_assert_geq(metric("layertap_connections_refused_total"), 16);
}

Test(load, admission_counts_memory) {
    lt_rig *rig = make_rig();
    serve_rigged(LT_FLAGS("--max-admitted-memory", "13MiB", "--max-caller-percent", "100"));
    wire_request *large = make_request(2, 3, 0, NULL), *huge = tiny_request();
    add_operand(large, "v", filled(1 << 20, 1));
    add_operand(huge, "v", filled(2 << 20, 1));
    outcome ending = trace(huge).ending;
    ASSERT_FAILS(ending, LT_RESOURCE_EXHAUSTED, "max_admitted_memory is 13631488");
    cr_assert_not(ending.may_retry);

    rig->hold_runs = 2;
    stream first = start_trace(large);
    EVENTUALLY(rig->held == 1);
    ending = trace(large).ending;
    ASSERT_FAILS(ending, LT_RESOURCE_EXHAUSTED, "busy");
    cr_assert(ending.may_retry);
    good_trace(tiny_request());
    rig->hold_runs = 0;
    ASSERT_OK(close_stream(&first));
    assert_idle();
    good_trace(large);
}

Test(load, preparing_huge_requests_holds_up_no_small_one) {
    enum { HUGE_RUNS = 3000, COPIES = 6 };
    lt_rig *rig = make_rig();
    serve_rigged(NULL);
    rig->hold_runs = HUGE_RUNS;
    wire_request *huge = make_request(HUGE_RUNS, 1, 0, "logits");
    stream calls[COPIES];
    for (int i = 0; i < COPIES; i++)
        calls[i] = start_trace(huge);
    EVENTUALLY(rig->held == 2 && metric("layertap_active_requests") == COPIES);
    good_trace(tiny_request());
    good_trace(make_request(40, 40, 0, NULL));
    cr_assert_eq(health(""), SERVING);
    for (int i = 0; i < COPIES; i++)
        abandon(&calls[i]);
    EVENTUALLY(metric("layertap_active_requests") == 2);
    rig->hold_runs = 0;
    assert_idle();
}

Test(load, a_slow_reader_pauses_alone_and_loses_nothing) {
    serve(LT_FLAGS("--max-unsent-bytes", "1MiB", "--max-step-rows", "256", "--no-sharing"));
    wire_request *request = bulky_request(40);
    trace_result one = good_trace(bulky_request(1));
    stream slow = stall(request);
    for (int salt = 0; salt < 10; salt++)
        good_trace(make_request(1, 20, salt, "logits"));
    EVENTUALLY(metric("layertap_engine_jobs") == 1);
    cr_assert_lt(metric("layertap_step_rows_total"), 20 * 250, "it ran ahead of its reader");
    trace_result late = read_trace(&slow, request);
    ASSERT_OK(late.ending);
    for (size_t i = 0; i < late.run_count; i++)
        cr_assert(same_results(&one, &(trace_result){.runs = &late.runs[i], .run_count = 1}));
}

Test(load, clients_that_neither_read_nor_send_are_cut_off_and_told_why) {
    serve(LT_FLAGS("--max-stall-seconds", "1", "--max-upload-seconds", "1", "--max-unsent-bytes",
                   "1MiB"));
    stream silent = open_stream(LT_METHOD_TRACE, 60), deaf = stall(bulky_request(40));
    assert_idle();
    ASSERT_FAILS(close_stream(&deaf), LT_RESOURCE_EXHAUSTED, "max_stall_seconds, which is 1");
    ASSERT_FAILS(close_stream(&silent), LT_RESOURCE_EXHAUSTED, "max_upload_seconds, which is 1");
}

Test(load, a_frozen_client_is_dropped) {
    serve(LT_FLAGS("--keepalive-seconds", "1"));
    double connected = lt_now();
    int frozen = connect_and_freeze();
    char ignored[256];
    EVENTUALLY(recv(frozen, ignored, sizeof ignored, MSG_DONTWAIT) == 0);
    cr_assert_gt(lt_now() - connected, 1, "it was dropped for another reason");
    close(frozen);
}

Test(load, a_stalled_reader_makes_way_when_memory_is_short) {
    serve(LT_FLAGS("--max-admitted-memory", "8MiB", "--max-unsent-bytes", "16MiB"));
    stream deaf = stall(bulky_request(80));
    assert_idle();
    ASSERT_FAILS(close_stream(&deaf), LT_RESOURCE_EXHAUSTED, "short of max_admitted_memory");
    good_trace(tiny_request());
}

Test(load, cancelled_requests_give_everything_back) {
    serve(LT_FLAGS("--max-active-requests", "1", "--max-step-rows", "2", "--max-unsent-bytes",
                   "256KiB"));
    const ProtobufCMessageDescriptor *type = &layertap__v1__trace_response__descriptor;
    stream blocked = stall(make_request(100, 250, 0, "logits"));
    stream queued = start_trace(tiny_request());
    EVENTUALLY(metric("layertap_queued_requests") == 1);
    abandon(&queued);
    EVENTUALLY(metric("layertap_queued_requests") == 0);
    abandon(&blocked);
    assert_idle();

    stream prefilling = start_trace(make_request(400, 250, 1, "logits[-1, 0]"));
    EVENTUALLY(metric("layertap_cache_pages_in_use") > 0);
    abandon(&prefilling);
    assert_idle();

    wire_request *long_generation = make_request(400, 1, 2, NULL);
    generate(long_generation, 250);
    stream decoding = start_trace(long_generation);
    for (int i = 0; i < 8; i++)
        cr_assert(read_message(&decoding, type, NULL));
    abandon(&decoding);
    assert_idle();
    cr_assert_eq(metric("layertap_requests_total{method=\"Trace\",code=\"CANCELLED\"}"), 4);
}

Test(load, a_killed_client_leaves_nothing) {
    lt_rig *rig = make_rig();
    serve_rigged(NULL);
    rig->hold_runs = 1;
    char *prompt =
        memset(keep(LT_TINY_WEIGHT + 1, 1), 'a', LT_TINY_WEIGHT); // to be planned off the loop
    char *program = LT_BUILD_DIR "/layertap";
    char *arguments[] = {program, "generate", "--server", server.address, prompt, NULL};
    pid_t client;
    cr_assert_eq(posix_spawn(&client, program, NULL, NULL, arguments, (char *[]){NULL}), 0);
    EVENTUALLY(rig->held == 1);
    cr_assert(kill(client, SIGKILL) == 0 && waitpid(client, NULL, 0) == client);
    for (int i = 0; i < 3; i++) // By now the server has seen the connection close.
        cr_assert_eq(health(""), SERVING);
    rig->hold_runs = 0;
    assert_idle();
    cr_assert_eq(metric("layertap_requests_total{method=\"Trace\",code=\"CANCELLED\"}"), 1);
}

Test(load, a_deadline_stops_the_work) {
    serve(LT_FLAGS("--max-unsent-bytes", "1MiB"));
    good_trace(tiny_request());
    stream call = open_stream(LT_METHOD_TRACE, 1);
    send_message(&call, &bulky_request(40)->base, true);
    EVENTUALLY(metric("layertap_active_requests") == 1);
    assert_idle();
    ASSERT_FAILS(close_stream(&call), LT_DEADLINE_EXCEEDED, "");
}

Test(load, with_too_few_cache_pages_every_row_still_arrives) {
    wire_request *request = make_request(12, 20, 0, "layers.*.layer_output");
    generate(request, 60);
    serve(NULL);
    trace_result roomy = good_trace(request);
    stop();
    serve(LT_FLAGS("--cache-bytes", "128KiB")); // 256 tokens
    trace_result cramped = good_trace(request);
    cr_assert(same_results(&roomy, &cramped));
    assert_idle();
}

Test(load, idle_streams_are_bounded) {
    serve(LT_FLAGS("--max-idle-streams", "1"));
    stream first = open_stream(LT_METHOD_HEALTH_WATCH, 60);
    send_buffer(&first, lt_wire_adopt(malloc(1), 0), true);
    cr_assert(read_message(&first, &grpc__health__v1__health_check_response__descriptor, NULL));
    ASSERT_FAILS(call_with_bytes(LT_METHOD_HEALTH_WATCH, "", 0), LT_RESOURCE_EXHAUSTED,
                 "max_idle_streams is 1");
    cr_assert_eq(health(""), SERVING);
    abandon(&first);
}

// Starts the server with a pipe as its standard error, and gives the end that reads it.
static int serve_with_piped_log(void) {
    const char *path = scratch("log");
    cr_assert_eq(mkfifo(path, 0600), 0);
    int log = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    const char *script =
        write_text("piped", lt_arena_printf(&arena, "#!/bin/sh\nexec '%s' \"$@\" 2>'%s'\n",
                                            rigged_server(), path));
    make_rig();
    cr_assert(log >= 0 && chmod(script, 0700) == 0);
    signal(SIGPIPE, SIG_DFL); // or the server would inherit our ignoring it
    cr_assert(lt_test_server_spawn(&server, script, MODEL, LT_FLAGS("--log", "prompts")));
    signal(SIGPIPE, SIG_IGN);
    cr_assert(lt_test_server_ready(&server));
    connect_to(server.address, NULL);
    return log;
}

Test(load, a_log_that_nobody_reads_holds_up_no_request) {
    enum { REQUESTS = 100, ROOM = 4 << 20 };
    int log = serve_with_piped_log();
    wire_request *wordy = make_request(16, 256, 0, "no.such.value"); // a line of 15 kB
    for (int i = 0; i < REQUESTS; i++)
        ASSERT_FAILS(trace(wordy).ending, LT_INVALID_ARGUMENT, "");
    good_trace(tiny_request());
    cr_assert_eq(fcntl(log, F_SETPIPE_SZ, 1 << 20), 1 << 20); // to catch up sooner
    char *text = keep(ROOM, 1), *end = text;
    EVENTUALLY((end += lt_max(0, read(log, end, (size_t)(text + ROOM - 1 - end))),
                strstr(text, "lines were dropped") && end[-1] == '\n'));
    json_int_t requests = 0, dropped = 0;
    for (char *line = text; line < end; line = strchr(line, '\n') + 1) {
        json_t *parsed = json_loadb(line, strcspn(line, "\n"), 0, NULL);
        cr_assert(parsed, "a line is broken");
        requests += json_object_get(parsed, "method") != NULL;
        dropped += json_integer_value(json_object_get(parsed, "lines"));
        json_decref(parsed);
    }
    cr_assert(dropped > 0 && requests + dropped == REQUESTS + 1, "%lld and %lld", requests,
              dropped);
    close(log); // Nor does one whose reader has gone.
    good_trace(tiny_request());
    stop();
}

Test(load, limits_are_met_before_a_cap_on_memory_is) {
    serve(LT_FLAGS("--max-expression-memory", "4GiB"));
    trace_result before = good_trace(tiny_request());
    rlim_t used = (rlim_t)process_bytes("VmSize:");
    if (used > (rlim_t)1 << 40)
        cr_skip_test("a sanitizer's address space cannot be capped");
    const struct rlimit cap = {used + (512 << 20), used + (512 << 20)};
    cr_assert_eq(prlimit(server.pid, RLIMIT_AS, &cap, NULL), 0);
    const struct {
        int elements;
        const char *cause;
    } cases[] = {{100000, "max_expression_memory"}, {16000, "out of memory"}};
    for (int i = 0; i < LT_COUNT(cases); i++) {
        wire_request *request = make_request(1, 3, 0, "logits");
        request->captures[0]->expr = "max(v[:, None] * v)";
        add_operand(request, "v", filled(cases[i].elements, 1));
        ASSERT_FAILS(trace(request).ending, LT_RESOURCE_EXHAUSTED, cases[i].cause);
    }
    trace_result after = good_trace(tiny_request());
    cr_assert(same_results(&after, &before));
    assert_idle();
}

Test(load, a_stalled_reader_gives_its_pages_to_another_caller) {
    serve(LT_FLAGS("--caller-header", "x-forwarded-for", "--cache-bytes", "128KiB",
                   "--max-unsent-bytes", "1MiB", "--no-sharing"));
    forwarded_for = "greedy";
    stream deaf = stall(bulky_request(40));
    forwarded_for = "modest";
    good_trace(tiny_request());
    ASSERT_FAILS(close_stream(&deaf), LT_RESOURCE_EXHAUSTED, "other callers waited");
    assert_idle();
}

static bool ran_out_of_memory(const trace_result *result) {
    bool said_so = result->ending.code == LT_RESOURCE_EXHAUSTED;
    for (size_t i = 0; result->ending.code == LT_OK && i < result->run_count; i++)
        said_so |= strstr(result->runs[i].finish->error, "memory") != NULL;
    return said_so;
}

Test(load, each_allocation_fails_in_turn) {
    lt_rig *rig = make_rig();
    serve_rigged(LT_FLAGS("--log", "prompts"));
    wire_request *request = make_request(2, 3, 0, "layers.1.layer_output[-1:]");
    set_text(request->runs[0], "When Mary");
    add_edit(request->runs[1], "layers.0.layer_output", "x + 2 * v");
    add_operand(request, "v", filled(HIDDEN, 1));
    generate(request, 2);
    trace_result want = good_trace(request);
    int failures = 0;
    for (int nth = 1; rig->fail_in == 0; nth++) {
        rig->fail_in = nth;
        trace_result got = trace(request);
        failures += ran_out_of_memory(&got);
        cr_assert(ran_out_of_memory(&got) || same_results(&got, &want), "allocation %d: %s %s", nth,
                  lt_code_name(got.ending.code), got.ending.message);
    }
    cr_assert_gt(failures, 5);
    static const char tokenize[] = "\x0a\x09When Mary";
    rig->fail_in = 0;
    for (int nth = 1; rig->fail_in == 0; nth++) {
        rig->fail_in = nth;
        lt_code code = call_with_bytes(LT_METHOD_TOKENIZE, tokenize, strlen(tokenize)).code;
        cr_assert(code == LT_OK || code == LT_RESOURCE_EXHAUSTED);
    }
    rig->fail_in = 0;
    trace_result after = good_trace(request);
    cr_assert(same_results(&after, &want));
    assert_idle();
}
