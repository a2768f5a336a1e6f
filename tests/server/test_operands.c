// Operands that are sent once: by digest, in chunks, and from the server's own file.
#include "library.h"
#include "server/options.h"
#include "traces.h"
#include "wire/digest.h"

#include <math.h>
#include <unistd.h>

LIBRARY_SUITE(operands);

typedef Layertap__V1__Tensor wire_tensor;

// Wider than one tile of the move to the device, ragged, and large to the C library.
enum { FEATURES = 2100, MATRIX_BYTES = HIDDEN * FEATURES * 4 };
#define CACHED "layertap_operand_cache_bytes"
#define RECEIVED "layertap_received_bytes_total"

static wire_tensor *tensor_of(lt_dtype dtype, int rank, const int64_t *shape, const void *data) {
    wire_tensor *tensor = KEEP(wire_tensor, 1);
    layertap__v1__tensor__init(tensor);
    tensor->dtype = lt_dtype_to_wire(dtype);
    tensor->shape = lt_arena_copy(&arena, shape, (size_t)rank * sizeof *shape);
    tensor->n_shape = (size_t)rank;
    lt_tensor view = lt_view(NULL, dtype, rank, shape);
    tensor->data = (ProtobufCBinaryData){(size_t)lt_bytes(&view), (uint8_t *)data};
    return tensor;
}

static wire_tensor *matrix(lt_dtype dtype, int64_t rows, int64_t columns, uint64_t seed) {
    const float *floats = noise(rows * columns, seed);
    uint16_t *halves = KEEP(uint16_t, rows * columns);
    for (int64_t i = 0; i < rows * columns; i++)
        halves[i] = dtype == LT_F16 ? lt_float_to_f16(floats[i]) : lt_float_to_bf16(floats[i]);
    return tensor_of(dtype, LT_SHAPE(rows, columns), dtype == LT_F32 ? (void *)floats : halves);
}

static wire_tensor *with_digest(const wire_tensor *tensor) {
    wire_tensor *copy = lt_arena_copy(&arena, tensor, sizeof *tensor);
    copy->digest = (ProtobufCBinaryData){LT_DIGEST_BYTES, KEEP(uint8_t, LT_DIGEST_BYTES)};
    lt_error err;
    cr_assert_eq(
        lt_tensor_digest(tensor, tensor->data.data, tensor->data.len, copy->digest.data, &err),
        LT_OK);
    return copy;
}

static wire_tensor *digest_alone(const wire_tensor *tensor) {
    wire_tensor *copy = with_digest(tensor);
    copy->data = (ProtobufCBinaryData){0};
    return copy;
}

static const char *hex_of(const wire_tensor *tensor) {
    return lt_arena_printf(&arena, "%s", lt_digest_text(with_digest(tensor)->digest.data).text);
}

static wire_request *using(const char *expr, wire_tensor *w) {
    wire_request *request = make_request(2, 5, 0, "layers.1.layer_output");
    request->captures[0]->expr = (char *)expr;
    add_operand(request, "w", w);
    return request;
}

static lt_code try_digest(const wire_tensor *w) {
    return trace(using("x @ w", digest_alone(w))).ending.code;
}

static stream start_upload(const wire_request *request) {
    Layertap__V1__TraceUploadRequest part = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__INIT;
    part.part_case = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__PART_REQUEST;
    part.request = (wire_request *)request;
    stream call = open_stream(LT_METHOD_TRACE_UPLOAD, 120);
    send_message(&call, &part.base, false);
    return call;
}

static void send_chunk(stream *to, const wire_tensor *of, size_t first, size_t bytes) {
    Layertap__V1__OperandChunk chunk = LAYERTAP__V1__OPERAND_CHUNK__INIT;
    chunk.digest = of->digest;
    chunk.data = (ProtobufCBinaryData){bytes, of->data.data + first};
    Layertap__V1__TraceUploadRequest part = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__INIT;
    part.part_case = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__PART_CHUNK;
    part.chunk = &chunk;
    send_message(to, &part.base, false);
}

static outcome end_upload(stream *call) {
    send_buffer(call, NULL, true);
    return close_stream(call);
}

