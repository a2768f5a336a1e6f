#include "cli/session.h"

#include "cli/formats/text.h"
#include "cli/private_server.h"
#include "wire/model_name.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static layertap_client *_Atomic interruptible;
static atomic_int interruption;
static int server_exit;

int lt_session_interruption(void) {
    return atomic_load(&interruption);
}

int lt_session_server_exit(void) {
    return server_exit;
}

lt_code lt_called(layertap_code code, lt_error *err) {
    if (code == LAYERTAP_UNAUTHENTICATED)
        return lt_fail(err, LT_UNAUTHENTICATED, "%s (--token-file or LAYERTAP_TOKEN gives a token)",
                       layertap_error_message());
    if (code != LAYERTAP_OK)
        lt_error_set(err, (lt_code)code, "%s", layertap_error_message());
    return (lt_code)code;
}

#define RELEASER(function)                           \
    static void release_##function(void *resource) { \
        layertap_##function(resource);               \
    }
RELEASER(options_free)
RELEASER(description_free)
RELEASER(tokens_free)
RELEASER(request_free)
RELEASER(result_free)

static void release_client(void *client) {
    atomic_store(&interruptible, NULL);
    layertap_close(client);
}

static void on_signal(int number) {
    atomic_store(&interruption, number);
    layertap_cancel(atomic_load(&interruptible));
}

// A second signal finds no handler, and ends us at once.
static void catch_signal(int number) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND}, before;
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(number, &action, NULL);
}

static const char *from_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static lt_code set_security(const lt_args *args, layertap_options *options, lt_error *err) {
    if (lt_given(args, LT_FLAG_TLS) || lt_given(args, LT_FLAG_TLS_CA) ||
        lt_given(args, LT_FLAG_TLS_NAME))
        layertap_options_set_tls(options, lt_flag_text(args, LT_FLAG_TLS_CA, NULL));
    if (lt_given(args, LT_FLAG_TLS_CERT) || lt_given(args, LT_FLAG_TLS_KEY))
        layertap_options_set_identity(options, lt_flag_text(args, LT_FLAG_TLS_CERT, NULL),
                                      lt_flag_text(args, LT_FLAG_TLS_KEY, NULL));
    layertap_options_set_server_name(options, lt_flag_text(args, LT_FLAG_TLS_NAME, NULL));

    const char *token = from_environment("LAYERTAP_TOKEN");
    if (lt_given(args, LT_FLAG_TOKEN_FILE)) {
        const char *file = lt_flag_text(args, LT_FLAG_TOKEN_FILE, "");
        LT_TRY(lt_text_read_all(file, &token, err));
        if (!*lt_trimmed(token, strlen(token)))
            return lt_fail(err, LT_INVALID_ARGUMENT, "--token-file: %s has no token in it", file);
    }
    layertap_options_set_token(options, token ? lt_trimmed(token, strlen(token)) : NULL,
                               lt_given(args, LT_FLAG_PLAINTEXT));
    return LT_OK;
}

static const char *remote_addresses(const lt_args *args) {
    const lt_strings *given = &args->values[LT_FLAG_SERVER];
    if (given->count == 0)
        return lt_given(args, LT_FLAG_MODEL) ? NULL : from_environment("LAYERTAP_ADDRESS");
    const char *joined = given->items[0];
    for (int i = 1; i < given->count; i++)
        joined = LT_FORMAT("%s,%s", joined, given->items[i]);
    return joined;
}

// What --model or LAYERTAP_MODEL names for this command, or NULL.
static const char *wanted_model(const lt_args *args) {
    return lt_flag_text(args, LT_FLAG_MODEL,
                        lt_given(args, LT_FLAG_SERVER) ? NULL : from_environment("LAYERTAP_MODEL"));
}

static lt_code start_private(const lt_args *args, const char **address, lt_error *err) {
    const char *model = wanted_model(args);
    if (!model)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "say which model to use: --model FOLDER_OR_HUB_ID runs one here, and "
                       "--server HOST:PORT uses a server");
    LT_TRY(lt_refuse_flags(args, LT_WITH_ALL(TLS, PLAINTEXT),
                           "is for a remote server; add --server ADDRESS", err));
    return lt_private_server_start(model, args, address, &server_exit, err);
}

static lt_code connect_client(lt_session *session, lt_error *err) {
    LT_TRY(
        lt_called(layertap_connect(session->addresses, session->options, &session->client), err));
    lt_defer(release_client, session->client);
    atomic_store(&interruptible, session->client);
    if (lt_session_interruption())
        layertap_cancel(session->client);
    return LT_OK;
}

