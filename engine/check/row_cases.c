// Row ops and sampling.
#include "check/trial.h"

// x * v + w, then an activation.
static lt_program steering(void) {
    lt_program program = {.inputs = 3, .outputs = 1};
    int steered = lt_program_apply(&program, LT_FN_MULTIPLY_ADD, 0, 1, 2);
    program.results[0] = (uint8_t)lt_program_apply(&program, LT_FN_GELU, steered, 0, 0);
    return program;
}

static void *table_address(lt_trial *trial, const void *data, size_t bytes) {
    lt_tensor table = lt_trial_table(trial, data, bytes);
    return lt_data(&table);
}

static lt_row_input row_input(const lt_tensor *matrix) {
    return (lt_row_input){lt_data(matrix),
                          {(int32_t)matrix->strides[0], (int32_t)matrix->strides[1]}};
}

// An op on a [i, j] view of `row`.
static lt_row_op op_on(lt_row_op_kind kind, const lt_tensor *row, lt_tensor view,
                       const lt_tensor *memory) {
    return (lt_row_op){kind,
                       (int32_t)(view.offset - row->offset),
                       {(int32_t)view.shape[0], (int32_t)view.shape[1]},
                       {(int32_t)view.strides[0], (int32_t)view.strides[1]},
                       memory ? lt_data(memory) : NULL};
}

typedef struct {
    lt_layout layout;
    int64_t heads, head_dim;
} ops_setup;

// Row 0 has no ops. Row 1 is saved, edited and saved again. Row 2 loads some of its heads
// backward, and then saves what that left in every other column. Row 3 becomes a constant.
static void ops(lt_trial *trial, const void *setup) {
    const ops_setup *s = setup;
    lt_tensor value =
        lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(4, s->heads * s->head_dim));
    lt_tensor row = lt_split_axis(lt_select(value, 0, 1), 0, s->head_dim);
    lt_tensor some = lt_slice(row, 0, s->heads - 1, 2, -2);
    lt_tensor columns = lt_slice(row, 1, 1, s->head_dim / 2, 2);
    lt_tensor before = lt_trial_blank(trial, LT_F32, LT_DENSE, 2, row.shape);
    lt_tensor after = lt_trial_blank(trial, LT_F32, LT_DENSE, 2, row.shape);
    lt_tensor loaded = lt_trial_random(trial, LT_F32, LT_DENSE, 2, some.shape);
    lt_tensor saved = lt_trial_blank(trial, LT_F32, LT_DENSE, 2, columns.shape);
    lt_tensor inputs[] = {row, lt_trial_random(trial, LT_F32, LT_STEPPED, 2, row.shape),
                          LT_NO_TENSOR};
    inputs[2] = lt_trial_random(trial, LT_F32, LT_DENSE, 2, row.shape);
    inputs[2].strides[s->layout == LT_DENSE ? 0 : 1] = 0;
    lt_program program = steering(), constant = {.inputs = 1, .outputs = 1};
    constant.results[0] = (uint8_t)lt_program_constant(&constant, 0.5F);
    lt_tensor mapped = LT_NO_TENSOR;
    lt_run_program(&trial->ctx, &program, inputs, &mapped);

    lt_row_op list[] = {
        op_on(LT_ROW_SAVE, &row, row, &before),    op_on(LT_ROW_EDIT, &row, row, NULL),
        op_on(LT_ROW_SAVE, &row, row, &after),     op_on(LT_ROW_LOAD, &row, some, &loaded),
        op_on(LT_ROW_SAVE, &row, columns, &saved), op_on(LT_ROW_EDIT, &row, columns, NULL),
    };
    lt_row_input further[] = {row_input(&inputs[1]), row_input(&inputs[2])};
    list[1].program = table_address(trial, &program, sizeof program);
    list[1].inputs = table_address(trial, further, sizeof further);
    list[5].program = table_address(trial, &constant, sizeof constant);
    lt_tensor starts =
        lt_trial_tensor(trial, (double[]){0, 0, 3, 5, 6}, LT_I32, LT_DENSE, LT_SHAPE(5));
    lt_row_ops(&trial->ctx, value, starts, lt_trial_table(trial, list, sizeof list));
    lt_trial_expect(trial, "the value", value, (lt_tolerance){2e-6});
    lt_trial_expect(trial, "the row before its edit", before, LT_EXACT);
    lt_trial_expect(trial, "what a load left", saved, LT_EXACT);
    lt_trial_same(trial, "the row after its edit", after, mapped);
    lt_trial_same(trial, "the edited row", row, mapped);
}

typedef ops_setup projections_setup;

