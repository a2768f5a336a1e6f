// Messages to and from gRPC's buffers, for the server and the client alike.
//
//     grpc_byte_buffer *out = lt_wire_pack(&request.base);
//
//     lt_arena arena = {.limit = 64 << 20};
//     ProtobufCMessage *in;
//     LT_TRY(lt_wire_unpack(buffer, &layertap__v1__trace_response__descriptor, LT_WIRE_LENIENT,
//                           &arena, &in, err));
//     lt_arena_free(&arena);
//
// Nothing here has state, so any thread may call it.
#ifndef LT_WIRE_WIRE_H
#define LT_WIRE_WIRE_H

#include "base/arena.h"
#include "base/encoded.h"
#include "base/status.h"

#include <grpc/byte_buffer.h>
#include <grpc/health/v1/health.pb-c.h>
#include <layertap/v1/trace.pb-c.h>

#define LT_METHOD_DESCRIBE "/layertap.v1.TraceService/Describe"
#define LT_METHOD_TOKENIZE "/layertap.v1.TraceService/Tokenize"
#define LT_METHOD_TRACE "/layertap.v1.TraceService/Trace"
#define LT_METHOD_TRACE_UPLOAD "/layertap.v1.TraceService/TraceUpload"
#define LT_METHOD_HEALTH_CHECK "/grpc.health.v1.Health/Check"
#define LT_METHOD_HEALTH_WATCH "/grpc.health.v1.Health/Watch"

enum { LT_MAX_RESPONSE_BYTES = 1 << 20 }; // of one TraceResponse

typedef enum {
    // For responses: a newer server may send fields that this build does not know.
    LT_WIRE_LENIENT,
    // For requests: refuses whatever would be ignored or cut short. That is an unknown field or
    // enum value, a field or map key given twice, a number too wide for its field, and a string
    // with a NUL or invalid UTF-8.
    LT_WIRE_STRICT,
} lt_wire_mode;

// The message lives in `arena`, whose limit bounds what unpacking may allocate, and does not borrow
// the input. Fails with LT_INVALID_ARGUMENT or LT_RESOURCE_EXHAUSTED, and sets the arena's
// `over_limit` if the limit was the cause.
lt_code lt_wire_decode(const void *data, size_t bytes, const ProtobufCMessageDescriptor *type,
                       lt_wire_mode mode, lt_arena *arena, ProtobufCMessage **message,
                       lt_error *err);
lt_code lt_wire_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                       lt_wire_mode mode, lt_arena *arena, ProtobufCMessage **message,
                       lt_error *err);

// NULL when memory runs out. The caller destroys it with grpc_byte_buffer_destroy.
grpc_byte_buffer *lt_wire_pack(const ProtobufCMessage *message);

// Takes `data`, which came from malloc.
grpc_byte_buffer *lt_wire_adopt(void *data, size_t bytes);

// protobuf-c shows a map as a repeated message of a key and a value.
bool lt_wire_is_map(const ProtobufCFieldDescriptor *field);

// DTYPE_UNSPECIFIED and LT_NO_DTYPE stand for each other, and for what the other side lacks.
Layertap__V1__DType lt_dtype_to_wire(lt_dtype dtype);
lt_dtype lt_dtype_from_wire(Layertap__V1__DType dtype);
// And so do DTYPE_UNSPECIFIED and LT_UNSCALED.
Layertap__V1__DType lt_format_to_wire(lt_format format);
lt_format lt_format_from_wire(Layertap__V1__DType dtype);

// As gRPC spells it: "INVALID_ARGUMENT".
const char *lt_code_name(lt_code code);

#endif
