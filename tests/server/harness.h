// A server under test, and a bare client that can misbehave: it reads only when told to, and sends
// any bytes. A failure here fails the test.
#ifndef LT_TESTS_SERVER_HARNESS_H
#define LT_TESTS_SERVER_HARNESS_H

#include "base/util.h"
#include "rigged/faults.h"
#include "support/server_process.h"
#include "wire/credentials.h"
#include "wire/wire.h"

#include <criterion/criterion.h>
#include <grpc/grpc.h>
#include <jansson.h>
#include <poll.h>

#define MODEL LT_SOURCE_DIR "/tests/fixtures/llama"
enum { VOCAB = 331, HIDDEN = 32, BLOCKS = 4 };

#define SERVER_SUITE(name) TestSuite(name, .init = set_up, .fini = tear_down)
#define EVENTUALLY(condition)                                         \
    for (double give_up = lt_now() + 30; !(condition); poll(0, 0, 5)) \
    cr_assert_lt(lt_now(), give_up, "never came true: %s", #condition)
#define ASSERT_MENTIONS(text, part) cr_assert(strstr(text, part), "no \"%s\" in: %s", part, text)

extern lt_test_server server;
extern int metrics_port;
// Where each thread's messages and results are kept. The first thread's is freed after the test.
extern _Thread_local lt_arena arena;
// Each thread's connection and token.
extern _Thread_local grpc_channel *channel;
extern _Thread_local const char *bearer;
extern _Thread_local const char *forwarded_for; // sent as x-forwarded-for

void set_up(void);
void tear_down(void);

void *keep(size_t count, size_t item_bytes);
#define KEEP(type, count) ((type *)keep(count, sizeof(type)))

// A path in a folder that goes with the test, and a file there.
const char *scratch(const char *name);
const char *write_file(const char *name, const void *data, size_t bytes);
const char *write_text(const char *name, const char *text);
// A folder with links to the model's files, but for the one named.
const char *model_without(const char *name);

// These start a server with metrics, and connect this thread to it.
void serve(const char *const *flags);
void serve_model(const char *model, const char *const *flags);
lt_rig *make_rig(void);
void serve_rigged(const char *const *flags);
// This build's, unless the variable LAYERTAP_TEST_RIGGED_SERVER names another.
const char *rigged_server(void);
// Takes `credentials`, or NULL for none.
void connect_to(const char *address, grpc_channel_credentials *credentials);
void disconnect(void);
// Stops it, and checks that it exits with 0.
void stop(void);
// Checks that a server fails to start, with this status and one line that mentions `cause`.
void assert_no_start(const char *model, const char *const *flags, int status, const char *cause);

// The exit status of --health-check.
int health_check(const char *address, const char *const *flags);

// A loopback port that is bound but takes no connection until the socket is closed.
int reserve_port(char address[32]);

// A socket to a loopback port.
int connect_to_port(int port);
// One that greets the server, and then answers nothing.
int connect_and_freeze(void);

// The whole reply of the metrics port, and one number in that, or -1.
const char *http_get(const char *path);
double metric(const char *name);
// A field of the server's /proc status, in bytes: "VmSize:", say.
int64_t process_bytes(const char *field);
// Waits until no request, job or cache page is left.
void assert_idle(void);
// The lines of the log with this event, which the caller releases.
json_t *logged(const char *event);

typedef struct {
    lt_code code;
    char message[1024];
    bool may_retry;
    const char *missing; // the trailer that lists operands; empty if there is none
} outcome;

#define ASSERT_OK(ending) assert_outcome(ending, LT_OK, "", __FILE__, __LINE__)
#define ASSERT_FAILS(ending, code, cause) assert_outcome(ending, code, cause, __FILE__, __LINE__)
void assert_outcome(outcome ending, lt_code code, const char *cause, const char *file, int line);

typedef struct {
    grpc_completion_queue *queue;
    grpc_call *call;
    grpc_metadata_array headers;
    bool greeted;
} stream;

stream open_stream(const char *method, double seconds);
// Takes `message`. With `last`, says that there will be no more.
void send_buffer(stream *to, grpc_byte_buffer *message, bool last);
void send_message(stream *to, const ProtobufCMessage *message, bool last);
// Waits for the headers, before any message is read. Empty if there is none of that name.
const char *read_header(stream *from, const char *name);
// NULL at the end. `bytes` may be NULL.
void *read_message(stream *from, const ProtobufCMessageDescriptor *type, size_t *bytes);
// Reads what is left, and frees the stream.
outcome close_stream(stream *from);
void abandon(stream *from);

// One request and one response. `type` and `response` may be NULL.
outcome call_once(const char *method, const ProtobufCMessage *request,
                  const ProtobufCMessageDescriptor *type, void *response);
outcome call_with_bytes(const char *method, const void *data, size_t bytes);

Layertap__V1__DescribeResponse *describe(void);
// The serving status, or minus the code of a failure.
int health(const char *service);
// A stream of those statuses, and its next, or -1 at its end.
stream watch(const char *service);
int next_status(stream *watcher);
enum { SERVING = 1, NOT_SERVING = 2, SERVICE_UNKNOWN = 3 };

#endif
