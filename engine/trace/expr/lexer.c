#include "trace/expr/lexer.h"

#include "base/utf8.h"
#include "base/util.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

lt_code lt_error_locate(lt_error *err, const char *source, int at) {
    int line = 1, column = 1;
    for (int i = 0; i < at; i++) {
        line += source[i] == '\n';
        column = source[i] == '\n' ? 1 : column + ((source[i] & 0xc0) != 0x80);
    }
    if (strchr(source, '\n'))
        return lt_error_context(err, "line %d, column %d", line, column);
    return lt_error_context(err, "column %d", column);
}

static bool is_one_of(char c, const char *set) {
    return c != '\0' && strchr(set, c);
}

static lt_code fail_here(const lt_lexer *lexer, lt_error *err, const char *why) {
    lt_error_set(err, LT_INVALID_ARGUMENT, "%s", why);
    return lt_error_locate(err, lexer->source, lexer->token.at);
}

static const char *skip_blanks(const char *at, bool in_brackets) {
    for (;;) {
        if (is_one_of(*at, " \t\f") || (in_brackets && is_one_of(*at, "\r\n")))
            at++;
        else if (*at == '#')
            at += strcspn(at, "\r\n");
        else if (*at == '\\' && is_one_of(at[1], "\r\n"))
            at += at[1] == '\r' && at[2] == '\n' ? 3 : 2;
        else if (strncmp(at, "\xef\xbb\xbf", 3) == 0) // a byte-order mark
            at += 3;
        else
            return at;
    }
}

static lt_code take_text(lt_lexer *lexer, lt_token_kind kind, int skipped, size_t length,
                         lt_error *err) {
    lt_token *token = &lexer->token;
    token->kind = kind;
    token->length = skipped + (int)length;
    token->text = lt_arena_copy(lexer->arena, lexer->source + token->at + skipped, length);
    return token->text ? LT_OK : lt_fail_memory(err);
}

static lt_code take_number(lt_lexer *lexer, const char *start, lt_error *err) {
    const char *at = start + strspn(start, DIGITS), *digits_end = at;
    if (*at == '.')
        at += 1 + strspn(at + 1, DIGITS);
    if (is_one_of(*at, "eE")) {
        const char *exponent = at + 1 + is_one_of(at[1], "+-");
        if (is_one_of(*exponent, DIGITS))
            at = exponent + strspn(exponent, DIGITS);
    }
    if (is_one_of(*at, LETTERS))
        return fail_here(lexer, err, "a number runs into a name; to multiply them, write *");
    LT_TRY(take_text(lexer, LT_TOKEN_NUMBER, 0, (size_t)(at - start), err));
    lexer->token.number = strtod(lexer->token.text, NULL);
    lexer->token.integer = at == digits_end && lexer->token.number <= LT_LARGEST_INTEGER;
    if (isinf((float)lexer->token.number))
        return fail_here(lexer, err, "this number is too large for float32; infinity is inf");
    return LT_OK;
}

// Reads what follows a backslash, as Python would. Returns its length, or 0.
static int read_escape(const char *at, uint32_t *character) {
    static const char names[] = "nrtfvab\\'\"", meanings[] = "\n\r\t\f\v\a\b\\'\"";
    if (is_one_of(*at, names)) {
        *character = (uint32_t)meanings[strchr(names, *at) - names];
        return 1;
    }
    size_t digits = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    if (digits == 0 || strspn(at + 1, DIGITS "abcdefABCDEF") < digits)
        return 0;
    char hex[9] = {0};
    memcpy(hex, at + 1, digits);
    *character = (uint32_t)strtoul(hex, NULL, 16);
    bool surrogate = *character >= 0xd800 && *character < 0xe000;
    return *character == 0 || *character > 0x10ffff || surrogate ? 0 : 1 + (int)digits;
}

