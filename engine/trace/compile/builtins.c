#include "trace/compile/builtins.h"

#include "base/suggest.h"
#include "base/util.h"
#include "trace/compile/bind.h"
#include "trace/compile/emit.h"
#include "trace/compile/grad.h"

#include <inttypes.h>
#include <stdio.h>

enum { PARAMETERS = 5 };

typedef struct call call;

typedef struct {
    const char *name;
    lt_code (*bind)(const call *c, lt_term **term);
    int required;
    const char *parameters[PARAMETERS];
    int variant; // an lt_function, an lt_reduction or a flag, for a `bind` that serves several
} builtin;

struct call {
    lt_binder *b;
    const builtin *function;
    int at;
    lt_bound arguments[PARAMETERS]; // None where left out
    lt_term *first;                 // the first argument, unless that is a list of tensors
};

static bool given(const call *c, int argument) {
    return c->arguments[argument].kind != LT_BOUND_NONE;
}

static lt_code add(const call *c, const lt_term *draft, lt_term **term) {
    return lt_add_term(c->b, c->at, c->function->name, draft, term);
}

static lt_code integer_or(const call *c, int argument, int64_t otherwise, int64_t *integer) {
    *integer = otherwise;
    const lt_bound *value = &c->arguments[argument];
    if (value->kind == LT_BOUND_STRING)
        return lt_bind_fail(c->b, value->at, "%s must be a number",
                            c->function->parameters[argument]);
    return given(c, argument)
               ? lt_as_integer(c->b, value, c->function->parameters[argument], integer)
               : LT_OK;
}

static lt_code check_axis(const call *c, int at, int64_t number, int rank, int *axis) {
    if (number < -rank || number >= rank)
        return lt_bind_fail(c->b, at, "%s: there is no axis %" PRId64 " among %d",
                            c->function->name, number, rank);
    *axis = (int)(number < 0 ? number + rank : number);
    return LT_OK;
}

static lt_code axis_or(const call *c, int argument, int otherwise, int rank, int *axis) {
    int64_t number;
    LT_TRY(integer_or(c, argument, otherwise, &number));
    return check_axis(c, given(c, argument) ? c->arguments[argument].at : c->at, number, rank,
                      axis);
}

// An integer, or a list of them.
static lt_code integers(const call *c, int argument, int64_t list[LT_MAX_RANK], int *count) {
    const lt_bound *value = &c->arguments[argument];
    const lt_bound *items = value->kind == LT_BOUND_LIST ? value->items : value;
    *count = value->kind == LT_BOUND_LIST ? value->count : 1;
    if (*count > LT_MAX_RANK)
        return lt_bind_fail(c->b, value->at, "a tensor has at most %d axes", LT_MAX_RANK);
    for (int i = 0; i < *count; i++)
        LT_TRY(lt_as_integer(c->b, &items[i], c->function->parameters[argument], &list[i]));
    return LT_OK;
}

// Distinct axes of the first argument. `axes` gets them in order, and `mask` a bit for each.
static lt_code axis_list(const call *c, int argument, int axes[LT_MAX_RANK], unsigned *mask) {
    int64_t list[LT_MAX_RANK] = {0};
    int count, at = c->arguments[argument].at;
    LT_TRY(integers(c, argument, list, &count));
    *mask = 0;
    for (int i = 0; i < count; i++) {
        LT_TRY(check_axis(c, at, list[i], c->first->shape.rank, &axes[i]));
        if (*mask >> axes[i] & 1)
            return lt_bind_fail(c->b, at, "%s: axis %d is named twice", c->function->name, axes[i]);
        *mask |= 1U << axes[i];
    }
    return LT_OK;
}

