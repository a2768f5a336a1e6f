// The convolution and the scan: whole sequences, the same ones in pieces, and the scan's gradient.
#include "check/trial.h"

enum { SEQUENCES = 4 };

typedef struct {
    lt_recurrent_form form;
    int32_t lengths[SEQUENCES]; // to the first 0
    lt_layout layout;
    bool bias;
} whole_setup, pieces_setup, backward_setup;

// The inputs of both ops.
typedef struct {
    lt_tensor x, weight, bias;
    lt_scan_inputs scan;
} mixer_inputs;

// Uniform in (low, high).
static lt_tensor uniform(lt_trial *trial, double low, double high, lt_layout layout, int rank,
                         const int64_t *shape) {
    const lt_tensor wanted = lt_view(NULL, LT_F32, rank, shape);
    double *values = lt_trial_noise(trial, lt_elements(&wanted), (high - low) / 2, LT_F32);
    for (int64_t i = 0; i < lt_elements(&wanted); i++)
        values[i] += (high + low) / 2;
    return lt_trial_tensor(trial, values, LT_F32, layout, rank, shape);
}

// Keys are at most 1 long, as a delta net's are, so that the state stays near 1.
static mixer_inputs inputs_of(lt_trial *trial, const whole_setup *s, int64_t rows) {
    const lt_recurrent_form *form = &s->form;
    const int64_t channels = lt_convolved_channels(form);
    const int64_t keys[] = {rows, form->key_heads, form->key_dim};
    const int64_t values[] = {rows, form->heads, form->value_dim};
    const double unit = 1 / sqrt(form->key_dim);
    mixer_inputs in = {0};
    in.x = lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(rows, channels));
    in.weight =
        lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(form->convolution_width, channels));
    if (s->bias)
        in.bias = lt_trial_random(trial, LT_F32, LT_DENSE, 1, &channels);
    in.scan.queries = uniform(trial, -unit, unit, s->layout, 3, keys);
    in.scan.keys = uniform(trial, -unit, unit, s->layout, 3, keys);
    in.scan.values = lt_trial_random(trial, LT_F32, s->layout, 3, values);
    in.scan.decays = uniform(trial, -0.4, 0, s->layout, 2, values);
    in.scan.betas = uniform(trial, 0, 1, s->layout, 2, values);
    return in;
}

static lt_tensor positions_of(lt_trial *trial, const whole_setup *s) {
    int64_t rows = 0;
    for (int i = 0; i < SEQUENCES; i++)
        rows += s->lengths[i];
    double *positions = LT_TRIAL_NEW(trial, double, rows), *next = positions;
    for (int i = 0; i < SEQUENCES; i++)
        for (int32_t position = 0; position < s->lengths[i]; position++)
            *next++ = position;
    return lt_trial_tensor(trial, positions, LT_I32, LT_DENSE, 1, &rows);
}

// Some tens of roundings of numbers near 1, whose errors decay with the state.
static const lt_tolerance rounded = {4e-6};

typedef struct {
    lt_tensor convolved, scanned;
} mixer_results;

static mixer_results run_both(lt_trial *trial, const lt_recurring *at, const mixer_inputs *in,
                              lt_layout layout) {
    mixer_results out;
    out.convolved = lt_trial_blank(trial, LT_F32, layout, 2, in->x.shape);
    out.scanned = lt_trial_blank(trial, LT_F32, layout, 3, in->scan.values.shape);
    lt_run(&trial->ctx, &(lt_call){LT_OP_CONVOLVE,
                                   {at->rows, in->x, in->weight, in->bias},
                                   {out.convolved, at->records},
                                   &at->form});
    lt_scan(&trial->ctx, at, &in->scan, out.scanned);
    lt_trial_expect(trial, "the convolution", out.convolved, rounded);
    lt_trial_expect(trial, "the scan", out.scanned, rounded);
    return out;
}

static void whole(lt_trial *trial, const void *setup) {
    const whole_setup *s = setup;
    const lt_recurring at = {.rows = positions_of(trial, s), .form = s->form};
    const mixer_inputs in = inputs_of(trial, s, at.rows.shape[0]);
    run_both(trial, &at, &in, s->layout);
}

