// Describe, Tokenize, Trace and reflection, when all goes well.
#include "traces.h"

#include "server/options.h"
#include "support/fixture.h"

#include <google/protobuf/descriptor.pb-c.h>
#include <grpc/reflection/v1/reflection.pb-c.h>
#include <math.h>
#include <sys/stat.h>

SERVER_SUITE(methods);

Test(methods, trace_gives_what_transformers_does) {
    serve(LT_FLAGS("--max-step-rows", "4"));
    lt_fixture *fixture = lt_fixture_open("llama");
    wire_request *request = make_request(1, 0, 0, "logits[:prompt]");
    set_text(request->runs[0], fixture->text);
    generate(request, 10);
    trace_result result = good_trace(request);
    const run_result *run = &result.runs[0];
    cr_assert_eq(run->prompt.count, 11);
    for (int i = 0; i < run->prompt.count; i++)
        cr_assert_eq(run->prompt.items[i], fixture->prompt[i]);
    cr_assert_str_eq(run->pieces.items[1], " Mary");
    cr_assert_eq(run->tokens.count, 10);
    for (int i = 0; i < run->tokens.count; i++)
        cr_assert_eq(run->tokens.items[i]->id, fixture->greedy[i]);
    cr_assert_eq(run->finish->reason, LAYERTAP__V1__FINISH__REASON__REASON_LENGTH);
    const value_result *logits = &run->values.items[0];
    lt_expected want = lt_fixture_value(fixture, "logits");
    cr_assert(logits->rank == 2 && logits->shape[0] == 11 && logits->shape[1] == VOCAB);
    cr_assert_lt(lt_expected_error(&want, logits->data), LT_FIXTURE_TOLERANCE);
    cr_assert_eq(result.usage->block_rows, (11 + 9) * BLOCKS);
    lt_fixture_close(fixture);
}

Test(methods, a_forced_continuation_is_scored) {
    serve(NULL);
    lt_fixture *fixture = lt_fixture_open("llama");
    const float *logits = lt_fixture_value(fixture, "logits").data;
    wire_request *request = make_request(2, 9, 0, NULL);
    generate(request, 2);
    int32_t *ids = fixture->prompt;
    request->runs[0]->tokens->ids = request->runs[1]->tokens->ids = ids;
    Layertap__V1__TokenIds forced = {PROTOBUF_C_MESSAGE_INIT(&layertap__v1__token_ids__descriptor),
                                     2, ids + 9};
    request->runs[0]->generation->forced_case = LAYERTAP__V1__GENERATION__FORCED_FORCED_TOKENS;
    request->runs[0]->generation->forced_tokens = &forced;
    request->runs[1]->generation->forced_case = LAYERTAP__V1__GENERATION__FORCED_FORCED_TEXT;
    request->runs[1]->generation->forced_text = " John gave";
    trace_result result = good_trace(request);
    for (int at = 9; at < 11; at++) {
        const float *row = logits + (at - 1) * VOCAB;
        double total = 0;
        for (int id = 0; id < VOCAB; id++)
            total += expf(row[id]);
        for (int run = 0; run < 2; run++) {
            const Layertap__V1__Token *token = result.runs[run].tokens.items[at - 9];
            cr_assert_eq(token->id, ids[at]);
            cr_assert_float_eq(token->logprob, row[ids[at]] - log(total), 1e-3);
        }
    }
    lt_fixture_close(fixture);
}

Test(methods, each_run_has_its_own_operands) {
    serve(NULL);
    wire_request *request = make_request(2, 3, 0, "layers.1.layer_output[-1]");
    Layertap__V1__Run__OperandsEntry entries[2], *lists[2];
    for (int i = 0; i < 2; i++) {
        layertap__v1__run__operands_entry__init(lists[i] = &entries[i]);
        entries[i].key = "v";
        entries[i].value = filled(HIDDEN, (float)i + 2);
        request->runs[i]->operands = &lists[i];
        request->runs[i]->n_operands = 1;
        add_edit(request->runs[i], "layers.1.layer_output", "v * w");
    }
    add_operand(request, "w", filled(HIDDEN, 10));
    trace_result result = good_trace(request);
    cr_assert_eq(result.runs[0].values.items[0].data[HIDDEN - 1], 20);
    cr_assert_eq(result.runs[1].values.items[0].data[HIDDEN - 1], 30);
}

