// Tokens, TLS, and what the log and the metrics say.
#include "traces.h"

#include "server/accounts.h"
#include "server/options.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

SERVER_SUITE(security);

#define SECRET "0123456789abcdef-secret"

typedef struct {
    X509 *certificate;
    EVP_PKEY *key;
    const char *certificate_pem, *key_pem, *certificate_file, *key_file;
} identity;

static const char *take_text(BIO *memory) {
    char *data;
    long bytes = BIO_get_mem_data(memory, &data);
    const char *text = lt_arena_copy(&arena, data, (size_t)bytes);
    BIO_free(memory);
    return text;
}

// Without an issuer, an authority.
static identity issue(const char *name, const identity *issuer) {
    identity made = {X509_new(), EVP_EC_gen("P-256")};
    X509 *certificate = made.certificate;
    X509_set_version(certificate, X509_VERSION_3);
    X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
    X509_set_pubkey(certificate, made.key);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_UTF8,
                               (const unsigned char *)name, -1, -1, 0);
    X509_set_issuer_name(certificate,
                         X509_get_subject_name(issuer ? issuer->certificate : certificate));
    X509_EXTENSION *extension =
        issuer ? X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "IP:127.0.0.1")
               : X509V3_EXT_conf_nid(NULL, NULL, NID_basic_constraints, "critical,CA:TRUE");
    X509_add_ext(certificate, extension, -1);
    X509_EXTENSION_free(extension);
    if (strcmp(name, "server-only") == 0) {
        extension = X509V3_EXT_conf_nid(NULL, NULL, NID_ext_key_usage, "serverAuth");
        X509_add_ext(certificate, extension, -1);
        X509_EXTENSION_free(extension);
    }
    cr_assert(X509_sign(certificate, issuer ? issuer->key : made.key, EVP_sha256()));
    BIO *certificate_text = BIO_new(BIO_s_mem()), *key_text = BIO_new(BIO_s_mem());
    PEM_write_bio_X509(certificate_text, certificate);
    PEM_write_bio_PrivateKey(key_text, made.key, NULL, NULL, 0, NULL, NULL);
    made.certificate_pem = take_text(certificate_text);
    made.key_pem = take_text(key_text);
    made.certificate_file =
        write_text(lt_arena_printf(&arena, "%s.crt", name), made.certificate_pem);
    made.key_file = write_text(lt_arena_printf(&arena, "%s.key", name), made.key_pem);
    return made;
}

static identity authority, host, alice, other_authority, stranger;

static void issue_all(void) {
    authority = issue("authority", NULL);
    other_authority = issue("other", NULL);
    host = issue("host", &authority);
    alice = issue("alice", &authority);
    stranger = issue("stranger", &other_authority);
}

static void connect_as(const identity *client) {
    grpc_ssl_pem_key_cert_pair pair = {client ? client->key_pem : NULL,
                                       client ? client->certificate_pem : NULL};
    connect_to(server.address, grpc_ssl_credentials_create(authority.certificate_pem,
                                                           client ? &pair : NULL, NULL, NULL));
}

// A field of the log's line for the `index`th request, once it is there.
static const char *logged_field(size_t index, const char *name) {
    json_t *lines = NULL;
    EVENTUALLY((json_decref(lines), json_array_size(lines = logged("request")) > index));
    char *text = json_dumps(json_object_get(json_array_get(lines, index), name),
                            JSON_ENCODE_ANY | JSON_COMPACT);
    const char *kept = lt_arena_printf(&arena, "%s", text ? text : "absent");
    free(text);
    json_decref(lines);
    return kept;
}

static const char *own_account(void) {
    return lt_arena_printf(&arena, "\"user:%u\"", geteuid());
}

static void assert_log_lacks(const char *text) {
    char *said = lt_test_server_log(&server);
    cr_assert_null(strstr(said, text), "%s", said);
    free(said);
}

