#include "trace/expr/syntax.h"

#include "base/util.h"

#include <inttypes.h>
#include <string.h>

enum { COMPARISON = 1, UNION, INTERSECTION, SUM, PRODUCT, POWER };

static const lt_operator operators[] = {
    {"<", LT_FN_LESS, COMPARISON},
    {"<=", LT_FN_LESS_EQUAL, COMPARISON},
    {">", LT_FN_GREATER, COMPARISON},
    {">=", LT_FN_GREATER_EQUAL, COMPARISON},
    {"==", LT_FN_EQUAL, COMPARISON},
    {"!=", LT_FN_NOT_EQUAL, COMPARISON},
    {"|", LT_FN_BITWISE_OR, UNION},
    {"&", LT_FN_BITWISE_AND, INTERSECTION},
    {"+", LT_FN_ADD, SUM},
    {"-", LT_FN_SUBTRACT, SUM},
    {"*", LT_FN_MULTIPLY, PRODUCT},
    {"/", LT_FN_DIVIDE, PRODUCT},
    {"//", LT_FN_FLOOR_DIVIDE, PRODUCT},
    {"%", LT_FN_REMAINDER, PRODUCT},
    {"@", LT_FUNCTION_COUNT, PRODUCT},
    {"**", LT_FN_POWER, POWER},
};

typedef struct {
    lt_lexer lexer;
    const lt_limits *limits;
    int depth;
    lt_error *err;
} parser;

typedef lt_code item_parser(parser *p, lt_syntax **item);
static lt_code parse_formula(parser *p, lt_syntax **formula);
static lt_code parse_signed(parser *p, lt_syntax **value);

static lt_code fail_here(parser *p, const char *why) {
    lt_error_set(p->err, LT_INVALID_ARGUMENT, "%s", why);
    lt_error_locate(p->err, p->lexer.source, p->lexer.token.at);
    return LT_INVALID_ARGUMENT;
}

static lt_code fail_expecting(parser *p, const char *wanted) {
    const lt_token *token = &p->lexer.token;
    lt_error why;
    if (token->kind == LT_TOKEN_END || token->kind == LT_TOKEN_NEWLINE)
        lt_error_set(&why, LT_INVALID_ARGUMENT, "expected %s, but the formula ends", wanted);
    else
        lt_error_set(&why, LT_INVALID_ARGUMENT, "expected %s, not '%.*s'", wanted,
                     (int)lt_min(token->length, 40), p->lexer.source + token->at);
    return fail_here(p, why.message);
}

static lt_code advance(parser *p) {
    return lt_lexer_next(&p->lexer, p->err);
}

static bool sees(const parser *p, const char *symbol) {
    return p->lexer.token.kind == LT_TOKEN_SYMBOL && strcmp(p->lexer.token.text, symbol) == 0;
}

static bool sees_word(const parser *p, const char *word) {
    return p->lexer.token.kind == LT_TOKEN_NAME && strcmp(p->lexer.token.text, word) == 0;
}

static lt_code expect(parser *p, const char *symbol, const char *wanted) {
    return sees(p, symbol) ? advance(p) : fail_expecting(p, wanted);
}

// A node at the current token, with its text and number.
static lt_code make(parser *p, lt_syntax_kind kind, lt_syntax **node) {
    const lt_token *token = &p->lexer.token;
    *node = LT_NEW(p->lexer.arena, lt_syntax, 1);
    if (!*node)
        return lt_fail_memory(p->err);
    **node = (lt_syntax){kind, token->at, token->text, token->number, token->integer};
    return LT_OK;
}

static lt_code adopt(parser *p, lt_syntax *parent, lt_syntax *child) {
    lt_syntax **slot = LT_PUSH(p->lexer.arena, &parent->children);
    if (!slot)
        return lt_fail_memory(p->err);
    *slot = child;
    return LT_OK;
}