static lt_code take_string(lt_lexer *lexer, const char *start, lt_error *err) {
    size_t quotes = start[1] == *start && start[2] == *start ? 3 : 1;
    const char *end = start + quotes;
    while (*end && strncmp(end, start, quotes) != 0)
        end += *end == '\\' && end[1] ? 2 : 1;
    if (!*end)
        return fail_here(lexer, err, "this string has no closing quote");
    char *text = LT_NEW(lexer->arena, char, end - start), *out = text;
    if (!text)
        return lt_fail_memory(err);
    for (const char *at = start + quotes; at < end;) {
        uint32_t character;
        int length = *at == '\\' ? read_escape(at + 1, &character) : 0;
        if (length > 0) {
            out += lt_utf8_encode(character, out);
            at += 1 + length;
        } else if (*at == '\\' && quotes == 1) {
            return fail_here(lexer, err, "this string has an unknown escape; a backslash is \\\\");
        } else {
            *out++ = *at++;
        }
    }
    lexer->token.kind = LT_TOKEN_STRING;
    lexer->token.length = (int)(end + quotes - start);
    lexer->token.text = text;
    return LT_OK;
}

static size_t member_length(const char *at) {
    if (*at == '*')
        return 1;
    size_t sign = *at == '-' && is_one_of(at[1], DIGITS);
    return sign + strspn(at + sign, sign ? DIGITS : LETTERS DIGITS);
}

static lt_code take_symbol(lt_lexer *lexer, const char *at, lt_error *err) {
    static const char *const symbols[] = {"...", "**", "//", "<=", ">=", "==", "!=", "->", "+",
                                          "-",   "*",  "/",  "@",  "<",  ">",  "%",  "&",  "|",
                                          "~",   "=",  "(",  ")",  "[",  "]",  ",",  ":"};
    for (int i = 0; i < LT_COUNT(symbols); i++) {
        if (strncmp(at, symbols[i], strlen(symbols[i])) != 0)
            continue;
        lexer->open_brackets += is_one_of(*at, "([") - is_one_of(*at, ")]");
        lexer->token.kind = LT_TOKEN_SYMBOL;
        lexer->token.length = (int)strlen(symbols[i]);
        lexer->token.text = symbols[i];
        return LT_OK;
    }
    uint32_t character = 0;
    int bytes = (int)lt_max(1, (int64_t)lt_utf8_decode(at, strnlen(at, 4), &character));
    lt_error_set(err, LT_INVALID_ARGUMENT, "'%.*s' (U+%04X) has no meaning here", bytes, at,
                 character);
    return lt_error_locate(err, lexer->source, lexer->token.at);
}

lt_code lt_lexer_next(lt_lexer *lexer, lt_error *err) {
    const lt_token last = lexer->token;
    const char *after = lexer->source + last.at + last.length;
    const char *at = skip_blanks(after, lexer->open_brackets > 0);
    // "layers.3" has a member where "x * .3" has a number.
    bool follows_value = last.kind == LT_TOKEN_NAME || last.kind == LT_TOKEN_MEMBER ||
                         (last.kind == LT_TOKEN_SYMBOL && is_one_of(last.text[0], ")]"));
    lexer->token = (lt_token){.kind = LT_TOKEN_END, .at = (int)(at - lexer->source), .text = ""};
    if (*at == '\0')
        return LT_OK;
    if (is_one_of(*at, "\r\n;")) {
        lexer->token.kind = LT_TOKEN_NEWLINE;
        lexer->token.length = 1;
        return LT_OK;
    }
    if (*at == '.' && member_length(at + 1) > 0 &&
        (is_one_of(at[1], LETTERS) || (follows_value && at == after)))
        return take_text(lexer, LT_TOKEN_MEMBER, 1, member_length(at + 1), err);
    if (is_one_of(*at, DIGITS) || (*at == '.' && is_one_of(at[1], DIGITS)))
        return take_number(lexer, at, err);
    if (is_one_of(*at, LETTERS))
        return take_text(lexer, LT_TOKEN_NAME, 0, strspn(at, LETTERS DIGITS), err);
    if (is_one_of(*at, "\"'"))
        return take_string(lexer, at, err);
    return take_symbol(lexer, at, err);
}
