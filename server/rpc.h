// One call, from its arrival to its one ending. This part authenticates and admits it, receives and
// decodes its messages, and keeps it alive while gRPC, a worker or a job refers to it. A method
// adds what is its own.
//
// Everything here is for the loop's thread, except where it says otherwise.
#ifndef LT_SERVER_RPC_H
#define LT_SERVER_RPC_H

#include "server/admission.h"
#include "server/mailbox.h"
#include "server/workers.h"
#include "wire/wire.h"

#include <jansson.h>
#include <stdatomic.h>

typedef struct lt_rpc lt_rpc;
typedef struct lt_server lt_server;

typedef struct {
    const char *path, *name;
    const ProtobufCMessageDescriptor *request_type;
    bool probe;       // needs no token, and is not logged
    bool needs_model; // is refused while loading and draining, and is waited for
    bool admitted;    // counts toward the limits of admission.h, and may be large
    bool idle_stream; // stays open with nothing to do
    size_t state_bytes;

    // `call->request` has arrived. For a stream of requests, go on with lt_rpc_receive.
    void (*on_request)(lt_rpc *call);
    // The rest may be NULL. The client has no more to send, and that is no error.
    void (*on_last)(lt_rpc *call);
    // A response has gone, or the call has ended, or the server's phase has changed.
    void (*advance)(lt_rpc *call);
    // Others wait for what it holds while its client does not read.
    bool (*holds_up_others)(const lt_rpc *call);
    // Adds to the call's line in the log.
    void (*report)(const lt_rpc *call, json_t *line);
    // Frees what `call->state` holds, on any thread.
    void (*release)(lt_rpc *call);
} lt_method;

struct lt_rpc {
    lt_server *server;
    const lt_method *method; // NULL if the server has none of that name
    // Who is calling: "token:NAME", "proxied:NAME", "cert:SUBJECT", "user:UID" or "host:ADDRESS".
    char *caller;
    char *peer;
    lt_arena arena;            // a worker has it during lt_rpc_work; the method may empty it
    ProtobufCMessage *request; // in the arena
    void *state;               // the method's, zeroed at first
    lt_ticket ticket;
    bool sending; // a response is on its way
    // Its outcome is settled, and nothing more can be sent. Its work may read this, to stop early.
    atomic_bool ended;
    lt_error outcome;
    int64_t received_bytes, sent_bytes;
    double arrived_at, queue_seconds, first_result_seconds;

    // The rest is for rpc.c and gate.c.
    LIST_ENTRY(lt_rpc) link;
    grpc_call *handle;
    grpc_call_details details;
    grpc_metadata_array metadata;
    grpc_metadata pushback;        // tells a client that a busy server is worth another try
    grpc_metadata header, trailer; // the method's; each is there if its key is
    lt_letter on_accepted, on_closed, on_received, on_sent, on_ended, on_finished;
    grpc_byte_buffer *incoming, *outgoing, *last_outgoing;
    int64_t max_unpack_memory; // for its worker, since the options change when the model is loaded
    int holds, cancelled;
    bool receiving, greeted, status_sent, cut_off, busy;
    double receiving_since, sending_since, queued_at;
    lt_worker_task task;
    lt_code (*work)(lt_rpc *call, lt_error *err);
    void (*then)(lt_rpc *call);
    lt_error work_error;
};

// Waits for one more call. The server's `accepting` counts these.
bool lt_rpc_accept(lt_server *server);

// Asks for the next message of a stream.
void lt_rpc_receive(lt_rpc *call);

// Runs `work`, off the loop unless `weight` is tiny, and then `then` unless the call has ended by
// then. A failure ends it. `work` may use the call's arena, request and state, and nothing else.
void lt_rpc_work(lt_rpc *call, int64_t weight, lt_code (*work)(lt_rpc *call, lt_error *err),
                 void (*then)(lt_rpc *call));

// Says what memory an admitted call now holds. If there is no room, ends it and returns false.
bool lt_rpc_reserve(lt_rpc *call, int64_t bytes);

// These take their message, which is NULL where there was no memory for it. Send only while the
// call is not `sending`. Once it has ended they do nothing.
void lt_rpc_send(lt_rpc *call, grpc_byte_buffer *message);
void lt_rpc_finish(lt_rpc *call, grpc_byte_buffer *last_message);
// For the first message to come. These two copy `text`, which may be NULL for no such header, and
// borrow `name` for good.
void lt_rpc_set_header(lt_rpc *call, const char *name, const char *text);
// For the status to come.
void lt_rpc_set_trailer(lt_rpc *call, const char *name, const char *text);
// Ends the call, with LT_OK or a failure, after what has been sent.
void lt_rpc_end(lt_rpc *call, lt_code code, const char *format, ...) LT_PRINTF(3, 4);
// Ends it at once, though the client is not reading.
void lt_rpc_cut_off(lt_rpc *call, lt_code code, const char *format, ...) LT_PRINTF(3, 4);

// Cuts off a client that has taken too long to send or to read.
void lt_rpc_check_patience(lt_rpc *call, double now);

// The call is freed when it has ended and every hold is dropped.
void lt_rpc_hold(lt_rpc *call);
void lt_rpc_drop(lt_rpc *call);

#endif
