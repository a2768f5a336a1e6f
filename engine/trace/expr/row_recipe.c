#include "trace/expr/row_recipe.h"

#include "base/util.h"

// More terms would not fit the programs, unless they only reshape. The limit bounds the recursion.
enum { MOST_DEPENDENT_TERMS = 128 };
enum { UNWRITTEN = -2 };

// How a term depends on x.
typedef enum {
    INDEPENDENT,
    BY_ELEMENT, // it has an element for each of x's, in their order
    BY_SUM,     // it has an element for each sum along x's last axis
    OTHERWISE,
} dependence;

typedef struct {
    const lt_formula *edit;
    lt_tensor x, sums; // shapes; the latter ends in a one
    dependence *of;    // by term
    lt_recipe_op ops[LT_RECIPE_SUMS + 1];
    const lt_term *summed[LT_RECIPE_SUMS]; // by op
    lt_loan loans[LT_RECIPE_LOANS];
    int op_count, loan_count;

    // Of the op being written: each term's register, or UNWRITTEN.
    int *registers;
    lt_recipe_op *op;
} writer;

static lt_tensor without_leading_ones(lt_tensor tensor, int rank) {
    while (tensor.rank > rank && tensor.shape[0] == 1)
        tensor = lt_select(tensor, 0, 0);
    return tensor;
}

// Whether broadcasting treats the two shapes as one.
static bool alike(lt_tensor a, lt_tensor b) {
    a = without_leading_ones(a, 0);
    b = without_leading_ones(b, 0);
    return lt_same_shape(&a, &b);
}

static dependence dependence_of(const writer *w, const lt_term *term) {
    return w->of[term->index];
}

// Whether the term can stand beside x in an elementwise function.
static bool lines_up(const writer *w, const lt_term *term) {
    const dependence how = dependence_of(w, term);
    return how == INDEPENDENT || alike(term->shape, how == BY_ELEMENT ? w->x : w->sums);
}

// Classifies an elementwise function of the term's inputs from `first` on, and maybe of its
// product.
static dependence classify_map(const writer *w, const lt_term *term, int first,
                               dependence product) {
    bool by_sum = product != BY_ELEMENT, by_element = alike(term->shape, w->x) && product != BY_SUM;
    for (int i = first; i < term->input_count; i++) {
        const lt_term *input = term->inputs[i];
        by_sum &= dependence_of(w, input) == INDEPENDENT ||
                  (dependence_of(w, input) == BY_SUM && alike(input->shape, term->shape));
        by_element &= lines_up(w, input);
    }
    return by_sum ? BY_SUM : by_element ? BY_ELEMENT : OTHERWISE;
}

// Which of a product's operands is x's stand-in, if it is a dot product with a vector; or -1.
static int dotted_input(const writer *w, const lt_term *product) {
    const lt_term *a = product->inputs[0], *b = product->inputs[1];
    if (b->shape.rank != 2 || b->shape.shape[1] != 1)
        return -1;
    if (dependence_of(w, a) == BY_ELEMENT && alike(a->shape, w->x) &&
        dependence_of(w, b) == INDEPENDENT)
        return 0;
    const bool x_is_second = dependence_of(w, b) == BY_ELEMENT && w->x.rank == 1 &&
                             b->shape.shape[0] == w->x.shape[0] && a->shape.rank == 1;
    return x_is_second && dependence_of(w, a) == INDEPENDENT ? 1 : -1;
}

// A column of sums times a row, as in `x @ v[:, None] @ v[None]`.
static bool is_outer_product(const writer *w, const lt_term *product) {
    const lt_term *a = product->inputs[0], *b = product->inputs[1];
    return dependence_of(w, a) == BY_SUM && lines_up(w, a) && b->shape.rank == 2 &&
           b->shape.shape[0] == 1 && dependence_of(w, b) == INDEPENDENT;
}

static dependence classify_product(const writer *w, const lt_term *term) {
    const lt_epilogue *epilogue = term->product.epilogue;
    if (term->product.top || (epilogue && epilogue->reductions[0]))
        return OTHERWISE;
    if (dotted_input(w, term) >= 0)
        return classify_map(w, term, 2, BY_SUM);
    return is_outer_product(w, term) ? classify_map(w, term, 2, BY_ELEMENT) : OTHERWISE;
}

static bool only_reshapes(const lt_term *term) {
    const bool keeps_order = term->kind == LT_TERM_UNSQUEEZE || term->kind == LT_TERM_SELECT ||
                             term->kind == LT_TERM_RESHAPE || term->kind == LT_TERM_DETACH ||
                             (term->kind == LT_TERM_SLICE && term->along.bounds.step > 0);
    return keeps_order && lt_elements(&term->shape) == lt_elements(&term->inputs[0]->shape);
}

