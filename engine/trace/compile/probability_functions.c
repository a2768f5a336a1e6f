#include "trace/compile/probability_functions.h"

#include <inttypes.h>

static lt_term *softmax(lt_builder *c, lt_term *logits, bool logarithm) {
    return lt_build(c, &(lt_term){LT_TERM_SOFTMAX, .inputs = {logits}, .softmax = {logarithm}});
}

static lt_term *build_softmax(lt_builder *c) {
    const int axis = lt_axis_argument(c, 1, -1, c->first->shape.rank),
              last = lt_last_axis(c->first);
    lt_term *rows = lt_build_transpose(c, c->first, axis, last);
    return lt_build_transpose(c, softmax(c, rows, c->variant), axis, last);
}

static lt_term *sum_last_axis(lt_builder *c, lt_term *a) {
    const unsigned last = 1U << lt_last_axis(a);
    return lt_build_drop(c, lt_build_reduce(c, LT_SUM, a, last), last);
}

// What has no probability counts for nothing, even if its value is infinite.
static lt_term *expectation(lt_builder *c, lt_term *log_probabilities, lt_term *values) {
    lt_term *probabilities = LT_APPLY(c, EXP, log_probabilities);
    lt_term *counted = lt_build_masked(c, probabilities, values, 0);
    return sum_last_axis(c, LT_APPLY(c, MULTIPLY, probabilities, counted));
}

static lt_term *build_entropy(lt_builder *c) {
    lt_term *logs = softmax(c, c->first, true);
    return expectation(c, logs, LT_APPLY(c, NEGATE, logs));
}

static lt_term *build_kl(lt_builder *c) {
    lt_term *p = softmax(c, c->first, true), *q = softmax(c, lt_tensor_argument(c, 1), true);
    if (p->shape.shape[lt_last_axis(p)] != q->shape.shape[lt_last_axis(q)])
        return lt_build_refusal(c, c->at, "%s and %s differ in their last axis",
                                lt_shape_text(&p->shape).text, lt_shape_text(&q->shape).text);
    return expectation(c, p, LT_APPLY(c, SUBTRACT, p, q));
}

// cross_entropy

enum { TARGET = 1, WEIGHT, IGNORE_INDEX, REDUCTION, LABEL_SMOOTHING };

typedef struct {
    lt_term *losses; // of each row
    lt_term *shares; // what each row adds to a mean's divisor; NULL if each adds 1
} row_losses;

// `surprises` are the negated log-probabilities, times any weights of the classes.
static row_losses losses_of_classes(lt_builder *c, lt_term *logs, lt_term *surprises,
                                    lt_term *weights) {
    const int last = lt_last_axis(logs);
    lt_term *target = lt_indices_argument(c, TARGET);
    lt_term *kept =
        LT_WITH_NUMBER(c, NOT_EQUAL, target, (double)lt_integer_argument(c, IGNORE_INDEX, -100));
    lt_term *classes = lt_build_unsqueeze(c, lt_build_masked(c, kept, target, 0), last, 1);
    lt_term *losses =
        LT_APPLY(c, NEGATE, lt_build_select(c, lt_build_gather(c, logs, classes), last, 0));
    lt_term *shares = kept;
    if (weights) {
        shares = lt_build_select(c, lt_build_gather(c, weights, classes), last, 0);
        losses = LT_APPLY(c, MULTIPLY, losses, shares);
        shares = lt_build_masked(c, kept, shares, 0);
    }
    const double smoothing = lt_number_argument(c, LABEL_SMOOTHING, 0);
    if (smoothing > 0) {
        lt_term *even = LT_WITH_NUMBER(c, MULTIPLY, sum_last_axis(c, surprises),
                                       smoothing / (double)logs->shape.shape[last]);
        losses = LT_APPLY(c, MULTIPLY_ADD, losses, lt_build_number(c, 1 - smoothing), even);
    }
    return (row_losses){lt_build_masked(c, kept, losses, 0), shares};
}