// Which of two or three words a string argument is; the first if it is left out.
static lt_code choice(const call *c, int argument, const char *const words[3], int *chosen) {
    const lt_bound *value = &c->arguments[argument];
    for (*chosen = 0; *chosen < 3 && words[*chosen]; ++*chosen)
        if (!given(c, argument) ||
            (value->kind == LT_BOUND_STRING && strcmp(value->text, words[*chosen]) == 0))
            return LT_OK;
    return lt_bind_fail(c->b, value->at, "%s is \"%s\"%s%s%s or \"%s\"",
                        c->function->parameters[argument], words[0], words[2] ? ", \"" : "",
                        words[2] ? words[1] : "", words[2] ? "\"" : "", words[words[2] ? 2 : 1]);
}

static lt_code bind_elementwise(const call *c, lt_term **term) {
    lt_term *arguments[3] = {c->first};
    for (int i = 1; i < c->function->required; i++)
        LT_TRY(lt_as_term(c->b, &c->arguments[i], &arguments[i]));
    return lt_add_apply(c->b, c->at, c->function->name, (lt_function)c->function->variant,
                        arguments, term);
}

static lt_code bind_detach(const call *c, lt_term **term) {
    return add(c, &(lt_term){LT_TERM_DETACH, .inputs = {c->first}}, term);
}

static lt_code bind_grad(const call *c, lt_term **term) {
    return lt_bind_gradient(c->b, c->at, c->first, &c->arguments[1], term);
}

static lt_code bind_permute(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_PERMUTE, .inputs = {c->first}};
    unsigned mask;
    LT_TRY(axis_list(c, 1, draft.permutation, &mask));
    if (mask != (1U << c->first->shape.rank) - 1)
        return lt_bind_fail(c->b, c->arguments[1].at, "permute: list every axis of %s",
                            lt_shape_text(&c->first->shape).text);
    return add(c, &draft, term);
}

static lt_code bind_reshape(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_RESHAPE, .inputs = {c->first}};
    LT_TRY(integers(c, 1, draft.reshape.shape, &draft.reshape.rank));
    for (int i = 0, open = 0; i < draft.reshape.rank; i++) {
        open += draft.reshape.shape[i] < 0;
        if (open > 1 || draft.reshape.shape[i] < -1)
            return lt_bind_fail(c->b, c->arguments[1].at,
                                "reshape: one length may be -1, and none is otherwise negative");
    }
    return add(c, &draft, term);
}

static lt_code join(const call *c, const lt_bound *parts, int count, lt_term **term) {
    lt_term draft = {LT_TERM_CONCAT};
    int each = (int)lt_div_up(count, LT_TERM_INPUTS);
    for (int i = 0, done = 0; done < count; i++, done += each)
        LT_TRY(each == 1
                   ? lt_as_term(c->b, &parts[done], &draft.inputs[i])
                   : join(c, &parts[done], (int)lt_min(each, count - done), &draft.inputs[i]));
    if (!draft.inputs[0])
        return lt_bind_fail(c->b, c->at, "concat takes at least one tensor");
    LT_TRY(axis_or(c, 1, 0, draft.inputs[0]->shape.rank, &draft.along.axis));
    return add(c, &draft, term);
}

static lt_code bind_concat(const call *c, lt_term **term) {
    const lt_bound *parts = &c->arguments[0];
    if (parts->kind != LT_BOUND_LIST)
        return lt_bind_fail(c->b, parts->at, "concat takes a list of tensors: concat([a, b])");
    return join(c, parts->items, parts->count, term);
}

static lt_code bind_diagonal(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_DIAGONAL, .inputs = {c->first}};
    int *axes = draft.diagonal.axes;
    LT_TRY(integer_or(c, 1, 0, &draft.diagonal.offset));
    LT_TRY(axis_or(c, 2, 0, c->first->shape.rank, &axes[0]));
    LT_TRY(axis_or(c, 3, 1, c->first->shape.rank, &axes[1]));
    if (axes[0] == axes[1])
        return lt_bind_fail(c->b, c->at, "diagonal: dim1 and dim2 are the same axis");
    return add(c, &draft, term);
}

