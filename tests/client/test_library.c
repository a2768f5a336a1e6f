// liblayertap against a real server, held to transformers' values.
#include "harness.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static layertap_client *client;
static layertap_request *request;
static layertap_result *result;
static float v[HIDDEN];

static void set_up(void) {
    enter_with_server();
    cr_assert_eq(layertap_connect(server.address, NULL, &client), LAYERTAP_OK);
    request = layertap_request_new();
    for (int i = 0; i < HIDDEN; i++)
        v[i] = lt_fixture_operand(i);
}

static void tear_down(void) {
    layertap_result_free(result);
    layertap_request_free(request);
    layertap_close(client);
    leave_scratch();
}

TestSuite(library, .init = set_up, .fini = tear_down);

#define ASSERT_OK(call) cr_assert_eq(call, LAYERTAP_OK, "%s", layertap_error_message())

static layertap_run *add_prompt(void) {
    return layertap_request_add_tokens(request, fixture->prompt, (size_t)fixture->prompt_length);
}

static void reconnect(const char *addresses, double timeout) {
    layertap_options *options = layertap_options_new();
    layertap_options_set_timeout(options, timeout);
    layertap_close(client);
    ASSERT_OK(layertap_connect(addresses, options, &client));
    layertap_options_free(options);
}

// Some hundreds of MiB of results, so that the request cannot end while nobody reads it.
static void add_endless_work(void) {
    for (int i = 0; i < 1000; i++) {
        layertap_run *run = add_prompt();
        layertap_run_generate(run, 200);
        layertap_run_set_ignore_eos(run, true);
        layertap_run_add_capture(run, "logits", NULL, NULL, LAYERTAP_FLOAT32);
    }
}

Test(library, describes_and_tokenizes) {
    layertap_description *model;
    ASSERT_OK(layertap_describe(client, &model));
    cr_expect_str_eq(model->family, "gpt2");
    cr_expect(model->layers == LAYERS && model->hidden_size == HIDDEN && model->limit_count > 0);
    bool found = false;
    for (size_t i = 0; i < model->node_count; i++) {
        const layertap_node *node = model->nodes[i];
        found |= strcmp(node->path, "logits") == 0 && node->rank == 2 && node->shape[0] == -1 &&
                 node->shape[1] == VOCABULARY && strcmp(node->axes[0], "tokens") == 0;
    }
    cr_expect(found);
    layertap_description_free(model);

    layertap_tokens *tokens, *back;
    ASSERT_OK(layertap_tokenize(client, fixture->text, true, &tokens));
    cr_assert_eq(tokens->count, (size_t)fixture->prompt_length);
    cr_expect_arr_eq(tokens->ids, fixture->prompt, tokens->count * sizeof(int32_t));
    ASSERT_OK(layertap_detokenize(client, tokens->ids, tokens->count, &back));
    cr_expect_str_eq(back->text, fixture->text);
    layertap_tokens_free(tokens);
    layertap_tokens_free(back);
}

Test(library, captures_and_edits) {
    layertap_run *plain = layertap_request_add_text(request, fixture->text), *edited = add_prompt();
    layertap_run_add_capture(plain, "layers.*.layer_output", NULL, "stream", LAYERTAP_FLOAT32);
    layertap_run_add_edit(edited, "layers.1.layer_output[3:6]", "x * 0.5 + v", NULL);
    layertap_run_add_operand(edited, "v", LAYERTAP_FLOAT32, 1, (int64_t[]){HIDDEN}, v);
    layertap_request_add_capture(request, "logits[[5, -1]]", NULL, "out", LAYERTAP_FLOAT32);
    layertap_request_add_capture(request, "logits[-1]", NULL, "half", LAYERTAP_BFLOAT16);
    ASSERT_OK(layertap_trace(client, request, &result));

    for (int block = 0; block < LAYERS; block++) {
        const char *path = CLI_FORMAT("layers.%d.layer_output", block);
        const layertap_value *value = layertap_find_value(result->runs[0], "stream", path);
        cr_assert(value && value->rank == 2 && value->token_axis == 0);
        expect_close(lt_fixture_value(fixture, path), value->data);
    }
    cr_expect_null(layertap_find_value(result->runs[0], "stream", NULL), "it has several paths");
    lt_expected want = lt_fixture_edited(fixture, "layers.1.layer_output");
    expect_close(want, layertap_find_value(result->runs[1], "out", NULL)->data);
    cr_expect_gt(lt_expected_error(&want, layertap_find_value(result->runs[0], "out", NULL)->data),
                 1e-2, "the edit moved nothing");

    const layertap_value *half = layertap_find_value(result->runs[0], "half", NULL);
    cr_expect_eq(half->token_axis, -1);
    for (size_t i = 0; i < VOCABULARY; i++) {
        double exact = last_row("logits").data[i];
        cr_expect_leq(fabs(layertap_value_at(half, i) - exact), fabs(exact) / 256 + 1e-4);
    }
    cr_expect_gt(result->usage->block_rows, 0);
}

