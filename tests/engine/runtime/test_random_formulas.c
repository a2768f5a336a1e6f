// Random expressions against a plain evaluator in double, and fused against unfused.
#include "harness.h"

#include <math.h>

TestSuite(random_formulas, .fini = close_all);

enum { MOST_VALUES = 24 };

// A matrix, with the name that the expression knows it by.
typedef struct {
    const char *name;
    int rows, columns;
    double *data;
} matrix;

typedef struct {
    uint64_t seed;
    matrix values[MOST_VALUES];
    int count, given;
    const char *script;
    double largest;
    bool sums_a_product; // which an epilogue does in its own order
} writer;

static double at(const matrix *m, int row, int column) {
    return m->data[(m->rows == 1 ? 0 : row) * m->columns + (m->columns == 1 ? 0 : column)];
}

static matrix *assign(writer *w, int rows, int columns, const char *formula) {
    matrix *made = &w->values[w->count];
    *made = (matrix){format("t%d", w->count++), rows, columns,
                     LT_NEW(test_arena(), double, rows *columns)};
    w->script = format("%s%s = %s\n", w->script, made->name, formula);
    return made;
}

// Every row i and column j.
#define EACH(m)                         \
    for (int i = 0; i < (m)->rows; i++) \
        for (int j = 0; j < (m)->columns; j++)
#define SET(m, i, j) (m)->data[(i) * (m)->columns + (j)]

static bool broadcasts(int a, int b) {
    return a == b || a == 1 || b == 1;
}

static void add_unary(writer *w, const matrix *a) {
    static const char *const forms[] = {"tanh(%s)", "relu(%s)", "-%s", "silu(%s)", "%s * 0.5 - 1"};
    int form = random_below(&w->seed, LT_COUNT(forms));
    matrix *out = assign(w, a->rows, a->columns, format(forms[form], a->name));
    EACH(out) {
        double x = at(a, i, j), all[] = {tanh(x), fmax(x, 0), -x, x / (1 + exp(-x)), x * 0.5 - 1};
        SET(out, i, j) = all[form];
    }
}

static void add_binary(writer *w, const matrix *a, const matrix *b) {
    static const char *const forms[] = {"%s + %s", "%s - %s", "%s * tanh(%s)", "maximum(%s, %s)"};
    int form = random_below(&w->seed, LT_COUNT(forms));
    if (!broadcasts(a->rows, b->rows) || !broadcasts(a->columns, b->columns))
        return;
    matrix *out = assign(w, (int)lt_max(a->rows, b->rows), (int)lt_max(a->columns, b->columns),
                         format(forms[form], a->name, b->name));
    EACH(out) {
        double x = at(a, i, j), y = at(b, i, j), all[] = {x + y, x - y, x * tanh(y), fmax(x, y)};
        SET(out, i, j) = all[form];
    }
}

static void add_product(writer *w, const matrix *a, const matrix *b) {
    if (a->columns != b->rows)
        return;
    matrix *out = assign(w, a->rows, b->columns, format("%s @ %s", a->name, b->name));
    EACH(out) {
        for (int k = 0; k < a->columns; k++)
            SET(out, i, j) += at(a, i, k) * at(b, k, j);
    }
}

static void add_reduction(writer *w, const matrix *a) {
    static const char *const names[] = {"sum", "mean", "max"}, *const dims[] = {"0", "1", "[0, 1]"};
    int kind = random_below(&w->seed, 3), dim = random_below(&w->seed, 3);
    w->sums_a_product |= kind == 0 && strchr(w->script, '@');
    matrix *out = assign(w, dim == 1 ? a->rows : 1, dim == 0 ? a->columns : 1,
                         format("%s(%s, dim=%s, keepdim=True)", names[kind], a->name, dims[dim]));
    double share = kind == 1 ? (double)(out->rows * out->columns) / (a->rows * a->columns) : 1;
    EACH(out) {
        SET(out, i, j) = kind == 2 ? -INFINITY : 0;
    }
    EACH(a) {
        double *total = &SET(out, dim == 1 ? i : 0, dim == 0 ? j : 0);
        *total = kind == 2 ? fmax(*total, at(a, i, j)) : *total + share * at(a, i, j);
    }
}

static void add_layout(writer *w, const matrix *a) {
    static const char *const forms[] = {"%s.T", "%s[::-1]", "%s[:, 1::2]", "%s[-1][None]",
                                        "reshape(%s, [-1, 1])"};
    int form = random_below(&w->seed, LT_COUNT(forms));
    const int shapes[][2] = {{a->columns, a->rows},
                             {a->rows, a->columns},
                             {a->rows, a->columns / 2},
                             {1, a->columns},
                             {a->rows * a->columns, 1}};
    if (shapes[form][1] == 0 || shapes[form][0] > 40)
        return;
    matrix *out = assign(w, shapes[form][0], shapes[form][1], format(forms[form], a->name));
    EACH(out) {
        const int from[][2] = {{j, i},
                               {a->rows - 1 - i, j},
                               {i, 1 + 2 * j},
                               {a->rows - 1, j},
                               {i / a->columns, i % a->columns}};
        SET(out, i, j) = at(a, from[form][0], from[form][1]);
    }
}

