// Tokens, proxies and certificates.
#include "harness.h"

#include "hub/origin.h"

TestSuite(connections, .init = set_up, .fini = tear_down);

Test(connections, the_token_goes_to_the_hub_alone) {
    setenv("HF_TOKEN", "hf_secret\n", 1);
    expect_found("lab/tiny");
    cr_assert_str_eq(hub.token, "hf_secret");
    cr_assert_eq(hub.requests_with_token, hub.requests);
    cr_assert(storage.requests > 0 && storage.requests_with_token == 0);
}

Test(connections, a_redirected_question_carries_no_token) {
    setenv("HF_TOKEN", "hf_secret", 1);
    char answer[128];
    snprintf(answer, sizeof answer, "308 Moved\r\nLocation: %s/elsewhere", storage.url);
    hub.answer = answer, hub.answers = 1;
    cr_assert_neq(locate("lab/tiny"), LT_OK);
    cr_assert(storage.requests == 1 && storage.requests_with_token == 0);
}

Test(connections, the_stored_token_is_read_however_it_was_saved) {
    static const char *const saved[] = {"hf_a", "hf_a\n", " hf_a \r\n\r\n", "\xef\xbb\xbfhf_a\r\n"};
    for (int i = 0; i < LT_COUNT(saved); i++) {
        write_file(".cache/huggingface/token", saved[i], strlen(saved[i]));
        hub.token[0] = '\0';
        expect_found("lab/tiny");
        cr_assert_str_eq(hub.token, "hf_a");
    }
    setenv("HF_TOKEN", "hf_b", 1);
    expect_found("lab/tiny");
    cr_assert_str_eq(hub.token, "hf_b");
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
    hub.requests_with_token = 0;
    expect_found("lab/tiny");
    cr_assert_eq(hub.requests_with_token, 0);
}

Test(connections, an_expired_token_is_dropped_and_its_file_named) {
    write_file(".cache/huggingface/token", "hf_old", 6);
    hub.expired_token = "hf_old";
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert_eq(hub.requests_with_token, 1);
    cr_assert(strstr(notes, ".cache/huggingface/token, which"), "%s", notes);
    expect_failure("lab/private", LT_UNAUTHENTICATED, "huggingface/token, which may have expired");
}

// The mock is the proxy, so these hosts are only named to it and never looked up or reached.
Test(connections, a_token_never_leaves_this_machine_in_the_clear) {
    hub.storage = NULL;
    setenv("HF_TOKEN", "hf_secret", 1);
    setenv("http_proxy", hub.url, 1);
    static const char *const endpoints[] = {"http://mirror.invalid", "http://localhost.invalid",
                                            "http://127.0.0.1.invalid"};
    for (int i = 0; i < LT_COUNT(endpoints); i++) {
        setenv("HF_ENDPOINT", endpoints[i], 1);
        expect_found("lab/tiny");
        expect_failure("lab/private", LT_UNAUTHENTICATED, "never sent over plain HTTP");
    }
    cr_assert(hub.requests > 0 && hub.requests_with_token == 0);
}

Test(connections, a_token_in_the_clear_goes_round_a_proxy) {
    hub.storage = NULL;
    setenv("HF_TOKEN", "hf_secret", 1);
    setenv("ALL_PROXY", storage.url, 1);
    expect_found("lab/tiny");
    cr_assert(hub.requests_with_token > 0 && storage.requests == 0);
}

Test(connections, loopback_is_known_by_its_spelling) {
    static const char *const here[] = {"http://127.0.0.1:80", "http://127.8.0.1", "http://[::1]:1",
                                       "http://LocalHost:8080"};
    static const char *const elsewhere[] = {"http://192.0.2.1", "http://[2001:db8::1]",
                                            "http://127.0.0.1@mirror.invalid",
                                            "http://localhost:80@mirror.invalid"};
    char origin[LT_HUB_ORIGIN_BYTES];
    for (int i = 0; i < LT_COUNT(here); i++)
        cr_assert(lt_hub_origin_of(here[i], origin) && lt_hub_origin_is_loopback(origin));
    for (int i = 0; i < LT_COUNT(elsewhere); i++)
        cr_assert(lt_hub_origin_of(elsewhere[i], origin) && !lt_hub_origin_is_loopback(origin));
}

Test(connections, a_token_cannot_add_a_header_and_is_not_shown) {
    setenv("HF_TOKEN", "hf_secret\r\nX-More: 1", 1);
    expect_failure("lab/tiny", LT_INVALID_ARGUMENT, "HF_TOKEN does not hold a token");
    cr_assert(hub.requests == 0 && !strstr(error.message, "secret"));
}

Test(connections, proxy_variables_are_obeyed) {
    // The endpoint is the host without the repository, so only the proxy can answer.
    hub.storage = NULL;
    setenv("HF_ENDPOINT", storage.url, 1);
    static const char *const names[] = {"http_proxy", "HTTP_PROXY", "ALL_PROXY"};
    for (int i = 0; i < LT_COUNT(names); i++) {
        setenv(names[i], hub.url, 1);
        expect_found("lab/tiny");
        cr_assert_eq(storage.requests, 0, "%s", names[i]);
        setenv("NO_PROXY", "127.0.0.1", 1);
        locate("lab/tiny");
        cr_assert_gt(storage.requests, 0, "%s", names[i]);
        storage.requests = 0;
        unsetenv("NO_PROXY");
        unsetenv(names[i]);
    }
}

Test(connections, an_endpoint_must_be_an_address) {
    setenv("HF_ENDPOINT", path_of("%s/", hub.url), 1);
    expect_found("lab/tiny");
    setenv("HF_HUB_CACHE", "another", 1);
    setenv("HF_ENDPOINT", hub.url + strlen("http://"), 1);
    expect_failure("lab/tiny", LT_INVALID_ARGUMENT, "HF_ENDPOINT is not an address");
}

Test(connections, redirects_end_and_stay_on_the_web) {
    hub.answer = "302 Again\r\nLocation: /again", hub.answers = -1;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "without end");
    char answer[128];
    snprintf(answer, sizeof answer, "302 Found\r\nLocation: ftp%s/x", storage.url + 4);
    hub.answer = answer;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "unsafe address");
}

static void set_up_tls(void) {
    set_up_without_serving();
    mock_use_tls(&hub, "hub.pem");
    setenv("HF_ENDPOINT", hub.url, 1);
    mock_serve(&hub);
    mock_serve(&storage);
}

TestSuite(tls, .init = set_up_tls, .fini = tear_down);

Test(tls, a_certificate_is_trusted_only_when_a_variable_names_it) {
    hub.storage = NULL;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "set SSL_CERT_FILE");
    cr_assert_eq(hub.requests, 0);
    static const char *const names[] = {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"};
    for (int i = 0; i < LT_COUNT(names); i++) {
        setenv(names[i], "hub.pem", 1);
        setenv("HF_HUB_CACHE", names[i], 1);
        expect_found("lab/tiny");
        expect_copy(weights);
        unsetenv(names[i]);
    }
}

Test(tls, is_not_left_for_plain_http) {
    setenv("SSL_CERT_FILE", "hub.pem", 1);
    expect_failure("lab/tiny", LT_UNAVAILABLE, "unsafe address");
    cr_assert_eq(storage.requests, 0);
}
