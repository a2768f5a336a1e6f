// Cuts a path or an expression into tokens, for the parser alone.
#ifndef LT_TRACE_EXPR_LEXER_H
#define LT_TRACE_EXPR_LEXER_H

#include "base/arena.h"

// Up to here a double holds every integer, and so does the sum of two of them.
#define LT_LARGEST_INTEGER 0x1p52

typedef enum {
    LT_TOKEN_END,
    LT_TOKEN_NEWLINE, // or a semicolon
    LT_TOKEN_NAME,
    LT_TOKEN_NUMBER,
    LT_TOKEN_STRING,
    LT_TOKEN_MEMBER, // a dot and what follows it: ".mlp", ".3", ".-1", ".*"
    LT_TOKEN_SYMBOL,
} lt_token_kind;

typedef struct {
    lt_token_kind kind;
    int at, length;   // bytes of the source
    const char *text; // of a name, a member without its dot, or a string with its escapes undone
    double number;
    bool integer;
} lt_token;

typedef struct {
    const char *source;
    lt_arena *arena; // holds the tokens' text
    int open_brackets;
    lt_token token; // the current one
} lt_lexer;

// Moves to the next token. The message of a failure starts with the place.
lt_code lt_lexer_next(lt_lexer *lexer, lt_error *err);

// Puts the line and column of the source's byte `at` before the message, and returns its code.
lt_code lt_error_locate(lt_error *err, const char *source, int at);

#endif