// Each head of rows 1 and 2 loses its part along v, found by a dot product and by a sum.
static void projections(lt_trial *trial, const void *setup) {
    const ops_setup *s = setup;
    lt_context *ctx = &trial->ctx;
    lt_tensor value =
        lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(3, s->heads * s->head_dim));
    lt_tensor heads = lt_split_axis(value, 1, s->head_dim), row = lt_select(heads, 0, 1);
    lt_tensor v = lt_trial_random(trial, LT_F32, LT_STEPPED, LT_SHAPE(s->head_dim));
    lt_tensor parts = lt_trial_blank(trial, LT_F32, LT_DENSE, LT_SHAPE(2, s->heads));
    lt_tensor by_ops[] = {
        lt_matmul(ctx, row, v),
        lt_reduce(ctx, LT_SUM, lt_binary(ctx, LT_FN_MULTIPLY, lt_select(heads, 0, 2), v), 1U << 1),
    };
    lt_program summed[2] = {{.inputs = 2, .outputs = 2, .results = {0, 1}},
                            {.inputs = 2, .outputs = 1}};
    summed[1].results[0] = (uint8_t)lt_program_apply(&summed[1], LT_FN_MULTIPLY, 0, 1, 0);
    lt_program removal = {.inputs = 3, .outputs = 1};
    int along = lt_program_apply(&removal, LT_FN_MULTIPLY, 2, 1, 0);
    removal.results[0] = (uint8_t)lt_program_apply(&removal, LT_FN_SUBTRACT, 0, along, 0);

    lt_row_op list[2][2];
    for (int i = 0; i < 2; i++) {
        lt_tensor own = lt_select(parts, 0, i);
        lt_row_input inputs[] = {{lt_data(&v), {0, (int32_t)v.strides[0]}},
                                 {lt_data(&own), {1, 0}}};
        list[i][0] = op_on(i ? LT_ROW_SUM : LT_ROW_DOT, &row, row, &own);
        list[i][1] = op_on(LT_ROW_EDIT, &row, row, NULL);
        list[i][0].program = table_address(trial, &summed[i], sizeof summed[i]);
        list[i][1].program = table_address(trial, &removal, sizeof removal);
        list[i][0].inputs = list[i][1].inputs = table_address(trial, inputs, sizeof inputs);
    }
    lt_tensor starts =
        lt_trial_tensor(trial, (double[]){0, 0, 2, 4}, LT_I32, LT_DENSE, LT_SHAPE(4));
    lt_row_ops(ctx, value, starts, lt_trial_table(trial, list, sizeof list));
    // A float32 sum of n terms rounds n times, at partial sums of about sqrt(n).
    const lt_tolerance of_a_sum = {fmax(1e-5, (double)s->head_dim * 0x1p-25)};
    lt_trial_expect(trial, "the sums", parts, of_a_sum);
    lt_trial_expect(trial, "the value", value, of_a_sum);
    if (!ctx->backend->host_memory)
        return;
    lt_trial_same(trial, "a dot product", lt_select(parts, 0, 0), by_ops[0]);
    lt_trial_same(trial, "a sum", lt_select(parts, 0, 1), lt_select(by_ops[1], 1, 0));
}

typedef struct {
    lt_layout layout;
    int64_t vocab;
    bool ties;
} sample_setup;

static void check_samples(lt_trial *trial, lt_tensor logits, const lt_sampling *settings,
                          int64_t whole_rows) {
    lt_tensor tokens = lt_trial_blank(trial, LT_I32, LT_DENSE, 1, logits.shape);
    lt_tensor logprobs = lt_trial_blank(trial, LT_F32, LT_DENSE, 1, logits.shape);
    lt_sample(&trial->ctx, logits,
              lt_trial_table(trial, settings, (size_t)logits.shape[0] * sizeof *settings), tokens,
              logprobs);
    lt_trial_expect(trial, "tokens", tokens, LT_EXACT);
    lt_trial_ignore(trial, logprobs);
    lt_trial_expect(trial, "log-probabilities", lt_slice(logprobs, 0, 0, whole_rows, 1),
                    (lt_tolerance){1e-5, 1e-6});
}

enum { ADJUSTED = 3 };

// Of a row's likeliest token and the two after it, which a bias makes its rivals.
static lt_tensor adjustments_for(lt_trial *trial, const double *logits, int64_t vocab) {
    int64_t top = 0;
    for (int64_t i = 1; i < vocab; i++)
        top = logits[i] > logits[top] ? i : top;
    lt_adjustment entries[ADJUSTED];
    for (int i = 0; i < ADJUSTED; i++) {
        const int64_t token = (top + i) % vocab;
        entries[i] =
            (lt_adjustment){(int32_t)token, (float)(logits[top] - logits[token] + 0.37 * i),
                            .generated = i == 0 ? 3 : 0, .in_prompt = i == 2};
    }
    return lt_trial_table(trial, entries, sizeof entries);
}

