#include "server/rpc.h"

#include "base/util.h"
#include "server/gate.h"
#include "server/log.h"
#include "server/methods.h"

#include <grpc/support/alloc.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

enum {
    SMALL_REQUEST_BYTES = 64 << 10, // for a method that is not admitted
    // While a message is decoded, it is held three times: as it arrived, joined, and unpacked.
    COPIES_WHILE_DECODING = 3,
    // Freeing this many bytes takes as long as parsing one byte, which is a weight of 1.
    FREED_BYTES_A_WEIGHT = 4 << 10,
};

// A call whose message is slow to come lets its caller's next one begin after this long.
#define UPLOAD_TURN_SECONDS 0.5
// How long a client may leave its results unread while others wait for what its request holds.
#define BLOCKING_SECONDS 2

static const char RETRY_MILLISECONDS[] = "250";

// ---- Lifetime

static void free_contents(void *user) {
    lt_rpc *call = user;
    if (call->state && call->method->release)
        call->method->release(call);
    lt_arena_free(&call->arena);
}

static void free_call(void *user) {
    lt_rpc *call = user;
    lt_server *server = call->server;
    grpc_byte_buffer_destroy(call->incoming);
    grpc_byte_buffer_destroy(call->last_outgoing);
    grpc_metadata_array_destroy(&call->metadata);
    grpc_call_details_destroy(&call->details);
    grpc_slice_unref(call->header.value);
    grpc_slice_unref(call->trailer.value);
    gpr_free(call->peer);
    free(call->caller);
    free(call->state);
    if (call->handle)
        grpc_call_unref(call->handle);
    free(call);
    server->allocated_calls--;
    lt_server_advance(server);
}

void lt_rpc_hold(lt_rpc *call) {
    call->holds++;
}

void lt_rpc_drop(lt_rpc *call) {
    if (--call->holds > 0)
        return;
    lt_server *server = call->server;
    int64_t weight = lt_min(call->ticket.bytes / FREED_BYTES_A_WEIGHT, LT_LIGHT_WEIGHT);
    LIST_REMOVE(call, link);
    if (call->method) {
        server->model_calls -= call->method->needs_model;
        server->idle_streams -= call->method->idle_stream;
    }
    lt_metrics_count(&server->metrics, call);
    lt_log_call(call);
    lt_admission_leave(&server->admission, &call->ticket);
    call->task = (lt_worker_task){.work = free_contents, .done = free_call, .user = call};
    lt_workers_run(&server->workers, &call->task, weight);
}

// The letter's delivery drops the hold that this takes.
static void start_batch(lt_rpc *call, const grpc_op *ops, size_t count, lt_letter *letter) {
    lt_mailbox *mailbox = &call->server->mailbox;
    lt_rpc_hold(call);
    if (grpc_call_start_batch(call->handle, ops, count, lt_mailbox_tag(mailbox, letter), NULL) !=
        GRPC_CALL_OK) {
        grpc_call_cancel_with_status(call->handle, GRPC_STATUS_INTERNAL, "gRPC refused a batch",
                                     NULL);
        lt_mailbox_post(mailbox, letter, false);
    }
}

static void advance(lt_rpc *call) {
    if (call->state && call->method->advance)
        call->method->advance(call);
}

// ---- Sending and ending

// Fills in the operations that send `message`, if there is one, and the headers, if they are due.
static size_t message_ops(lt_rpc *call, grpc_byte_buffer *message, grpc_op *ops) {
    size_t count = 0;
    if (!call->greeted)
        ops[count++] = (grpc_op){
            .op = GRPC_OP_SEND_INITIAL_METADATA,
            .data.send_initial_metadata = {.count = !GRPC_SLICE_IS_EMPTY(call->header.key),
                                           .metadata = &call->header}};
    if (message) {
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {message}};
        int64_t bytes = (int64_t)grpc_byte_buffer_length(message);
        call->sent_bytes += bytes;
        call->server->metrics.sent_bytes += bytes;
    }
    call->greeted = call->sending = true;
    call->sending_since = lt_now();
    return count;
}

static void send_status(lt_rpc *call) {
    if (call->sending || call->status_sent || call->cut_off)
        return;
    call->status_sent = true;
    grpc_op ops[3];
    size_t count = message_ops(call, call->last_outgoing, ops);
    grpc_slice details = grpc_slice_from_copied_string(call->outcome.message);
    call->pushback = (grpc_metadata){grpc_slice_from_static_string("grpc-retry-pushback-ms"),
                                     grpc_slice_from_static_string(RETRY_MILLISECONDS)};
    ops[count++] = (grpc_op){
        .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {
            .trailing_metadata_count = call->busy || !GRPC_SLICE_IS_EMPTY(call->trailer.key),
            .trailing_metadata = call->busy ? &call->pushback : &call->trailer,
            .status = (grpc_status_code)call->outcome.code,
            .status_details = &details,
        }};
    start_batch(call, ops, count, &call->on_finished);
    grpc_slice_unref(details);
}

