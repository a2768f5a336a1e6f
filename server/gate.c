#include "server/gate.h"

#include "base/util.h"
#include "server/server.h"

#include <grpc/grpc_security.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

static lt_code name_caller(lt_rpc *call, const char *kind, const char *name, size_t bytes,
                           lt_error *err) {
    size_t size = strlen(kind) + bytes + 2;
    call->caller = malloc(size);
    if (!call->caller)
        return lt_fail_memory(err);
    snprintf(call->caller, size, "%s:%.*s", kind, (int)bytes, name);
    return LT_OK;
}

static lt_code identify_by_token(lt_rpc *call, lt_error *err) {
    for (size_t i = 0; i < call->metadata.count; i++) {
        const grpc_metadata *header = &call->metadata.metadata[i];
        if (grpc_slice_str_cmp(header->key, "authorization") != 0)
            continue;
        const char *name = lt_bearer_tokens_find(&call->server->tokens,
                                                 (const char *)GRPC_SLICE_START_PTR(header->value),
                                                 GRPC_SLICE_LENGTH(header->value));
        if (!name)
            return lt_fail(
                err, LT_UNAUTHENTICATED,
                "the bearer token is not one of this server's; ask its operator for one");
        return name_caller(call, "token", name, strlen(name), err);
    }
    return lt_fail(err, LT_UNAUTHENTICATED,
                   "this server needs a token; send it as \"authorization: Bearer TOKEN\"");
}

// The handshake has verified the certificate. One with an empty subject has an alternative name.
static lt_code identify_by_certificate(lt_rpc *call, lt_error *err) {
    static const char *const properties[] = {GRPC_X509_SUBJECT_PROPERTY_NAME,
                                             GRPC_X509_SAN_PROPERTY_NAME};
    grpc_auth_context *context = grpc_call_auth_context(call->handle);
    lt_code code = lt_fail(err, LT_UNAUTHENTICATED,
                           "the client certificate names nobody; issue one with a subject");
    for (int i = 0; context && code == LT_UNAUTHENTICATED && i < LT_COUNT(properties); i++) {
        grpc_auth_property_iterator all =
            grpc_auth_context_find_properties_by_name(context, properties[i]);
        const grpc_auth_property *name = grpc_auth_property_iterator_next(&all);
        if (name && name->value_length)
            code = name_caller(call, "cert", name->value, name->value_length, err);
    }
    grpc_auth_context_release(context);
    return code;
}

static lt_code identify_by_account(lt_rpc *call, uid_t user, lt_error *err) {
    char number[16];
    return name_caller(call, "user", number, (size_t)snprintf(number, sizeof number, "%u", user),
                       err);
}

// A peer is "ipv4:HOST:PORT", "ipv6:HOST:PORT" or "unix:".
static lt_code identify_by_host(lt_rpc *call, lt_error *err) {
    const char *first = strchr(call->peer, ':'), *last = strrchr(call->peer, ':');
    if (strncmp(call->peer, "ipv", 3) != 0 || first == last)
        return name_caller(call, "host", "local", strlen("local"), err);
    return name_caller(call, "host", first + 1, (size_t)(last - first - 1), err);
}

// A proxy appends its name after any that the client sent, so only the last name counts. Its length
// is 0 if there is none.
static const char *find_proxied_name(const lt_rpc *call, const char *header, size_t *bytes) {
    const char *begin = NULL, *end = NULL;
    for (size_t i = 0; header && i < call->metadata.count; i++) {
        const grpc_metadata *entry = &call->metadata.metadata[i];
        if (GRPC_SLICE_LENGTH(entry->key) != strlen(header) ||
            strncasecmp((const char *)GRPC_SLICE_START_PTR(entry->key), header, strlen(header)) !=
                0)
            continue;
        begin = (const char *)GRPC_SLICE_START_PTR(entry->value);
        end = begin + GRPC_SLICE_LENGTH(entry->value);
    }
    for (const char *at = begin; at != end; at++)
        if (*at == ',' || (*at == ' ' && at == begin))
            begin = at + 1;
    *bytes = begin ? (size_t)(end - begin) : 0;
    return begin;
}

#define HOW_TO_SERVE_OTHERS                                                            \
    "it serves only its own account and root unless it is started with --token-file, " \
    "--tls-client-ca or --allow-unauthenticated"

// `user` is NULL where the kernel will not say.
static lt_code check_account(const uid_t *user, lt_error *err) {
    if (!user)
        return lt_fail(err, LT_UNAUTHENTICATED,
                       "the server cannot tell which account is calling, and " HOW_TO_SERVE_OTHERS
                       "; with --listen unix:PATH it need not ask");
    if (*user != 0 && *user != geteuid())
        return lt_fail(err, LT_UNAUTHENTICATED,
                       "the server is another account's, and " HOW_TO_SERVE_OTHERS);
    return LT_OK;
}

static lt_code identify(lt_rpc *call, lt_error *err) {
    lt_server *server = call->server;
    const lt_options *options = server->options;
    const bool probe = call->method && call->method->probe;
    if (options->token_file && !probe)
        return identify_by_token(call, err);
    uid_t user = 0;
    const bool known = !probe && lt_accounts_find(&server->accounts, call->peer, &user);
    lt_code code;
    size_t bytes;
    const char *proxied = find_proxied_name(call, options->caller_header, &bytes);
    if (bytes > 0)
        code = name_caller(call, "proxied", proxied, bytes, err);
    else if (options->tls_client_ca)
        code = identify_by_certificate(call, err);
    else
        code = known ? identify_by_account(call, user, err) : identify_by_host(call, err);
    if (code != LT_OK || probe || server->unix_path || !lt_options_are_private(options))
        return code;
    return check_account(known ? &user : NULL, err);
}

lt_code lt_gate_check(lt_rpc *call, lt_error *err) {
    lt_server *server = call->server;
    const lt_method *method = call->method;
    LT_TRY(identify(call, err));
    if (!method)
        return lt_fail(err, LT_UNIMPLEMENTED,
                       "there is no method %.*s; the service is layertap.v1.TraceService",
                       (int)lt_min((int64_t)GRPC_SLICE_LENGTH(call->details.method), 200),
                       (const char *)GRPC_SLICE_START_PTR(call->details.method));
    if (method->needs_model && server->phase == LT_LOADING)
        return lt_fail(err, LT_UNAVAILABLE, "the model is still loading; try again shortly");
    if (server->phase >= (method->needs_model ? LT_DRAINING : LT_CLOSING))
        return lt_fail(err, LT_UNAVAILABLE, "the server is shutting down; try another");
    if (method->idle_stream && server->idle_streams > server->options->max_idle_streams)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "the server is busy: max_idle_streams is %" PRId64 "; try again shortly",
                       server->options->max_idle_streams);
    if (method->admitted)
        return lt_admission_enter(&server->admission, &call->ticket, call->caller, err);
    return LT_OK;
}