// The other axes are reduced row by row, and then the rows are folded in order, so that the result
// does not depend on how they are cut into steps.
static lt_code reduce_axes(const call *c, lt_reducing how, lt_term **term) {
    const lt_term *source = *term;
    unsigned rows = source->token_axis == LT_ABSENT_AXIS ? 0 : how.axes & 1U << source->token_axis;
    if (!rows || how.reduction == LT_ARGMAX)
        return add(c, &(lt_term){LT_TERM_REDUCE, .inputs = {*term}, .reducing = how}, term);
    for (int axis = 0; axis < source->shape.rank; axis++)
        if ((how.axes ^ rows) >> axis & 1)
            how.mean_of = lt_times(how.mean_of, source->shape.shape[axis]);
    lt_term within = {LT_TERM_REDUCE, .inputs = {*term},
                      .reducing = {how.reduction, how.axes ^ rows}};
    if (how.axes != rows)
        LT_TRY(add(c, &within, term));
    how.axes = rows;
    return add(c, &(lt_term){LT_TERM_FOLD, .inputs = {*term}, .reducing = how}, term);
}

enum { MEAN = LT_ARGMAX + 1, NORM };

// The root of a sum of squares. It avoids 0, where sqrt has no slope and a norm's is 0.
static lt_code add_root(const call *c, lt_term **term) {
    lt_term *squares = *term, *zero, *one;
    LT_TRY(lt_add_number(c->b, 0, &zero));
    LT_TRY(lt_add_number(c->b, 1, &one));
    LT_TRY(lt_add_apply(c->b, c->at, "", LT_FN_WHERE, (lt_term *[]){squares, squares, one}, term));
    LT_TRY(lt_add_apply(c->b, c->at, "", LT_FN_SQRT, (lt_term *[]){*term}, term));
    return lt_add_apply(c->b, c->at, "", LT_FN_WHERE, (lt_term *[]){squares, *term, zero}, term);
}

static lt_code bind_reduction(const call *c, lt_term **term) {
    int variant = c->function->variant, rank = c->first->shape.rank, axes[LT_MAX_RANK];
    lt_reducing how = {variant < MEAN ? (lt_reduction)variant : LT_SUM, (1U << rank) - 1,
                       variant == MEAN};
    int64_t keep;
    if (given(c, 1))
        LT_TRY(axis_list(c, 1, axes, &how.axes));
    if (given(c, 1) && !how.axes)
        return lt_bind_fail(c->b, c->arguments[1].at, "dim is empty; to reduce all, leave it out");
    LT_TRY(integer_or(c, 2, 0, &keep));
    *term = c->first;
    if (variant == NORM)
        LT_TRY(lt_add_apply(c->b, c->at, "", LT_FN_MULTIPLY, (lt_term *[]){*term, *term}, term));
    LT_TRY(reduce_axes(c, how, term));
    if (variant == NORM)
        LT_TRY(add_root(c, term));
    for (int axis = rank - 1; !keep && axis >= 0; axis--)
        if (how.axes >> axis & 1)
            LT_TRY(lt_add_along(c->b, c->at, LT_TERM_SELECT, axis, 0, term));
    return LT_OK;
}

// Swaps an axis with the last, for the ops that work along that.
static lt_code swap_with_last(const call *c, int axis, lt_term **term) {
    lt_term draft = {LT_TERM_PERMUTE, .inputs = {*term}};
    int last = (*term)->shape.rank - 1;
    for (int i = 0; i <= last; i++)
        draft.permutation[i] = i == axis ? last : i == last ? axis : i;
    return axis == last ? LT_OK : add(c, &draft, term);
}

static lt_code bind_softmax(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_SOFTMAX, .inputs = {c->first}, .softmax = {c->function->variant}};
    int axis;
    LT_TRY(axis_or(c, 1, -1, c->first->shape.rank, &axis));
    LT_TRY(swap_with_last(c, axis, &draft.inputs[0]));
    LT_TRY(add(c, &draft, term));
    return swap_with_last(c, axis, term);
}

