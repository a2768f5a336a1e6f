#include "trace/compile/layout_functions.h"

#include "base/util.h"

#include <math.h>

static lt_term *build_permute(lt_builder *c) {
    int order[LT_MAX_RANK] = {0};
    if (lt_axis_list_argument(c, 1, order) != lt_all_axes(c->first))
        return lt_build_refusal(c, c->arguments[1].at, "list every axis of %s",
                                lt_shape_text(&c->first->shape).text);
    return lt_build_permute(c, c->first, order);
}

static lt_term *build_transpose(lt_builder *c) {
    const int axis = lt_axis_argument(c, 1, 0, c->first->shape.rank);
    return lt_build_transpose(c, c->first, axis, lt_axis_argument(c, 2, 0, c->first->shape.rank));
}

static lt_term *build_reshape(lt_builder *c) {
    lt_term draft = {LT_TERM_RESHAPE, .inputs = {c->first}};
    draft.reshape.rank = lt_integers_argument(c, 1, draft.reshape.shape);
    for (int i = 0, open = 0; i < draft.reshape.rank; i++) {
        open += draft.reshape.shape[i] < 0;
        if (open > 1 || draft.reshape.shape[i] < -1)
            return lt_build_refusal(c, c->arguments[1].at,
                                    "one length may be -1, and none is otherwise negative");
    }
    return lt_build(c, &draft);
}

static lt_term *build_diagonal(lt_builder *c) {
    lt_term draft = {LT_TERM_DIAGONAL, .inputs = {c->first}};
    int *axes = draft.diagonal.axes;
    draft.diagonal.offset = lt_integer_argument(c, 1, 0);
    axes[0] = lt_axis_argument(c, 2, 0, c->first->shape.rank);
    axes[1] = lt_axis_argument(c, 3, 1, c->first->shape.rank);
    if (axes[0] == axes[1])
        return lt_build_refusal(c, c->at, "dim1 and dim2 are the same axis");
    return lt_build(c, &draft);
}

// Joining

enum { CONCAT, STACK };

static lt_term *part_to_join(lt_builder *c, const lt_bound *part) {
    lt_term *term = lt_tensor_of(c, part);
    if (c->variant == CONCAT)
        return term;
    return lt_build_unsqueeze(c, term, lt_axis_argument(c, 1, 0, term->shape.rank + 1), 1);
}

static lt_term *join(lt_builder *c, const lt_bound *parts, int count) {
    lt_term draft = {LT_TERM_CONCAT, .inputs = {&c->placeholder}};
    const int each = (int)lt_div_up(count, LT_TERM_INPUTS);
    for (int i = 0, done = 0; done < count; i++, done += each)
        draft.inputs[i] = each == 1 ? part_to_join(c, &parts[done])
                                    : join(c, &parts[done], (int)lt_min(each, count - done));
    draft.along.axis = lt_axis_argument(c, 1, 0, draft.inputs[0]->shape.rank);
    return lt_build(c, &draft);
}

static lt_term *build_joined(lt_builder *c) {
    const lt_bound *parts = &c->arguments[0];
    if (parts->kind != LT_BOUND_LIST)
        return lt_build_refusal(
            c, parts->at,
            "it takes a list of tensors, as in %s([a, b]), or a range of blocks, "
            "as in %s(layers[:].layer_output)",
            c->name, c->name);
    if (parts->count > 0)
        return join(c, parts->items, parts->count);
    if (!parts->of_blocks || c->variant == CONCAT)
        return lt_build_refusal(c, c->at, "it takes at least one tensor");
    return lt_build_move(c, parts->term, 0, 1, lt_axis_argument(c, 1, 0, parts->term->shape.rank));
}

// Moving and masking

static lt_term *roll_along(lt_builder *c, lt_term *a, int axis, int64_t shift) {
    if (lt_may_be_short(c, a, 1U << axis)) {
        const int last = lt_last_axis(a);
        lt_term *rows = lt_build_transpose(c, a, axis, last);
        lt_term *from = LT_WITH_NUMBER(c, SUBTRACT, lt_build_places(c, rows, last), (double)shift);
        from = LT_APPLY(c, REMAINDER, from, lt_build_count(c, rows, 1U << last));
        return lt_build_transpose(c, lt_build_gather(c, rows, from), axis, last);
    }
    const int64_t size = a->shape.shape[axis], cut = size ? (size - shift % size) % size : 0;
    if (cut == 0)
        return a;
    lt_term *tail = lt_build(c, &(lt_term){LT_TERM_SLICE, .inputs = {a},
                                           .along = {axis, {cut, 0, 1, .has_start = true}}});
    lt_term *head = lt_build(c, &(lt_term){LT_TERM_SLICE, .inputs = {a},
                                           .along = {axis, {0, cut, 1, .has_stop = true}}});
    return lt_build(c, &(lt_term){LT_TERM_CONCAT, .inputs = {tail, head}, .along = {axis}});
}

static lt_term *roll_flat(lt_builder *c, int64_t shift) {
    const lt_term *a = c->first;
    lt_term draft = {LT_TERM_RESHAPE, .reshape = {a->shape.rank}};
    for (int axis = 0, open = 0; axis < a->shape.rank; axis++) {
        const bool is_open = lt_may_be_short(c, a, 1U << axis);
        draft.reshape.shape[axis] = is_open ? -1 : a->shape.shape[axis];
        if ((open += is_open) > 1)
            return lt_build_refusal(c, c->at, "give dims, since two axes run over generated rows");
    }
    draft.inputs[0] = roll_along(c, lt_build_flatten(c, c->first), 0, shift);
    return lt_build(c, &draft);
}

