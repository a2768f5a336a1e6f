#include "trace/compile/reduction_functions.h"

#include <math.h>
#include <string.h>

static lt_term *build_reduction(lt_builder *c) {
    const unsigned axes = lt_reduced_axes_argument(c, 1);
    return lt_keepdim_argument(c, 2, lt_build_reduce(c, (lt_reduction)c->variant, c->first, axes),
                               axes);
}

static lt_term *build_argmin(lt_builder *c) {
    const unsigned axes = lt_reduced_axes_argument(c, 1);
    lt_term *negated = LT_APPLY(c, NEGATE, c->first);
    return lt_keepdim_argument(c, 2, lt_build_reduce(c, LT_ARGMAX, negated, axes), axes);
}

static lt_term *build_mean(lt_builder *c) {
    const unsigned axes = lt_reduced_axes_argument(c, 1);
    return lt_keepdim_argument(c, 2, lt_build_mean(c, c->first, axes), axes);
}

// Whether any of some comparisons holds. It sums, since there may be none.
static lt_term *any_of(lt_builder *c, lt_term *comparisons, unsigned axes, bool negated) {
    lt_term *count = lt_build_reduce(c, LT_SUM, comparisons, axes);
    return negated ? LT_WITH_NUMBER(c, EQUAL, count, 0) : LT_WITH_NUMBER(c, NOT_EQUAL, count, 0);
}

enum { ANY, ALL };

static lt_term *build_any_or_all(lt_builder *c) {
    const unsigned axes = lt_reduced_axes_argument(c, 1);
    lt_term *decides = c->variant == ALL ? LT_WITH_NUMBER(c, EQUAL, c->first, 0)
                                         : LT_WITH_NUMBER(c, NOT_EQUAL, c->first, 0);
    return lt_keepdim_argument(c, 2, any_of(c, decides, axes, c->variant == ALL), axes);
}

static lt_term *build_isin(lt_builder *c) {
    const int axis = c->first->shape.rank;
    lt_term *elements = lt_build_unsqueeze(c, c->first, axis, 1);
    lt_term *equal = LT_APPLY(c, EQUAL, elements, lt_build_flatten(c, lt_tensor_argument(c, 1)));
    return lt_build_select(c, any_of(c, equal, 1U << axis, lt_integer_argument(c, 2, 0)), axis, 0);
}

// A power of what is not negative. It avoids 0, where a root has no slope and a norm's is 0.
static lt_term *power_of(lt_builder *c, lt_term *size, double exponent) {
    lt_term *safe = lt_build_masked(c, size, size, 1);
    lt_term *power =
        exponent == 0.5 ? LT_APPLY(c, SQRT, safe) : LT_WITH_NUMBER(c, POWER, safe, exponent);
    return lt_build_masked(c, size, power, exponent > 0 ? 0 : INFINITY);
}

lt_term *lt_build_norm(lt_builder *c, lt_term *a, double p, unsigned axes) {
    if (p == 2)
        return power_of(c, lt_build_reduce(c, LT_SUM, LT_APPLY(c, MULTIPLY, a, a), axes), 0.5);
    if (p == 0)
        return lt_build_reduce(c, LT_SUM, LT_WITH_NUMBER(c, NOT_EQUAL, a, 0), axes);
    lt_term *size = LT_APPLY(c, ABS, a);
    if (p == 1 || isinf(p))
        return lt_build_reduce(c, p == 1 ? LT_SUM : p > 0 ? LT_MAX : LT_MIN, size, axes);
    return power_of(c, lt_build_reduce(c, LT_SUM, power_of(c, size, p), axes), 1 / p);
}

static lt_term *build_norm(lt_builder *c) {
    const lt_bound *order = &c->arguments[1];
    const bool frobenius = order->kind == LT_BOUND_STRING && strcmp(order->text, "fro") == 0;
    const double p = frobenius ? 2 : lt_number_argument(c, 1, 2);
    const unsigned axes = lt_reduced_axes_argument(c, 2);
    return lt_keepdim_argument(c, 3, lt_build_norm(c, c->first, p, axes), axes);
}

