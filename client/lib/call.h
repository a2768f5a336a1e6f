// One request and its responses, on whichever replica will answer. It blocks the calling thread.
//
//     LT_TRY(client_call_open(&call, client, LT_METHOD_TRACE, &request.base, err));
//     do
//         while (client_call_read(&call, &response_descriptor, &arena, &response))
//             use(response);
//     while (client_call_retry(&call));
//     *err = call.status;
//     client_call_close(&call);
#ifndef LT_CLIENT_CALL_H
#define LT_CLIENT_CALL_H

#include "lib/client.h"
#include "lib/large_operands.h"

typedef struct {
    layertap_client *client;
    const char *method;
    grpc_byte_buffer *request;
    const client_large_operands *large; // that may follow the request; or NULL
    grpc_completion_queue *queue;
    gpr_timespec deadline;
    atomic_bool cancelled;
    int attempts;

    // The attempt at hand. `handle` is NULL once it has ended, and `status` then says how.
    client_replica *replica;
    grpc_call *handle;
    grpc_byte_buffer *sending;
    grpc_metadata authorization;
    grpc_metadata_array headers, trailers;
    bool headers_asked;
    lt_error status;
    double pushback; // the seconds that a busy server asked us to wait, or negative
} client_call;

// Sends the request, which it does not borrow. `call` must not move until it is closed.
lt_code client_call_open(client_call *call, layertap_client *client, const char *method,
                         const ProtobufCMessage *request, lt_error *err);

// The same for a trace with large operands, which it borrows. Each attempt first sends those that
// its server lacks, and waits until they have gone.
lt_code client_call_open_upload(client_call *call, layertap_client *client,
                                const client_large_operands *large, lt_error *err);

// The next response, in `arena`, or NULL once the attempt has ended.
ProtobufCMessage *client_call_read(client_call *call, const ProtobufCMessageDescriptor *type,
                                   lt_arena *arena);

// After an attempt has ended: starts another if that could help, and says whether it did.
bool client_call_retry(client_call *call);

// Ends the attempt at once, with `why` as its status.
void client_call_abandon(client_call *call, const lt_error *why);

void client_call_close(client_call *call);

// A whole call that has one response.
lt_code client_call_unary(layertap_client *client, const char *method,
                          const ProtobufCMessage *request, const ProtobufCMessageDescriptor *type,
                          lt_arena *arena, ProtobufCMessage **response, lt_error *err);

#endif
