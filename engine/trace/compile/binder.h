// Gives a syntax tree its meaning for one run, as terms. Private to compiling.
#ifndef LT_TRACE_COMPILE_BINDER_H
#define LT_TRACE_COMPILE_BINDER_H

#include "trace/compile/compile.h"

// What a piece of syntax stands for. It becomes a term only when it must, since an axis or an index
// has to be known before the request runs.
typedef struct lt_bound {
    enum {
        LT_BOUND_NONE,
        LT_BOUND_NUMBER,
        LT_BOUND_STRING,
        LT_BOUND_LIST,
        LT_BOUND_RECORD, // named items: a topk's, or several results
        LT_BOUND_TERM,
    } kind;
    int at; // in the source
    double number;
    bool integer, boolean;
    const char *text;
    lt_term *term;
    struct lt_bound *items;
    int count;
    const char *name; // as an item of a record, or a variable
} lt_bound;

// An expression being bound. One that names a capture opens another for that capture's.
typedef struct lt_frame {
    int run;
    const lt_tap_spec *tap;
    const lt_path_ref *ref;
    const char *source; // that errors point into
    int indexed_run;    // whose prompt `prompt` is
    lt_map variables;
    const char *x_name; // the function form's first parameter
    lt_term *x;
    struct lt_frame *outer;
} lt_frame;

typedef struct {
    lt_compiler *compiler;
    lt_arena *scratch; // freed once the formula is done
    lt_error *err;
    int run;
    lt_tap_role role;
    lt_formula *formula;
    lt_frame *frame;
    int64_t steps, depth;

    lt_term *selected;  // an edit's x, with its rows rising
    lt_pick given_rows; // the same rows, in the order that its path gives

    // A few logits are read as a product of their own, which a gradient at the logits would miss.
    // So an expression that takes one is bound again, with `whole_logits`.
    bool whole_logits, wants_whole_logits;

    // What decides whether the formula can serve another run.
    LT_LIST(const char *) names_asked;
    bool personal, uses_prompt;
} lt_binder;

// bind.c

// Fails, pointing at a byte of the current source.
void lt_bind_complain(lt_binder *b, int at, const char *format, ...) LT_PRINTF(3, 4);
#define lt_bind_fail(b, at, ...) (lt_bind_complain(b, at, __VA_ARGS__), LT_INVALID_ARGUMENT)

lt_code lt_parse_once(lt_compiler *compiler, const char *source, const lt_script **script);
// The result of the current frame's tap.
lt_code lt_bind_tap(lt_binder *b, lt_bound *result);
lt_code lt_bind(lt_binder *b, const lt_syntax *syntax, lt_bound *value);
lt_code lt_bind_x(lt_binder *b, int at, lt_bound *value);

// terms.c

// Checks a term, gives it its shape, and adds a copy to the formula. A leaf comes with its shape.
// `what` names the operation in a message.
lt_code lt_add_term(lt_binder *b, int at, const char *what, const lt_term *draft, lt_term **term);
lt_code lt_add_apply(lt_binder *b, int at, const char *what, lt_function function,
                     lt_term *const *arguments, lt_term **term);
lt_code lt_add_number(lt_binder *b, double number, lt_term **term);
lt_code lt_add_indices(lt_binder *b, const int32_t *list, int64_t count, lt_term **term);
// A select, an unsqueeze or a take: `*term` is replaced with the result.
lt_code lt_add_along(lt_binder *b, int at, lt_term_kind kind, int axis, int64_t index,
                     lt_term **term);
lt_code lt_add_take(lt_binder *b, int at, int axis, const int32_t *list, int64_t count,
                    lt_term **term);
lt_code lt_add_matmul(lt_binder *b, int at, lt_term *left, lt_term *right, lt_term **term);
// The logits of every token, from the final norm's output.
lt_code lt_add_head(lt_binder *b, int at, bool linear, lt_term **term);