// A few logits stand far above the rest, so that no draw falls within a rounding of a boundary.
static void sample(lt_trial *trial, const void *setup) {
    static const lt_sampling kinds[] = {
        {0, .forced = -1},
        {1, .forced = -1},
        {0.6F, .top_k = 5, .forced = -1},
        {1.3F, 0.63F, .forced = -1},
        {0.9F, 0.81F, .top_k = 7, .forced = -1},
        {1, .top_k = 1, .forced = -1},
        {1, 1e-6F, .forced = -1},
        {1e-4F, .forced = -1},
        {1, 1, .top_k = 1 << 30, .forced = -1},
        {1, .top_k = 2, .forced = 0},
        {1, .forced = -1, .skip = 1},
        {1.2F, .forced = -1, .min_p = 0.31F},
        {1, 0.93F, .top_k = 9, .forced = -1, .min_p = 0.13F},
        {1, .forced = -1, .min_p = 1},
        {0, .forced = -1, .repetition_penalty = 1.3F, .adjustment_count = ADJUSTED},
        {0.8F, 0.9F, .forced = -1, .repetition_penalty = 1.05F, 0.21F, 0.4F, ADJUSTED},
    };
    enum { ROWS = 2 * LT_COUNT(kinds) };
    const sample_setup *s = setup;
    lt_tensor tables[ROWS];
    int adjusted = 0;
    double *values = lt_trial_noise(trial, ROWS * s->vocab, 2, LT_F32);
    lt_sampling settings[ROWS];
    for (int row = 0; row < ROWS; row++) {
        double *logits = values + row * s->vocab;
        for (int i = 0; i < 12; i++) {
            double *raised = &logits[lt_trial_pick(trial, s->vocab)];
            *raised = 16 + (s->ties ? i % 2 : fmod(*raised, 2));
        }
        settings[row] = kinds[row % LT_COUNT(kinds)];
        settings[row].adjustment_count = (int32_t)lt_min(settings[row].adjustment_count, s->vocab);
        if (settings[row].adjustment_count > 0) {
            tables[adjusted] = adjustments_for(trial, logits, s->vocab);
            settings[row].adjustments = lt_data(&tables[adjusted++]);
        }
        settings[row].draw = (float)(lt_trial_pick(trial, 1000) + 1) / 1009;
    }
    check_samples(trial,
                  lt_trial_tensor(trial, values, LT_F32, s->layout, LT_SHAPE(ROWS, s->vocab)),
                  settings, ROWS);
    // A kernel may write each entry's `original`, and nothing else of it.
    for (int i = 0; i < adjusted * ADJUSTED; i++) {
        const int64_t at =
            (int64_t)(i % ADJUSTED * sizeof(lt_adjustment) + offsetof(lt_adjustment, original));
        lt_trial_ignore(trial, lt_slice(tables[i / ADJUSTED], 0, at, sizeof(float), 1));
    }
}

// The first and last draws pass over impossible tokens, and a broken row spoils no other.
static void sample_edges(lt_trial *trial, const void *setup) {
    (void)setup;
    const double none = -INFINITY;
    const double values[][5] = {
        {none, 1, 2, 0, none},  {none, 1, 2, 0, none},
        {NAN, NAN, 0, 0, 0},    {0, 0, 0, 0, 0},
        {0, 1, NAN, 3, 4},      {0, 1, NAN, 3, 4},
        {0, INFINITY, 2, 3, 4}, {none, none, none, none, none},
    };
    const lt_sampling settings[] = {
        {1, .forced = -1},         {1, .draw = 0x1.fffffep-1F, .forced = -1},
        {.forced = -1, .skip = 1}, {1, 0.5F, 0.9F, .forced = -1},
        {0, .forced = -1},         {1, .top_k = 2, .forced = -1},
        {1, .forced = -1},         {0, .forced = -1},
    };
    double flat[sizeof values / sizeof(double)];
    memcpy(flat, values, sizeof flat);
    check_samples(trial,
                  lt_trial_tensor(trial, flat, LT_F32, LT_DENSE, LT_SHAPE(LT_COUNT(values), 5)),
                  settings, 4);
}

const lt_op_case lt_row_cases[] = {
    LT_QUICK_CASE("row_ops/aligned", ops, LT_DENSE, 4, 16),
    LT_CASE("row_ops/ragged", ops, LT_PADDED, 5, 301),
    LT_QUICK_CASE("row_ops/projection", projections, LT_DENSE, 1, 200),
    LT_CASE("row_ops/long projection", projections, LT_PADDED, 1, 2501),
    LT_CASE("row_ops/projections by head", projections, LT_PADDED, 19, 45),
    LT_CASE("row_ops/projections of one element", projections, LT_DENSE, 3, 1),
    LT_QUICK_CASE("sample/ragged", sample, LT_PADDED, 301),
    LT_CASE("sample/one token", sample, LT_DENSE, 1),
    LT_CASE("sample/long", sample, LT_DENSE, 3001),
    LT_CASE("sample/ties", sample, LT_DENSE, 70, true),
    {"sample/edges", false, sample_edges},
    {0},
};