// Replaces `node` with a new one whose first child it is.
static lt_code wrap(parser *p, lt_syntax_kind kind, lt_syntax **node) {
    lt_syntax *child = *node;
    LT_TRY(make(p, kind, node));
    (*node)->at = child->at;
    return adopt(p, *node, child);
}

// Items between commas, up to and past `close`.
static lt_code parse_items(parser *p, item_parser *parse_item, const char *close,
                           lt_syntax *parent) {
    while (!sees(p, close)) {
        lt_syntax *item = NULL;
        LT_TRY(parse_item(p, &item));
        LT_TRY(adopt(p, parent, item));
        if (!sees(p, close))
            LT_TRY(expect(p, ",", close[0] == ')' ? "',' or ')'" : "',' or ']'"));
    }
    return advance(p);
}

// A formula, or NAME = formula.
static lt_code parse_named(parser *p, lt_syntax **item) {
    LT_TRY(parse_formula(p, item));
    if (!sees(p, "="))
        return LT_OK;
    if ((*item)->kind != LT_SYNTAX_NAME)
        return fail_here(p, "only a name can be assigned to; index the edit's path instead");
    const char *name = (*item)->text;
    LT_TRY(advance(p));
    LT_TRY(parse_formula(p, item));
    (*item)->keyword = name;
    return LT_OK;
}

static lt_code parse_bound(parser *p, lt_syntax **bound) {
    *bound = NULL;
    return sees(p, ":") || sees(p, ",") || sees(p, "]") ? LT_OK : parse_formula(p, bound);
}

static lt_code parse_index_item(parser *p, lt_syntax **item) {
    if (sees(p, "...")) {
        LT_TRY(make(p, LT_SYNTAX_ELLIPSIS, item));
        return advance(p);
    }
    lt_syntax *bound = NULL;
    if (!sees(p, ":"))
        LT_TRY(parse_formula(p, &bound));
    *item = bound;
    if (bound && !sees(p, ":"))
        return LT_OK;
    LT_TRY(make(p, LT_SYNTAX_SLICE, item));
    LT_TRY(adopt(p, *item, bound));
    for (int part = 1; part < 3; part++) {
        bound = NULL;
        if (sees(p, ":")) {
            LT_TRY(advance(p));
            LT_TRY(parse_bound(p, &bound));
        }
        LT_TRY(adopt(p, *item, bound));
    }
    return LT_OK;
}

// A formula in parentheses, or a tuple, which is taken as a list.
static lt_code parse_parenthesised(parser *p, lt_syntax **value) {
    LT_TRY(advance(p));
    LT_TRY(parse_formula(p, value));
    if (!sees(p, ","))
        return expect(p, ")", "')'");
    LT_TRY(wrap(p, LT_SYNTAX_LIST, value));
    LT_TRY(advance(p));
    return parse_items(p, parse_formula, ")", *value);
}

static lt_code parse_primary(parser *p, lt_syntax **value) {
    lt_token_kind kind = p->lexer.token.kind;
    if (sees(p, "("))
        return parse_parenthesised(p, value);
    if (sees(p, "[")) {
        LT_TRY(make(p, LT_SYNTAX_LIST, value));
        LT_TRY(advance(p));
        return parse_items(p, parse_formula, "]", *value);
    }
    if (kind != LT_TOKEN_NAME && kind != LT_TOKEN_NUMBER && kind != LT_TOKEN_STRING)
        return fail_expecting(p, "a value");
    LT_TRY(make(p,
                kind == LT_TOKEN_NAME     ? LT_SYNTAX_NAME
                : kind == LT_TOKEN_NUMBER ? LT_SYNTAX_NUMBER
                                          : LT_SYNTAX_STRING,
                value));
    LT_TRY(advance(p));
    if (kind != LT_TOKEN_NAME || !sees(p, "("))
        return LT_OK;
    (*value)->kind = LT_SYNTAX_CALL;
    LT_TRY(advance(p));
    return parse_items(p, parse_named, ")", *value);
}

