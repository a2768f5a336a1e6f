#include "trace/compile/einsum.h"

#include "base/util.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

// An axis has a label. The first labels are those of "...", aligned at their end as in
// broadcasting, and the letters follow in the order that an implicit result has them.
static const char LABELS[] = "......ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
enum { FIRST_LETTER = LT_MAX_RANK, LABEL_COUNT = sizeof LABELS - 1, MOST_FACTORS = 16 };
// It labels an axis of one that makes a vector a matrix. No factor has it.
enum { NO_LABEL = LABEL_COUNT };

typedef uint64_t label_set;

typedef struct {
    int count;
    int at[2 * LT_MAX_RANK + 2];
} label_list;

typedef struct {
    lt_term *term;
    label_list labels;
} factor;

typedef struct {
    lt_builder *c;
    factor factors[MOST_FACTORS];
    int count;
    label_list result;
    int64_t lengths[LABEL_COUNT];
} equation;

static label_set only(int label) {
    return (label_set)1 << label;
}

static label_set set_of(const label_list *labels) {
    label_set set = 0;
    for (int i = 0; i < labels->count; i++)
        set |= only(labels->at[i]);
    return set;
}

static int find_label(const label_list *labels, int label) {
    for (int i = 0; i < labels->count; i++)
        if (labels->at[i] == label)
            return i;
    return -1;
}

static void append(label_list *labels, int label) {
    labels->at[labels->count++] = label;
}

// Appends those of `from` that are in a set.
static void append_some(label_list *labels, const label_list *from, label_set set) {
    for (int i = 0; i < from->count; i++)
        if (set & only(from->at[i]))
            append(labels, from->at[i]);
}

static void remove_axis(label_list *labels, int axis) {
    memmove(&labels->at[axis], &labels->at[axis + 1],
            (size_t)(--labels->count - axis) * sizeof(int));
}

// Reading the equation

// Reads up to `end`. "..." stands for `dotted` axes. It stops once there are too many labels.
static label_list read_labels(lt_builder *c, const char *text, const char *end, int dotted) {
    label_list labels = {0};
    for (bool has_dots = false; text < end && labels.count <= LT_MAX_RANK; text++) {
        const char *letter = strchr(LABELS + FIRST_LETTER, *text);
        if (letter) {
            append(&labels, (int)(letter - LABELS));
        } else if (!has_dots && strncmp(text, "...", 3) == 0) {
            for (int label = FIRST_LETTER - dotted; label < FIRST_LETTER; label++)
                append(&labels, label);
            has_dots = true;
            text += 2;
        } else if (*text != ' ') {
            lt_build_refusal(c, c->arguments[0].at,
                             "each part of the equation has letters, and at most one ...");
        }
    }
    return labels;
}

static void read_factor(equation *e, const char *text, const char *end, const lt_bound *value) {
    factor *f = &e->factors[e->count++];
    f->term = lt_tensor_of(e->c, value);
    const int dotted = f->term->shape.rank - read_labels(e->c, text, end, 0).count;
    f->labels = read_labels(e->c, text, end, (int)lt_max(dotted, 0));
    if (f->labels.count != f->term->shape.rank)
        lt_build_refusal(e->c, value->at, "\"%.*s\" does not label the axes of %s",
                         (int)lt_min(end - text, 40), text, lt_shape_text(&f->term->shape).text);
}

// Without an arrow, the result has the axes of "...", and the letters that come only once.
static void read_result(equation *e, const char *arrow) {
    label_set seen = 0, repeated = 0;
    for (const factor *f = e->factors; f < e->factors + e->count; f++) {
        for (int i = 0; i < f->labels.count; i++) {
            repeated |= f->labels.at[i] >= FIRST_LETTER ? seen & only(f->labels.at[i]) : 0;
            seen |= only(f->labels.at[i]);
        }
    }
    if (arrow)
        e->result = read_labels(e->c, arrow + 2, arrow + strlen(arrow),
                                __builtin_popcountll(seen & (only(FIRST_LETTER) - 1)));
    for (int label = 0; !arrow && label < LABEL_COUNT && e->result.count <= LT_MAX_RANK; label++)
        if (seen & ~repeated & only(label))
            append(&e->result, label);
    const int at = e->c->arguments[0].at;
    if (e->result.count > LT_MAX_RANK)
        lt_build_refusal(e->c, at, "a tensor has at most %d axes", LT_MAX_RANK);
    if (__builtin_popcountll(set_of(&e->result) & seen) != e->result.count)
        lt_build_refusal(e->c, at,
                         "each letter of the result comes once there, and labels an operand");
}

