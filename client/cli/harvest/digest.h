// SHA-256, by which a harvest knows its prompts and operands again.
#ifndef LT_CLI_HARVEST_DIGEST_H
#define LT_CLI_HARVEST_DIGEST_H

#include <stddef.h>

// In hexadecimal. It starts empty.
typedef struct {
    char text[65];
} cli_digest;

// Replaces the digest by that of its own text, then `kind`, then the data.
void cli_digest_chain(cli_digest *digest, char kind, const void *data, size_t bytes);

#endif
