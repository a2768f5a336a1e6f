// The parser of paths and expressions. It knows no model and no names.
//
//     const lt_script *script;
//     LT_TRY(lt_parse("f = x * 2; relu(f)", &limits, &arena, &script, err));
//
// The tree lives in the arena, and borrows the source.
#ifndef LT_TRACE_EXPR_SYNTAX_H
#define LT_TRACE_EXPR_SYNTAX_H

#include "base/arena.h"
#include "ops/program.h"
#include "trace/expr/lexer.h"
#include "trace/expr/limits.h"

typedef enum {
    LT_SYNTAX_NUMBER,
    LT_SYNTAX_STRING,
    LT_SYNTAX_NAME,
    LT_SYNTAX_LIST,
    LT_SYNTAX_CALL,    // of `text`
    LT_SYNTAX_NEGATE,  // of its one child
    LT_SYNTAX_INVERT,  // likewise
    LT_SYNTAX_CHAIN,   // each child after the first is joined on by its `joined_by`, left to right
    LT_SYNTAX_POSTFIX, // a child, then the members and indices that follow it
    LT_SYNTAX_MEMBER,  // `text` is a name, an integer or "*"
    LT_SYNTAX_INDEX,
    LT_SYNTAX_SLICE, // three children, each of which may be NULL
    LT_SYNTAX_ELLIPSIS,
} lt_syntax_kind;

typedef struct {
    const char *symbol;
    lt_function function; // LT_FUNCTION_COUNT for the matrix product
    int precedence;
} lt_operator;

typedef struct lt_syntax {
    lt_syntax_kind kind;
    int at; // a byte of the source
    const char *text;
    double number;
    bool integer;
    bool is_method;      // a call that was written after its first argument, as x.sum()
    const char *keyword; // of a call's argument, or the name that a statement assigns
    const lt_operator *joined_by;
    int joined_at;
    LT_LIST(struct lt_syntax *) children;
} lt_syntax;

typedef struct {
    const char *source;
    lt_syntax parameters; // names, in the function form
    lt_syntax statements;
    lt_syntax results; // what follows `return`; none where the last statement is the result
} lt_script;

lt_code lt_parse(const char *source, const lt_limits *limits, lt_arena *arena,
                 const lt_script **script, lt_error *err);

#endif
