#include "wire/wire.h"

#include "base/util.h"
#include "wire/strict.h"

#include <stdlib.h>

#define WIRE_DTYPES(X)                              \
    X(LT_F32, LAYERTAP__V1__DTYPE__DTYPE_FLOAT32)   \
    X(LT_F16, LAYERTAP__V1__DTYPE__DTYPE_FLOAT16)   \
    X(LT_BF16, LAYERTAP__V1__DTYPE__DTYPE_BFLOAT16) \
    X(LT_I32, LAYERTAP__V1__DTYPE__DTYPE_INT32)

Layertap__V1__DType lt_dtype_to_wire(lt_dtype dtype) {
#define TO_WIRE(ours, wire) dtype == (ours) ? (wire):
    return WIRE_DTYPES(TO_WIRE) LAYERTAP__V1__DTYPE__DTYPE_UNSPECIFIED;
}

lt_dtype lt_dtype_from_wire(Layertap__V1__DType dtype) {
#define FROM_WIRE(ours, wire) dtype == (wire) ? (ours):
    return WIRE_DTYPES(FROM_WIRE) LT_NO_DTYPE;
}

const char *lt_code_name(lt_code code) {
    static const char *const names[] = {
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    };
    return names[(unsigned)code < LT_COUNT(names) ? code : LT_UNKNOWN];
}

bool lt_wire_is_map(const ProtobufCFieldDescriptor *field) {
    if (field->type != PROTOBUF_C_TYPE_MESSAGE || field->label != PROTOBUF_C_LABEL_REPEATED)
        return false;
    const ProtobufCMessageDescriptor *entry = field->descriptor;
    return entry->n_fields == 2 && strcmp(entry->fields[0].name, "key") == 0 &&
           strcmp(entry->fields[1].name, "value") == 0;
}

typedef struct {
    lt_arena *arena;
    bool failed;
} budget;

static void *allocate(void *user, size_t bytes) {
    budget *from = user;
    void *memory = lt_arena_alloc(from->arena, 1, bytes);
    from->failed |= !memory;
    return memory;
}

static void keep(void *user, void *memory) {
    (void)user;
    (void)memory;
}

static lt_code out_of_room(const lt_arena *arena, lt_error *err) {
    if (!arena->over_limit)
        return lt_fail_memory(err);
    return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                   "the message takes more than %zu bytes to unpack; send it as several",
                   arena->limit);
}

lt_code lt_wire_decode(const void *data, size_t bytes, const ProtobufCMessageDescriptor *type,
                       lt_wire_mode mode, lt_arena *arena, ProtobufCMessage **message,
                       lt_error *err) {
    *message = NULL;
    if (mode == LT_WIRE_STRICT) {
        lt_arena scratch = {.limit = arena->limit};
        lt_code code = lt_wire_check(data, bytes, type, &scratch, err);
        arena->over_limit |= scratch.over_limit;
        if (code == LT_RESOURCE_EXHAUSTED)
            code = out_of_room(arena, err);
        lt_arena_free(&scratch);
        LT_TRY(code);
    }
    budget from = {.arena = arena};
    *message =
        protobuf_c_message_unpack(type, &(ProtobufCAllocator){allocate, keep, &from}, bytes, data);
    if (from.failed)
        return out_of_room(arena, err);
    if (!*message)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the message is not a valid %s", type->name);
    return LT_OK;
}

lt_code lt_wire_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                       lt_wire_mode mode, lt_arena *arena, ProtobufCMessage **message,
                       lt_error *err) {
    const grpc_slice_buffer *slices = &buffer->data.raw.slice_buffer;
    if (buffer->data.raw.compression != GRPC_COMPRESS_NONE)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the message is compressed; turn compression off");
    if (slices->count == 1)
        return lt_wire_decode(GRPC_SLICE_START_PTR(slices->slices[0]), slices->length, type, mode,
                              arena, message, err);
    // gRPC's own way to join slices aborts when memory runs out.
    uint8_t *joined = malloc(slices->length + 1);
    if (!joined)
        return lt_fail_memory(err);
    size_t used = 0;
    for (size_t i = 0; i < slices->count; i++) {
        size_t bytes = GRPC_SLICE_LENGTH(slices->slices[i]);
        memcpy(joined + used, GRPC_SLICE_START_PTR(slices->slices[i]), bytes);
        used += bytes;
    }
    lt_code code = lt_wire_decode(joined, used, type, mode, arena, message, err);
    free(joined);
    return code;
}

grpc_byte_buffer *lt_wire_adopt(void *data, size_t bytes) {
    grpc_slice slice = grpc_slice_new(data, bytes, free);
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return buffer;
}

grpc_byte_buffer *lt_wire_pack(const ProtobufCMessage *message) {
    uint8_t *data = malloc(protobuf_c_message_get_packed_size(message) + 1);
    return data ? lt_wire_adopt(data, protobuf_c_message_pack(message, data)) : NULL;
}

enum { BEFORE_FORMATS = LAYERTAP__V1__DTYPE__DTYPE_MXFP8 - LT_MXFP8 };
_Static_assert(LT_FORMAT_COUNT - 1 + BEFORE_FORMATS == LAYERTAP__V1__DTYPE__DTYPE_FP8_BLOCK &&
                   (int)LT_SCALES_SWIZZLED ==
                       (int)LAYERTAP__V1__SCALE_LAYOUT__SCALE_LAYOUT_SWIZZLE_32X4X4,
               "formats are in the wire's order, and scale layouts have its numbers");

Layertap__V1__DType lt_format_to_wire(lt_format format) {
    return (Layertap__V1__DType)(format == LT_UNSCALED ? 0 : (int)format + BEFORE_FORMATS);
}

lt_format lt_format_from_wire(Layertap__V1__DType dtype) {
    const int64_t format = (int64_t)dtype - BEFORE_FORMATS;
    return format > LT_UNSCALED && format < LT_FORMAT_COUNT ? (lt_format)format : LT_UNSCALED;
}
