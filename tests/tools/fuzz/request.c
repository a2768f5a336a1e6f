// Decodes any bytes as a TraceRequest. Whatever the strict check passes must unpack whole: with
// nothing unknown, and the same after being packed and unpacked again.
#include "server/request.h"

#include "base/utf8.h"

#include <stdlib.h>

static void require(bool condition) {
    if (!condition)
        abort();
}

static void check_text(const char *text) {
    require(text && lt_utf8_valid(text, strlen(text)));
}

static void check_taps(const lt_tap_spec *taps, size_t count) {
    for (size_t i = 0; i < count; i++) {
        check_text(taps[i].path);
        check_text(taps[i].expr);
        check_text(taps[i].name);
    }
}

static void check_operands(const lt_operand_spec *operands, size_t count) {
    for (size_t i = 0; i < count; i++) {
        check_text(operands[i].name);
        require(operands[i].data && (i == 0 || strcmp(operands[i].name, operands[0].name) != 0));
    }
}

static void check_run(const lt_run_spec *run) {
    check_text(run->name);
    check_text(run->text ? run->text : "");
    check_taps(run->edits, run->edit_count);
    check_taps(run->captures, run->capture_count);
    check_operands(run->operands, run->operand_count);
    for (size_t i = 0; i < run->source_count; i++) {
        check_text(run->sources[i].name);
        check_text(run->sources[i].run);
    }
    if (run->generation)
        check_text(run->generation->forced_text);
    for (size_t i = 0; run->generation && i < run->generation->stop_count; i++)
        check_text(run->generation->stop[i]);
}

static lt_code decode(const uint8_t *data, size_t bytes, lt_arena *arena, ProtobufCMessage **out) {
    lt_error err;
    lt_code code = lt_wire_decode(data, bytes, &layertap__v1__trace_request__descriptor,
                                  LT_WIRE_STRICT, arena, out, &err);
    if (code != LT_OK)
        check_text(err.message);
    return code;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    lt_arena arena = {.limit = 16 << 20};
    ProtobufCMessage *message, *again;
    lt_request request;
    lt_error err;
    if (decode(data, bytes, &arena, &message) == LT_OK) {
        arena.limit = 0;
        require(message->n_unknown_fields == 0);
        require(lt_request_from_wire((const void *)message, &arena, &request, &err) == LT_OK);
        check_taps(request.edits, request.edit_count);
        check_taps(request.captures, request.capture_count);
        check_operands(request.operands, request.operand_count);
        for (size_t i = 0; i < request.run_count; i++)
            check_run(&request.runs[i]);
        size_t packed = protobuf_c_message_get_packed_size(message);
        uint8_t *copy = LT_NEW(&arena, uint8_t, packed);
        require(copy && protobuf_c_message_pack(message, copy) == packed);
        require(decode(copy, packed, &arena, &again) == LT_OK);
        require(protobuf_c_message_get_packed_size(again) == packed);
    }
    lt_arena_free(&arena);
    return 0;
}