static dependence classify(const writer *w, const lt_term *term) {
    const lt_term *root = w->edit->results.items[0].term, *source = term->inputs[0];
    if (term->kind == LT_TERM_SELECTED)
        return BY_ELEMENT;
    bool depends = false;
    for (int i = 0; i < term->input_count; i++) {
        const lt_term *input = term->inputs[i];
        if (dependence_of(w, input) == INDEPENDENT)
            continue;
        if (term != root &&
            (w->edit->unfused || term->group != root->group || input->group != root->group))
            return OTHERWISE;
        depends = true;
    }
    if (!depends)
        return INDEPENDENT;
    if (only_reshapes(term))
        return dependence_of(w, source);
    if (term->kind == LT_TERM_MAP)
        return classify_map(w, term, 0, INDEPENDENT);
    if (!lt_present(&w->sums))
        return OTHERWISE;
    if (term->kind == LT_TERM_MATMUL)
        return classify_product(w, term);
    const bool sums_last_axis = term->kind == LT_TERM_REDUCE &&
                                term->reducing.reduction == LT_SUM &&
                                term->reducing.axes << 1 == 1U << source->shape.rank;
    return sums_last_axis && dependence_of(w, source) == BY_ELEMENT && lines_up(w, source)
               ? BY_SUM
               : OTHERWISE;
}

// Writing programs. Each function gives a register, or -1 if the program has no room.

static int add_input(writer *w, bool is_sum, int index) {
    lt_recipe_op *op = w->op;
    for (int i = 1; i < op->program.inputs; i++)
        if (op->inputs[i - 1].is_sum == is_sum && op->inputs[i - 1].index == index)
            return i;
    if (op->program.inputs == LT_PROGRAM_INPUTS)
        return -1;
    op->inputs[op->program.inputs - 1].is_sum = is_sum;
    op->inputs[op->program.inputs - 1].index = (uint8_t)index;
    return op->program.inputs++;
}

static int borrow(writer *w, lt_loan wanted) {
    int index = 0;
    for (const lt_loan *loan = w->loans; index < w->loan_count; index++, loan++)
        if (loan->layout == wanted.layout &&
            loan->term->inputs[loan->input] == wanted.term->inputs[wanted.input] &&
            loan->term->sliced[loan->input] == wanted.term->sliced[wanted.input] &&
            (loan->layout != LT_LOAN_BY_SUM || loan->term == wanted.term))
            break;
    if (index == LT_RECIPE_LOANS)
        return -1;
    if (index == w->loan_count)
        w->loans[w->loan_count++] = wanted;
    return add_input(w, false, index);
}

static int write_term(writer *w, const lt_term *term);

// NOLINTNEXTLINE(misc-no-recursion): no deeper than MOST_DEPENDENT_TERMS.
static int write_input(writer *w, const lt_term *term, int input) {
    if (dependence_of(w, term->inputs[input]) != INDEPENDENT)
        return write_term(w, term->inputs[input]);
    return borrow(
        w, (lt_loan){term, input,
                     dependence_of(w, term) == BY_SUM ? LT_LOAN_BY_SUM : LT_LOAN_BY_ELEMENT});
}

// Appends a term's own program. Its input 0 is in `first`, and the others are the term's last ones.
// NOLINTNEXTLINE(misc-no-recursion): see write_input.
static int write_program(writer *w, const lt_term *term, const lt_program *program, int first) {
    int registers[LT_PROGRAM_INPUTS + LT_PROGRAM_INSTRUCTIONS] = {first};
    for (int i = 1; i < program->inputs; i++)
        registers[i] = write_input(w, term, term->input_count - program->inputs + i);
    for (int i = 0; i < program->length; i++) {
        const lt_instruction *step = &program->code[i];
        int arguments[3] = {0}, *result = &registers[LT_PROGRAM_INPUTS + i];
        if (step->function == LT_FN_CONSTANT) {
            *result = lt_program_constant(&w->op->program, step->constant);
            continue;
        }
        for (int j = 0; j < lt_function_arguments(step->function); j++)
            arguments[j] = registers[step->arguments[j]];
        *result = lt_program_apply(&w->op->program, step->function, arguments[0], arguments[1],
                                   arguments[2]);
    }
    return registers[program->results[0]];
}

static int write_sum(writer *w, const lt_term *term) {
    int op = 0;
    while (w->summed[op] != term)
        op++;
    return add_input(w, true, op);
}

// NOLINTNEXTLINE(misc-no-recursion): see write_input.
static int write_product(writer *w, const lt_term *term) {
    lt_program *program = &w->op->program;
    int product;
    if (dotted_input(w, term) >= 0) {
        product = write_sum(w, term);
    } else { // A product's sum starts from 0, which decides the sign of a zero.
        const int column = write_input(w, term, 0), row = write_input(w, term, 1);
        product = lt_program_apply(program, LT_FN_MULTIPLY_ADD, column, row,
                                   lt_program_constant(program, 0));
    }
    return term->product.epilogue
               ? write_program(w, term, &term->product.epilogue->program, product)
               : product;
}

static int write_mean(writer *w, const lt_term *term) {
    const int sum = write_sum(w, term);
    const int64_t count = lt_times(w->x.shape[w->x.rank - 1], term->reducing.mean_of);
    return lt_program_apply(&w->op->program, LT_FN_DIVIDE, sum,
                            lt_program_constant(&w->op->program, (float)count), 0);
}

