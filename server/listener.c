#include "server/listener.h"

#include "base/util.h"
#include "server/tls.h"

#include <limits.h>
#include <sys/stat.h>

enum { LEAST_PING_MILLISECONDS = 5000, QUOTA_MARGIN = 32 << 20 };

static grpc_arg number_argument(const char *key, int64_t value) {
    return (grpc_arg){GRPC_ARG_INTEGER, (char *)key, {.integer = (int)value}};
}

// At its quota gRPC cancels any call that it likes, so that lies beyond what one caller can bring
// about with messages that could be admitted, which are a quarter of the whole at most.
void lt_listener_make_room(lt_server *server) {
    const lt_options *options = server->options;
    const int64_t admitted = options->engine.max_admitted_memory;
    const int64_t arriving =
        options->max_caller_uploads * lt_min(options->max_request_bytes, admitted / 4);
    grpc_resource_quota_resize(server->quota, (size_t)(admitted + arriving + QUOTA_MARGIN));
}

static grpc_server *create_server(const lt_options *options, grpc_resource_quota *quota) {
    // gRPC buffers a whole message, and decompresses it, before anybody looks at its length. The
    // quota bounds the buffering, and decompression is turned off.
    grpc_arg arguments[] = {
        {GRPC_ARG_POINTER,
         GRPC_ARG_RESOURCE_QUOTA,
         {.pointer = {quota, grpc_resource_quota_arg_vtable()}}},
        number_argument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET,
                        1 << GRPC_COMPRESS_NONE),
        // gRPC's own check of the length would come no sooner than ours, and would name no flag.
        number_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1),
        number_argument(GRPC_ARG_ALLOW_REUSEPORT, 0),
        number_argument(GRPC_ARG_ENABLE_CHANNELZ, 0),
        // A client looks a name up again only when it loses a connection.
        number_argument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                        options->reconnect_seconds ? options->reconnect_seconds * 1000 : INT_MAX),
        number_argument(GRPC_ARG_KEEPALIVE_TIME_MS, options->keepalive_seconds * 1000),
        number_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, options->keepalive_seconds * 1000),
        // Later versions of gRPC take the keepalive's timeout from this argument.
        number_argument("grpc.http2.ping_timeout_ms", options->keepalive_seconds * 1000),
        number_argument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        number_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        number_argument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                        LEAST_PING_MILLISECONDS),
    };
    return grpc_server_create(&(grpc_channel_args){LT_COUNT(arguments), arguments}, NULL);
}

static lt_exit open_address(const char *flag, const char *text, lt_address *address,
                            lt_error *err) {
    lt_code code = lt_address_open(text, address, err);
    if (code != LT_INVALID_ARGUMENT)
        return code == LT_OK ? LT_EXIT_OK : LT_EXIT_LISTEN;
    lt_error_context(err, "%s", flag);
    return LT_EXIT_USAGE;
}

static lt_exit listen_for_metrics(lt_server *server, lt_error *err) {
    const lt_options *options = server->options;
    lt_address address;
    lt_exit status = open_address("--metrics-listen", options->metrics_listen, &address, err);
    if (status != LT_EXIT_OK)
        return status;
    if (address.unix_path) {
        lt_error_set(err, LT_INVALID_ARGUMENT, "--metrics-listen takes HOST:PORT, not a socket");
        return LT_EXIT_USAGE;
    }
    if (!address.local && !options->public_metrics) {
        lt_error_set(err, LT_INVALID_ARGUMENT,
                     "anybody who can reach %s could read the metrics; give --public-metrics, or "
                     "a loopback address",
                     address.text);
        return LT_EXIT_USAGE;
    }
    return lt_exporter_open(&server->exporter, server, &address, err) ? LT_EXIT_LISTEN : LT_EXIT_OK;
}

static lt_exit add_port(lt_server *server, const lt_address *address,
                        grpc_server_credentials *credentials, lt_error *err) {
    char escaped[3 * sizeof server->address], *out = escaped; // gRPC reads it as a URI
    for (const char *at = address->text; *at; at++)
        out += snprintf(out, 4, *at == '%' ? "%%25" : "%c", *at);
    server->quota = grpc_resource_quota_create("layertap");
    grpc_resource_quota_resize(server->quota, QUOTA_MARGIN);
    server->handle = create_server(server->options, server->quota);
    grpc_server_register_completion_queue(server->handle, server->mailbox.queue, NULL);
    // gRPC does not say who is at a Unix socket, so its file's mode keeps other accounts out. No
    // other thread makes a file yet.
    const mode_t usual = umask(0);
    umask(lt_options_are_private(server->options) ? usual | S_IRWXG | S_IRWXO : usual);
    int port = grpc_server_add_http2_port(server->handle, escaped, credentials);
    umask(usual);
    if (port == 0) {
        lt_error_set(err, LT_UNAVAILABLE,
                     "gRPC cannot listen on %s%s; set GRPC_VERBOSITY=ERROR to see why",
                     address->text, server->options->tls_cert ? " with these certificates" : "");
        return LT_EXIT_LISTEN;
    }
    if (address->unix_path)
        snprintf(server->address, sizeof server->address, "%s", address->text);
    else
        snprintf(server->address, sizeof server->address, "%s:%d", address->host, port);
    lt_accounts_open(&server->accounts, address, port);
    grpc_server_start(server->handle);
    return LT_EXIT_OK;
}

lt_exit lt_listen(lt_server *server, lt_error *err) {
    const lt_options *options = server->options;
    lt_address address;
    lt_exit status = open_address("--listen", options->listen, &address, err);
    if (status != LT_EXIT_OK)
        return status;
    server->local = address.local;
    if (!address.local && lt_options_are_private(options)) {
        lt_error_set(err, LT_INVALID_ARGUMENT,
                     "anybody who can reach %s could use the server; give --token-file or "
                     "--tls-client-ca, or --allow-unauthenticated",
                     address.text);
        return LT_EXIT_USAGE;
    }
    if (options->token_file && lt_bearer_tokens_read(options->token_file, &server->tokens, err)) {
        lt_error_context(err, "--token-file");
        return LT_EXIT_CREDENTIALS;
    }
    if (options->metrics_listen && (status = listen_for_metrics(server, err)) != LT_EXIT_OK)
        return status;
    grpc_server_credentials *credentials;
    if (lt_tls_credentials(options, &credentials, err) != LT_OK)
        return LT_EXIT_CREDENTIALS;
    status = add_port(server, &address, credentials, err);
    grpc_server_credentials_release(credentials);
    if (status == LT_EXIT_OK)
        server->unix_path = address.unix_path;
    return status;
}
