#include "wire/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

// An empty passphrase keeps OpenSSL from asking for one at the terminal.
#define NO_PASSPHRASE ((char[]){""})

static X509 *first_certificate(const char *text) {
    BIO *source = BIO_new_mem_buf(text, -1);
    X509 *certificate = source ? PEM_read_bio_X509(source, NULL, NULL, NO_PASSPHRASE) : NULL;
    BIO_free(source);
    return certificate;
}

static void release(X509 *certificate) {
    X509_free(certificate);
    ERR_clear_error(); // gRPC would take what is left in the queue for its own errors.
}

lt_code lt_pem_check_certificate(const char *path, const char *text, lt_error *err) {
    X509 *certificate = first_certificate(text);
    const bool found = certificate;
    release(certificate);
    if (!found)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s holds no certificate in PEM; `openssl x509` converts one", path);
    return LT_OK;
}

lt_code lt_pem_check_key(const char *path, const char *text, const char *chain_path,
                         const char *chain_text, lt_error *err) {
    BIO *source = BIO_new_mem_buf(text, -1);
    EVP_PKEY *key = source ? PEM_read_bio_PrivateKey(source, NULL, NULL, NO_PASSPHRASE) : NULL;
    BIO_free(source);
    X509 *certificate = first_certificate(chain_text);
    lt_code code = LT_OK;
    if (!key)
        code = lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s holds no private key in PEM without a passphrase; `openssl pkey` "
                       "converts one",
                       path);
    else if (!certificate || X509_check_private_key(certificate, key) != 1)
        code = lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s is not the key of the first certificate in %s; give a pair", path,
                       chain_path);
    EVP_PKEY_free(key);
    release(certificate);
    return code;
}

bool lt_pem_is_for_clients(const char *chain_text) {
    X509 *certificate = first_certificate(chain_text);
    const bool fit =
        certificate && X509_check_purpose(certificate, X509_PURPOSE_SSL_CLIENT, 0) == 1;
    release(certificate);
    return fit;
}