Test(library, streams_tokens_and_joins_values) {
    layertap_run *run = add_prompt();
    layertap_run_generate(run, LT_FIXTURE_NEW_TOKENS);
    layertap_run_set_ignore_eos(run, true);
    layertap_run_add_edit(run, "layers.1.layer_output[-1:]", "x + v", NULL);
    layertap_run_add_capture(run, "logits[-1:]", NULL, "logits", LAYERTAP_FLOAT32);
    layertap_request_add_operand(request, "v", LAYERTAP_FLOAT32, 1, (int64_t[]){HIDDEN}, v);

    layertap_stream *stream;
    ASSERT_OK(layertap_stream_open(client, request, true, &stream));
    int tokens = 0;
    for (const layertap_event *event; (event = layertap_stream_next(stream));)
        if (event->token)
            cr_expect_eq(event->token->id, fixture->steered[tokens++]);
    ASSERT_OK(layertap_stream_finish(stream, &result));
    layertap_stream_free(stream);
    cr_expect_eq(tokens, LT_FIXTURE_NEW_TOKENS);
    cr_expect_eq(result->runs[0]->finish->reason, LAYERTAP_FINISH_LENGTH);
    cr_assert_eq(result->runs[0]->values[0]->shape[0], LT_FIXTURE_NEW_TOKENS);
    expect_close(lt_fixture_generated(fixture, "steered.logits"), result->runs[0]->values[0]->data);
}

Test(library, takes_values_larger_than_a_message_both_ways) {
    enum { COUNT = 3 << 20 };
    float *ramp = CLI_MAKE(float, COUNT);
    for (int i = 0; i < COUNT; i++)
        ramp[i] = (float)i;
    layertap_run_add_capture(add_prompt(), NULL, "ramp + 1", "more", LAYERTAP_FLOAT32);
    layertap_request_add_operand(request, "ramp", LAYERTAP_FLOAT32, 1, (int64_t[]){COUNT}, ramp);
    ASSERT_OK(layertap_trace(client, request, &result));
    const layertap_value *more = result->runs[0]->values[0];
    cr_assert_eq(more->bytes, COUNT * sizeof(float));
    cr_expect(memcmp(more->data, ramp + 1, (COUNT - 1) * sizeof(float)) == 0);
}

Test(library, a_dry_run_states_the_shapes_of_the_real_one) {
    static const char *const CAPTURES[][2] = {
        {"layers.*.layer_output", ""},
        {"logits[-1]", "topk(x, 3)"},
        {"layers.0.self_attn.attention_probabilities[2:]", ""},
        {"layers.0.mlp.mlp_neurons[:prompt]", "x.T"},
        {"layers.1.layer_input[:prompt]", "mean(x, dim=0)"},
        {"layers.2.layer_input[prompt:]", ""},
        {"", "norm.weight"}};
    layertap_run *run = add_prompt();
    layertap_run_generate(run, 4);
    layertap_run_set_ignore_eos(run, true);
    layertap_run_add_edit(run, "layers.0.layer_mid", "c = sum(x, dim=-1); D = x; return D, c", "e");
    for (int i = 0; i < LT_COUNT(CAPTURES); i++)
        layertap_run_add_capture(run, CAPTURES[i][0], CAPTURES[i][1], NULL, LAYERTAP_FLOAT16);

    for (int batch_axis = 0; batch_axis < 2; batch_axis++) {
        layertap_result *real, *dry;
        layertap_request_set_batch_axis(request, batch_axis);
        layertap_request_set_dry_run(request, false);
        ASSERT_OK(layertap_trace(client, request, &real));
        layertap_request_set_dry_run(request, true);
        ASSERT_OK(layertap_trace(client, request, &dry));
        cr_expect(dry->usage->block_rows == 0 && dry->runs[0]->token_count == 0);
        cr_assert_eq(dry->runs[0]->value_count, real->runs[0]->value_count);
        for (size_t i = 0; i < real->runs[0]->value_count; i++) {
            const layertap_value *want = real->runs[0]->values[i];
            const layertap_value *got = layertap_find_value(dry->runs[0], want->name, want->path);
            cr_assert(got, "%s", want->name);
            cr_expect(got->bytes == 0 && got->dtype == want->dtype &&
                          got->token_axis == want->token_axis,
                      "%s", want->name);
            cr_expect_str_eq(cli_format_shape(got->rank, got->shape),
                             cli_format_shape(want->rank, want->shape), "%s", want->name);
        }
        layertap_result_free(real);
        layertap_result_free(dry);
    }
}