static lt_code bind_cumulation(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_CUMULATE, .inputs = {c->first}};
    LT_TRY(axis_or(c, 1, -1, c->first->shape.rank, &draft.cumulating.axis));
    // Along the tokens a sum is kept in float32, so that one step can go on from another.
    draft.cumulating.how =
        (lt_cumulate_attributes){(lt_reduction)c->function->variant,
                                 .in_double = draft.cumulating.axis != c->first->token_axis};
    return add(c, &draft, term);
}

static lt_code bind_rms_norm(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_RMS_NORM, .inputs = {c->first}, .norm = {.epsilon = 1e-6F, .axes = 1}};
    int form, precision;
    if (given(c, 1)) {
        LT_TRY(lt_as_term(c->b, &c->arguments[1], &draft.inputs[1]));
        draft.norm.axes = draft.inputs[1]->shape.rank;
    }
    if (given(c, 2) && c->arguments[2].kind != LT_BOUND_NUMBER)
        return lt_bind_fail(c->b, c->arguments[2].at, "eps must be a number");
    if (given(c, 2))
        draft.norm.epsilon = (float)c->arguments[2].number;
    LT_TRY(choice(c, 3, (const char *[3]){"llama", "gemma"}, &form));
    LT_TRY(choice(c, 4, (const char *[3]){"float32", "float16"}, &precision));
    draft.norm.gemma = form;
    draft.norm.half_precision = draft.can_fault = precision;
    return add(c, &draft, term);
}

static lt_code bind_topk(const call *c, lt_term **term) {
    const lt_tensor *shape = &c->first->shape;
    lt_term draft = {LT_TERM_TOPK, .inputs = {c->first}};
    int axis;
    LT_TRY(integer_or(c, 1, 0, &draft.top.k));
    LT_TRY(axis_or(c, 2, -1, shape->rank, &axis));
    if (axis != shape->rank - 1 || shape->rank == LT_MAX_RANK ||
        shape->shape[axis] > LT_LARGEST_FLOAT_INDEX)
        return lt_bind_fail(c->b, c->at,
                            "topk works along the last of at most %d axes, of at most %d elements",
                            LT_MAX_RANK - 1, LT_LARGEST_FLOAT_INDEX);
    if (draft.top.k < 1 || draft.top.k > shape->shape[axis])
        return lt_bind_fail(c->b, c->arguments[1].at, "topk: k is %" PRId64 ", not 1 to %" PRId64,
                            draft.top.k, shape->shape[axis]);
    return add(c, &draft, term);
}

static lt_code split_topk(const call *c, lt_bound *value) {
    lt_bound *parts = LT_NEW(c->b->scratch, lt_bound, 2);
    if (!parts)
        return lt_fail_memory(c->b->err);
    for (int i = 0; i < 2; i++) {
        parts[i] = *value;
        parts[i].name = i ? "indices" : "values";
        LT_TRY(lt_add_along(c->b, c->at, LT_TERM_SELECT, value->term->shape.rank - 2, i,
                            &parts[i].term));
    }
    *value = (lt_bound){LT_BOUND_RECORD, c->at, .items = parts, .count = 2};
    return add(c, &(lt_term){LT_TERM_CAST, .inputs = {parts[1].term}, .cast = LT_I32},
               &parts[1].term);
}

static lt_code bind_gather(const call *c, lt_term **term) {
    lt_term draft = {(lt_term_kind)c->function->variant, .inputs = {c->first}, .can_fault = true};
    LT_TRY(lt_as_indices(c->b, &c->arguments[1], &draft.inputs[1]));
    if (draft.kind == LT_TERM_SCATTER)
        LT_TRY(lt_as_term(c->b, &c->arguments[2], &draft.inputs[2]));
    return add(c, &draft, term);
}