Test(security, a_token_is_required_and_never_logged) {
    serve(LT_FLAGS("--token-file", write_text("tokens", "alice " SECRET "\n"), "--log", "prompts"));
    bearer = "Bearer " SECRET;
    good_trace(tiny_request());
    cr_assert_str_eq(logged_field(0, "caller"), "\"token:alice\"");
    static const char *const wrong[] = {
        NULL,     SECRET,          "Bearer " SECRET "x", "Bearer 0123456789abcdef",
        "Bearer", "Basic " SECRET, "Bearer alice"};
    for (int i = 0; i < LT_COUNT(wrong); i++) {
        bearer = wrong[i];
        ASSERT_FAILS(trace(tiny_request()).ending, LT_UNAUTHENTICATED, "token");
    }
    bearer = NULL;
    static const char *const guarded[] = {
        LT_METHOD_DESCRIBE, LT_METHOD_TOKENIZE, "/no/such",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"};
    for (int i = 0; i < LT_COUNT(guarded); i++)
        ASSERT_FAILS(call_with_bytes(guarded[i], "", 0), LT_UNAUTHENTICATED, "token");
    cr_assert_eq(health(""), SERVING);
    cr_assert_str_eq(logged_field(LT_COUNT(wrong) + LT_COUNT(guarded), "code"),
                     "\"UNAUTHENTICATED\"");
    assert_log_lacks("0123456789abcdef");
}

Test(security, a_proxy_names_the_caller_only_where_the_operator_says_so) {
    forwarded_for = "10.0.0.1, 10.0.0.2";
    serve(NULL);
    good_trace(tiny_request());
    cr_assert_str_eq(logged_field(0, "caller"), own_account());
    stop();
    serve(LT_FLAGS("--caller-header", "X-Forwarded-For", "--max-active-requests", "2",
                   "--max-queued-requests", "0", "--max-caller-percent", "50"));
    stream blocker = stall(bulky_request(16));
    forwarded_for = "10.0.0.2";
    ASSERT_FAILS(trace(tiny_request()).ending, LT_RESOURCE_EXHAUSTED, "max_caller_percent");
    cr_assert_str_eq(logged_field(0, "caller"), "\"proxied:10.0.0.2\"");
    forwarded_for = NULL;
    good_trace(tiny_request());
    cr_assert_str_eq(logged_field(1, "caller"), own_account());
    abandon(&blocker);
    stop();

    serve(LT_FLAGS("--caller-header", "x-forwarded-for", "--token-file",
                   write_text("tokens", "alice " SECRET "\n")));
    forwarded_for = "10.0.0.2";
    ASSERT_FAILS(trace(tiny_request()).ending, LT_UNAUTHENTICATED, "token");
    bearer = "Bearer " SECRET;
    good_trace(tiny_request());
    cr_assert_str_eq(logged_field(1, "caller"), "\"token:alice\"");
    assert_no_start(MODEL, LT_FLAGS("--caller-header", "Authorization"), LT_EXIT_USAGE,
                    "x-real-ip");
}

Test(security, usage_does_not_tell_what_another_caller_sent) {
    serve(LT_FLAGS("--caller-header", "x-forwarded-for"));
    const wire_request *secret = make_request(1, 40, 0, "logits[-1, 0]");
    // With "proxied:" before them, these end just before, at and after the end of a page of names.
    for (int length = 55; length <= 58; length++) {
        forwarded_for = memset(keep((size_t)length + 1, 1), 'a', (size_t)length);
        cr_assert_eq(good_trace(secret).usage->block_rows, 40 * BLOCKS);
        cr_assert_eq(good_trace(secret).usage->block_rows, 8 * BLOCKS);
    }
}

enum { NOBODY = 65534 };

// Whether the command can describe the server's model. What it says goes to the file "said".
static bool is_served_as_nobody(void) {
    char *arguments[] = {"layertap", "describe",     "--retries", "0",
                         "--server", server.address, NULL};
    const int program = open(LT_BUILD_DIR "/layertap", O_RDONLY | O_CLOEXEC);
    const int said = open(write_text("said", ""), O_WRONLY | O_CLOEXEC);
    const pid_t child = fork();
    if (child == 0) {
        if (dup2(said, 1) == 1 && dup2(said, 2) == 2 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0)
            fexecve(program, arguments, (char *[]){NULL});
        _exit(127);
    }
    int status;
    cr_assert(waitpid(child, &status, 0) == child && close(program) == 0 && close(said) == 0);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) != 127);
    return WEXITSTATUS(status) == 0;
}