// The method learns of the outcome through a letter, so that it is never re-entered.
static void settle(lt_rpc *call, lt_code code, const char *message) {
    lt_error_set(&call->outcome, code, "%s", message);
    if (call->ended)
        return;
    call->ended = true;
    lt_rpc_hold(call);
    lt_mailbox_post(&call->server->mailbox, &call->on_ended, true);
}

static void on_ended(void *user, bool ok) {
    (void)ok;
    lt_rpc *call = user;
    call->holds -= lt_workers_withdraw(&call->server->workers, &call->task);
    advance(call);
    lt_rpc_drop(call);
}

void lt_rpc_end(lt_rpc *call, lt_code code, const char *format, ...) {
    if (call->ended)
        return;
    char message[LT_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    settle(call, code, message);
    send_status(call);
}

void lt_rpc_cut_off(lt_rpc *call, lt_code code, const char *format, ...) {
    if (call->cut_off || (call->ended && !call->sending))
        return;
    char message[LT_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    call->cut_off = true;
    settle(call, code, message);
    grpc_call_cancel_with_status(call->handle, (grpc_status_code)code, call->outcome.message, NULL);
}

// Whether the message can go out.
static bool take_message(lt_rpc *call, grpc_byte_buffer *message) {
    if (!message)
        lt_rpc_end(call, LT_RESOURCE_EXHAUSTED, "out of memory");
    if (call->ended)
        grpc_byte_buffer_destroy(message);
    return !call->ended;
}

void lt_rpc_send(lt_rpc *call, grpc_byte_buffer *message) {
    if (!take_message(call, message))
        return;
    grpc_op ops[2];
    call->outgoing = message;
    start_batch(call, ops, message_ops(call, message, ops), &call->on_sent);
}

static void set_metadata(grpc_metadata *entry, const char *name, const char *text) {
    if (text)
        *entry = (grpc_metadata){grpc_slice_from_static_string(name),
                                 grpc_slice_from_copied_string(text)};
}

void lt_rpc_set_header(lt_rpc *call, const char *name, const char *text) {
    if (!call->ended && !call->greeted)
        set_metadata(&call->header, name, text);
}

void lt_rpc_set_trailer(lt_rpc *call, const char *name, const char *text) {
    if (!call->ended)
        set_metadata(&call->trailer, name, text);
}

void lt_rpc_finish(lt_rpc *call, grpc_byte_buffer *last_message) {
    if (!take_message(call, last_message))
        return;
    call->last_outgoing = last_message;
    lt_rpc_end(call, LT_OK, "%s", "");
}

// The client has cancelled or gone, its deadline has passed, or gRPC has refused its message.
static void note_lost(lt_rpc *call) {
    if (call->cut_off || (call->ended && call->outcome.code != LT_OK))
        return;
    call->cut_off = true;
    // The client's own timer may cancel a moment before ours.
    gpr_timespec deadline = call->details.deadline;
    gpr_timespec soon =
        gpr_time_add(gpr_now(deadline.clock_type), gpr_time_from_millis(100, GPR_TIMESPAN));
    if (gpr_time_cmp(soon, deadline) >= 0)
        settle(call, LT_DEADLINE_EXCEEDED, "the client's deadline passed");
    else
        settle(call, LT_CANCELLED, "the client cancelled or went away");
}

static void on_sent(void *user, bool ok) {
    lt_rpc *call = user;
    grpc_byte_buffer_destroy(call->outgoing);
    call->outgoing = NULL;
    call->sending = false;
    if (!ok)
        note_lost(call);
    if (call->ended)
        send_status(call);
    else
        advance(call);
    lt_rpc_drop(call);
}

static void on_finished(void *user, bool ok) {
    lt_rpc *call = user;
    call->sending = false;
    if (!ok)
        note_lost(call);
    lt_rpc_drop(call);
}

static void on_closed(void *user, bool ok) {
    lt_rpc *call = user;
    if (!ok || call->cancelled || !call->ended)
        note_lost(call);
    lt_rpc_drop(call);
}

// ---- Work and memory

static void do_work(void *user) {
    lt_rpc *call = user;
    call->work_error.code = call->work(call, &call->work_error);
}

static void after_work(void *user) {
    lt_rpc *call = user;
    if (call->work_error.code != LT_OK)
        lt_rpc_end(call, call->work_error.code, "%s", call->work_error.message);
    if (!call->ended)
        call->then(call);
    lt_rpc_drop(call);
}

void lt_rpc_work(lt_rpc *call, int64_t weight, lt_code (*work)(lt_rpc *call, lt_error *err),
                 void (*then)(lt_rpc *call)) {
    if (call->ended)
        return;
    call->work = work;
    call->then = then;
    call->task = (lt_worker_task){
        .work = do_work, .done = after_work, .user = call, .owner = call->ticket.share};
    lt_rpc_hold(call);
    lt_workers_run(&call->server->workers, &call->task, weight);
}

bool lt_rpc_reserve(lt_rpc *call, int64_t bytes) {
    lt_admission *admission = &call->server->admission;
    int64_t before = call->ticket.bytes;
    lt_error err;
    lt_admission_charge(admission, &call->ticket, bytes);
    if (bytes <= before || lt_admission_check(admission, &call->ticket, &err) == LT_OK)
        return true;
    call->busy = !lt_admission_never_fits(admission, &call->ticket);
    lt_admission_charge(admission, &call->ticket, before);
    lt_rpc_end(call, err.code, "%s", err.message);
    return false;
}

// ---- Receiving

static lt_code decode(lt_rpc *call, lt_error *err) {
    size_t bytes = grpc_byte_buffer_length(call->incoming);
    const int64_t growth = call->max_unpack_memory;
    call->arena.limit = call->arena.used + bytes + (size_t)growth;
    lt_code code = lt_wire_unpack(call->incoming, call->method->request_type, LT_WIRE_STRICT,
                                  &call->arena, &call->request, err);
    if (code == LT_RESOURCE_EXHAUSTED && call->arena.over_limit)
        lt_error_context(err, "max_unpack_memory is %" PRId64, growth);
    call->arena.limit = 0;
    grpc_byte_buffer_destroy(call->incoming);
    call->incoming = NULL;
    return code;
}

static void after_decode(lt_rpc *call) {
    if (!call->method->admitted || lt_rpc_reserve(call, (int64_t)call->arena.used))
        call->method->on_request(call);
}

static void start_decoding(void *user) {
    lt_rpc *call = user;
    call->queue_seconds += lt_now() - call->queued_at;
    call->max_unpack_memory = call->server->options->max_unpack_memory;
    lt_rpc_work(call, (int64_t)grpc_byte_buffer_length(call->incoming), decode, after_decode);
}

static void take_request(lt_rpc *call) {
    int64_t bytes = (int64_t)grpc_byte_buffer_length(call->incoming);
    call->received_bytes += bytes;
    call->server->metrics.received_bytes += bytes;
    call->queued_at = lt_now();
    if (!call->method->admitted && bytes > SMALL_REQUEST_BYTES) {
        lt_rpc_end(call, LT_RESOURCE_EXHAUSTED, "a message to %s takes at most %d bytes",
                   call->method->name, SMALL_REQUEST_BYTES);
        return;
    }
    if (call->method->admitted && bytes > call->server->options->max_request_bytes) {
        lt_rpc_end(call, LT_RESOURCE_EXHAUSTED,
                   "the message has %" PRId64 " bytes, and max_request_bytes is %" PRId64
                   "; send fewer runs at once and large operands in chunks, or raise the server's "
                   "--max-request-bytes",
                   bytes, call->server->options->max_request_bytes);
        return;
    }
    if (call->method->admitted &&
        !lt_rpc_reserve(call, call->ticket.bytes + COPIES_WHILE_DECODING * bytes))
        return;
    if (call->method->admitted && !call->ticket.active)
        lt_admission_wait(&call->server->admission, &call->ticket, start_decoding, call);
    else
        start_decoding(call);
}

static void on_received(void *user, bool ok) {
    lt_rpc *call = user;
    call->receiving = false;
    lt_admission_uploaded(&call->server->admission, &call->ticket);
    if (!ok)
        note_lost(call);
    else if (call->incoming && !call->ended)
        take_request(call);
    else if (!call->ended && call->method->on_last)
        call->method->on_last(call);
    else
        lt_rpc_end(call, LT_INVALID_ARGUMENT, "the call has no request; send one");
    lt_rpc_drop(call);
}

void lt_rpc_receive(lt_rpc *call) {
    if (call->ended || call->receiving)
        return;
    call->receiving = true;
    call->receiving_since = lt_now();
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&call->incoming}};
    start_batch(call, &op, 1, &call->on_received);
}