static lt_code bind_grouped_matmul(const call *c, lt_term **term) {
    lt_term draft = {LT_TERM_GROUPED_MATMUL, .inputs = {c->first}, .can_fault = true};
    int along;
    LT_TRY(lt_as_term(c->b, &c->arguments[1], &draft.inputs[1]));
    LT_TRY(lt_as_indices(c->b, &c->arguments[2], &draft.inputs[2]));
    LT_TRY(choice(c, 3, (const char *[3]){"m", "n", "k"}, &along));
    draft.grouping = (lt_grouping)(LT_ALONG_M + along);
    return add(c, &draft, term);
}

static lt_code bind_unembed(const call *c, lt_term **term) {
    lt_term norm = {LT_TERM_FINAL_NORM, .inputs = {c->first}}, **frozen = &norm.inputs[1];
    if (given(c, 1))
        LT_TRY(lt_as_term(c->b, &c->arguments[1], frozen));
    for (int i = 0; i < 2 && norm.inputs[i]; i++) {
        const lt_tensor *shape = &norm.inputs[i]->shape;
        if (shape->rank == 0 || shape->shape[shape->rank - 1] != c->b->compiler->facts->hidden)
            return lt_bind_fail(c->b, c->arguments[i].at,
                                "unembed takes rows of the stream, which is %d wide, not %s",
                                c->b->compiler->facts->hidden, lt_shape_text(shape).text);
    }
    // Each token's parts, its heads' say, go with that token's stream.
    while (*frozen && (*frozen)->token_axis == 0 && c->first->token_axis == 0 &&
           (*frozen)->shape.rank < c->first->shape.rank)
        LT_TRY(lt_add_along(c->b, c->at, LT_TERM_UNSQUEEZE, 1, 0, frozen));
    LT_TRY(add(c, &norm, term));
    return lt_add_head(c->b, c->at, given(c, 1), term);
}