Test(operands, the_digest_is_as_documented) {
    // hashlib.sha256(struct.pack("<4q2f", 1, 2, 1, 2, 1.5, -2))
    cr_assert_str_eq(hex_of(tensor_of(LT_F32, LT_SHAPE(1, 2), (float[]){1.5F, -2})),
                     "39ee06538ffe8f62c8ee68a8cd8043864e81f67e24e493e2c387f964d4ef7716");
}

Test(operands, paused_uploads_hold_up_nobody) {
    serve(LT_FLAGS("--max-caller-uploads", "1"));
    wire_tensor *w = with_digest(matrix(LT_F32, HIDDEN, FEATURES, 1));
    stream paused[5];
    for (int i = 0; i < LT_COUNT(paused); i++) {
        paused[i] = start_upload(using("x @ w", digest_alone(w)));
        cr_assert_str_eq(read_header(&paused[i], LT_MISSING_OPERANDS), hex_of(w));
        send_chunk(&paused[i], w, 0, 1000);
    }
    good_trace(tiny_request());
    for (int i = 0; i < LT_COUNT(paused); i++) {
        send_chunk(&paused[i], w, 1000, MATRIX_BYTES - 1000);
        ASSERT_OK(end_upload(&paused[i]));
    }
}

Test(operands, a_miss_names_them_and_chunks_pass_the_message_limit) {
    serve(LT_FLAGS("--max-request-bytes", "20000"));
    wire_tensor *w = with_digest(matrix(LT_F32, HIDDEN, FEATURES, 1));
    wire_tensor *b = with_digest(tensor_of(LT_F32, LT_SHAPE(FEATURES), noise(FEATURES, 2)));
    wire_request *request = using("x @ w + b", digest_alone(w));
    add_operand(request, "b", digest_alone(b));
    request->runs[0]->tokens->ids = fixture->prompt;
    outcome miss = trace(request).ending;
    ASSERT_FAILS(miss, LT_NOT_FOUND, "operand \"w\" and 1 more");
    const char *both = lt_arena_printf(&arena, "%s,%s", hex_of(w), hex_of(b));
    cr_assert_str_eq(miss.missing, both);

    stream call = start_upload(request);
    cr_assert_str_eq(read_header(&call, LT_MISSING_OPERANDS), both);
    size_t first_bytes = 1;
    cr_assert(read_message(&call, &layertap__v1__trace_response__descriptor, &first_bytes));
    cr_assert_eq(first_bytes, 0);
    for (size_t sent = 0; sent < MATRIX_BYTES; sent += 19001) {
        send_chunk(&call, w, sent, (size_t)lt_min(19001, (int64_t)(MATRIX_BYTES - sent)));
        if (sent == 0)
            send_chunk(&call, b, 0, b->data.len);
    }
    send_buffer(&call, NULL, true);
    trace_result first = read_trace(&call, request), again = good_trace(request);
    ASSERT_OK(first.ending);
    cr_assert(same_results(&first, &again));

    const float *x = lt_fixture_value(fixture, "layers.1.layer_output").data;
    float *want = KEEP(float, 5 * FEATURES);
    for (int i = 0; i < 5 * FEATURES; i++) {
        want[i] = ((const float *)b->data.data)[i % FEATURES];
        for (int k = 0; k < HIDDEN; k++)
            want[i] += x[i / FEATURES * HIDDEN + k] *
                       ((const float *)w->data.data)[k * FEATURES + i % FEATURES];
    }
    lt_expected expected = expected_floats(want, (int64_t)5 * FEATURES);
    cr_assert_lt(lt_expected_error(&expected, first.runs[0].values.items[0].data),
                 LT_FIXTURE_TOLERANCE);
    call = start_upload(request);
    cr_assert_str_empty(read_header(&call, LT_MISSING_OPERANDS));
    ASSERT_OK(end_upload(&call));
    assert_idle();
}

