// SHA-256, by which a harvest knows its prompts and operands again.
#ifndef LT_CLI_HARVEST_DIGEST_H
#define LT_CLI_HARVEST_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A digest in hexadecimal. That of nothing is the empty text.
typedef struct {
    char text[65];
} cli_digest;

// A place in a file of prompts: how many come before it, and their digest.
typedef struct {
    int64_t prompts;
    cli_digest digest;
} cli_mark;

bool cli_same_mark(const cli_mark *a, const cli_mark *b);

// Replaces the digest by that of its own text, then `kind`, then the data.
void cli_digest_chain(cli_digest *digest, char kind, const void *data, size_t bytes);

#endif