Test(methods, one_edit_patches_each_run_from_its_own_source) {
    serve(NULL);
    wire_request *request = make_request(4, 5, 0, "logits[-1]");
    Layertap__V1__Run__SourcesEntry entries[2], *lists[2];
    for (int i = 0; i < 2; i++) {
        layertap__v1__run__sources_entry__init(lists[i] = &entries[i]);
        entries[i].key = "clean";
        entries[i].value = request->runs[i]->name = i ? "second" : "first";
        request->runs[2 + i]->sources = &lists[i];
        request->runs[2 + i]->n_sources = 1;
    }
    wire_run shared = LAYERTAP__V1__RUN__INIT;
    add_edit(&shared, "layers.1.layer_output", "clean");
    request->edits = shared.edits;
    request->n_edits = 1;
    trace_result result = good_trace(request);
    trace_result sources = {.runs = result.runs, .run_count = 2};
    trace_result patched = {.runs = result.runs + 2, .run_count = 2};
    cr_assert(same_results(&sources, &patched));
    cr_assert_neq(result.runs[2].values.items[0].data[0], result.runs[3].values.items[0].data[0]);
}

Test(methods, captures_travel_in_the_type_asked_for) {
    serve(NULL);
    wire_request *request = make_request(1, 3, 0, "layers.1.layer_output");
    add_edit(request->runs[0], "layers.1.layer_output", "1.5");
    request->captures[0]->dtype = lt_dtype_to_wire(LT_F16);
    request->batch_axis = true;
    const value_result *value = &good_trace(request).runs[0].values.items[0];
    cr_assert(value->rank == 3 && value->shape[0] == 1 && value->bytes == 3 * HIDDEN * 2);
    cr_assert_eq(*(const uint16_t *)value->data, 0x3e00);

    add_edit(request->runs[0], "layers.1.layer_output", "70000");
    trace_result overflowed = trace(request);
    ASSERT_OK(overflowed.ending);
    ASSERT_MENTIONS(overflowed.runs[0].finish->error, "too large");
}

Test(methods, results_pass_the_default_message_limit) {
    serve(NULL);
    trace_result one = good_trace(bulky_request(1)), many = good_trace(bulky_request(115));
    cr_assert_gt(many.bytes, 36 << 20);
    for (size_t i = 0; i < many.run_count; i++)
        cr_assert(same_results(&one, &(trace_result){.runs = &many.runs[i], .run_count = 1}));
}

Test(methods, the_model_is_checked_by_name) {
    serve(LT_FLAGS("--model-name", "lab/tiny"));
    wire_request *request = tiny_request();
    request->model = "lab/tiny";
    good_trace(request);
    request->model = "lab/tin";
    ASSERT_FAILS(trace(request).ending, LT_FAILED_PRECONDITION,
                 "for lab/tin, but this server has lab/tiny");
}

static int64_t limit_named(const Layertap__V1__DescribeResponse *described, const char *name) {
    for (size_t i = 0; i < described->n_limits; i++)
        if (strcmp(described->limits[i]->key, name) == 0)
            return (int64_t)described->limits[i]->value;
    return -1;
}

Test(methods, describe_gives_the_model_and_every_limit) {
    serve(LT_FLAGS("--max-runs", "7", "--max-request-bytes", "2MiB", "--dtype", "bfloat16"));
    const Layertap__V1__DescribeResponse *got = describe();
    cr_assert_str_eq(got->model, MODEL);
    cr_assert_str_eq(got->family, "llama");
    cr_assert(got->layers == BLOCKS && got->hidden_size == HIDDEN && got->vocab_size == VOCAB);
    cr_assert(got->heads == 4 && got->kv_heads == 2 && got->head_dim == 8 &&
              got->max_tokens == 256);
    cr_assert_eq(got->weight_dtype, LAYERTAP__V1__DTYPE__DTYPE_BFLOAT16);
    cr_assert(*got->device_detail && !*got->revision && !*got->chat_template);
    cr_assert_str_eq(got->server_version, LT_VERSION);
    cr_assert_str_eq(got->nodes[0]->path, "input_ids");
    cr_assert_eq(got->nodes[0]->dtype, LAYERTAP__V1__DTYPE__DTYPE_INT32);
    cr_assert(got->nodes[0]->shape[0] == -1 && !got->nodes[0]->editable);
    cr_assert_eq(limit_named(got, "max_runs"), 7);
    cr_assert_eq(limit_named(got, "max_request_bytes"), 2 << 20);
    cr_assert_gt(limit_named(got, "max_step_rows"), 0);
    cr_assert_gt(limit_named(got, "cache_bytes"), 0);
    cr_assert_gt(limit_named(got, "max_total_held_memory"), 0);
    cr_assert_gt(limit_named(got, "max_admitted_memory"), 0);
#define IS_LISTED(name, value, what) cr_assert_gt(limit_named(got, #name), 0, #name);
    LT_LIMITS(IS_LISTED)
    ASSERT_FAILS(trace(make_request(8, 1, 0, NULL)).ending, LT_RESOURCE_EXHAUSTED, "7");
}

