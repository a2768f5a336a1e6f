// Reductions, running totals, softmax and top-k.
#include "check/trial.h"

typedef enum { NOISE, TIES, SPECIALS } flavour;

// Rows of n. With SPECIALS, row 1 is all -inf, 2 has NaN twice, 3 has +inf, and 4 is mostly -inf.
static double *rows_of(lt_trial *trial, int64_t rows, int64_t n, double scale, flavour kind) {
    double *values = lt_trial_noise(trial, rows * n, scale, LT_F32);
    for (int64_t i = 0; kind != NOISE && i < rows * n; i++)
        values[i] = kind == SPECIALS && (i / n == 1 || (i / n == 4 && i % 7 != 3))
                        ? -INFINITY
                        : round(values[i] * 3 / scale);
    if (kind == SPECIALS) {
        values[2 * n + n / 2] = values[3 * n - 1] = NAN;
        values[3 * n + n / 3] = INFINITY;
        trial->allows_nan = true;
    }
    return values;
}

typedef struct {
    int64_t outer, n, inner;
    flavour kind;
} reduce_setup, fold_setup, cumulate_setup;

static lt_tensor items_of(lt_trial *trial, const reduce_setup *s) {
    lt_tensor rows = lt_trial_tensor(trial, rows_of(trial, s->outer * s->inner, s->n, 1, s->kind),
                                     LT_F32, s->inner > 1 ? LT_TRANSPOSED : LT_DENSE,
                                     LT_SHAPE(s->outer, s->inner, s->n));
    return lt_transpose(rows, 1, 2);
}

static void reduce(lt_trial *trial, const void *setup) {
    const reduce_setup *s = setup;
    lt_tensor items = items_of(trial, s);
    for (lt_reduction kind = LT_SUM; kind <= (s->n ? LT_ARGMAX : LT_SUM); kind++) {
        lt_tensor out = lt_trial_blank(trial, kind == LT_ARGMAX ? LT_I32 : LT_F32, LT_DENSE,
                                       LT_SHAPE(s->outer, s->inner));
        lt_run(&trial->ctx,
               &(lt_call){LT_OP_REDUCE, {items}, {out}, &(lt_reduce_attributes){kind}});
        // A chain of n roundings, each of a running sum near sqrt(n), is off by about n of them.
        lt_tolerance sums = {1e-7 * (double)s->n, 1e-6};
        lt_trial_expect(trial, kind == LT_SUM ? "sum" : "extreme", out,
                        kind == LT_SUM ? sums : LT_EXACT);
        if (trial->keeps_bits) {
            lt_tensor line = lt_select(lt_select(items, 2, s->inner - 1), 0, s->outer - 1);
            lt_trial_same(trial, "one line alone", lt_reduce(&trial->ctx, kind, line, 1),
                          lt_slice(lt_select(out, 1, s->inner - 1), 0, s->outer - 1, 1, 1));
        }
    }
}

// The order is fixed, so even sums are exact, however the items are cut.
static void fold(lt_trial *trial, const void *setup) {
    const fold_setup *s = setup;
    lt_tensor items = items_of(trial, s);
    for (lt_reduction kind = LT_SUM; kind <= LT_MIN; kind++) {
        lt_tensor total = lt_trial_random(trial, LT_F32, LT_DENSE, LT_SHAPE(s->outer, 1, s->inner));
        lt_tensor in_parts = lt_clone(&trial->ctx, total, LT_F32);
        lt_reduce_onto(&trial->ctx, kind, total, items, 1);
        lt_reduce_onto(&trial->ctx, kind, in_parts, lt_slice(items, 1, 0, 5, 1), 1);
        lt_reduce_onto(&trial->ctx, kind, in_parts, lt_slice(items, 1, 5, s->n - 5, 1), 1);
        lt_trial_expect(trial, "the total", total, LT_EXACT);
        lt_trial_same(trial, "the total in parts", in_parts, total);
    }
}

// The order is fixed here too.
static void cumulate(lt_trial *trial, const void *setup) {
    static const lt_cumulate_attributes forms[] = {
        {LT_SUM}, {LT_SUM, .in_double = true}, {LT_SUM, true}, {LT_SUM, true, true}, {LT_MAX}};
    const cumulate_setup *s = setup;
    const lt_tensor items = items_of(trial, s);
    const lt_tensor cuts = lt_with_number(&trial->ctx, LT_FN_GREATER,
                                          lt_trial_random(trial, LT_F32, LT_DENSE, 3, items.shape),
                                          0.6F, LT_NO_TENSOR);
    for (int i = 0; i < 2 * LT_COUNT(forms) - 1; i++) {
        lt_tensor out = lt_trial_blank(trial, LT_F32, LT_DENSE, 3, items.shape);
        lt_run(
            &trial->ctx,
            &(lt_call){LT_OP_CUMULATE, {items, i % 2 ? cuts : LT_NO_TENSOR}, {out}, &forms[i / 2]});
        lt_trial_expect(trial, i % 2 ? "the totals between cuts" : "the totals", out, LT_EXACT);
    }
}

typedef struct {
    lt_layout layout;
    int64_t rows, n;
    double scale;
    flavour kind;
    bool in_place;
} softmax_setup;

