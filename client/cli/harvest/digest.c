#include "cli/harvest/digest.h"

#include "cli/memory.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

void cli_digest_chain(cli_digest *digest, char kind, const void *data, size_t bytes) {
    unsigned char sum[32] = {0};
    EVP_MD_CTX *context = cli_must(EVP_MD_CTX_new());
    bool done = EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
                EVP_DigestUpdate(context, digest->text, strlen(digest->text)) &&
                EVP_DigestUpdate(context, &kind, 1) && EVP_DigestUpdate(context, data, bytes) &&
                EVP_DigestFinal_ex(context, sum, NULL);
    EVP_MD_CTX_free(cli_must(done ? context : NULL));
    for (size_t i = 0; i < sizeof sum; i++)
        snprintf(digest->text + 2 * i, 3, "%02x", sum[i]);
}
