// The server: one libuv loop that owns every call. gRPC's poller, libuv's workers and the engine
// are threads beside it, and reach it through its mailbox.
//
// It listens first and loads the model meanwhile, so that health checks have an answer throughout.
#ifndef LT_SERVER_SERVER_H
#define LT_SERVER_SERVER_H

#include "server/accounts.h"
#include "server/bearer_tokens.h"
#include "server/exporter.h"
#include "server/metrics.h"
#include "server/rpc.h"
#include "server/served.h"

typedef enum {
    LT_LOADING,
    LT_SERVING,
    LT_DRAINING, // finishing its requests, and taking no more
    LT_CLOSING,  // waiting for gRPC to let go
    LT_CLOSED,
} lt_phase;

struct lt_server {
    const lt_options *options; // as they were given, and once the model is loaded, as settled
    lt_phase phase;
    lt_served served; // the loader's until the phase is LT_SERVING
    lt_bearer_tokens tokens;
    lt_accounts accounts;

    uv_loop_t loop;
    lt_mailbox mailbox;
    lt_workers workers;
    lt_admission admission;
    lt_metrics metrics;
    lt_exporter exporter;

    grpc_server *handle;
    grpc_resource_quota *quota;
    char address[288];
    const char *unix_path;
    bool local;
    LIST_HEAD(, lt_rpc) calls;
    int64_t allocated_calls, accepting, model_calls, idle_streams;

    // The rest is server.c's own.
    uv_timer_t tick;
    uv_signal_t signals[2];
    uv_pipe_t input;
    lt_worker_task loading;
    lt_letter on_fatal, on_shut_down;
    double cut_off_at; // when the phase at hand stops waiting for clients
    int64_t turned_away_told;
    double turned_away_told_at;
    bool hurried, shut_down, lost_backend;
    uint64_t slow_paths_logged[LT_SLOW_PATH_COUNT];
    lt_exit status; // of loading
    lt_error failure, fatal;
};

// Serves until a signal, the end of standard input or a fault stops it, and gives the exit status.
// If it cannot start, or is stopped while loading, it ends the process itself. Needs grpc_init.
lt_exit lt_server_run(const lt_options *options);

// For rpc.c. Keeps some calls waiting to be accepted.
void lt_server_accept(lt_server *server);
// Goes on to the next phase of shutting down, if this one is over.
void lt_server_advance(lt_server *server);

#endif