Test(library, reports_the_servers_code_and_words) {
    layertap_run_add_capture(add_prompt(), "layers.0.layer_outptu", NULL, NULL, LAYERTAP_FLOAT32);
    cr_expect_eq(layertap_trace(client, request, &result), LAYERTAP_INVALID_ARGUMENT);
    cr_expect_null(result);
    expect_text(layertap_error_message(), "layer_output");

    layertap_request_add_operand(request, "bad", LAYERTAP_FLOAT32, 1, (int64_t[]){-1}, v);
    cr_expect_eq(layertap_trace(client, request, &result), LAYERTAP_INVALID_ARGUMENT);
    expect_text(layertap_error_message(), "operand 'bad'");
    cr_expect_eq(layertap_trace(client, NULL, &result), LAYERTAP_RESOURCE_EXHAUSTED);
}

Test(library, a_failed_run_is_no_success_and_spares_the_others) {
    layertap_run_add_capture(add_prompt(), "logits[-1]", NULL, NULL, LAYERTAP_FLOAT32);
    layertap_run_add_capture(add_prompt(), "logits[-1]", "x + 70000", NULL, LAYERTAP_FLOAT16);
    cr_expect_eq(layertap_trace(client, request, &result), LAYERTAP_ABORTED);
    expect_text(layertap_error_message(), "run 1 failed");
    cr_assert(result);
    cr_expect_eq(result->runs[1]->finish->reason, LAYERTAP_FINISH_ERROR);
    expect_close(last_row("logits"), result->runs[0]->values[0]->data);
}

static void *cancel_stream(void *stream) {
    layertap_stream_cancel(stream);
    return NULL;
}

Test(library, cancels_from_another_thread) {
    add_endless_work();
    layertap_stream *stream;
    ASSERT_OK(layertap_stream_open(client, request, false, &stream));
    cr_assert(layertap_stream_next(stream));
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, cancel_stream, stream), 0);
    pthread_join(thread, NULL);
    cr_expect_eq(layertap_stream_finish(stream, NULL), LAYERTAP_CANCELLED);
    layertap_stream_free(stream);

    ASSERT_OK(layertap_stream_open(client, request, false, &stream));
    layertap_stream_free(stream);
    layertap_tokens *tokens;
    ASSERT_OK(layertap_tokenize(client, "still there", true, &tokens));
    layertap_tokens_free(tokens);
    layertap_cancel(client);
    cr_expect_eq(layertap_tokenize(client, "gone", true, &tokens), LAYERTAP_CANCELLED);
}

Test(library, gives_up_on_a_frozen_server_at_the_deadline) {
    reconnect(server.address, 0.2);
    kill(server.pid, SIGSTOP);
    layertap_description *model;
    layertap_code code = layertap_describe(client, &model);
    kill(server.pid, SIGCONT);
    cr_expect_eq(code, LAYERTAP_DEADLINE_EXCEEDED, "%s", layertap_error_message());
}