static lt_code go_deeper(parser *p) {
    if (++p->depth <= p->limits->max_expression_depth)
        return LT_OK;
    return lt_fail(p->err, LT_RESOURCE_EXHAUSTED,
                   "it nests deeper than max_expression_depth, which is %" PRId64,
                   p->limits->max_expression_depth);
}

// Makes a member the call whose first argument is `*value`. So each method of a chain is a level.
static lt_code parse_method(parser *p, lt_syntax *member, lt_syntax **value) {
    member->kind = LT_SYNTAX_CALL;
    member->is_method = true;
    LT_TRY(adopt(p, member, *value));
    *value = member;
    LT_TRY(go_deeper(p));
    LT_TRY(advance(p));
    return parse_items(p, parse_named, ")", member);
}

static lt_code parse_postfix(parser *p, lt_syntax **value) {
    LT_TRY(parse_primary(p, value));
    for (bool has_suffixes = false; p->lexer.token.kind == LT_TOKEN_MEMBER || sees(p, "[");) {
        lt_syntax *suffix;
        LT_TRY(make(p, sees(p, "[") ? LT_SYNTAX_INDEX : LT_SYNTAX_MEMBER, &suffix));
        LT_TRY(advance(p));
        if (suffix->kind == LT_SYNTAX_MEMBER && sees(p, "(")) {
            LT_TRY(parse_method(p, suffix, value));
            has_suffixes = false;
            continue;
        }
        if (!has_suffixes)
            LT_TRY(wrap(p, LT_SYNTAX_POSTFIX, value));
        has_suffixes = true;
        LT_TRY(adopt(p, *value, suffix));
        if (suffix->kind == LT_SYNTAX_INDEX && sees(p, "]"))
            return fail_expecting(p, "an index");
        if (suffix->kind == LT_SYNTAX_INDEX)
            LT_TRY(parse_items(p, parse_index_item, "]", suffix));
    }
    return LT_OK;
}

static const lt_operator *seen_operator(const parser *p, int precedence) {
    for (int i = 0; i < LT_COUNT(operators); i++)
        if (operators[i].precedence == precedence && sees(p, operators[i].symbol))
            return &operators[i];
    return NULL;
}

// The operators of one precedence. They make one node however many there are, so that a long sum is
// not a deep tree.
static lt_code parse_chain(parser *p, int precedence, lt_syntax **value) {
    if (precedence == POWER)
        LT_TRY(parse_postfix(p, value));
    else
        LT_TRY(precedence == PRODUCT ? parse_signed(p, value)
                                     : parse_chain(p, precedence + 1, value));
    if (seen_operator(p, precedence))
        LT_TRY(wrap(p, LT_SYNTAX_CHAIN, value));
    for (const lt_operator *joiner; (joiner = seen_operator(p, precedence));) {
        if (precedence == COMPARISON && (*value)->children.count > 1)
            return fail_here(p, "comparisons do not chain: write (a < b) & (b < c)");
        int at = p->lexer.token.at;
        lt_syntax *operand;
        LT_TRY(advance(p));
        LT_TRY(precedence >= PRODUCT ? parse_signed(p, &operand)
                                     : parse_chain(p, precedence + 1, &operand));
        operand->joined_by = joiner;
        operand->joined_at = at;
        LT_TRY(adopt(p, *value, operand));
    }
    return LT_OK;
}

// Every recursion passes through here, so this is where depth is counted.
static lt_code parse_signed(parser *p, lt_syntax **value) {
    const int depth = p->depth;
    LT_TRY(go_deeper(p));
    if (sees(p, "-") || sees(p, "+") || sees(p, "~")) {
        const bool negate = sees(p, "-"), invert = sees(p, "~");
        LT_TRY(advance(p));
        LT_TRY(parse_signed(p, value));
        if (negate || invert)
            LT_TRY(wrap(p, negate ? LT_SYNTAX_NEGATE : LT_SYNTAX_INVERT, value));
    } else {
        LT_TRY(parse_chain(p, POWER, value));
    }
    p->depth = depth;
    return LT_OK;
}