static void read_equation(equation *e, const char *text, const lt_bound *operands) {
    const char *arrow = strstr(text, "->"), *end = arrow ? arrow : text + strlen(text);
    int wanted = 1;
    for (const char *at = text; at < end; at++)
        wanted += *at == ',';
    const bool listed = operands->kind == LT_BOUND_LIST && operands->count > 0 &&
                        (wanted > 1 || operands->items[0].kind == LT_BOUND_TERM);
    const int given = listed ? operands->count : 1;
    if (wanted != given)
        lt_build_refusal(e->c, e->c->at, "the equation has %d operands, and it is given %d", wanted,
                         given);
    if (wanted > MOST_FACTORS)
        lt_build_refusal(e->c, e->c->at, "it takes at most %d operands", MOST_FACTORS);
    for (int i = 0; e->c->code == LT_OK && i < wanted; i++) {
        const char *stop = i + 1 < wanted ? text + strcspn(text, ",") : end;
        read_factor(e, text, stop, listed ? &operands->items[i] : operands);
        text = stop + 1;
    }
    if (e->c->code == LT_OK)
        read_result(e, arrow);
}

// Preparing the factors

static void take_diagonals(lt_builder *c, factor *f) {
    for (int axis = 1; axis < f->labels.count && c->code == LT_OK; axis++) {
        const int label = f->labels.at[axis], earlier = find_label(&f->labels, label);
        if (earlier == axis)
            continue;
        if (f->term->shape.shape[earlier] != f->term->shape.shape[axis])
            lt_build_refusal(c, c->at, "%c labels axes of different lengths in %s", LABELS[label],
                             lt_shape_text(&f->term->shape).text);
        f->term = lt_build(
            c, &(lt_term){LT_TERM_DIAGONAL, .inputs = {f->term}, .diagonal = {0, {earlier, axis}}});
        remove_axis(&f->labels, axis);
        remove_axis(&f->labels, earlier);
        append(&f->labels, label);
        axis = 0;
    }
}

static void find_lengths(equation *e) {
    for (int label = 0; label < LABEL_COUNT; label++)
        e->lengths[label] = 1;
    for (const factor *f = e->factors; f < e->factors + e->count; f++) {
        for (int axis = 0; axis < f->labels.count; axis++) {
            int64_t *known = &e->lengths[f->labels.at[axis]], length = f->term->shape.shape[axis];
            if (length != 1 && *known != 1 && length != *known)
                lt_build_refusal(e->c, e->c->at,
                                 "the axis %c is both %" PRId64 " and %" PRId64 " long",
                                 LABELS[f->labels.at[axis]], *known, length);
            *known = length == 1 ? *known : length;
        }
    }
}

// An axis of one that is broadcast is as good as absent.
static void drop_stretched_axes(const equation *e, factor *f) {
    for (int axis = f->labels.count - 1; axis >= 0 && e->c->code == LT_OK; axis--) {
        if (f->term->shape.shape[axis] == e->lengths[f->labels.at[axis]])
            continue;
        if (axis == f->term->token_axis || f->term->others_row_axes >> axis & 1)
            lt_build_refusal(
                e->c, e->c->at,
                "a token axis of 1 row is never stretched; drop it with an integer index");
        f->term = lt_build_select(e->c, f->term, axis, 0);
        remove_axis(&f->labels, axis);
    }
}

// Multiplying

static void sum_all_but(lt_builder *c, factor *f, label_set kept) {
    unsigned axes = 0;
    for (int axis = f->labels.count - 1; axis >= 0; axis--) {
        if (!(kept & only(f->labels.at[axis]))) {
            axes |= 1U << axis;
            remove_axis(&f->labels, axis);
        }
    }
    if (axes)
        f->term = lt_build_drop(c, lt_build_reduce(c, LT_SUM, f->term, axes), axes);
}

// The factor with its axes in that order, and axes of one for the labels that it lacks. Leading
// ones are left to broadcasting, as long as `least_rank` axes remain.
static lt_term *arranged(lt_builder *c, const factor *f, const label_list *layout, int least_rank) {
    int order[LT_MAX_RANK] = {0}, placed = 0;
    for (int i = 0; i < layout->count; i++)
        if (find_label(&f->labels, layout->at[i]) >= 0)
            order[placed++] = find_label(&f->labels, layout->at[i]);
    lt_term *term = lt_build_permute(c, f->term, order);
    for (int i = 0, axis = 0; i < layout->count; i++) {
        if (find_label(&f->labels, layout->at[i]) >= 0)
            axis++;
        else if (axis > 0 || layout->count - i <= least_rank)
            term = lt_build_unsqueeze(c, term, axis++, 1);
    }
    return term;
}

// Whether a reshape can make one axis of those with these labels, however many rows the runs reach.
static bool can_merge(const factor *f, label_set merged) {
    for (int axis = 0; axis < f->labels.count; axis++)
        if (f->term->may_shrink >> axis & 1 &&
            (axis != f->term->token_axis || merged & only(f->labels.at[axis])))
            return false;
    return true;
}

// Makes one last axis of those in `merged`, under the first of their labels.
static void merge_axes(lt_builder *c, factor *f, const label_list *merged) {
    label_list layout = {0};
    append_some(&layout, &f->labels, ~set_of(merged));
    const int rank = layout.count + 1;
    append_some(&layout, merged, ~(label_set)0);
    lt_term draft = {LT_TERM_RESHAPE, .inputs = {arranged(c, f, &layout, 0)}, .reshape = {rank}};
    for (int axis = 0; axis < layout.count; axis++) {
        int64_t *length = &draft.reshape.shape[lt_min(axis, rank - 1)];
        *length = lt_times(axis < rank ? 1 : *length, draft.inputs[0]->shape.shape[axis]);
    }
    layout.count = rank;
    *f = (factor){lt_build(c, &draft), layout};
}

