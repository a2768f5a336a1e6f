#include "server/bearer_tokens.h"

#include "files/file.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { SHORTEST_TOKEN = 16, LONGEST_WORD = 4096, FILE_LIMIT = 1 << 20 };

typedef struct lt_bearer_token {
    const char *name;
    unsigned char digest[SHA256_DIGEST_LENGTH];
} lt_bearer_token;

static const char *find(const lt_bearer_tokens *tokens, const char *token, size_t bytes) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    const char *name = NULL;
    if (!SHA256((const unsigned char *)token, bytes, digest))
        return NULL;
    for (int i = 0; i < tokens->list.count; i++)
        if (CRYPTO_memcmp(digest, tokens->list.items[i].digest, sizeof digest) == 0)
            name = tokens->list.items[i].name;
    return name;
}

static bool is_plain(const char *word) {
    for (const char *at = word; *at; at++)
        if (*at < '!' || *at > '~' || at - word >= LONGEST_WORD)
            return false;
    return true;
}

static lt_code add_line(lt_bearer_tokens *tokens, char *line, int number, lt_error *err) {
    char *words[3], *rest = NULL;
    int count = 0;
    while (count < 3 && (words[count] = strtok_r(count ? NULL : line, " \t", &rest)) &&
           words[count][0] != '#')
        count++;
    if (count == 0)
        return LT_OK;
    const char *secret = words[count - 1];
    if (count > 2 || !is_plain(words[0]) || !is_plain(secret))
        return lt_fail(err, LT_INVALID_ARGUMENT, "write TOKEN or NAME TOKEN, in plain ASCII");
    if (strlen(secret) < SHORTEST_TOKEN)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "a token needs %d characters or more; `openssl rand -hex 32` makes one",
                       SHORTEST_TOKEN);
    if (find(tokens, secret, strlen(secret)))
        return lt_fail(err, LT_INVALID_ARGUMENT, "an earlier line has this token; remove one");
    lt_bearer_token *token = LT_PUSH(&tokens->arena, &tokens->list);
    if (!token || !SHA256((const unsigned char *)secret, strlen(secret), token->digest))
        return lt_fail_memory(err);
    token->name = count == 2 ? lt_arena_printf(&tokens->arena, "%s", words[0])
                             : lt_arena_printf(&tokens->arena, "line-%d", number);
    return token->name ? LT_OK : lt_fail_memory(err);
}

static lt_code add_lines(lt_bearer_tokens *tokens, char *text, size_t bytes, lt_error *err) {
    if (strlen(text) != bytes)
        return lt_fail(err, LT_INVALID_ARGUMENT, "it is not text; save it as UTF-8");
    for (int number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != 0);
        *end = 0;
        if (add_line(tokens, line, number, err) != LT_OK)
            return lt_error_context(err, "line %d", number);
    }
    if (tokens->list.count == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "it has no token; add one from `openssl rand -hex 32`");
    return LT_OK;
}

lt_code lt_bearer_tokens_read(const char *path, lt_bearer_tokens *tokens, lt_error *err) {
    char *text;
    size_t bytes;
    LT_TRY(lt_file_read_text(path, FILE_LIMIT, &text, &bytes, err));
    lt_code code = add_lines(tokens, text, bytes, err);
    free(text);
    return code == LT_OK ? LT_OK : lt_error_context(err, "%s", path);
}

void lt_bearer_tokens_free(lt_bearer_tokens *tokens) {
    lt_arena_free(&tokens->arena);
    *tokens = (lt_bearer_tokens){0};
}

const char *lt_bearer_tokens_find(const lt_bearer_tokens *tokens, const char *header,
                                  size_t bytes) {
    size_t at = strlen("Bearer ");
    if (bytes < at || strncasecmp(header, "Bearer ", at) != 0)
        return NULL;
    while (at < bytes && header[at] == ' ')
        at++;
    return find(tokens, header + at, bytes - at);
}
