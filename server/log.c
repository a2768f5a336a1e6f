#include "server/log.h"

#include "base/utf8.h"
#include "base/util.h"
#include "server/server.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

// This state is global, because the process has only one standard error.
static struct {
    char bytes[1 << 20];
    size_t begin, end;
    int64_t dropped, drops_told;
} unwritten;

// Making the descriptor non-blocking would do so for every process that shares it. A pipe that is
// ready takes PIPE_BUF bytes at once.
static void write_unwritten(double seconds) {
    for (double give_up = lt_now() + seconds; unwritten.begin < unwritten.end;) {
        int patience = seconds > 0 ? (int)lt_max(0, (int64_t)(1000 * (give_up - lt_now()))) : 0;
        if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, patience) != 1)
            return;
        const char *first = unwritten.bytes + unwritten.begin;
        size_t bytes = (size_t)lt_min((int64_t)(unwritten.end - unwritten.begin), PIPE_BUF);
        const char *last_break = memrchr(first, '\n', bytes);
        ssize_t written =
            write(STDERR_FILENO, first, last_break ? (size_t)(last_break + 1 - first) : bytes);
        if (written < 0 && (errno == EINTR || errno == EAGAIN))
            return;
        unwritten.begin = written > 0 ? unwritten.begin + (size_t)written : unwritten.end;
    }
    unwritten.begin = unwritten.end = 0;
}

static void write_line(const char *text) {
    size_t bytes = strlen(text);
    if (unwritten.begin > 0 && unwritten.end + bytes >= sizeof unwritten.bytes) {
        memmove(unwritten.bytes, unwritten.bytes + unwritten.begin,
                unwritten.end - unwritten.begin);
        unwritten.end -= unwritten.begin;
        unwritten.begin = 0;
    }
    if (unwritten.end + bytes < sizeof unwritten.bytes) {
        *stpcpy(unwritten.bytes + unwritten.end, text) = '\n';
        unwritten.end += bytes + 1;
    } else {
        unwritten.dropped++;
    }
    write_unwritten(0);
}

void lt_log_plain(const char *format, ...) {
    char text[2 * LT_MESSAGE_BYTES] = "layertap-server: ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + strlen(text), sizeof text - strlen(text), format, arguments);
    va_end(arguments);
    write_line(text);
}

void lt_log_flush(const lt_options *options, double seconds) {
    write_unwritten(seconds);
    int64_t untold = unwritten.dropped - unwritten.drops_told;
    if (untold == 0 || unwritten.end > 0)
        return;
    unwritten.drops_told += untold;
    lt_log(options, "warning",
           json_pack("{ss sI}", "message", "standard error was full, and lines were dropped",
                     "lines", (json_int_t)untold));
}

int64_t lt_log_lines_dropped(void) {
    return unwritten.dropped;
}

json_t *lt_log_text(const char *text, size_t limit) {
    size_t bytes = text ? strnlen(text, limit) : 0, valid = 0;
    uint32_t character;
    for (size_t step; valid < bytes; valid += step)
        if (!(step = lt_utf8_decode(text + valid, bytes - valid, &character)))
            break;
    return json_stringn(text ? text : "", valid);
}

static json_t *time_now(void) {
    struct timespec now;
    struct tm parts;
    char text[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    return json_sprintf("%s.%03ldZ", text, now.tv_nsec / 1000000);
}

void lt_log(const lt_options *options, const char *event, json_t *fields) {
    if (options->log_level == LT_LOG_OFF) {
        json_decref(fields);
        return;
    }
    json_t *line = json_pack("{so ss}", "time", time_now(), "event", event);
    json_object_update_new(line, fields);
    char *text = json_dumps(line, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(4));
    if (text)
        write_line(text);
    free(text);
    json_decref(line);
}

// A failure's message may quote its request, so the log has one of these in its place.
static const char *fixed_cause(lt_code code) {
    switch (code) {
    case LT_CANCELLED:
        return "the client cancelled or went away";
    case LT_DEADLINE_EXCEEDED:
        return "the client's deadline passed";
    case LT_INVALID_ARGUMENT:
        return "the request is wrong";
    case LT_NOT_FOUND:
        return "the server lacks an operand's data";
    case LT_RESOURCE_EXHAUSTED:
        return "the request met a limit, or memory ran out";
    case LT_FAILED_PRECONDITION:
        return "the request is for another model, or needs a tokenizer";
    case LT_OUT_OF_RANGE:
        return "a result is out of range";
    case LT_UNIMPLEMENTED:
        return "there is no such method or feature";
    case LT_UNAVAILABLE:
        return "the server is loading or shutting down";
    case LT_UNAUTHENTICATED:
        return "the caller has no token, certificate or account that is served";
    default:
        return "the server failed";
    }
}

// The limit that a message names first, as the table of flags spells it. NULL if it names none.
static const char *limit_named_in(const lt_options *options, const char *message) {
    const char *name, *first = NULL, *first_at = NULL;
    int64_t value;
    for (int i = 0; lt_options_limit(options, i, &name, &value); i++) {
        const char *at = strstr(message, name);
        if (at && (!first || at < first_at)) {
            first = name;
            first_at = at;
        }
    }
    return first;
}

static void add_failure(json_t *line, const lt_options *options, const lt_error *failure) {
    const char *limit =
        failure->code == LT_RESOURCE_EXHAUSTED ? limit_named_in(options, failure->message) : NULL;
    const bool quotes = options->log_level == LT_LOG_PROMPTS;
    json_object_set_new(
        line, "error",
        lt_log_text(quotes ? failure->message : fixed_cause(failure->code), LT_MESSAGE_BYTES));
    if (limit)
        json_object_set_new(line, "limit", json_string(limit));
}

void lt_log_call(const lt_rpc *call) {
    const lt_options *options = call->server->options;
    const lt_method *method = call->method;
    if (options->log_level == LT_LOG_OFF || (method && method->probe))
        return;
    json_t *line = json_pack(
        "{ss ss so so sf sf sI sI}", "method", method ? method->name : "unknown", "code",
        lt_code_name(call->outcome.code), "caller", lt_log_text(call->caller, LT_MESSAGE_BYTES),
        "peer", lt_log_text(call->peer, LT_MESSAGE_BYTES), "seconds", lt_now() - call->arrived_at,
        "queue_seconds", call->queue_seconds, "received_bytes", (json_int_t)call->received_bytes,
        "sent_bytes", (json_int_t)call->sent_bytes);
    if (call->outcome.code != LT_OK)
        add_failure(line, options, &call->outcome);
    if (line && method && method->report && call->state)
        method->report(call, line);
    lt_log(options, "request", line);
}