// The tolerance grows with the scale, since subtracting the largest is rounded before the
// exponential.
static void softmax(lt_trial *trial, const void *setup) {
    static const lt_softmax_attributes forms[] = {{0}, {.log = true}, {.empty_is_zero = true}};
    const softmax_setup *s = setup;
    double *values = rows_of(trial, s->rows, s->n, s->scale, s->kind);
    for (int i = 0; i < LT_COUNT(forms); i++) {
        lt_tensor x = lt_trial_tensor(trial, values, LT_F32, s->layout, LT_SHAPE(s->rows, s->n));
        lt_tensor out = s->in_place ? x : lt_trial_blank(trial, LT_F32, s->layout, 2, x.shape);
        lt_softmax(&trial->ctx, x, forms[i], out);
        lt_trial_expect(trial, forms[i].log ? "log_softmax" : "softmax", out,
                        forms[i].log ? (lt_tolerance){1e-5, 1e-6} : (lt_tolerance){1e-35, 2e-5});
    }
}

static void softmax_with_tail(lt_trial *trial, const void *setup) {
    (void)setup;
    static const int64_t lengths[] = {1, 7, 16, 37, 300}, whole = 1100;
    for (int i = 0; i < 2 * LT_COUNT(lengths); i++) {
        int64_t n = lengths[i / 2];
        lt_softmax_attributes how = {.log = i % 2};
        double *values = lt_trial_noise(trial, whole, 5, LT_F32);
        for (int64_t j = n; j < whole; j++)
            values[j] = -INFINITY;
        lt_tensor x = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 1, &whole);
        lt_tensor with = lt_softmax(&trial->ctx, x, how, LT_NO_TENSOR);
        lt_trial_same(trial, "a row with a tail of -inf", lt_slice(with, 0, 0, n, 1),
                      lt_softmax(&trial->ctx, lt_slice(x, 0, 0, n, 1), how, LT_NO_TENSOR));
    }
}

typedef struct {
    lt_layout layout;
    int64_t rows, n, k;
    flavour kind;
    bool smallest;
} topk_setup;

static void topk(lt_trial *trial, const void *setup) {
    const topk_setup *s = setup;
    lt_tensor x = lt_trial_tensor(trial, rows_of(trial, s->rows, s->n, 1, s->kind), LT_F32,
                                  s->layout, LT_SHAPE(s->rows, s->n));
    lt_tensor values = lt_trial_blank(trial, LT_F32, s->layout, LT_SHAPE(s->rows, s->k));
    lt_tensor indices = lt_trial_blank(trial, LT_I32, LT_DENSE, 2, values.shape);
    lt_run(
        &trial->ctx,
        &(lt_call){LT_OP_TOPK, {x}, {values, indices}, &(lt_topk_attributes){s->k, s->smallest}});
    lt_trial_expect(trial, "indices", indices, LT_EXACT);
    lt_trial_expect(trial, "values", values, LT_EXACT);
}

const lt_op_case lt_reduction_cases[] = {
    LT_QUICK_CASE("reduce/rows", reduce, 5, 301, 1),
    LT_QUICK_CASE("reduce/columns", reduce, 2, 37, 19),
    LT_CASE("reduce/one long row", reduce, 1, 20011, 1),
    LT_CASE("reduce/long columns", reduce, 1, 1100, 35),
    LT_CASE("reduce/one item", reduce, 3, 1, 5),
    LT_CASE("reduce/nothing", reduce, 3, 0, 5),
    LT_CASE("reduce/ties", reduce, 4, 530, 1, TIES),
    LT_CASE("reduce/special rows", reduce, 6, 70, 1, SPECIALS),
    LT_CASE("reduce/special columns", reduce, 1, 21, 18, SPECIALS),
    LT_QUICK_CASE("reduce/onto columns", fold, 2, 23, 37),
    LT_CASE("reduce/onto rows", fold, 3, 300, 1),
    LT_CASE("reduce/onto specials", fold, 1, 9, 18, SPECIALS),
    LT_QUICK_CASE("cumulate/columns", cumulate, 2, 23, 37),
    LT_CASE("cumulate/rows", cumulate, 3, 300, 1),
    LT_CASE("cumulate/one item", cumulate, 3, 1, 5),
    LT_CASE("cumulate/specials", cumulate, 1, 9, 18, SPECIALS),
    LT_QUICK_CASE("softmax/ragged", softmax, LT_PADDED, 3, 301, 8),
    LT_CASE("softmax/one column", softmax, LT_DENSE, 4, 1, 8),
    LT_CASE("softmax/long", softmax, LT_DENSE, 2, 9001, 8),
    LT_CASE("softmax/large logits", softmax, LT_DENSE, 3, 50, 1000),
    LT_CASE("softmax/in place", softmax, LT_SPACED, 9, 48, 8, .in_place = true),
    LT_CASE("softmax/specials", softmax, LT_DENSE, 6, 37, 8, SPECIALS),
    {"softmax/tail of -inf", false, softmax_with_tail},
    LT_QUICK_CASE("topk/ragged", topk, LT_PADDED, 3, 301, 5),
    LT_CASE("topk/one", topk, LT_DENSE, 4, 33, 1, TIES),
    LT_CASE("topk/all", topk, LT_DENSE, 2, 70, 70, TIES),
    LT_QUICK_CASE("topk/long", topk, LT_DENSE, 2, 5003, 40),
    LT_CASE("topk/long specials", topk, LT_SPACED, 6, 520, 130, SPECIALS),
    LT_CASE("topk/many ties", topk, LT_DENSE, 1, 2500, 1100, TIES),
    LT_CASE("topk/specials", topk, LT_SPACED, 6, 45, 12, SPECIALS),
    LT_CASE("topk/smallest", topk, LT_SPACED, 6, 45, 12, SPECIALS, true),
    LT_CASE("topk/all, rising", topk, LT_DENSE, 6, 70, 70, SPECIALS, true),
    LT_CASE("topk/long smallest", topk, LT_DENSE, 6, 530, 529, SPECIALS, true),
    {0},
};