Test(library, runs_again_what_a_dead_replica_left) {
    lt_test_server doomed;
    cr_assert(lt_test_server_start(&doomed, fixture->folder, NULL));
    reconnect(CLI_FORMAT("%s, %s", doomed.address, server.address), 0);
    layertap_run_add_capture(add_prompt(), "logits", NULL, NULL, LAYERTAP_FLOAT32);
    kill(doomed.pid, SIGSTOP);
    layertap_stream *stream;
    ASSERT_OK(layertap_stream_open(client, request, true, &stream));
    kill(doomed.pid, SIGKILL);
    ASSERT_OK(layertap_stream_finish(stream, &result));
    layertap_stream_free(stream);
    expect_close(lt_fixture_value(fixture, "logits"), result->runs[0]->values[0]->data);
    lt_test_server_wait(&doomed);
    lt_test_server_stop(&doomed);
}

Test(library, passes_a_busy_replica_by) {
    lt_test_server busy;
    cr_assert(
        lt_test_server_start(&busy, fixture->folder,
                             LT_FLAGS("--max-active-requests", "1", "--max-queued-requests", "0")));
    layertap_client *hog;
    layertap_stream *stream;
    ASSERT_OK(layertap_connect(busy.address, NULL, &hog));
    add_endless_work();
    ASSERT_OK(layertap_stream_open(hog, request, false, &stream));
    cr_assert(layertap_stream_next(stream));
    layertap_request_free(request);
    request = layertap_request_new();
    layertap_run_add_capture(add_prompt(), "logits", NULL, NULL, LAYERTAP_FLOAT32);

    expect_failure(8, "busy", CLI_FORMAT("layertap trace a --retries 0 -s %s", busy.address));
    reconnect(CLI_FORMAT("%s,%s", busy.address, server.address), 0);
    ASSERT_OK(layertap_trace(client, request, &result));
    expect_close(lt_fixture_value(fixture, "logits"), result->runs[0]->values[0]->data);
    layertap_stream_free(stream);
    layertap_close(hog);
    cr_expect_eq(lt_test_server_stop(&busy), 0);
}

Test(library, never_repeats_events_that_were_read) {
    lt_test_server doomed;
    cr_assert(lt_test_server_start(&doomed, fixture->folder, NULL));
    reconnect(CLI_FORMAT("%s,%s", doomed.address, server.address), 0);
    add_endless_work();
    layertap_stream *stream;
    ASSERT_OK(layertap_stream_open(client, request, false, &stream));
    cr_assert(layertap_stream_next(stream));
    kill(doomed.pid, SIGKILL);
    cr_expect_eq(layertap_stream_finish(stream, NULL), LAYERTAP_UNAVAILABLE);
    layertap_stream_free(stream);
    lt_test_server_wait(&doomed);
    lt_test_server_stop(&doomed);
}

Test(library, builds_the_manuals_example_from_an_installation_that_was_moved) {
    succeed(
        "'%s' -DCMAKE_INSTALL_PREFIX=$PWD/first -P '%s/client/cmake_install.cmake' && mv first usr",
        LT_CMAKE, LT_BUILD_DIR);
    succeed("sed -n '/^```c$/,/^```$/{/```/!p}' '%s/docs/c-client.md' >example.c", LT_SOURCE_DIR);
    succeed("export PKG_CONFIG_PATH=$(dirname $(find $PWD/usr -name layertap.pc)); "
            "%s -std=c99 -Wall -Wextra -Wpedantic -Werror %s%s example.c -o example "
            "$(pkg-config --cflags --libs layertap) -Wl,-rpath,$PKG_CONFIG_PATH/..",
            LT_C_COMPILER, *LT_SANITIZE ? "-fsanitize=" : "", LT_SANITIZE);
    const float *want = last_row("layers.1.layer_output").data;
    expect_text(succeed("./example $LAYERTAP_ADDRESS \"$TEXT\""),
                CLI_FORMAT("layers.1.layer_output starts with %.3f", want[0]));

    // It exports what its header declares, and nothing else.
    succeed(
        "diff <(nm -D --defined-only $(find usr -name liblayertap.so) | "
        "awk '$2 != \"A\" {sub(/@.*/, \"\", $3); print $3}' | sort) "
        "<(grep -v '^//' usr/include/layertap.h | grep -o 'layertap_[a-z_]*(' | tr -d '(' | sort)");
}
