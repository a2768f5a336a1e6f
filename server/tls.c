#include "server/tls.h"

#include "files/file.h"
#include "wire/pem.h"

#include <stdlib.h>

enum { FILE_LIMIT = 16 << 20 };

typedef struct {
    char *chain, *key, *authorities;
} pem_files;

static lt_code read_certificates(const char *flag, const char *path, char **text, lt_error *err) {
    if (lt_file_read_text(path, FILE_LIMIT, text, &(size_t){0}, err) ||
        lt_pem_check_certificate(path, *text, err))
        return lt_error_context(err, "%s", flag);
    return LT_OK;
}

static lt_code read_files(const lt_options *options, pem_files *files, lt_error *err) {
    LT_TRY(read_certificates("--tls-cert", options->tls_cert, &files->chain, err));
    if (lt_file_read_text(options->tls_key, FILE_LIMIT, &files->key, &(size_t){0}, err) ||
        lt_pem_check_key(options->tls_key, files->key, options->tls_cert, files->chain, err))
        return lt_error_context(err, "--tls-key");
    if (!options->tls_client_ca)
        return LT_OK;
    return read_certificates("--tls-client-ca", options->tls_client_ca, &files->authorities, err);
}

static void free_files(pem_files *files) {
    free(files->chain);
    free(files->key);
    free(files->authorities);
}

lt_code lt_tls_credentials(const lt_options *options, grpc_server_credentials **credentials,
                           lt_error *err) {
    if (!options->tls_cert) {
        *credentials = grpc_insecure_server_credentials_create();
        return LT_OK;
    }
    pem_files files = {0};
    lt_code code = read_files(options, &files, err);
    if (code == LT_OK) {
        const char *authorities = files.authorities;
        grpc_ssl_pem_key_cert_pair pair = {files.key, files.chain};
        *credentials = grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config(
                authorities ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                            : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
                grpc_ssl_server_certificate_config_create(authorities, &pair, 1)));
    }
    free_files(&files);
    return code;
}

static void give_certificates(grpc_tls_credentials_options *tls, const pem_files *files) {
    grpc_tls_identity_pairs *pairs = grpc_tls_identity_pairs_create();
    grpc_tls_identity_pairs_add_pair(pairs, files->key, files->chain);
#ifdef LT_GRPC_HAS_IN_MEMORY_PROVIDER
    grpc_tls_certificate_provider *provider = grpc_tls_certificate_provider_in_memory_create();
    grpc_tls_certificate_provider_in_memory_set_root_certificate(provider, files->chain);
    grpc_tls_certificate_provider_in_memory_set_identity_certificate(provider, pairs);
    grpc_tls_credentials_options_set_root_certificate_provider(tls, provider);
    grpc_tls_credentials_options_set_identity_certificate_provider(tls, provider);
#else
    grpc_tls_certificate_provider *provider =
        grpc_tls_certificate_provider_static_data_create(files->chain, pairs);
    grpc_tls_credentials_options_set_certificate_provider(tls, provider);
    grpc_tls_credentials_options_watch_root_certs(tls);
    grpc_tls_credentials_options_watch_identity_key_cert_pairs(tls);
#endif
    grpc_tls_certificate_provider_release(provider);
}

static grpc_channel_credentials *trusting_credentials(const pem_files *files) {
    grpc_tls_certificate_verifier *verifier = grpc_tls_certificate_verifier_no_op_create();
    grpc_tls_credentials_options *tls = grpc_tls_credentials_options_create();
    give_certificates(tls, files);
    grpc_tls_credentials_options_set_certificate_verifier(tls, verifier);
    grpc_tls_credentials_options_set_verify_server_cert(tls, false);
    grpc_tls_credentials_options_set_check_call_host(tls, false);
    grpc_tls_certificate_verifier_release(verifier);
    return grpc_tls_credentials_create(tls);
}

lt_code lt_tls_probe_credentials(const lt_options *options, grpc_channel_credentials **credentials,
                                 lt_error *err) {
    if (!options->tls_cert) {
        *credentials = grpc_insecure_credentials_create();
        return LT_OK;
    }
    pem_files files = {0};
    lt_code code = read_files(options, &files, err);
    // Given an unfit certificate, the server would close the connection and not say why.
    if (code == LT_OK && options->tls_client_ca && !lt_pem_is_for_clients(files.chain))
        code = lt_fail(err, LT_INVALID_ARGUMENT,
                       "--tls-cert: %s is not for clients, and under --tls-client-ca the health "
                       "check is one; give it a --tls-cert and --tls-key with the usage clientAuth",
                       options->tls_cert);
    if (code == LT_OK)
        *credentials = trusting_credentials(&files);
    free_files(&files);
    return code;
}
