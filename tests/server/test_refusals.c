// Requests that are malformed or too large. The server carries on after each.
#include "traces.h"

#include <math.h>

SERVER_SUITE(refusals);

#define BYTES(literal) literal, sizeof(literal) - 1

Test(refusals, nothing_is_ignored_or_cut_short) {
    static const struct {
        const char *data;
        size_t bytes;
        const char *message;
    } cases[] = {
        {BYTES("\xf8\x07\x01"), "the request has an unknown field, number 127 of TraceRequest"},
        {BYTES("\x0a\x00\x0a\x05\x3a\x03\xf8\x07\x01"), "runs[1].generation has an unknown field"},
        {BYTES("\x1a\x02\x20\x63"), "captures[0].dtype is 99, which is no DType"},
        {BYTES("\x0a\x05\x12\x03"
               "a\0b"),
         "runs[0].text has a NUL at byte 1"},
        {BYTES("\x12\x04\x12\x02\xc0\xaf"), "edits[0].expr is not valid UTF-8"},
        {BYTES("\x32\x03\xed\xa0\x80"), "model is not valid UTF-8"},
        {BYTES("\x22\x03\x0a\x01v\x22\x03\x0a\x01v"), "operands[1] is a duplicate of \"v\""},
        {BYTES("\x22\x00\x22\x02\x0a\x00"), "operands[1] is a duplicate of \"\""},
        {BYTES("\x0a\x0a\x4a\x03\x0a\x01s\x4a\x03\x0a\x01s"), "runs[0].sources[1] is a duplicate"},
        {BYTES("\x0a\x05\x12\x01x\x1a\x00"), "runs[0].tokens is given beside text"},
        {BYTES("\x0a\x04\x3a\x00\x3a\x00"), "runs[0].generation is given twice"},
        {BYTES("\x0a\x0a\x1a\x08\x0a\x06\x01\x81\x80\x80\x80\x10"),
         "runs[0].tokens.ids[1] holds 4294967297"},
        {BYTES("\x08\x01"), "runs[0] has the wrong wire type"},
        {BYTES("\x0a\x05\x12"), "runs[0] is truncated"},
        {BYTES("{\"runs\": []}"), "the request"},
    };
    serve(NULL);
    for (int i = 0; i < LT_COUNT(cases); i++)
        ASSERT_FAILS(call_with_bytes(LT_METHOD_TRACE, cases[i].data, cases[i].bytes),
                     LT_INVALID_ARGUMENT, cases[i].message);
    ASSERT_FAILS(call_with_bytes(LT_METHOD_DESCRIBE, BYTES("\x08\x01")), LT_INVALID_ARGUMENT,
                 "unknown field");
    ASSERT_FAILS(call_with_bytes(LT_METHOD_TOKENIZE, BYTES("\x0a\x01\0")), LT_INVALID_ARGUMENT,
                 "text has a NUL");
    // Repeated numbers need not be packed.
    ASSERT_OK(call_with_bytes(LT_METHOD_TRACE, BYTES("\x0a\x06\x1a\x04\x08\x01\x08\x02")));
}

Test(refusals, wrong_operands_are_named) {
    serve(NULL);
    Layertap__V1__Tensor *tensors[] = {filled(4, NAN), filled(4, 1), filled(4, 1), filled(4, 1),
                                       NULL};
    tensors[1]->shape[0] = 64;
    tensors[2]->shape[0] = -4;
    tensors[3]->dtype = LAYERTAP__V1__DTYPE__DTYPE_UNSPECIFIED;
    for (int i = 0; i < LT_COUNT(tensors); i++) {
        wire_request *request = tiny_request();
        add_operand(request, "culprit", tensors[i]);
        ASSERT_FAILS(trace(request).ending, LT_INVALID_ARGUMENT, "culprit");
    }
    assert_idle();
}

Test(refusals, a_filter_that_greedy_decoding_would_ignore) {
    serve(NULL);
    wire_request *request = tiny_request();
    generate(request, 2);
    Layertap__V1__Generation *generation = request->runs[0]->generation;
    generation->top_p = 1;
    generation->top_k = 1;
    good_trace(request);
    generation->top_k = 40;
    ASSERT_FAILS(trace(request).ending, LT_INVALID_ARGUMENT, "top_k would do nothing");
    generation->top_p = 0.9F;
    ASSERT_FAILS(trace(request).ending, LT_INVALID_ARGUMENT, "top_p would do nothing");
    generation->temperature = 1;
    good_trace(request);
}