// Pieces of one sequence, whose results over the whole of it are known.
typedef struct {
    lt_recurring at;
    mixer_inputs in;
    mixer_results whole;
} scene;

// Runs the rows, each with the inputs of its position, and wants the bits of the whole sequence.
static void run_piece(lt_trial *trial, const scene *all, const lt_recurrent_row *rows,
                      int64_t count) {
    lt_context *ctx = &trial->ctx;
    double *positions = LT_TRIAL_NEW(trial, double, count);
    for (int64_t i = 0; i < count; i++)
        positions[i] = (double)lt_max(rows[i].position, 0);
    const lt_tensor picked = lt_trial_tensor(trial, positions, LT_I32, LT_DENSE, 1, &count);
    mixer_inputs in = all->in;
    lt_tensor *by_row[] = {&in.x,           &in.scan.queries, &in.scan.keys,
                           &in.scan.values, &in.scan.decays,  &in.scan.betas};
    for (int i = 0; i < LT_COUNT(by_row); i++)
        *by_row[i] = lt_index_select(ctx, *by_row[i], 0, picked);
    lt_recurring at = all->at;
    at.rows = lt_trial_table(trial, rows, (size_t)count * sizeof *rows);
    const mixer_results out = run_both(trial, &at, &in, LT_DENSE);
    for (int64_t i = 0; i < count; i++) {
        if (rows[i].position < 0)
            continue;
        lt_trial_same(trial, "a row convolved in a piece", lt_select(out.convolved, 0, i),
                      lt_select(all->whole.convolved, 0, rows[i].position));
        lt_trial_same(trial, "a row scanned in a piece", lt_select(out.scanned, 0, i),
                      lt_select(all->whole.scanned, 0, rows[i].position));
    }
}

static void pieces(lt_trial *trial, const void *setup) {
    enum { LENGTH = 12 };
    const pieces_setup *s = setup;
    static const int32_t slot_list[LENGTH] = {11, 10, 9, 8, 0, 1, 2, 3, 7, 6, 5, 4};
    scene all = {.at = {.rows = positions_of(trial, s), .form = s->form}};
    all.in = inputs_of(trial, s, LENGTH);
    all.whole = run_both(trial, &all.at, &all.in, s->layout);
    all.at.records = lt_trial_blank(trial, LT_F32, LT_DENSE,
                                    LT_SHAPE(LENGTH, lt_record_layout_of(&s->form).end));
    const lt_tensor table = lt_trial_table(trial, slot_list, sizeof slot_list);
    const lt_tensor states =
        lt_trial_blank(trial, LT_F32, LT_DENSE, LT_SHAPE(2, lt_state_floats(&s->form)));
    const lt_tensor taps =
        lt_trial_blank(trial, LT_F32, LT_DENSE, LT_SHAPE(2, lt_matrix_floats(&s->form)));
    const int32_t *slots = lt_data(&table);
    float *own = lt_data(&states), *early = own + states.strides[0];
    float *before = lt_data(&taps), *after = before + taps.strides[0];

    // A fork comes before the rows whose records it reads, and a padding row between the two.
    const lt_recurrent_row first[] = {
        {slots, .position = 4, .starts = true},
        {.position = -1, .starts = true},
        {slots, .position = 0, .starts = true, .records = true},
        {slots, .to = early, .position = 1, .records = true},
        {slots, .position = 2, .records = true},
        {slots, .position = 3, .records = true},
        {slots, .to = own, .after = after, .position = 4, .records = true},
    };
    run_piece(trial, &all, first, LT_COUNT(first));
    // One row goes on in place.
    const lt_recurrent_row second[] = {
        {slots, own, own, before, .position = 5, .known = 5, .starts = true, .records = true}};
    run_piece(trial, &all, second, LT_COUNT(second));
    // One sequence starts from an early state, and has gaps which the other fills.
    const lt_recurrent_row third[] = {
        {slots, early, .position = 3, .known = 2, .starts = true},
        {slots, .position = 7},
        {slots, .to = early, .position = 9},
        {slots, own, .position = 6, .known = 6, .starts = true, .records = true},
        {slots, .position = 7, .records = true},
        {slots, .position = 8, .records = true},
        {slots, .position = 9, .records = true},
        {slots, .position = 10, .records = true},
        {slots, .to = own, .position = 11, .records = true},
    };
    run_piece(trial, &all, third, LT_COUNT(third));
    lt_trial_expect(trial, "the records", all.at.records, LT_EXACT);
    lt_trial_expect(trial, "the states", states, rounded);
    lt_trial_expect(trial, "the tapped matrices", taps, rounded);
    lt_trial_same(trial, "the matrices between two rows", lt_select(taps, 0, 0),
                  lt_select(taps, 0, 1));
}

