#include "server/tls.h"

#include "base/util.h"
#include "files/file.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdlib.h>

enum { FILE_LIMIT = 16 << 20 };

// gRPC says of a wrong file only that it cannot listen, so each is parsed here first.
typedef struct {
    char *text;
    size_t bytes;
    X509 *certificate;
    EVP_PKEY *key;
} pem_file;

// Keeps OpenSSL from asking at the terminal.
static int no_passphrase(char *buffer, int size, int writing, void *user) {
    (void)buffer, (void)size, (void)writing, (void)user;
    return -1;
}

static lt_code read_pem(const char *flag, const char *path, bool is_key, pem_file *file,
                        lt_error *err) {
    if (lt_file_read_text(path, FILE_LIMIT, &file->text, &file->bytes, err) != LT_OK)
        return lt_error_context(err, "%s", flag);
    BIO *source = BIO_new_mem_buf(file->text, -1);
    if (!source)
        return lt_fail_memory(err);
    if (is_key)
        file->key = PEM_read_bio_PrivateKey(source, NULL, no_passphrase, NULL);
    else
        file->certificate = PEM_read_bio_X509(source, NULL, no_passphrase, NULL);
    BIO_free(source);
    if (is_key && !file->key)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: %s holds no private key in PEM without a passphrase; `openssl pkey` "
                       "converts one",
                       flag, path);
    if (!is_key && !file->certificate)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s: %s holds no certificate in PEM; `openssl x509` converts one", flag,
                       path);
    return LT_OK;
}

typedef struct {
    pem_file chain, key, authorities;
} pem_files;

static lt_code read_files(const lt_options *options, pem_files *files, lt_error *err) {
    LT_TRY(read_pem("--tls-cert", options->tls_cert, false, &files->chain, err));
    LT_TRY(read_pem("--tls-key", options->tls_key, true, &files->key, err));
    if (X509_check_private_key(files->chain.certificate, files->key.key) != 1)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--tls-key: %s is not the key of the first certificate in %s; give a pair",
                       options->tls_key, options->tls_cert);
    if (options->tls_client_ca)
        return read_pem("--tls-client-ca", options->tls_client_ca, false, &files->authorities, err);
    return LT_OK;
}

static void free_files(pem_files *files) {
    pem_file *each[] = {&files->chain, &files->key, &files->authorities};
    for (int i = 0; i < LT_COUNT(each); i++) {
        free(each[i]->text);
        X509_free(each[i]->certificate);
        EVP_PKEY_free(each[i]->key);
    }
    ERR_clear_error();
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
        const char *authorities = files.authorities.text;
        grpc_ssl_pem_key_cert_pair pair = {files.key.text, files.chain.text};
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
    grpc_tls_identity_pairs_add_pair(pairs, files->key.text, files->chain.text);
#ifdef LT_GRPC_HAS_IN_MEMORY_PROVIDER
    grpc_tls_certificate_provider *provider = grpc_tls_certificate_provider_in_memory_create();
    grpc_tls_certificate_provider_in_memory_set_root_certificate(provider, files->chain.text);
    grpc_tls_certificate_provider_in_memory_set_identity_certificate(provider, pairs);
    grpc_tls_credentials_options_set_root_certificate_provider(tls, provider);
    grpc_tls_credentials_options_set_identity_certificate_provider(tls, provider);
#else
    grpc_tls_certificate_provider *provider =
        grpc_tls_certificate_provider_static_data_create(files->chain.text, pairs);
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
    // The server would only close the connection.
    if (code == LT_OK && options->tls_client_ca &&
        X509_check_purpose(files.chain.certificate, X509_PURPOSE_SSL_CLIENT, 0) != 1)
        code = lt_fail(err, LT_INVALID_ARGUMENT,
                       "--tls-cert: %s is not for clients, and under --tls-client-ca the health "
                       "check is one; give it a --tls-cert and --tls-key with the usage clientAuth",
                       options->tls_cert);
    if (code == LT_OK)
        *credentials = trusting_credentials(&files);
    free_files(&files);
    return code;
}
