// TLS, mutual TLS and tokens, with certificates that each test makes for itself.
#include "harness.h"

#include <stdlib.h>

TestSuite(security, .init = enter_scratch, .fini = leave_scratch);

#define TOKEN "0123456789abcdef0123456789abcdef"

static void make_certificates(void) {
    succeed("make() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            "-subj /CN=$1 -keyout $1.key -out $1.pem \"${@:2}\"; }; "
            "leaf='-addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key'; "
            "make ca && make stranger && make client $leaf && "
            "make server $leaf -addext subjectAltName=IP:127.0.0.1,DNS:lab.test");
}

static void serve(const char *const *flags) {
    cr_assert(lt_test_server_start(&server, fixture->folder, flags));
    setenv("LAYERTAP_ADDRESS", server.address, true);
}

static void expect_right_logits(const char *flags) {
    succeed("layertap trace \"$TEXT\" -c 'logits[-1]' -o l.npy %s", flags);
    expect_close(last_row("logits"), load("l.npy").data);
}

Test(security, tls_checks_the_authority_and_the_name) {
    make_certificates();
    serve(LT_FLAGS("--tls-cert", "server.pem", "--tls-key", "server.key"));
    expect_right_logits("--tls-ca ca.pem");
    expect_right_logits("--tls-ca ca.pem --tls-name lab.test");
    expect_failure(5, "TLS", "layertap describe --retries 0");
    expect_failure(5, "the CA", "layertap describe --retries 0 --tls");
    expect_failure(5, "the CA", "layertap describe --retries 0 --tls-ca stranger.pem");
    expect_failure(5, "name",
                   "layertap describe --retries 0 --tls-ca ca.pem --tls-name other.test");
    expect_failure(2, "cannot read absent.pem", "layertap describe --tls-ca absent.pem");
    expect_failure(2, "v.npy is not a PEM file", "layertap describe --tls-ca v.npy");
    expect_failure(2, "ca.key holds no certificate", "layertap describe --tls-ca ca.key");
}

Test(security, mutual_tls_needs_a_certificate_of_the_authority) {
    make_certificates();
    serve(LT_FLAGS("--tls-cert", "server.pem", "--tls-key", "server.key", "--tls-client-ca",
                   "ca.pem"));
    succeed("{ printf '\\xef\\xbb\\xbf'; sed 's/$/\\r/' client.pem; } >windows.pem");
    expect_right_logits("--tls-ca ca.pem --tls-cert windows.pem --tls-key client.key");
    expect_failure(5, "certificate", "layertap describe --retries 0 --tls-ca ca.pem");
    expect_failure(
        5, "certificate",
        "layertap describe --retries 0 --tls-ca ca.pem --tls-cert stranger.pem --tls-key "
        "stranger.key");
    expect_failure(2, "not the key", "layertap describe --tls-cert client.pem --tls-key ca.key");
    expect_failure(2, "both", "layertap describe --tls-cert client.pem");
}

Test(security, tokens_come_from_a_file_or_the_environment) {
    write_text("tokens", TOKEN "\n");
    serve(LT_FLAGS("--token-file", "tokens"));
    write_text("mine", "\xef\xbb\xbf " TOKEN "\r\n\r\n");
    expect_right_logits("--token-file mine");
    succeed("LAYERTAP_TOKEN=" TOKEN " layertap tokens a");
    expect_failure(6, "--token-file", "layertap tokens a");
    expect_failure(6, "token", "LAYERTAP_TOKEN=wrong layertap tokens a");
    write_text("blank", "\n");
    expect_failure(2, "--token-file: blank has no token", "layertap tokens a --token-file blank");
    expect_failure(2, "one word", "LAYERTAP_TOKEN=$'a\\nb' layertap tokens a");
}

// Connecting sends nothing, so no host is reached here.
Test(security, a_token_leaves_the_machine_only_encrypted) {
    layertap_options *options = layertap_options_new();
    layertap_options_set_token(options, TOKEN, false);
    layertap_client *client;
    cr_expect_eq(layertap_connect("127.0.0.1:1,127.0.0.1.invalid:1", options, &client),
                 LAYERTAP_INVALID_ARGUMENT);
    expect_text(layertap_error_message(), "127.0.0.1.invalid:1 unencrypted");
    cr_expect_null(strstr(layertap_error_message(), TOKEN));
    layertap_options_free(options);
}