Test(security, another_account_is_served_only_when_the_operator_says_so) {
    if (geteuid() != 0)
        cr_skip_test("only root can be another account");
    cr_assert_eq(chmod(scratch(""), 0755), 0);
    umask(0);
    const char *addresses[] = {"127.0.0.1:0", "127.0.0.2:0",
                               lt_arena_printf(&arena, "unix:%s", scratch("socket"))};
    for (int i = 0; i < LT_COUNT(addresses); i++) {
        serve(LT_FLAGS("--listen", addresses[i], "--caller-header", "x-forwarded-for"));
        cr_assert_not(is_served_as_nobody(), "%s", addresses[i]);
        if (i < 2)
            cr_assert_str_eq(logged_field(0, "code"), "\"UNAUTHENTICATED\"");
        good_trace(tiny_request());
        stop();
        serve(LT_FLAGS("--listen", addresses[i], "--allow-unauthenticated"));
        cr_assert(is_served_as_nobody(), "%s", addresses[i]);
        cr_assert_str_eq(logged_field(0, "caller"), i < 2 ? "\"user:65534\"" : "\"host:local\"");
        stop();
    }
}

// The kernel gives root as the owner of a socket that has been closed.
Test(security, only_an_open_connection_has_an_account) {
    char text[32];
    lt_address address;
    lt_error err;
    cr_assert_eq(lt_address_open("127.0.0.1:0", &address, &err), LT_OK);
    const int listener = reserve_port(text), port = (int)strtol(strchr(text, ':') + 1, NULL, 10);
    cr_assert_eq(listen(listener, 1), 0);
    const int client = connect_to_port(port);
    struct sockaddr_in from;
    cr_assert_eq(getsockname(client, (struct sockaddr *)&from, &(socklen_t){sizeof from}), 0);
    const char *peer = lt_arena_printf(&arena, "ipv4:127.0.0.1:%d", ntohs(from.sin_port));
    lt_accounts accounts;
    uid_t user = (uid_t)-1;
    lt_accounts_open(&accounts, &address, port);
    cr_assert(lt_accounts_find(&accounts, peer, &user) && user == geteuid());
    cr_assert_not(lt_accounts_find(&accounts, lt_arena_printf(&arena, "ipv4:%s", text), &user));
    close(client);
    cr_assert_not(lt_accounts_find(&accounts, peer, &user));
    lt_accounts_close(&accounts);
    close(listener);
}

Test(security, tls_keeps_out_plain_clients) {
    issue_all();
    const char *const *flags =
        LT_FLAGS("--tls-cert", host.certificate_file, "--tls-key", host.key_file);
    serve(flags);
    cr_assert_eq(health_check(server.address, flags), 0);
    ASSERT_FAILS(trace(tiny_request()).ending, LT_UNAVAILABLE, "");
    connect_as(NULL);
    good_trace(bulky_request(4));
}

Test(security, mutual_tls_names_the_caller) {
    issue_all();
    const char *const *flags =
        LT_FLAGS("--tls-cert", host.certificate_file, "--tls-key", host.key_file, "--tls-client-ca",
                 authority.certificate_file);
    serve(flags);
    cr_assert_eq(health_check(server.address, flags), 0);
    connect_as(NULL);
    ASSERT_FAILS(trace(tiny_request()).ending, LT_UNAVAILABLE, "");
    connect_as(&stranger);
    ASSERT_FAILS(trace(tiny_request()).ending, LT_UNAVAILABLE, "");
    connect_as(&alice);
    good_trace(tiny_request());
    cr_assert_str_eq(logged_field(0, "caller"), "\"cert:CN=alice\"");
}

