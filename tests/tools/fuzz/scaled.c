// Any bytes as a scaled operand of a TraceRequest, and as the data of one whose size is right. What
// passes the checks must widen to numbers.
#include "server/request.h"

#include "trace/plan/inputs.h"

#include <stdlib.h>

static void check(const lt_operand_spec *operand) {
    lt_error err;
    if (!operand->format || lt_check_operand_data(operand, &err) != LT_OK)
        return;
    lt_arena arena = {0};
    const lt_operand_spec *wide = lt_widen_operand(operand, &arena);
    if (!wide || lt_check_operand_data(wide, &err) != LT_OK)
        abort();
    lt_arena_free(&arena);
}

static void check_as_request(const uint8_t *data, size_t bytes) {
    lt_arena arena = {.limit = 16 << 20};
    ProtobufCMessage *message;
    lt_request request;
    lt_error err;
    if (lt_wire_decode(data, bytes, &layertap__v1__trace_request__descriptor, LT_WIRE_STRICT,
                       &arena, &message, &err) == LT_OK &&
        lt_request_from_wire((const void *)message, &arena, &request, &err) == LT_OK)
        for (size_t i = 0; i < request.operand_count; i++)
            check(&request.operands[i]);
    lt_arena_free(&arena);
}

// The first four bytes choose the format, the layout and the shape. The rest repeat as the data.
static void check_as_data(const uint8_t *data, size_t bytes) {
    if (bytes <= 4)
        return;
    const int64_t shape[] = {data[2], data[3]};
    lt_operand_spec operand = {"w",
                               LT_F32,
                               2,
                               shape,
                               .format = (lt_format)(1 + data[0] % (LT_FORMAT_COUNT - 1)),
                               .layout = (lt_scale_layout)(1 + data[1] % LT_SCALES_SWIZZLED)};
    operand.bytes = (size_t)lt_operand_bytes(&operand);
    uint8_t *filled = malloc(operand.bytes + !operand.bytes);
    for (size_t i = 0; filled && i < operand.bytes; i++)
        filled[i] = data[4 + i % (bytes - 4)];
    if ((operand.data = filled))
        check(&operand);
    free(filled);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    check_as_request(data, bytes);
    check_as_data(data, bytes);
    return 0;
}
