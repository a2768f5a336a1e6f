#include "cli/harvest/digest.h"

#include "cli/memory.h"

#include <openssl/evp.h>
#include <string.h>

bool cli_same_mark(const cli_mark *a, const cli_mark *b) {
    return a->prompts == b->prompts && strcmp(a->digest.text, b->digest.text) == 0;
}

void cli_digest_chain(cli_digest *digest, char kind, const void *data, size_t bytes) {
    unsigned char sum[32] = {0};
    EVP_MD_CTX *context = cli_must(EVP_MD_CTX_new());
    bool done = EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
                EVP_DigestUpdate(context, digest->text, strlen(digest->text)) &&
                EVP_DigestUpdate(context, &kind, 1) && EVP_DigestUpdate(context, data, bytes) &&
                EVP_DigestFinal_ex(context, sum, NULL);
    EVP_MD_CTX_free(cli_must(done ? context : NULL));
    // Every part digests the whole file, and snprintf would take longer than the hash.
    for (size_t i = 0; i < 2 * sizeof sum; i++)
        digest->text[i] = "0123456789abcdef"[i % 2 ? sum[i / 2] & 15 : sum[i / 2] >> 4];
    digest->text[2 * sizeof sum] = '\0';
}