Test(operands, a_kept_one_gives_the_bits_of_an_inline_one_however_it_is_used) {
    static const char *const captures[] = {"x @ w",
                                           "topk(relu(x @ w + w[3]), 4).values",
                                           "x @ w @ w.T",
                                           "x @ w[:, 7:90:3]",
                                           "w",
                                           "w[argmax(x, dim=-1)]",
                                           "x @ w[:, ids]",
                                           "softmax(w)[:, ids]",
                                           "sum(w * w, dim=0)",
                                           "rms_norm(w.T)",
                                           "x @ reshape(w, [32, 2, -1])[:, 1]",
                                           "x[:, ids] + sum(tall, dim=0)[ids]",
                                           "concat([x, x, x, x, x], dim=1) @ tall"};
    static const char *const edits[] = {"x + w[:, 5]", "x + w[2, :32]", "x @ w[:, 64:96]",
                                        "w[:5, 1:33]"};
    serve(NULL);
    wire_tensor *ids = tensor_of(LT_I32, LT_SHAPE(3), (int32_t[]){30, 2, 11});
    for (lt_dtype dtype = LT_F32; dtype <= LT_BF16; dtype++) {
        wire_tensor *given[] = {matrix(dtype, HIDDEN, 150, 1), matrix(dtype, 160, 70, 2), ids};
        for (int i = 0; i < LT_COUNT(captures) + LT_COUNT(edits); i++) {
            int edit = i - LT_COUNT(captures);
            trace_result results[2];
            for (int kept = 0; kept < 2; kept++) {
                wire_tensor *sent[3];
                for (int j = 0; j < 3; j++)
                    sent[j] = !kept ? given[j] : (i == 0 ? with_digest : digest_alone)(given[j]);
                wire_request *request = using(edit < 0 ? captures[i] : "x", sent[0]);
                add_operand(request, "tall", sent[1]);
                add_operand(request, "ids", sent[2]);
                if (edit >= 0)
                    add_edit(request->runs[1], "layers.0.layer_output", edits[edit]);
                results[kept] = good_trace(request);
            }
            cr_assert(same_results(&results[0], &results[1]), "case %d in %s", i,
                      lt_dtype_name(dtype));
        }
    }
}

Test(operands, wrong_data_is_refused_and_never_kept) {
    serve(NULL);
    wire_tensor *w = with_digest(matrix(LT_F32, HIDDEN, 64, 1)), *forged = with_digest(w);
    forged->data = matrix(LT_F32, HIDDEN, 64, 2)->data;
    ASSERT_FAILS(trace(using("x @ w", forged)).ending, LT_INVALID_ARGUMENT, "digest is not that");
    const struct {
        const wire_tensor *of;
        size_t bytes[2];
        const char *cause;
    } uploads[] = {
        {forged, {4096, 4096}, "digest is not that"},
        {w, {4096, 4095}, "end after 8191 of its 8192 bytes"},
        {w, {8192, 1}, "go past its 8192 bytes"},
        {w, {1, 0}, "is empty"},
        {with_digest(filled(9, 1)), {1, 1}, "none of the request's operands"},
    };
    for (int i = 0; i < LT_COUNT(uploads); i++) {
        stream call = start_upload(using("x @ w", digest_alone(w)));
        for (int j = 0; j < 2; j++)
            send_chunk(&call, uploads[i].of, 0, uploads[i].bytes[j]);
        ASSERT_FAILS(end_upload(&call), LT_INVALID_ARGUMENT, uploads[i].cause);
    }
    stream call = start_upload(using("x @ w", digest_alone(w)));
    cr_assert_str_eq(end_upload(&call).missing, hex_of(w));
    call = open_stream(LT_METHOD_TRACE_UPLOAD, 60);
    send_chunk(&call, w, 0, 8);
    ASSERT_FAILS(end_upload(&call), LT_INVALID_ARGUMENT, "first message must be the request");
    call = open_stream(LT_METHOD_TRACE_UPLOAD, 60);
    ASSERT_FAILS(end_upload(&call), LT_INVALID_ARGUMENT, "no request");
    ASSERT_FAILS(trace(using("x + w", with_digest(filled(HIDDEN, NAN)))).ending,
                 LT_INVALID_ARGUMENT, "is NaN");
    forged->digest.len = 5;
    ASSERT_FAILS(trace(using("x @ w", forged)).ending, LT_INVALID_ARGUMENT, "has 5 bytes");
    cr_assert_eq(metric(CACHED), 0);

    good_trace(using("x @ w", w));
    wire_tensor *reshaped = digest_alone(w);
    reshaped->shape = (int64_t[]){HIDDEN, 6400};
    ASSERT_FAILS(trace(using("x @ w", reshaped)).ending, LT_INVALID_ARGUMENT, "is of [32, 64]");
    assert_idle();
}