lt_code lt_as_term(lt_binder *b, const lt_bound *value, lt_term **term);
lt_code lt_as_indices(lt_binder *b, const lt_bound *value, lt_term **term);
// The int32 operand of that rank which `value` is, or NULL. Its data is on the host.
const lt_operand_spec *lt_known_operand(const lt_binder *b, const lt_bound *value, size_t rank);
// `value`, or its number if it is an int32 scalar operand or an element of a list of them.
lt_bound lt_spell_out(const lt_binder *b, lt_bound value);
// A string is the id of its token.
lt_code lt_as_integer(lt_binder *b, const lt_bound *value, const char *what, int64_t *integer);

// index.c

typedef struct {
    enum { LT_ITEM_SLICE, LT_ITEM_INTEGER, LT_ITEM_LIST, LT_ITEM_TENSOR, LT_ITEM_NEW_AXIS } kind;
    int at;
    lt_bounds bounds; // an integer is its start
    const int32_t *list;
    int64_t count;
    lt_term *term;
    const char *token; // if a quoted token gave one of its numbers
} lt_index_item;

// An item for every axis, and one for each new axis.
typedef struct {
    lt_index_item items[2 * LT_MAX_RANK];
    int count;
} lt_index;

// `syntax` may be NULL, for everything.
lt_code lt_bind_index(lt_binder *b, const lt_syntax *syntax, int rank, lt_index *index);
// What an integer, a slice or a list takes of `size`. Negative ones count back from `end`.
lt_code lt_resolve_item(lt_binder *b, const lt_index_item *item, const char *axis, int64_t size,
                        int64_t end, lt_pick *pick);
// Refuses a quoted token, for an axis that runs over positions.
lt_code lt_check_is_position(lt_binder *b, const lt_index_item *item);
lt_index_item lt_item_of_pick(const lt_pick *pick, int at);
lt_code lt_apply_index(lt_binder *b, const lt_index *index, lt_term **term);

// paths.c

// A name and what follows it.
typedef struct {
    const lt_syntax *head;
    lt_syntax *const *suffixes;
    int count;
} lt_path_syntax;

typedef struct {
    lt_path_ref ref;
    int suffixes_used;
    bool wildcard;
    lt_pick blocks; // that the wildcard stands for
} lt_found_path;

// A wildcard is taken as `block`. Where that is -1, only `wildcard` and `blocks` are found.
lt_code lt_find_path(lt_binder *b, lt_path_syntax path, int block, lt_found_path *found);
// The place's value in `run`, with its index applied.
lt_code lt_read_path(lt_binder *b, const lt_path_ref *ref, int run, bool before_edit,
                     lt_term **term);
lt_code lt_read_positions(lt_binder *b, const lt_path_ref *ref, int run, int at, lt_term **term);
// Sets the formula's target, and the binder's `selected` and `given_rows`.
lt_code lt_select_path(lt_binder *b, const lt_path_ref *ref);
// `selected`, with its rows in the order given.
lt_code lt_selected_as_given(lt_binder *b, lt_term **term);

// builtins.c

lt_code lt_bind_call(lt_binder *b, const lt_syntax *syntax, lt_bound *value);

// gradient_bind.c

// Makes `value` a constant to any gradient that does not go through `run`, which it was read from.
// The formula's terms from `first` on are those that reading it added.
lt_code lt_bind_as_constant(lt_binder *b, int run, int first, lt_bound *value);
// `name` is what the gradient is taken at, or None for x.
lt_code lt_bind_gradient(lt_binder *b, int at, lt_term *scalar, const lt_bound *name,
                         lt_term **term);

// edit.c

// Makes `value` the formula's result, as the new value of its target.
lt_code lt_assign_edit(lt_binder *b, lt_term *value);
// Checks what a finished edit reads, and works out how it can be run and shared.
lt_code lt_review_edit(lt_binder *b);

#endif
