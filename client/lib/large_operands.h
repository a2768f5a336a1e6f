// A request's large operands, which travel by digest, and in chunks if the server lacks them.
#ifndef LT_CLIENT_LARGE_OPERANDS_H
#define LT_CLIENT_LARGE_OPERANDS_H

#include "wire/digest.h"

enum { CLIENT_LARGE_OPERAND_BYTES = 256 << 10 };

typedef struct {
    uint8_t digest[LT_DIGEST_BYTES];
    const uint8_t *data;
    size_t bytes;
} client_large_operand;

// It starts zeroed, and is freed with its arena.
typedef struct {
    lt_arena arena;
    LT_LIST(client_large_operand *) list; // each digest once
    // Set if there are large operands: the request, with their digests in place of their data. It
    // borrows everything else.
    Layertap__V1__TraceUploadRequest opening;
} client_large_operands;

// Finds and hashes the large operands for each call, since their owner may have changed them.
// Without `copy`, it borrows their data.
lt_code client_large_operands_find(client_large_operands *large,
                                   const Layertap__V1__TraceRequest *request, bool copy,
                                   lt_error *err);

// Whether the server's header LT_MISSING_OPERANDS asks for this operand.
bool client_large_operand_is_missing(const client_large_operand *operand, const char *missing);

// The message with the operand's next bytes. It advances `sent`, and is NULL when memory runs out.
grpc_byte_buffer *client_large_operand_chunk(const client_large_operand *operand, size_t *sent);

#endif