static lt_code parse_formula(parser *p, lt_syntax **formula) {
    return parse_chain(p, COMPARISON, formula);
}

static lt_code skip_annotation(parser *p, const char *mark) {
    lt_syntax *annotation;
    if (!sees(p, mark))
        return LT_OK;
    LT_TRY(advance(p));
    return parse_formula(p, &annotation);
}

static lt_code parse_parameter(parser *p, lt_syntax **parameter) {
    if (p->lexer.token.kind != LT_TOKEN_NAME)
        return fail_expecting(p, "a parameter's name");
    LT_TRY(make(p, LT_SYNTAX_NAME, parameter));
    LT_TRY(advance(p));
    return skip_annotation(p, ":");
}

static lt_code parse_signature(parser *p, lt_script *script) {
    LT_TRY(advance(p));
    if (p->lexer.token.kind != LT_TOKEN_NAME)
        return fail_expecting(p, "the function's name");
    LT_TRY(advance(p));
    LT_TRY(expect(p, "(", "'('"));
    LT_TRY(parse_items(p, parse_parameter, ")", &script->parameters));
    LT_TRY(skip_annotation(p, "->"));
    return expect(p, ":", "':'");
}

static lt_code skip_newlines(parser *p) {
    while (p->lexer.token.kind == LT_TOKEN_NEWLINE)
        LT_TRY(advance(p));
    return LT_OK;
}

static lt_code parse_return(parser *p, lt_syntax *results) {
    do {
        lt_syntax *result;
        LT_TRY(advance(p));
        LT_TRY(parse_formula(p, &result));
        LT_TRY(adopt(p, results, result));
    } while (sees(p, ","));
    const lt_syntax *first = results->children.items[0];
    if (results->children.count == 1 && first->kind == LT_SYNTAX_LIST &&
        first->children.count > 0 && first->children.items[0]->kind == LT_SYNTAX_NAME)
        *results = *first; // return (D, c)
    LT_TRY(skip_newlines(p));
    return p->lexer.token.kind == LT_TOKEN_END ? LT_OK
                                               : fail_expecting(p, "nothing after the return");
}

static lt_code parse_script(parser *p, lt_script *script) {
    LT_TRY(advance(p));
    LT_TRY(skip_newlines(p));
    if (sees_word(p, "def")) {
        LT_TRY(parse_signature(p, script));
        LT_TRY(skip_newlines(p));
        if (p->lexer.token.kind == LT_TOKEN_STRING) // its docstring
            LT_TRY(advance(p));
        LT_TRY(skip_newlines(p));
    }
    do {
        if (sees_word(p, "return"))
            return parse_return(p, &script->results);
        lt_syntax *statement;
        LT_TRY(parse_named(p, &statement));
        LT_TRY(adopt(p, &script->statements, statement));
        if (p->lexer.token.kind != LT_TOKEN_NEWLINE && p->lexer.token.kind != LT_TOKEN_END)
            return fail_expecting(p, "an operator or the formula's end");
        LT_TRY(skip_newlines(p));
        if (!statement->keyword && p->lexer.token.kind != LT_TOKEN_END)
            return fail_here(p, "the formula before this one is neither assigned nor the result");
    } while (p->lexer.token.kind != LT_TOKEN_END);
    return LT_OK;
}

lt_code lt_parse(const char *source, const lt_limits *limits, lt_arena *arena,
                 const lt_script **script, lt_error *err) {
    if ((int64_t)strlen(source) > lt_min(limits->max_expression_bytes, INT32_MAX))
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "it is longer than max_expression_bytes, which is %" PRId64,
                       limits->max_expression_bytes);
    lt_script *parsed = LT_NEW(arena, lt_script, 1);
    if (!parsed)
        return lt_fail_memory(err);
    parsed->source = source;
    *script = parsed;
    parser p = {.lexer = {.source = source, .arena = arena}, .limits = limits, .err = err};
    return parse_script(&p, parsed);
}