Test(operands, an_upload_is_under_the_limits_and_leaves_nothing_when_it_stops) {
    serve(LT_FLAGS("--max-upload-bytes", "8MiB", "--max-admitted-memory", "4MiB",
                   "--max-upload-seconds", "1"));
    static const char *const causes[] = {"max_upload_bytes", "max_admitted_memory",
                                         "max_upload_seconds", NULL};
    for (int i = 0; i < LT_COUNT(causes); i++) {
        wire_tensor *w = with_digest(filled(64, 1)), *stated = digest_alone(w);
        stated->shape = (int64_t[]){i == 0 ? 1 << 30 : i == 1 ? 1 << 20 : 1 << 18};
        stream call = start_upload(using("w", stated));
        send_chunk(&call, w, 0, 256);
        for (int tick = 0; i == 2 && tick < 6; tick++, poll(NULL, 0, 250))
            send_chunk(&call, w, 0, 1);
        if (causes[i]) {
            ASSERT_FAILS(end_upload(&call), LT_RESOURCE_EXHAUSTED, causes[i]);
        } else {
            EVENTUALLY(metric("layertap_admitted_bytes") > 1 << 20);
            abandon(&call);
        }
        assert_idle();
    }
}

Test(operands, the_cache_forgets_the_longest_unused_but_none_in_use) {
    enum { EACH = HIDDEN * 64 * 4 };
    serve(LT_FLAGS("--operand-cache-bytes", "20000"));
    wire_tensor *w[4];
    for (int i = 0; i < 4; i++)
        w[i] = with_digest(matrix(LT_F32, HIDDEN, i < 3 ? 64 : 640, (uint64_t)i));
    good_trace(using("x @ w", w[0]));
    good_trace(using("x @ w", w[1]));
    assert_idle();
    cr_assert_eq(try_digest(w[0]), LT_OK);
    assert_idle();
    good_trace(using("x @ w", w[2]));
    cr_assert_eq(try_digest(w[1]), LT_NOT_FOUND);
    cr_assert_eq(metric(CACHED), 2 * EACH);

    wire_request *holder = using("x @ w + x @ u", digest_alone(w[0]));
    add_operand(holder, "u", digest_alone(w[2]));
    stream held = start_upload(holder);
    cr_assert_str_empty(read_header(&held, LT_MISSING_OPERANDS));
    for (int i = 1; i < 4; i += 2) { // One has no room for now, and the other never has.
        trace_result unkept = good_trace(using("x @ w", w[i]));
        wire_tensor *plain = tensor_of(LT_F32, 2, w[i]->shape, w[i]->data.data);
        trace_result want = good_trace(using("x @ w", plain));
        cr_assert(same_results(&unkept, &want));
        cr_assert_eq(try_digest(w[i]), LT_NOT_FOUND);
    }
    ASSERT_OK(end_upload(&held));
    cr_assert_eq(metric(CACHED), 2 * EACH);
}

Test(operands, they_belong_to_the_token_that_sent_them) {
    serve(LT_FLAGS("--token-file", write_text("tokens", "ann 0123456789abcdef0123\n"
                                                        "bob 3210fedcba9876543210\n")));
    wire_tensor *w = with_digest(matrix(LT_F32, HIDDEN, 64, 1));
    bearer = "Bearer 0123456789abcdef0123";
    good_trace(using("x @ w", w));
    cr_assert_eq(try_digest(w), LT_OK);
    bearer = "Bearer 3210fedcba9876543210";
    cr_assert_eq(try_digest(w), LT_NOT_FOUND);
}