Test(methods, a_plan_is_held_to_what_could_be_admitted) {
    serve(LT_FLAGS("--max-admitted-memory", "100MiB"));
    cr_assert_eq(limit_named(describe(), "max_plan_memory"), 75 << 20);
    cr_assert_eq(limit_named(describe(), "max_unpack_memory"), 75 << 20);
}

static void serve_under(const char *ulimit) {
    const char *script =
        write_text("capped", lt_arena_printf(&arena, "#!/bin/sh\nulimit %s\nexec '%s' \"$@\"\n",
                                             ulimit, LT_BUILD_DIR "/layertap-server"));
    cr_assert_eq(chmod(script, 0700), 0);
    cr_assert(lt_test_server_spawn(&server, script, MODEL, LT_FLAGS("--threads", "2")));
    cr_assert(lt_test_server_ready(&server), "%s: %s", ulimit, lt_test_server_log(&server));
    connect_to(server.address, NULL);
}

Test(methods, under_a_cap_it_starts_and_its_default_limits_add_up_to_less) {
    serve(NULL);
    if (process_bytes("VmSize:") > (int64_t)1 << 40)
        cr_skip_test("a sanitizer's address space cannot be capped");
    stop();
    for (int mebibytes = 300; mebibytes <= 600; mebibytes += 100) {
        serve_under(
            lt_arena_printf(&arena, "-%c %d", mebibytes == 500 ? 'd' : 'v', mebibytes << 10));
        const Layertap__V1__DescribeResponse *got = describe();
        static const char *const parts[] = {"cache_bytes", "operand_cache_bytes", "max_held_memory",
                                            "max_total_held_memory", "max_expression_memory"};
        int64_t sum = 4 * limit_named(got, "max_admitted_memory");
        for (int i = 0; i < LT_COUNT(parts); i++)
            sum += limit_named(got, parts[i]);
        cr_assert(sum < mebibytes << 20 && sum > (mebibytes - 250) << 20, "%ld", sum);
        wire_request *request = make_request(1, 3, 0, "logits");
        request->captures[0]->expr = "max(v[:, None] * v)";
        add_operand(request, "v", filled(8000, 1));
        ASSERT_FAILS(trace(request).ending, LT_RESOURCE_EXHAUSTED, "max_expression_memory");
        good_trace(bulky_request(100));
        stop();
    }
}

Test(methods, describe_says_which_weights_are_quantised) {
    serve(LT_FLAGS("--quantize", "mxfp4"));
    const Layertap__V1__DescribeResponse *got = describe();
    cr_assert(strstr(got->model, "+mxfp4-blocks"), "%s", got->model);
    cr_assert_eq(got->weight_dtype, LAYERTAP__V1__DTYPE__DTYPE_MXFP4);
    for (size_t i = 0; i < got->n_nodes; i++) {
        const Layertap__V1__Node *node = got->nodes[i];
        cr_assert_eq(node->dtype == LAYERTAP__V1__DTYPE__DTYPE_MXFP4,
                     strstr(node->path, "_proj.weight") != NULL, "%s", node->path);
    }
}

Test(methods, describe_gives_the_chat_template) {
    const char *folder = model_without("");
    write_text("tokenizer_config.json",
               "{\"chat_template\": \"{{ bos_token }}\", \"bos_token\": {\"content\": \"<s>\"}}");
    serve_model(folder, NULL);
    const Layertap__V1__DescribeResponse *got = describe();
    cr_assert_str_eq(got->chat_template, "{{ bos_token }}");
    cr_assert_eq(got->n_special_tokens, 1);
    cr_assert_str_eq(got->special_tokens[0]->key, "bos_token");
    cr_assert_str_eq(got->special_tokens[0]->value, "<s>");
}

static outcome tokenize(const char *text, int32_t *ids, size_t count,
                        Layertap__V1__TokenizeResponse **response) {
    Layertap__V1__TokenIds tokens = {PROTOBUF_C_MESSAGE_INIT(&layertap__v1__token_ids__descriptor),
                                     count, ids};
    Layertap__V1__TokenizeRequest request = LAYERTAP__V1__TOKENIZE_REQUEST__INIT;
    if (text) {
        request.input_case = LAYERTAP__V1__TOKENIZE_REQUEST__INPUT_TEXT;
        request.text = (char *)text;
    } else if (ids) {
        request.input_case = LAYERTAP__V1__TOKENIZE_REQUEST__INPUT_TOKENS;
        request.tokens = &tokens;
    }
    return call_once(LT_METHOD_TOKENIZE, &request.base,
                     &layertap__v1__tokenize_response__descriptor, response);
}