// One server's name is enough: the client then holds every replica to that one's fingerprint.
static lt_code insist_on_model(const lt_args *args, lt_session *session, lt_error *err) {
    const char *wanted = wanted_model(args);
    if (!wanted)
        return LT_OK;
    LT_TRY(lt_session_describe(session, err));
    if (lt_model_answers_to(session->model->model, session->model->revision, wanted))
        return LT_OK;
    return lt_fail(err, LT_FAILED_PRECONDITION,
                   "the server has %s, not %s; %s, or use another server", session->model->model,
                   wanted,
                   lt_given(args, LT_FLAG_MODEL) ? "drop --model"
                                                 : "unset LAYERTAP_MODEL or LAYERTAP_ADDRESS");
}

lt_code lt_session_open(const lt_args *args, lt_session *session, lt_error *err) {
    layertap_options *options = lt_must(layertap_options_new());
    lt_defer(release_options_free, options);
    layertap_options_set_timeout(options, lt_flag_number(args, LT_FLAG_TIMEOUT, 0));
    if (lt_given(args, LT_FLAG_RETRIES))
        layertap_options_set_retries(options, lt_flag_integer(args, LT_FLAG_RETRIES, 0));

    *session = (lt_session){.options = options, remote_addresses(args)};
    session->remote = session->addresses != NULL;
    if (session->remote) {
        LT_TRY(lt_refuse_flags(args, LT_WITH_ALL(DEVICE, THREADS),
                               "is for a private server, which --model alone starts", err));
        LT_TRY(set_security(args, options, err));
    } else {
        LT_TRY(start_private(args, &session->addresses, err));
    }

    setenv("GRPC_VERBOSITY", "NONE", false); // its logs would repeat our messages, less clearly
    catch_signal(SIGINT);
    catch_signal(SIGTERM);
    LT_TRY(connect_client(session, err));
    return session->remote ? insist_on_model(args, session, err) : LT_OK;
}

lt_code lt_session_persist(const lt_args *args, int retries, lt_session *session, lt_error *err) {
    if (!session->remote || lt_given(args, LT_FLAG_RETRIES))
        return LT_OK;
    LT_TRY(lt_session_describe(session, err));
    layertap_options_set_fingerprint(session->options, session->model->fingerprint);
    layertap_options_set_retries(session->options, retries);
    return connect_client(session, err);
}

lt_code lt_session_describe(lt_session *session, lt_error *err) {
    if (session->model)
        return LT_OK;
    layertap_description *description;
    LT_TRY(lt_called(layertap_describe(session->client, &description), err));
    lt_defer(release_description_free, description);
    session->model = description;
    return LT_OK;
}

lt_code lt_session_tokenize(const lt_session *session, const char *text, bool special_tokens,
                            layertap_place place, const layertap_tokens **tokens, lt_error *err) {
    layertap_tokens *made;
    LT_TRY(
        lt_called(layertap_tokenize_at(session->client, text, special_tokens, place, &made), err));
    lt_defer(release_tokens_free, made);
    *tokens = made;
    return LT_OK;
}

lt_code lt_session_name_tokens(const lt_session *session, const int32_t *ids, size_t count,
                               const char *const **names, lt_error *err) {
    layertap_tokens *tokens;
    layertap_code code = layertap_detokenize(session->client, ids, count, &tokens);
    // The same code says that there is no tokenizer, and that another model has answered.
    if (code != LAYERTAP_FAILED_PRECONDITION || strstr(layertap_error_message(), "fingerprint"))
        LT_TRY(lt_called(code, err));
    const char **list = LT_MAKE(const char *, count);
    for (size_t i = 0; i < count; i++) {
        bool has_piece = tokens && tokens->pieces && i < tokens->count && *tokens->pieces[i];
        list[i] = has_piece ? LT_FORMAT("%s", tokens->pieces[i]) : LT_FORMAT("#%d", ids[i]);
    }
    layertap_tokens_free(tokens);
    *names = list;
    return LT_OK;
}

layertap_request *lt_new_request(void) {
    layertap_request *request = lt_must(layertap_request_new());
    lt_defer(release_request_free, request);
    return request;
}

const layertap_result *lt_keep_result(layertap_result *result) {
    lt_defer(release_result_free, result);
    return result;
}

lt_code lt_session_trace(const lt_session *session, layertap_request *request,
                         const layertap_result **result, lt_error *err) {
    layertap_result *made;
    lt_code code = lt_called(layertap_trace(session->client, request, &made), err);
    *result = lt_keep_result(made);
    return code;
}