static const char *write_operands(const char *header, const void *data, size_t bytes) {
    uint64_t length = strlen(header);
    char *file = KEEP(char, 8 + length + bytes);
    memcpy(mempcpy(mempcpy(file, &length, 8), header, length), data, bytes);
    return write_file("operands.safetensors", file, 8 + length + bytes);
}

Test(operands, every_request_can_name_the_servers_own_or_hide_them) {
    float data[HIDDEN + HIDDEN * 64] = {0};
    for (int i = 0; i < HIDDEN; i++) {
        data[i] = lt_fixture_operand(i);
        data[HIDDEN + i * 64 + i] = 0.5F;
    }
    serve_library(LT_FLAGS(
        "--operands",
        write_operands("{\"v\":{\"dtype\":\"F32\",\"shape\":[32],\"data_offsets\":[0,128]},"
                       "\"half.weight\":{\"dtype\":\"F32\",\"shape\":[32,64],"
                       "\"data_offsets\":[128,8320]}}",
                       data, sizeof data)));
    layertap_description *described;
    cr_assert_eq(layertap_describe(client, &described), LAYERTAP_OK);
    cr_assert(described->operand_count == 2 && described->operands[1]->shape[1] == 64);
    cr_assert_str_eq(described->operands[1]->name, "half_weight");
    layertap_description_free(described);

    layertap_request *request = new_request();
    layertap_request_add_edit(request, "layers.1.layer_output[3:6]",
                              "(x @ half_weight)[:, :32] + v", NULL);
    layertap_request_add_capture(request, "logits[[5, -1]]", NULL, "out", LAYERTAP_FLOAT32);
    layertap_request_add_capture(request, NULL, "v[:2]", "seen", LAYERTAP_FLOAT32);
    const float *own = noise(HIDDEN, 5);
    for (int i = 0; i < 3; i++) {
        layertap_run *run = add_prefix(request, fixture->prompt_length);
        if (i == 1)
            layertap_run_add_operand(run, "v", LAYERTAP_FLOAT32, LT_SHAPE(HIDDEN), own);
    }
    const layertap_result *result = send_well(request);
    for (int i = 0; i < 3; i++)
        assert_close(expected_floats(i == 1 ? own : data, 2), value_named(result->runs[i], "seen"));
    assert_close(lt_fixture_edited(fixture, "layers.1.layer_output"),
                 value_named(result->runs[2], "out"));
    layertap_request_add_capture(request, NULL, "half_wieght", "slip", LAYERTAP_FLOAT32);
    send_expecting(request, LAYERTAP_INVALID_ARGUMENT, "half_weight");
}

Test(operands, a_bad_file_of_them_stops_the_server_from_starting) {
    static const char *const cases[][3] = {{"logits", "F32", "would hide the built-in name"},
                                           {"x", "F32", "would hide the built-in name"},
                                           {"v", "F8_E5M2", "save it as F32"},
                                           {"v", "F32", "is NaN"}};
    for (int i = 0; i < LT_COUNT(cases); i++) {
        const char *header = lt_arena_printf(
            &arena, "{\"%s\":{\"dtype\":\"%s\",\"shape\":[%d],\"data_offsets\":[0,4]}}",
            cases[i][0], cases[i][1], strcmp(cases[i][1], "F32") == 0 ? 1 : 4);
        assert_no_start(MODEL, LT_FLAGS("--operands", write_operands(header, &(float){NAN}, 4)),
                        LT_EXIT_MODEL, cases[i][2]);
    }
    assert_no_start(MODEL, LT_FLAGS("--operands", scratch("absent")), LT_EXIT_MODEL, "absent");
}

// The C library

static layertap_request *reading_last(const float *w, int64_t count) {
    layertap_request *request = new_request();
    add_prefix(request, 1);
    layertap_request_add_operand(request, "w", LAYERTAP_FLOAT32, LT_SHAPE(count), w);
    layertap_request_add_capture(request, NULL, "w[-1]", "last", LAYERTAP_FLOAT32);
    return request;
}

static double last_of(const layertap_result *result, int run) {
    return layertap_value_at(value_named(result->runs[run], "last"), 0);
}