Test(security, a_health_check_says_why_its_certificate_will_not_do) {
    issue_all();
    static identity narrow;
    narrow = issue("server-only", &authority);
    assert_no_start(MODEL,
                    LT_FLAGS("--health-check", "--tls-cert", narrow.certificate_file, "--tls-key",
                             narrow.key_file, "--tls-client-ca", authority.certificate_file),
                    LT_EXIT_FAULT, "clientAuth");
}

static const char *as_windows_saves_it(const char *name, const char *text) {
    char *saved = keep(2 * strlen(text) + 4, 1), *at = stpcpy(saved, "\xef\xbb\xbf");
    for (; *text; text++)
        at = *text == '\n' ? stpcpy(at, "\r\n") : mempcpy(at, text, 1);
    return write_text(name, saved);
}

Test(security, pem_files_may_be_saved_other_ways) {
    issue_all();
    const char *both = as_windows_saves_it(
        "both.pem", lt_arena_printf(&arena, "%s\n%s", host.key_pem, host.certificate_pem));
    serve(LT_FLAGS("--tls-cert", both, "--tls-key", both, "--tls-client-ca",
                   as_windows_saves_it("ca.pem", authority.certificate_pem)));
    connect_as(&alice);
    good_trace(tiny_request());
}

Test(security, wrong_credentials_are_explained) {
    issue_all();
    const char *certificate = host.certificate_file, *key = host.key_file;
    assert_no_start(MODEL, LT_FLAGS("--tls-cert", certificate), LT_EXIT_USAGE, "--tls-key");
    assert_no_start(MODEL, LT_FLAGS("--tls-cert", certificate, "--tls-key", alice.key_file),
                    LT_EXIT_CREDENTIALS, "is not the key of");
    assert_no_start(MODEL, LT_FLAGS("--tls-cert", key, "--tls-key", key), LT_EXIT_CREDENTIALS,
                    "no certificate");
    assert_no_start(MODEL, LT_FLAGS("--tls-cert", certificate, "--tls-key", certificate),
                    LT_EXIT_CREDENTIALS, "no private key");
    assert_no_start(MODEL,
                    LT_FLAGS("--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", key),
                    LT_EXIT_CREDENTIALS, "--tls-client-ca");
    assert_no_start(MODEL, LT_FLAGS("--token-file", write_text("empty", "")), LT_EXIT_CREDENTIALS,
                    lt_arena_printf(&arena, "--token-file: %s: it has no token", scratch("empty")));
}

// The absent files stop each server that gets past the check before it listens.
Test(security, beyond_loopback_needs_authentication_or_a_flag) {
    const char *absent = scratch("absent");
    assert_no_start(MODEL,
                    LT_FLAGS("--listen", "0.0.0.0:0", "--tls-cert", absent, "--tls-key", absent),
                    LT_EXIT_USAGE, "--allow-unauthenticated");
    assert_no_start(MODEL,
                    LT_FLAGS("--listen", "0.0.0.0:0", "--tls-cert", absent, "--tls-key", absent,
                             "--allow-unauthenticated"),
                    LT_EXIT_CREDENTIALS, absent);
    assert_no_start(MODEL, LT_FLAGS("--listen", "0.0.0.0:0", "--token-file", absent),
                    LT_EXIT_CREDENTIALS, absent);
    assert_no_start(MODEL, LT_FLAGS("--metrics-listen", "0.0.0.0:0"), LT_EXIT_USAGE,
                    "--public-metrics");
}