// It takes the largest out first, unless that is infinite.
static lt_term *build_logsumexp(lt_builder *c) {
    const unsigned axes = lt_reduced_axes_argument(c, 1);
    lt_term *top = lt_build_reduce(c, LT_MAX, lt_build_detach(c, c->first), axes);
    top = lt_build_masked(c, LT_WITH_NUMBER(c, LESS, LT_APPLY(c, ABS, top), INFINITY), top, 0);
    lt_term *shares = LT_APPLY(c, EXP, LT_APPLY(c, SUBTRACT, c->first, top));
    lt_term *total = LT_APPLY(c, LOG, lt_build_reduce(c, LT_SUM, shares, axes));
    return lt_keepdim_argument(c, 2, LT_APPLY(c, ADD, total, top), axes);
}

enum { VARIANCE, DEVIATION };

static lt_term *build_spread(lt_builder *c) {
    enum { DIM = 1, UNBIASED, KEEPDIM, CORRECTION };
    if (c->arguments[DIM].boolean && !lt_is_given(c, UNBIASED)) { // as in PyTorch's std(a, False)
        c->arguments[UNBIASED] = c->arguments[DIM];
        c->arguments[DIM].kind = LT_BOUND_NONE;
    }
    if (lt_is_given(c, UNBIASED) && lt_is_given(c, CORRECTION))
        return lt_build_refusal(c, c->at, "give unbiased or correction, and not both");
    const unsigned axes = lt_reduced_axes_argument(c, DIM);
    lt_term *centred = LT_APPLY(c, SUBTRACT, c->first, lt_build_mean(c, c->first, axes));
    lt_term *squares = lt_build_reduce(c, LT_SUM, LT_APPLY(c, MULTIPLY, centred, centred), axes);
    lt_term *correction =
        lt_tensor_argument_or(c, CORRECTION, lt_integer_argument(c, UNBIASED, 1) != 0);
    lt_term *freedom = LT_APPLY(c, SUBTRACT, lt_build_count(c, c->first, axes), correction);
    lt_term *variance = LT_APPLY(c, DIVIDE, squares, LT_APPLY(c, RELU, freedom));
    return lt_keepdim_argument(
        c, KEEPDIM, c->variant == VARIANCE ? variance : power_of(c, variance, 0.5), axes);
}

static lt_term *build_cumulation(lt_builder *c) {
    const int axis = lt_axis_argument(c, 1, -1, c->first->shape.rank);
    return lt_build_cumulate(c, (lt_reduction)c->variant, c->first, axis);
}

#define REDUCTION(name, build, variant) \
    { name, build, 1, {"a", "dim", "keepdim"}, variant }
#define SPREAD(name, variant)                                                              \
    {                                                                                      \
        name, build_spread, 1, {"a", "dim", "unbiased", "keepdim", "correction"}, variant, \
            .positional = 4                                                                \
    }

const lt_builtin lt_reduction_functions[] = {
    REDUCTION("sum", build_reduction, LT_SUM),
    REDUCTION("max", build_reduction, LT_MAX),
    REDUCTION("min", build_reduction, LT_MIN),
    REDUCTION("argmax", build_reduction, LT_ARGMAX),
    REDUCTION("argmin", build_argmin, 0),
    REDUCTION("mean", build_mean, 0),
    REDUCTION("logsumexp", build_logsumexp, 0),
    REDUCTION("any", build_any_or_all, ANY),
    REDUCTION("all", build_any_or_all, ALL),
    SPREAD("var", VARIANCE),
    SPREAD("std", DEVIATION),
    {"norm", build_norm, 1, {"a", "p", "dim", "keepdim"}},
    {"isin", build_isin, 2, {"elements", "test_elements", "invert"}, .positional = 2},
    {"cumsum", build_cumulation, 1, {"a", "dim"}, LT_SUM},
    {"cummax", build_cumulation, 1, {"a", "dim"}, LT_MAX},
    {0},
};