Test(operands, the_library_sends_a_large_one_once_and_again_when_it_changes) {
    enum { COUNT = 700001 };
    serve_library(LT_FLAGS("--max-request-bytes", "1MiB"));
    float *w = noise(COUNT, 1);
    layertap_request *request = reading_last(w, COUNT);
    for (int i = 0; i < 4; i++) {
        w[COUNT - 1] = i < 2 ? 5 : 6;
        double before = metric(RECEIVED);
        cr_assert_eq(last_of(send_well(request), 0), w[COUNT - 1]);
        cr_assert_float_eq(metric(RECEIVED) - before, i % 2 ? 0 : 4 * COUNT, 1000);
    }
    serve_library(LT_FLAGS("--max-upload-bytes", "1MiB"));
    send_expecting(reading_last(KEEP(float, 8 << 20), 8 << 20), LAYERTAP_RESOURCE_EXHAUSTED,
                   "max_upload_bytes");
}

Test(operands, the_library_sends_more_than_a_header_can_list_and_each_only_once) {
    enum { DISTINCT = LT_MOST_MISSING_LISTED + 2, COUNT = 1 << 16 };
    serve_library(NULL);
    const float *pool = noise(COUNT + DISTINCT, 1);
    layertap_request *request = new_request();
    layertap_request_add_capture(request, NULL, "w[-1]", "last", LAYERTAP_FLOAT32);
    for (int i = 0; i < 2 * DISTINCT; i++)
        layertap_run_add_operand(add_prefix(request, 1), "w", LAYERTAP_FLOAT32, LT_SHAPE(COUNT),
                                 pool + i % DISTINCT);
    const layertap_result *result = send_well(request);
    for (int i = 0; i < 2 * DISTINCT; i++)
        cr_assert_eq(last_of(result, i), pool[COUNT - 1 + i % DISTINCT]);
    cr_assert_float_eq(metric(RECEIVED), 4.0 * COUNT * DISTINCT, 20000);
}

Test(operands, a_stream_takes_them_to_another_replica_as_they_were_when_it_opened) {
    enum { COUNT = 1 << 17 };
    serve(NULL);
    char dead[32];
    int bound = reserve_port(dead);
    cr_assert_eq(
        layertap_connect(lt_arena_printf(&arena, "%s,%s", dead, server.address), NULL, &client),
        LAYERTAP_OK);
    float *w = noise(COUNT, 1), want = w[COUNT - 1];
    layertap_stream *opened;
    cr_assert_eq(layertap_stream_open(client, reading_last(w, COUNT), true, &opened), LAYERTAP_OK);
    w[COUNT - 1] = 77;
    layertap_result *result;
    cr_assert_eq(layertap_stream_finish(opened, &result), LAYERTAP_OK, "%s",
                 layertap_error_message());
    cr_assert_eq(last_of(result, 0), want);
    layertap_result_free(result);
    layertap_stream_free(opened);
    close(bound);
}

// Scaled operands. The Python client's tests hold their values against torchao.

static wire_tensor *scaled(lt_format format, lt_scale_layout layout, int rank, const int64_t *shape,
                           float **values) {
    const lt_encoding how = lt_encoding_of(format, layout, (size_t)rank, shape);
    uint8_t *data = KEEP(uint8_t, lt_encoded_bytes(&how));
    *values = noise(how.rows * how.columns, 3);
    lt_encode_tensor(&how, *values, data);
    lt_decode_elements(&how, data, 0, how.rows * how.columns, *values);
    wire_tensor *tensor = tensor_of(LT_F32, rank, shape, data);
    tensor->dtype = lt_format_to_wire(format);
    tensor->scale_layout = (Layertap__V1__ScaleLayout)layout;
    tensor->data.len = (size_t)lt_encoded_bytes(&how);
    return tensor;
}