static wire_request *confidential_request(void) {
    wire_request *request = make_request(1, 0, 0, "logits[-1]");
    set_text(request->runs[0], "When Mary\n\x1b[2J\"é");
    generate(request, 3);
    return request;
}

Test(security, the_log_has_a_line_for_each_request_and_no_prompt) {
    serve(NULL);
    trace_result result = good_trace(confidential_request());
    cr_assert_str_eq(logged_field(0, "method"), "\"Trace\"");
    cr_assert_str_eq(logged_field(0, "caller"), own_account());
    cr_assert_str_eq(logged_field(0, "generated_tokens"), "3");
    cr_assert_str_eq(logged_field(0, "sent_bytes"), lt_arena_printf(&arena, "%zu", result.bytes));
    health("");
    trace(make_request(1, 1, 0, "no\nsuch"));
    cr_assert_str_eq(logged_field(1, "code"), "\"INVALID_ARGUMENT\"");
    cr_assert_str_eq(logged_field(1, "error"), "\"the request is wrong\"");
    wire_request *quoting = make_request(1, 1, 0, "logits[-1, \" lymphoma\"]");
    ASSERT_FAILS(trace(quoting).ending, LT_INVALID_ARGUMENT, "lymphoma");
    quoting->model = "lymphoma";
    ASSERT_FAILS(trace(quoting).ending, LT_FAILED_PRECONDITION, "lymphoma");
    quoting = make_request(1, 1, 0, NULL);
    quoting->runs[0]->name = "lymphoma";
    generate(quoting, 1);
    quoting->runs[0]->generation->n_stop = 65;
    quoting->runs[0]->generation->stop = KEEP(char *, 65);
    for (int i = 0; i < 65; i++)
        quoting->runs[0]->generation->stop[i] = ".";
    ASSERT_FAILS(trace(quoting).ending, LT_RESOURCE_EXHAUSTED, "lymphoma");
    cr_assert_str_eq(logged_field(4, "limit"), "\"max_stop_strings\"");
    assert_log_lacks("lymphoma");
    assert_log_lacks("Mary");
}

Test(security, prompts_are_logged_when_asked_for_and_stay_text) {
    serve(LT_FLAGS("--log", "prompts"));
    good_trace(confidential_request());
    cr_assert_str_eq(logged_field(0, "prompts"), "[\"When Mary\\n\\u001B[2J\\\"é\"]");
    trace(make_request(1, 1, 0, "no\nsuch"));
    ASSERT_MENTIONS(logged_field(1, "error"), "such");
    assert_log_lacks("\x1b");
    stop();
    serve(LT_FLAGS("--log", "off"));
    good_trace(confidential_request());
    assert_log_lacks("\n");
}

Test(security, metrics_count_what_happened_whoever_else_connects) {
    serve(NULL);
    int idle[40];
    for (int i = 0; i < LT_COUNT(idle); i++)
        idle[i] = connect_to_port(metrics_port);
    dprintf(idle[LT_COUNT(idle) - 1], "%20000s", "no end of headers");
    trace_result result = good_trace(make_request(2, 5, 0, "logits"));
    assert_idle();
    cr_assert_eq(metric("layertap_requests_total{method=\"Trace\",code=\"OK\"}"), 1);
    cr_assert_eq(metric("layertap_sent_bytes_total"), result.bytes);
    cr_assert_eq(metric("layertap_step_rows_total"), 10);
    cr_assert_eq(metric("layertap_first_result_seconds_bucket{le=\"+Inf\"}"), 1);
    cr_assert_eq(metric("layertap_queue_seconds_count"), 1);
    cr_assert_eq(metric("layertap_serving"), 1);
    ASSERT_MENTIONS(http_get("/metrics?x=1"), "HTTP/1.1 200 OK\r\n");
    ASSERT_MENTIONS(http_get("/metrics/x"), "HTTP/1.1 404");
    for (int i = 0; i < LT_COUNT(idle); i++)
        close(idle[i]);
}