static lt_term *build_roll(lt_builder *c) {
    int64_t shifts[LT_MAX_RANK] = {0};
    int axes[LT_MAX_RANK] = {0};
    const int count = lt_integers_argument(c, 1, shifts);
    for (int i = 0; i < count; i++)
        if (shifts[i] < -LT_LARGEST_FLOAT_INDEX / 2 || shifts[i] > LT_LARGEST_FLOAT_INDEX / 2)
            return lt_build_refusal(c, c->arguments[1].at, "a shift is at most %d in size",
                                    LT_LARGEST_FLOAT_INDEX / 2);
    if (count != (lt_is_given(c, 2) ? __builtin_popcount(lt_axis_list_argument(c, 2, axes)) : 1))
        return lt_build_refusal(c, c->arguments[1].at, "give one shift for each of dims");
    if (!lt_is_given(c, 2))
        return roll_flat(c, shifts[0]);
    lt_term *rolled = c->first;
    for (int i = 0; i < count; i++)
        rolled = roll_along(c, rolled, axes[i], shifts[i]);
    return rolled;
}

static lt_term *build_tril(lt_builder *c) {
    lt_term *a = c->first;
    if (a->shape.rank < 2)
        return lt_build_refusal(c, c->at, "it takes matrices, not %s",
                                lt_shape_text(&a->shape).text);
    lt_term *columns = lt_build_places(c, a, a->shape.rank - 1);
    lt_term *rows = lt_build_places(c, a, a->shape.rank - 2);
    lt_term *edge = LT_WITH_NUMBER(c, ADD, rows, (double)lt_integer_argument(c, 1, 0));
    lt_term *lower = lt_build_masked(c, LT_APPLY(c, LESS_EQUAL, columns, edge), a, 0);
    lower->boolean = a->boolean;
    return lower;
}

static lt_term *build_gather(lt_builder *c) {
    return lt_build_gather(c, c->first, lt_indices_argument(c, 1));
}

static lt_term *scatter(lt_builder *c, lt_term *base, lt_term *indices, lt_term *values) {
    return lt_build(
        c, &(lt_term){LT_TERM_SCATTER, .inputs = {base, indices, values}, .can_fault = true});
}

static lt_term *build_scatter(lt_builder *c) {
    lt_term *indices = lt_indices_argument(c, 1);
    return scatter(c, c->first, indices, lt_tensor_argument(c, 2));
}

// Making

static lt_term *build_zeros_like(lt_builder *c) {
    lt_term *zeros = lt_build_broadcast(c, lt_build_number(c, 0), c->first);
    zeros->integral = c->first->integral;
    zeros->boolean = c->first->boolean;
    return zeros;
}

// It scatters, so that a class which is out of range is a fault.
static lt_term *build_one_hot(lt_builder *c) {
    const int64_t classes = lt_integer_argument(c, 1, 0);
    if (classes < 1)
        return lt_build_refusal(c, c->arguments[1].at,
                                "give num_classes, since a shape must be known before the run");
    lt_term *indices = lt_build_unsqueeze(c, lt_indices_argument(c, 0), c->first->shape.rank, 1);
    lt_term *zeros = lt_build_range(c, LT_I32, 0, 0, classes);
    return scatter(c, zeros, indices, lt_build_number(c, 1));
}

static lt_term *build_arange(lt_builder *c) {
    const bool has_both = lt_is_given(c, 0) && lt_is_given(c, 1);
    const double start = has_both ? lt_number_argument(c, 0, 0) : 0;
    const double end = lt_number_argument(c, lt_is_given(c, 1), NAN);
    const double step = lt_number_argument(c, 2, 1), count = ceil((end - start) / step);
    if (!isfinite(count) || count < 0 || !isfinite(step))
        return lt_build_refusal(c, c->at, "it needs an end, and a step that leads there");
    bool integers = true;
    for (int i = 0; i < 3; i++)
        integers &= !lt_is_given(c, i) || lt_spell_out(c->b, c->arguments[i]).integer;
    if (integers && fmax(fabs(start), fabs(end)) > INT32_MAX)
        return lt_build_refusal(c, c->at, "its integers must fit int32");
    return lt_build_range(c, integers ? LT_I32 : LT_F32, start, step,
                          (int64_t)fmin(count, INT32_MAX));
}

const lt_builtin lt_layout_functions[] = {
    {"permute", build_permute, 2, {"a", "dims"}, .second_is_variadic = true},
    {"transpose", build_transpose, 3, {"a", "dim0", "dim1"}},
    {"reshape", build_reshape, 2, {"a", "shape"}, .second_is_variadic = true},
    {"diagonal", build_diagonal, 1, {"a", "offset", "dim1", "dim2"}},
    {"concat", build_joined, 1, {"tensors", "dim"}, CONCAT, .first_is_no_tensor = true},
    {"stack", build_joined, 1, {"tensors", "dim"}, STACK, .first_is_no_tensor = true},
    {"roll", build_roll, 2, {"a", "shifts", "dims"}},
    {"tril", build_tril, 1, {"a", "diagonal"}},
    {"gather", build_gather, 2, {"a", "indices"}},
    {"scatter", build_scatter, 3, {"a", "indices", "values"}},
    {"zeros_like", build_zeros_like, 1, {"a"}},
    {"one_hot", build_one_hot, 2, {"a", "num_classes"}},
    {"arange", build_arange, 0, {"start", "end", "step"}, .first_is_no_tensor = true},
    {0},
};