#define UNARY(name, function) \
    { name, bind_elementwise, 1, {"a"}, LT_FN_##function }
#define REDUCTION(name, variant) \
    { name, bind_reduction, 1, {"a", "dim", "keepdim"}, variant }

static const builtin builtins[] = {
    UNARY("relu", RELU),
    UNARY("tanh", TANH),
    UNARY("sigmoid", SIGMOID),
    UNARY("silu", SILU),
    UNARY("hardswish", HARDSWISH),
    UNARY("gelu", GELU),
    UNARY("exp", EXP),
    UNARY("log", LOG),
    UNARY("sqrt", SQRT),
    UNARY("abs", ABS),
    UNARY("identity", IDENTITY),
    {"maximum", bind_elementwise, 2, {"a", "b"}, LT_FN_MAXIMUM},
    {"minimum", bind_elementwise, 2, {"a", "b"}, LT_FN_MINIMUM},
    {"multiply_add", bind_elementwise, 3, {"a", "b", "c"}, LT_FN_MULTIPLY_ADD},
    {"where", bind_elementwise, 3, {"condition", "a", "b"}, LT_FN_WHERE},
    {"permute", bind_permute, 2, {"a", "dims"}},
    {"reshape", bind_reshape, 2, {"a", "shape"}},
    {"concat", bind_concat, 1, {"tensors", "dim"}},
    {"diagonal", bind_diagonal, 1, {"a", "offset", "dim1", "dim2"}},
    REDUCTION("sum", LT_SUM),
    REDUCTION("max", LT_MAX),
    REDUCTION("min", LT_MIN),
    REDUCTION("argmax", LT_ARGMAX),
    REDUCTION("mean", MEAN),
    REDUCTION("norm", NORM),
    {"cumsum", bind_cumulation, 1, {"a", "dim"}, LT_SUM},
    {"cummax", bind_cumulation, 1, {"a", "dim"}, LT_MAX},
    {"softmax", bind_softmax, 1, {"a", "dim"}, false},
    {"log_softmax", bind_softmax, 1, {"a", "dim"}, true},
    {"rms_norm", bind_rms_norm, 1, {"a", "gain", "eps", "form", "precision"}},
    {"topk", bind_topk, 2, {"a", "k", "dim"}},
    {"gather", bind_gather, 2, {"a", "indices"}, LT_TERM_GATHER},
    {"scatter", bind_gather, 3, {"a", "indices", "values"}, LT_TERM_SCATTER},
    {"grouped_matmul", bind_grouped_matmul, 3, {"a", "b", "offsets", "along"}},
    {"unembed", bind_unembed, 1, {"a", "frozen"}},
    {"grad", bind_grad, 1, {"scalar", "name"}},
    {"detach", bind_detach, 1, {"a"}},
};

static lt_code find_builtin(call *c, const char *name) {
    lt_suggester near = {.wrong = name};
    for (c->function = builtins; c->function < builtins + LT_COUNT(builtins); c->function++)
        if (strcmp(c->function->name, name) == 0)
            return LT_OK;
    for (int i = 0; i < LT_COUNT(builtins); i++)
        lt_suggest_consider(&near, builtins[i].name);
    return lt_bind_fail(c->b, c->at, "unknown function \"%.80s\"%s", name, lt_suggest_text(&near));
}

static lt_code find_parameter(const call *c, const lt_syntax *argument, int *slot) {
    const char *const *parameters = c->function->parameters;
    char listed[80] = "";
    for (int i = 0; i < PARAMETERS && parameters[i]; i++) {
        if (argument->keyword ? strcmp(parameters[i], argument->keyword) == 0 : i == *slot) {
            *slot = i;
            return LT_OK;
        }
        size_t used = strlen(listed);
        snprintf(listed + used, sizeof listed - used, "%s%s", i ? ", " : "", parameters[i]);
    }
    if (!argument->keyword)
        return lt_bind_fail(c->b, argument->at, "%s has too many arguments", c->function->name);
    return lt_bind_fail(c->b, argument->at, "%s has no parameter \"%.80s\", only %s",
                        c->function->name, argument->keyword, listed);
}

static lt_code bind_arguments(call *c, const lt_syntax *syntax) {
    unsigned seen = 0;
    for (int i = 0; i < syntax->children.count; i++) {
        const lt_syntax *argument = syntax->children.items[i];
        int slot = i;
        LT_TRY(find_parameter(c, argument, &slot));
        // In PyTorch's norm(a, 1) the number is the order, so here it may not mean an axis.
        if (c->function->variant == NORM && c->function->bind == bind_reduction && slot > 0 &&
            !argument->keyword)
            return lt_bind_fail(c->b, argument->at, "norm is Euclidean, and its axes are dim=...");
        if (seen >> slot & 1)
            return lt_bind_fail(c->b, argument->at, "%s is given %s twice", c->function->name,
                                c->function->parameters[slot]);
        seen |= 1U << slot;
        LT_TRY(lt_bind(c->b, argument, &c->arguments[slot]));
    }
    for (int i = 0; i < c->function->required; i++)
        if (!given(c, i))
            return lt_bind_fail(c->b, c->at, "%s lacks its argument %s", c->function->name,
                                c->function->parameters[i]);
    return c->function->bind == bind_concat ? LT_OK : lt_as_term(c->b, &c->arguments[0], &c->first);
}

lt_code lt_bind_call(lt_binder *b, const lt_syntax *syntax, lt_bound *value) {
    call c = {.b = b, .at = syntax->at};
    LT_TRY(find_builtin(&c, syntax->text));
    LT_TRY(bind_arguments(&c, syntax));
    *value = (lt_bound){LT_BOUND_TERM, syntax->at};
    LT_TRY(c.function->bind(&c, &value->term));
    return c.function->bind == bind_topk ? split_topk(&c, value) : LT_OK;
}