static void backward(lt_trial *trial, const void *setup) {
    static const char *const names[] = {"the queries' gradient", "the keys' gradient",
                                        "the values' gradient", "the decays' and betas' gradient"};
    const backward_setup *s = setup;
    const lt_tensor positions = positions_of(trial, s);
    const int64_t rows = positions.shape[0], keys[] = {rows, s->form.heads, s->form.key_dim};
    const lt_scan_inputs in = inputs_of(trial, s, rows).scan;
    lt_call call = {LT_OP_SCAN_BACKWARD,
                    {positions, in.queries, in.keys, in.values, in.decays, in.betas},
                    .attributes = &s->form};
    call.inputs[LT_SCAN_GRADIENT] = lt_trial_random(trial, LT_F32, s->layout, 3, in.values.shape);
    call.outputs[LT_SCAN_AT_QUERIES] = lt_trial_blank(trial, LT_F32, s->layout, 3, keys);
    call.outputs[LT_SCAN_AT_KEYS] = lt_trial_blank(trial, LT_F32, s->layout, 3, keys);
    call.outputs[LT_SCAN_AT_VALUES] = lt_trial_blank(trial, LT_F32, s->layout, 3, in.values.shape);
    call.outputs[LT_SCAN_AT_RATES] =
        lt_trial_blank(trial, LT_F32, s->layout, LT_SHAPE(rows, 2, s->form.heads));
    lt_run(&trial->ctx, &call);
    // Three of them are sums over a head's columns.
    const lt_tolerance summed = {rounded.absolute * sqrt(s->form.value_dim)};
    for (int i = 0; i < LT_COUNT(names); i++)
        lt_trial_expect(trial, names[i], call.outputs[i], summed);
}

// A form is heads, key heads, key_dim, value_dim, the convolution's width and the delta rule.
const lt_op_case lt_recurrent_cases[] = {
    LT_QUICK_CASE("convolve/in pieces", pieces, {2, 1, 5, 7, 4, true}, {12}, LT_PADDED, true),
    LT_CASE("convolve/the widest", pieces, {1, 1, 3, 530, 8, false}, {12}, LT_SPACED),
    LT_CASE("convolve/one wide", pieces, {1, 1, 1, 1, 1, true}, {12}, LT_DENSE, true),
    LT_QUICK_CASE("scan/sequences", whole, {4, 2, 12, 20, 2, false}, {5, 1, 3}, LT_PADDED),
    LT_CASE("scan/a delta net's head", pieces, {1, 1, 128, 128, 4, true}, {12}, LT_SPACED),
    LT_CASE("scan/the widest keys", whole, {2, 2, 256, 9, 3, true}, {3, 4}, LT_DENSE),
    LT_CASE("scan/long", whole, {2, 1, 33, 70, 4, true}, {70, 1, 2, 35}, LT_PADDED, true),
    LT_QUICK_CASE("scan_backward/sequences", backward, {2, 1, 5, 7, 4, true}, {6, 1, 3}, LT_PADDED),
    LT_CASE("scan_backward/without the delta rule", backward, {2, 2, 12, 70, 4}, {2, 17},
            LT_SPACED),
    LT_CASE("scan_backward/wide keys", backward, {1, 1, 130, 33, 4, true}, {5}, LT_DENSE),
    LT_CASE("scan_backward/long", backward, {1, 1, 40, 9, 4, true}, {41, 9}, LT_DENSE),
    {0},
};