Test(refusals, calls_without_a_method_or_a_request) {
    serve(NULL);
    ASSERT_FAILS(call_with_bytes("/layertap.v1.TraceService/Train", "", 0), LT_UNIMPLEMENTED,
                 "Train");
    stream call = open_stream(LT_METHOD_TRACE, 60);
    send_buffer(&call, NULL, true);
    ASSERT_FAILS(close_stream(&call), LT_INVALID_ARGUMENT, "no request");
    ASSERT_FAILS(call_with_bytes(LT_METHOD_TRACE, BYTES("\x0a\x00")), LT_INVALID_ARGUMENT, "empty");
    assert_idle();
}

Test(refusals, size_limits_are_quoted_and_final) {
    serve(LT_FLAGS("--max-request-bytes", "1MiB", "--max-unpack-memory", "1MiB"));
    wire_request *request = tiny_request();
    add_operand(request, "v", filled(300000, 1));
    outcome ending = trace(request).ending;
    ASSERT_FAILS(ending, LT_RESOURCE_EXHAUSTED, "max_request_bytes is 1048576");
    ASSERT_FAILS(ending, LT_RESOURCE_EXHAUSTED, "--max-request-bytes");
    cr_assert_not(ending.may_retry);

    enum { EMPTY_RUNS = 100000 };
    char *bytes = keep(EMPTY_RUNS, 2);
    for (int i = 0; i < EMPTY_RUNS; i++)
        bytes[2 * i] = 0x0a;
    ASSERT_FAILS(call_with_bytes(LT_METHOD_TRACE, bytes, 2 * (size_t)EMPTY_RUNS),
                 LT_RESOURCE_EXHAUSTED, "max_unpack_memory is 1048576");
    ASSERT_FAILS(call_with_bytes(LT_METHOD_HEALTH_CHECK, bytes, 2 * (size_t)EMPTY_RUNS),
                 LT_RESOURCE_EXHAUSTED, "65536");
    good_trace(tiny_request());
    assert_idle();
}

Test(refusals, a_huge_message_is_not_buffered_whole) {
    enum { PIECE = 1 << 20, PIECES = 2000 };
    serve(LT_FLAGS("--max-request-bytes", "1MiB", "--max-admitted-memory", "8MiB"));
    if (process_bytes("VmSize:") > (int64_t)1 << 40)
        cr_skip_test("a sanitizer's memory says nothing of the server's");
    grpc_slice *pieces = KEEP(grpc_slice, PIECES);
    for (int i = 0; i < PIECES; i++)
        pieces[i] = i ? pieces[0] : grpc_slice_from_static_buffer(keep(PIECE, 1), PIECE);
    stream call = open_stream(LT_METHOD_TRACE, 60);
    send_buffer(&call, grpc_raw_byte_buffer_create(pieces, PIECES), true);
    ASSERT_FAILS(close_stream(&call), LT_RESOURCE_EXHAUSTED, "");
    cr_assert_lt(process_bytes("VmHWM:"), (int64_t)PIECE * PIECES / 2);
    connect_to(server.address, NULL);
    good_trace(tiny_request());
}

Test(refusals, a_compressed_request_is_not_inflated) {
    serve(NULL);
    grpc_arg arguments[] = {{GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
                            {GRPC_ARG_INTEGER,
                             GRPC_COMPRESSION_CHANNEL_DEFAULT_ALGORITHM,
                             {.integer = GRPC_COMPRESS_GZIP}}};
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    disconnect();
    channel = grpc_channel_create(server.address, credentials, &(grpc_channel_args){2, arguments});
    grpc_channel_credentials_release(credentials);
    wire_request *request = tiny_request();
    add_operand(request, "v", filled(100000, 0));
    ASSERT_FAILS(trace(request).ending, LT_UNIMPLEMENTED, "gzip");
    assert_idle();
}