// Sums over one label by a matrix product. The other labels stay.
static factor contract(lt_builder *c, const factor *a, const factor *b, int inner) {
    const label_set in_a = set_of(&a->labels), in_b = set_of(&b->labels);
    label_list rows = {0}, columns = {0}, batch = {0};
    append_some(&rows, &a->labels, ~in_b);
    append_some(&columns, &b->labels, ~in_a);
    const int row = rows.count ? rows.at[rows.count - 1] : NO_LABEL;
    const int column = columns.count ? columns.at[columns.count - 1] : NO_LABEL;
    append_some(&batch, &a->labels, ~only(inner) & ~only(row));
    append_some(&batch, &columns, ~only(column));
    label_list left = batch, right = batch;
    append_some(&left, &(label_list){2, {row, inner}}, ~(label_set)0);
    append_some(&right, &(label_list){2, {inner, column}}, ~(label_set)0);
    lt_term *matrices = arranged(c, a, &left, 2);
    factor made = {
        lt_build(c, &(lt_term){LT_TERM_MATMUL, .inputs = {matrices, arranged(c, b, &right, 2)}}),
        batch};
    made.term->integral = a->term->integral && b->term->integral;
    if (column == NO_LABEL)
        made.term = lt_build_select(c, made.term, batch.count + 1, 0);
    if (row == NO_LABEL)
        made.term = lt_build_select(c, made.term, batch.count, 0);
    append_some(&made.labels, &(label_list){2, {row, column}}, ~only(NO_LABEL));
    return made;
}

// The product, summed over every label that is not `kept`.
static factor multiply(lt_builder *c, factor a, factor b, label_set kept) {
    sum_all_but(c, &a, kept | set_of(&b.labels));
    sum_all_but(c, &b, kept | set_of(&a.labels));
    label_list summed = {0};
    append_some(&summed, &a.labels, ~kept);
    factor made = {.labels = a.labels};
    if (summed.count == 0 || set_of(&a.labels) == set_of(&b.labels)) {
        append_some(&made.labels, &b.labels, ~set_of(&a.labels));
        lt_term *left = arranged(c, &a, &made.labels, 0);
        made.term = LT_APPLY(c, MULTIPLY, left, arranged(c, &b, &made.labels, 0));
    } else {
        if (summed.count > 1 && can_merge(&a, set_of(&summed)) && can_merge(&b, set_of(&summed))) {
            merge_axes(c, &a, &summed);
            merge_axes(c, &b, &summed);
            summed.count = 1;
        }
        made = contract(c, &a, &b, summed.at[summed.count - 1]);
    }
    if (c->code == LT_OK)
        sum_all_but(c, &made, kept);
    return made;
}

// The labels that are still needed once two factors have been multiplied.
static label_set needed_after(const equation *e, int first, int second) {
    label_set needed = set_of(&e->result);
    for (int i = 0; i < e->count; i++)
        needed |= i == first || i == second ? 0 : set_of(&e->factors[i].labels);
    return needed;
}

// Multiplies the two factors whose product is the smallest.
static void multiply_a_pair(equation *e) {
    int first = 0, second = 1;
    double least = INFINITY;
    for (int i = 0; i < e->count; i++) {
        for (int j = i + 1; j < e->count; j++) {
            const label_set left = (set_of(&e->factors[i].labels) | set_of(&e->factors[j].labels)) &
                                   needed_after(e, i, j);
            double elements = 1;
            for (int label = 0; label < LABEL_COUNT; label++)
                elements *= left & only(label) ? (double)e->lengths[label] : 1;
            if (elements < least) {
                least = elements;
                first = i;
                second = j;
            }
        }
    }
    e->factors[first] =
        multiply(e->c, e->factors[first], e->factors[second], needed_after(e, first, second));
    e->factors[second] = e->factors[--e->count];
}

lt_term *lt_build_einsum(lt_builder *c) {
    if (c->arguments[0].kind != LT_BOUND_STRING)
        return lt_build_refusal(c, c->arguments[0].at, "its equation comes first, in quotes");
    equation e = {c};
    read_equation(&e, c->arguments[0].text, &c->arguments[1]);
    for (int i = 0; i < e.count; i++)
        take_diagonals(c, &e.factors[i]);
    if (c->code == LT_OK)
        find_lengths(&e);
    for (int i = 0; i < e.count; i++)
        drop_stretched_axes(&e, &e.factors[i]);
    while (e.count > 1 && c->code == LT_OK)
        multiply_a_pair(&e);
    if (c->code != LT_OK)
        return &c->placeholder;
    sum_all_but(c, e.factors, set_of(&e.result));
    return arranged(c, e.factors, &e.result, 0);
}