static bool holds_up_others(const lt_rpc *call) {
    return call->state && call->method->holds_up_others && call->method->holds_up_others(call);
}

void lt_rpc_check_patience(lt_rpc *call, double now) {
    const lt_options *options = call->server->options;
    double unread = call->sending ? now - call->sending_since : 0;
    if (call->receiving && now - call->receiving_since > UPLOAD_TURN_SECONDS)
        lt_admission_uploaded(&call->server->admission, &call->ticket);
    if (unread > (double)options->max_stall_seconds)
        lt_rpc_cut_off(call, LT_RESOURCE_EXHAUSTED,
                       "the client left results unread for longer than max_stall_seconds, which "
                       "is %" PRId64 "; read them as they come",
                       options->max_stall_seconds);
    else if (unread > BLOCKING_SECONDS && !call->ended && holds_up_others(call))
        lt_rpc_cut_off(call, LT_RESOURCE_EXHAUSTED,
                       "the client left results unread while other callers waited for the "
                       "request's part of cache_bytes or max_total_held_memory; read them as they "
                       "come, or send smaller requests");
    else if (unread > 1 && !call->ended &&
             lt_admission_is_to_blame(&call->server->admission, &call->ticket)) {
        lt_rpc_cut_off(call, LT_RESOURCE_EXHAUSTED,
                       "the client left results unread while the server was short of "
                       "max_admitted_memory, which is %" PRId64 "; read them as they come",
                       options->engine.max_admitted_memory);
        lt_admission_charge(&call->server->admission, &call->ticket, 0); // which may spare others
    } else if (call->receiving && now - call->receiving_since > (double)options->max_upload_seconds)
        lt_rpc_cut_off(call, LT_RESOURCE_EXHAUSTED,
                       "no whole message came within max_upload_seconds, which is %" PRId64
                       "; send smaller requests",
                       options->max_upload_seconds);
}