Test(methods, tokenize_goes_both_ways) {
    serve(LT_FLAGS("--max-tokenize-bytes", "100"));
    Layertap__V1__TokenizeResponse *got;
    ASSERT_OK(tokenize("When Mary é", NULL, 0, &got));
    cr_assert(got->n_ids == 5 && got->n_pieces == 5 && got->ids[0] == 300 && got->ids[1] == 272);
    cr_assert_str_eq(got->pieces[4], "\uFFFD");
    ASSERT_OK(tokenize(NULL, got->ids, got->n_ids, &got));
    cr_assert_str_eq(got->text, "When Mary é");

    enum { NUL_TOKEN = 189, UNUSED_ID = VOCAB - 1 };
    ASSERT_OK(tokenize(NULL, (int32_t[]){300, NUL_TOKEN, UNUSED_ID, 272}, 4, &got));
    cr_assert_str_eq(got->text, "When\uFFFD Mary");
    cr_assert_str_eq(got->pieces[2], "");
    ASSERT_OK(tokenize("", NULL, 0, &got));
    cr_assert_eq(got->n_ids, 0);

    ASSERT_FAILS(tokenize(NULL, (int32_t[]){VOCAB}, 1, &got), LT_INVALID_ARGUMENT, "331");
    ASSERT_FAILS(tokenize(NULL, (int32_t[]){-1}, 1, &got), LT_INVALID_ARGUMENT, "-1");
    ASSERT_FAILS(tokenize(NULL, NULL, 0, &got), LT_INVALID_ARGUMENT, "empty");
    ASSERT_FAILS(tokenize(memset(keep(200, 1), 'a', 199), NULL, 0, &got), LT_RESOURCE_EXHAUSTED,
                 "max_tokenize_bytes is 100");
}

Test(methods, a_checkpoint_without_a_tokenizer_takes_ids) {
    serve_model(model_without("tokenizer.json"), NULL);
    trace_result result = good_trace(tiny_request());
    cr_assert(result.runs[0].prompt.count == 3 && result.runs[0].pieces.count == 0);
    Layertap__V1__TokenizeResponse *got;
    ASSERT_FAILS(tokenize("a", NULL, 0, &got), LT_FAILED_PRECONDITION, "tokenizer");
}

#define ASKS(what) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##what

static const Grpc__Reflection__V1__ServerReflectionResponse *reflect(stream *call, int kind,
                                                                     const char *text) {
    Grpc__Reflection__V1__ServerReflectionRequest request;
    grpc__reflection__v1__server_reflection_request__init(&request);
    request.message_request_case = kind;
    request.list_services = (char *)text; // which shares its place with the other strings
    send_message(call, &request.base, false);
    return read_message(call, &grpc__reflection__v1__server_reflection_response__descriptor, NULL);
}

static const char *file_with(stream *call, int kind, const char *text) {
    const Grpc__Reflection__V1__ServerReflectionResponse *answer = reflect(call, kind, text);
    if (answer->message_response_case ==
        GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_ERROR_RESPONSE)
        return lt_code_name(answer->error_response->error_code);
    const ProtobufCBinaryData *bytes = answer->file_descriptor_response->file_descriptor_proto;
    ProtobufCMessage *file;
    lt_error err;
    cr_assert_eq(lt_wire_decode(bytes->data, bytes->len,
                                &google__protobuf__file_descriptor_proto__descriptor,
                                LT_WIRE_LENIENT, &arena, &file, &err),
                 LT_OK);
    return ((Google__Protobuf__FileDescriptorProto *)file)->name;
}

Test(methods, reflection_has_both_versions) {
    static const char *const methods[] = {
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"};
    static const char *const ours = "layertap/v1/trace.proto";
    const char *const symbols[][2] = {
        {"layertap.v1.TraceService", ours},
        {"layertap.v1.TraceService.Trace", ours},
        {"layertap.v1.Finish.Reason", ours},
        {"layertap.v1.Run.OperandsEntry.key", ours},
        {"grpc.health.v1.Health", "grpc/health/v1/health.proto"},
        {"grpc.reflection.v1alpha.ErrorResponse", "grpc/reflection/v1alpha/reflection.proto"},
        {"layertap.v1.Runs", "NOT_FOUND"},
        {"", "NOT_FOUND"},
    };
    serve(NULL);
    for (int version = 0; version < LT_COUNT(methods); version++) {
        stream call = open_stream(methods[version], 60);
        const Grpc__Reflection__V1__ListServiceResponse *list =
            reflect(&call, ASKS(LIST_SERVICES), "")->list_services_response;
        cr_assert_eq(list->n_service, 4);
        cr_assert_str_eq(list->service[0]->name, "layertap.v1.TraceService");
        for (int i = 0; i < LT_COUNT(symbols); i++)
            cr_assert_str_eq(file_with(&call, ASKS(FILE_CONTAINING_SYMBOL), symbols[i][0]),
                             symbols[i][1]);
        cr_assert_str_eq(file_with(&call, ASKS(FILE_BY_FILENAME), ours), ours);
        send_buffer(&call, NULL, true);
        ASSERT_OK(close_stream(&call));
    }
}
