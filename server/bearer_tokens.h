// Bearer tokens. Only their digests are kept, and no message quotes one.
#ifndef LT_SERVER_BEARER_TOKENS_H
#define LT_SERVER_BEARER_TOKENS_H

#include "base/arena.h"

// A set of tokens starts zeroed and empty, and never changes once it has been read.
typedef struct {
    lt_arena arena;
    LT_LIST(struct lt_bearer_token) list;
} lt_bearer_tokens;

// Each line is TOKEN or NAME TOKEN, or is blank, or starts with #. Tokens that share a name are one
// caller's. One without a name is called after its line: "line-3".
lt_code lt_bearer_tokens_read(const char *path, lt_bearer_tokens *tokens, lt_error *err);
void lt_bearer_tokens_free(lt_bearer_tokens *tokens);

// The name of the token in an authorization header, or NULL. The time that it takes says nothing of
// how near the token was.
const char *lt_bearer_tokens_find(const lt_bearer_tokens *tokens, const char *header, size_t bytes);

#endif