static row_losses losses_of_probabilities(lt_builder *c, lt_term *surprises, lt_term *target) {
    const double smoothing = lt_number_argument(c, LABEL_SMOOTHING, 0);
    if (lt_is_given(c, IGNORE_INDEX))
        lt_build_refusal(c, c->arguments[IGNORE_INDEX].at,
                         "ignore_index needs a target of classes");
    if (smoothing > 0) {
        lt_term *even =
            lt_build_number(c, smoothing / (double)target->shape.shape[lt_last_axis(target)]);
        target = LT_APPLY(c, MULTIPLY_ADD, target, lt_build_number(c, 1 - smoothing), even);
    }
    return (row_losses){sum_last_axis(c, LT_APPLY(c, MULTIPLY, surprises, target))};
}

static lt_term *build_cross_entropy(lt_builder *c) {
    enum { MEAN, SUM, NONE };
    lt_term *logs = softmax(c, c->first, true), *target = lt_tensor_argument(c, TARGET);
    lt_term *weights = lt_is_given(c, WEIGHT) ? lt_tensor_argument(c, WEIGHT) : NULL;
    const int reduction =
        lt_choice_argument(c, REDUCTION, (const char *[3]){"mean", "sum", "none"});
    const double smoothing = lt_number_argument(c, LABEL_SMOOTHING, 0);
    if (c->code != LT_OK)
        return logs;
    const lt_tensor rows = lt_select(logs->shape, lt_last_axis(logs), 0);
    const int64_t classes = logs->shape.shape[lt_last_axis(logs)];
    const bool of_classes = lt_same_shape(&target->shape, &rows);
    if (!of_classes && !lt_same_shape(&target->shape, &logs->shape))
        return lt_build_refusal(
            c, c->arguments[TARGET].at,
            "the target is %s, and neither classes of %s nor probabilities of %s",
            lt_shape_text(&target->shape).text, lt_shape_text(&rows).text,
            lt_shape_text(&logs->shape).text);
    if (weights && (weights->shape.rank != 1 || weights->shape.shape[0] != classes))
        return lt_build_refusal(c, c->arguments[WEIGHT].at,
                                "give a weight for each of the %" PRId64 " classes", classes);
    if (smoothing < 0 || smoothing > 1)
        return lt_build_refusal(c, c->arguments[LABEL_SMOOTHING].at,
                                "label_smoothing is from 0 to 1");

    lt_term *surprises = LT_APPLY(c, NEGATE, weights ? LT_APPLY(c, MULTIPLY, logs, weights) : logs);
    const row_losses each = of_classes ? losses_of_classes(c, logs, surprises, weights)
                                       : losses_of_probabilities(c, surprises, target);
    const unsigned axes = lt_all_axes(each.losses);
    if (reduction == NONE)
        return each.losses;
    if (reduction == MEAN && !each.shares)
        return lt_build_drop(c, lt_build_mean(c, each.losses, axes), axes);
    lt_term *total = lt_build_reduce(c, LT_SUM, each.losses, axes);
    if (reduction == MEAN) // The losses' rows are those that the run has reached.
        total = LT_APPLY(
            c, DIVIDE, total,
            lt_build_reduce(c, LT_SUM, lt_build_broadcast(c, each.shares, each.losses), axes));
    return lt_build_drop(c, total, axes);
}

const lt_builtin lt_probability_functions[] = {
    {"softmax", build_softmax, 1, {"a", "dim"}, false},
    {"log_softmax", build_softmax, 1, {"a", "dim"}, true},
    {"entropy", build_entropy, 1, {"logits"}},
    {"kl", build_kl, 2, {"p", "q"}},
    {"cross_entropy",
     build_cross_entropy,
     2,
     {"logits", "target", "weight", "ignore_index", "reduction", "label_smoothing"},
     .positional = 3},
    {0},
};