static void expect_as_its_values(const char *expr, lt_format format, lt_scale_layout layout,
                                 int rank, const int64_t *shape) {
    float *values;
    wire_tensor *w = scaled(format, layout, rank, shape, &values);
    trace_result wide = good_trace(using(expr, tensor_of(LT_F32, rank, shape, values)));
    trace_result direct = good_trace(using(expr, w)),
                 kept = good_trace(using(expr, with_digest(w)));
    cr_expect(same_results(&direct, &wide), "%s, layout %d", lt_traits_of(format).name, layout);
    cr_expect(same_results(&kept, &wide), "%s, layout %d, kept", lt_traits_of(format).name, layout);
}

Test(operands, a_scaled_one_is_its_values_inline_and_kept) {
    serve(NULL);
    for (lt_format format = LT_MXFP8; format < LT_FORMAT_COUNT; format++)
        for (lt_scale_layout layout = LT_SCALES_IN_ROWS;
             layout <= (format <= LT_NVFP4 ? LT_SCALES_SWIZZLED : LT_SCALES_PLAIN); layout++) {
            expect_as_its_values("x @ w", format, layout, LT_SHAPE(HIDDEN, 135));
            expect_as_its_values("concat([x, x, x], dim=1) @ w.T", format, layout,
                                 LT_SHAPE(131, 3 * (int64_t)HIDDEN));
            expect_as_its_values("x + w", format, layout, LT_SHAPE(2, 1, HIDDEN));
        }
}

Test(operands, a_kept_scaled_matrix_stays_narrow) {
    serve(NULL);
    float *values;
    wire_tensor *w = scaled(LT_NVFP4, LT_SCALES_SWIZZLED, LT_SHAPE(300, 1024), &values);
    wire_tensor *wide = tensor_of(LT_F32, LT_SHAPE(300, 1024), values);
    const char *const uses[] = {"w[[299, 0, 256]]", "w[250:, 1000:] + 1", "x @ w[260:292, 7:40]",
                                "grad(sum(tanh(x @ w[:, :32].T)))",
                                "grad(sum(tanh(x @ w[:, :32].T)), w)[250:]"};
    for (int i = 0; i < LT_COUNT(uses); i++) {
        trace_result got = good_trace(using(uses[i], with_digest(w)));
        trace_result want = good_trace(using(uses[i], wide));
        cr_expect(same_results(&got, &want), "%s", uses[i]);
    }
    cr_expect_gt(metric(CACHED), 0.5 * 300 * 1024);
    cr_expect_lt(metric(CACHED), 1.1 * (double)w->data.len);
}

Test(operands, a_scaled_one_is_checked) {
    serve(NULL);
    float *values;
    wire_tensor *w = scaled(LT_MXFP8, LT_SCALES_PLAIN, LT_SHAPE(HIDDEN, 33), &values), bad = *w;
    bad.scale_layout = LAYERTAP__V1__SCALE_LAYOUT__SCALE_LAYOUT_UNSPECIFIED;
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "has no scale layout");
    bad.scale_layout = LAYERTAP__V1__SCALE_LAYOUT__SCALE_LAYOUT_SWIZZLE_32X4X4;
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT,
                 "[32, 33] of mxfp8 takes 1568 bytes, but it has 1120");
    bad.dtype = lt_format_to_wire(LT_FP8_ROW);
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "cannot be swizzled");
    bad.dtype = lt_dtype_to_wire(LT_F32);
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "float32 has no scales");
    bad = *w;
    bad.shape = (int64_t[]){INT32_MAX, INT32_MAX};
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "but it has 1120");

    // The same bytes mean other numbers in another layout.
    good_trace(using("w", with_digest(w)));
    bad = *digest_alone(w);
    bad.scale_layout = LAYERTAP__V1__SCALE_LAYOUT__SCALE_LAYOUT_IN_ROWS;
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "another scale layout");
    cr_expect_str_neq(hex_of(&bad), hex_of(digest_alone(w)));
    bad = *digest_alone(w);
    bad.dtype = lt_format_to_wire(LT_MXFP4);
    ASSERT_FAILS(trace(using("w", &bad)).ending, LT_INVALID_ARGUMENT, "is of [32, 33] of mxfp8");
    w->data.data[40] = 0xff;
    ASSERT_FAILS(trace(using("w", with_digest(w))).ending, LT_INVALID_ARGUMENT, "40 is NaN");
}