// NOLINTNEXTLINE(misc-no-recursion): see write_input.
static int write_term(writer *w, const lt_term *term) {
    int *known = &w->registers[term->index];
    if (*known != UNWRITTEN)
        return *known;
    switch (term->kind) {
    case LT_TERM_SELECTED:
        return *known = 0;
    case LT_TERM_MAP:
        return *known = write_program(w, term, term->program, write_input(w, term, 0));
    case LT_TERM_MATMUL:
        return *known = write_product(w, term);
    case LT_TERM_REDUCE:
        return *known = term->reducing.mean_of ? write_mean(w, term) : write_sum(w, term);
    default:
        return *known = write_term(w, term->inputs[0]);
    }
}

// Adds the op that makes the term: a sum, or the edit's result. False if it does not fit.
static bool write_op(writer *w, const lt_term *term, lt_row_op_kind kind) {
    if (kind != LT_ROW_EDIT && w->op_count == LT_RECIPE_SUMS)
        return false;
    if (kind != LT_ROW_EDIT)
        w->summed[w->op_count] = term;
    w->op = &w->ops[w->op_count++];
    *w->op = (lt_recipe_op){kind, {.inputs = 1, .outputs = kind == LT_ROW_DOT ? 2 : 1}};
    for (int i = 0; i < w->edit->terms.count; i++)
        w->registers[i] = UNWRITTEN;
    const int along = kind == LT_ROW_DOT ? dotted_input(w, term) : 0;
    int results[2] = {write_term(w, kind == LT_ROW_EDIT ? term : term->inputs[along]), 0};
    if (kind == LT_ROW_DOT)
        results[1] =
            borrow(w, (lt_loan){term, !along, along ? LT_LOAN_BY_ELEMENT : LT_LOAN_COLUMN});
    for (int i = 0; i < 2; i++)
        w->op->program.results[i] = (uint8_t)results[i];
    return results[0] >= 0 && results[1] >= 0;
}

static bool write_ops(writer *w) {
    int dependent = 0;
    for (int i = 0; i < w->edit->terms.count; i++) {
        const lt_term *term = w->edit->terms.items[i];
        const dependence how = w->of[i] = classify(w, term);
        if (how == OTHERWISE || (how != INDEPENDENT && ++dependent > MOST_DEPENDENT_TERMS))
            return false;
        const bool dots = term->kind == LT_TERM_MATMUL && how == BY_SUM;
        if ((dots || (term->kind == LT_TERM_REDUCE && how == BY_SUM)) &&
            !write_op(w, term, dots ? LT_ROW_DOT : LT_ROW_SUM))
            return false;
    }
    return write_op(w, w->edit->results.items[0].term, LT_ROW_EDIT);
}

lt_code lt_find_row_recipe(lt_formula *edit, lt_arena *arena, lt_arena *scratch, lt_error *err) {
    const lt_pick *inner = edit->target.inner;
    writer w = {edit, edit->results.items[0].term->shape};
    if (!inner[0].dropped || !inner[1].dropped) { // Otherwise x's last axis is the tokens.
        w.sums = w.x;
        w.sums.shape[w.x.rank - 1] = 1;
    }
    w.of = LT_NEW(scratch, dependence, edit->terms.count);
    w.registers = LT_NEW(scratch, int, edit->terms.count);
    if (!w.of || !w.registers)
        return lt_fail_memory(err);
    if (!write_ops(&w))
        return LT_OK;
    const lt_row_recipe recipe = {
        lt_arena_copy(arena, w.ops, (size_t)w.op_count * sizeof *w.ops),
        lt_arena_copy(arena, w.loans, (size_t)w.loan_count * sizeof *w.loans), w.op_count,
        w.loan_count};
    if (!recipe.ops || !recipe.loans ||
        !(edit->recipe = lt_arena_copy(arena, &recipe, sizeof recipe)))
        return lt_fail_memory(err);
    for (int i = 0; i < edit->terms.count; i++)
        edit->terms.items[i]->in_recipe = w.of[i] != INDEPENDENT;
    return LT_OK;
}

lt_tensor lt_loan_beside_x(lt_context *ctx, const lt_loan *loan, lt_tensor value, lt_tensor shape,
                           lt_tensor x) {
    if (value.dtype != LT_F32 || lt_is_packed(&value))
        value = lt_contiguous(ctx, value, LT_F32);
    bool fits = true;
    if (loan->layout == LT_LOAN_COLUMN) {
        value = lt_select(value, 1, 0);
    } else if (loan->layout == LT_LOAN_BY_SUM) {
        lt_tensor sums = x;
        sums.shape[x.rank - 1] = 1;
        fits = lt_try_broadcast(&value, shape.rank, shape.shape);
        value = fits ? lt_reshape(ctx, value, sums.rank, sums.shape) : value;
    }
    value = without_leading_ones(value, x.rank);
    if (!fits || !lt_try_broadcast(&value, x.rank, x.shape))
        return lt_context_fail(ctx, LT_OUT_OF_RANGE, "a run that it reads stopped short");
    return value;
}