static void add_concat(writer *w, const matrix *a, const matrix *b) {
    if (a->rows != b->rows || a->columns + b->columns > 70)
        return;
    matrix *out = assign(w, a->rows, a->columns + b->columns,
                         format("concat([%s, %s], dim=1)", a->name, b->name));
    EACH(out) {
        SET(out, i, j) = j < a->columns ? at(a, i, j) : at(b, i, j - a->columns);
    }
}

static void add_statement(writer *w) {
    const matrix *a =
        &w->values[random_below(&w->seed, 3) ? w->count - 1 : random_below(&w->seed, w->count)];
    const matrix *b = &w->values[random_below(&w->seed, w->count)];
    int kind = random_below(&w->seed, 14);
    if (kind < 2)
        add_unary(w, a);
    else if (kind < 7)
        add_binary(w, a, b);
    else if (kind < 11)
        add_product(w, a, b);
    else if (kind == 11)
        add_reduction(w, a);
    else if (kind == 12)
        add_layout(w, a);
    else
        add_concat(w, a, b);
    const matrix *last = &w->values[w->count - 1];
    EACH(last) {
        w->largest = fmax(w->largest, fabs(at(last, i, j)));
    }
}

static void give(writer *w, const char *name, int64_t rows, int64_t columns, const float *data) {
    matrix *m = &w->values[w->given++];
    *m = (matrix){name, (int)rows, (int)columns, LT_NEW(test_arena(), double, rows *columns)};
    for (int64_t i = 0; i < rows * columns; i++)
        m->data[i] = data[i];
}

Test(random_formulas, equal_a_plain_evaluator_fused_or_not) {
    lt_fixture *fixture = fixture_named("llama");
    int64_t rows = fixture->prompt_length;
    const lt_operand_spec operands[] = {
        random_operand("v", 1, LT_SHAPE(1, 32)), random_operand("w", 2, LT_SHAPE(32, 5)),
        random_operand("u", 3, LT_SHAPE(5, 32)), random_operand("c", 4, LT_SHAPE(rows, 1))};
    writer w = {.seed = 1};
    for (int i = 0; i < LT_COUNT(operands); i++)
        give(&w, operands[i].name, operands[i].shape[0], operands[i].shape[1], operands[i].data);
    const float *embeddings = lt_fixture_value(fixture, "token_embeddings").data;
    give(&w, "token_embeddings", rows, 32, embeddings);
    give(&w, "token_embeddings[2][None]", 1, 32, embeddings + 64);
    give(&w, "x", rows, 32, lt_fixture_value(fixture, "layers.0.layer_output").data);
    lt_engine *fused = open_engine("llama", (lt_engine_options){.max_step_rows = 4});
    lt_engine *unfused = open_engine("llama", (lt_engine_options){.no_fusing = true});
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_burst_work = 1 << 12;
    lt_engine *in_pieces = open_engine("llama", (lt_engine_options){.limits = &limits});
    int rounds = is_exact() ? 500 : 15, uncut = 0;
    for (int round = 0; round < rounds; round++) {
        w.script = "";
        w.largest = 1;
        w.sums_a_product = false;
        w.count = w.given;
        for (int wanted = w.given + 1 + random_below(&w.seed, MOST_VALUES - w.given);
             w.count < wanted;)
            add_statement(&w);
        lt_request request = {RUNS({PROMPT(fixture)}),
                              CAPTURES(TAP("layers.0.layer_output", w.script, "out")),
                              .operands = operands, .operand_count = LT_COUNT(operands)};
        const result *got = result_of(trace(fused, &request), 0, "out");
        const result *plain = result_of(trace(unfused, &request), 0, "out");
        const outcome *cut = try_trace(in_pieces, &request);
        if (strstr(cut->error.message, "max_burst_work"))
            uncut++;
        else
            assert_same(result_of(cut, 0, "out"), got);
        const matrix *want = &w.values[w.count - 1];
        cr_assert(got->rank == 2 && got->shape[0] == want->rows && got->shape[1] == want->columns,
                  "%s", w.script);
        for (int64_t i = 0; i < got->count; i++) {
            double allowed = 2e-4 * w.largest, apart = fabsf(got->floats[i] - plain->floats[i]);
            if (!(fabs(got->floats[i] - want->data[i]) <= allowed) ||
                apart > (w.sums_a_product || !is_exact() ? allowed : 0))
                cr_assert_fail("%g fused and %g unfused, not %g, from\n%s", got->floats[i],
                               plain->floats[i], want->data[i], w.script);
        }
    }
    cr_assert_lt(uncut, rounds / 3);
}