// ---- Arriving

static void start_upload(void *user) {
    lt_rpc *call = user;
    call->queue_seconds = lt_now() - call->arrived_at;
    lt_rpc_receive(call);
}

static void begin(lt_rpc *call) {
    lt_server *server = call->server;
    LIST_INSERT_HEAD(&server->calls, call, link);
    call->arrived_at = lt_now();
    call->peer = grpc_call_get_peer(call->handle);
    call->method = lt_find_method(call->details.method);
    if (call->method) {
        server->model_calls += call->method->needs_model;
        server->idle_streams += call->method->idle_stream;
    }
    grpc_op op = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                  .data.recv_close_on_server = {&call->cancelled}};
    start_batch(call, &op, 1, &call->on_closed);
    lt_error err;
    lt_code code = lt_gate_check(call, &err);
    call->busy = code == LT_RESOURCE_EXHAUSTED;
    if (code != LT_OK)
        lt_rpc_end(call, code, "%s", err.message);
    else if (!(call->state = calloc(1, call->method->state_bytes + 1)))
        lt_rpc_end(call, LT_RESOURCE_EXHAUSTED, "out of memory");
    else if (call->method->admitted)
        lt_admission_await_upload(&server->admission, &call->ticket, start_upload, call);
    else
        lt_rpc_receive(call);
}

static void on_accepted(void *user, bool ok) {
    lt_rpc *call = user;
    lt_server *server = call->server;
    server->accepting--;
    if (!ok) {
        free_call(call);
        return;
    }
    lt_server_accept(server);
    begin(call);
}

bool lt_rpc_accept(lt_server *server) {
    lt_rpc *call = calloc(1, sizeof *call);
    if (!call)
        return false;
    call->server = server;
    call->on_accepted = (lt_letter){on_accepted, call};
    call->on_closed = (lt_letter){on_closed, call};
    call->on_received = (lt_letter){on_received, call};
    call->on_sent = (lt_letter){on_sent, call};
    call->on_ended = (lt_letter){on_ended, call};
    call->on_finished = (lt_letter){on_finished, call};
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->metadata);
    grpc_completion_queue *queue = server->mailbox.queue;
    if (grpc_server_request_call(
            server->handle, &call->handle, &call->details, &call->metadata, queue, queue,
            lt_mailbox_tag(&server->mailbox, &call->on_accepted)) != GRPC_CALL_OK) {
        free(call);
        return false;
    }
    server->accepting++;
    server->allocated_calls++;
    return true;
}
