// The convolution and the scan of a recurrent mixer, and their gradients. See recurrence.h.
#include "ops/schemas.h"

#include <stdalign.h>

enum { CONVOLVE_ROWS, CONVOLVE_X, CONVOLVE_WEIGHT, CONVOLVE_BIAS };
enum { RESULT, RECORDS };

static lt_code check_form(const lt_recurrent_form *form, lt_error *err) {
    if (form->key_heads < 1 || form->heads < 1 || form->heads % form->key_heads != 0)
        return lt_refuse(err, "%d heads cannot share %d key heads evenly", form->heads,
                         form->key_heads);
    if (form->key_dim < 1 || form->key_dim > LT_MAX_RECURRENT_KEY_DIM || form->value_dim < 1)
        return lt_refuse(err,
                         "a scan's keys are 1 to %d wide and its values at least 1, not %d and %d",
                         LT_MAX_RECURRENT_KEY_DIM, form->key_dim, form->value_dim);
    if (form->convolution_width < 1 || form->convolution_width > LT_MAX_CONVOLUTION_WIDTH)
        return lt_refuse(err, "a convolution is 1 to %d wide, not %d", LT_MAX_CONVOLUTION_WIDTH,
                         form->convolution_width);
    return LT_OK;
}

static lt_code check_rows(const lt_call *call, int64_t count, lt_error *err) {
    const lt_tensor *rows = &call->inputs[0];
    LT_TRY(check_form(call->attributes, err));
    if (rows->dtype == LT_I32)
        return lt_check_shape(rows, 1, &count, "positions", err);
    return lt_check_table(rows, count, sizeof(lt_recurrent_row), alignof(lt_recurrent_row),
                          "the table of recurrent rows", err);
}

static lt_code state_records(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *records = &call->outputs[RECORDS];
    if (!lt_present(records))
        return LT_OK;
    outputs[RECORDS] = lt_like(records, LT_F32);
    return lt_check_shape(records,
                          LT_SHAPE(records->shape[0], lt_record_layout_of(call->attributes).end),
                          "the records", err);
}

static bool has_whole_sequences(lt_context *ctx, const lt_call *call) {
    if (call->inputs[0].dtype != LT_I32)
        lt_context_refuse(ctx, "%s has a gradient only over whole sequences",
                          lt_op_schema(call->op)->name);
    return !lt_failed(ctx);
}

#define RECURRENT_POLICY \
    .has_attributes = true, .input_policy = {LT_TABLE}, .attribute_bytes = sizeof(lt_recurrent_form)
#define RECORDING_POLICY RECURRENT_POLICY, .output_policy = {[RECORDS] = LT_UPDATED | LT_CONTIGUOUS}

// The convolution

static lt_code convolve_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_recurrent_form *form = call->attributes;
    const lt_tensor *x = &call->inputs[CONVOLVE_X], *bias = &call->inputs[CONVOLVE_BIAS];
    const int64_t channels = lt_convolved_channels(form);
    LT_TRY(check_rows(call, x->shape[0], err));
    LT_TRY(lt_check_shape(x, LT_SHAPE(x->shape[0], channels), "what is convolved", err));
    LT_TRY(lt_check_shape(&call->inputs[CONVOLVE_WEIGHT],
                          LT_SHAPE(form->convolution_width, channels), "a convolution's weight",
                          err));
    if (lt_present(bias))
        LT_TRY(lt_check_shape(bias, 1, &channels, "a convolution's bias", err));
    outputs[RESULT] = lt_like(x, LT_F32);
    return state_records(call, outputs, err);
}

static double convolve_work(const lt_call *call) {
    return 2 * (double)lt_elements(&call->inputs[CONVOLVE_X]) *
           (double)call->inputs[CONVOLVE_WEIGHT].shape[0];
}

static unsigned convolve_needs(unsigned wanted) {
    return 1U << CONVOLVE_ROWS | 1U << CONVOLVE_WEIGHT |
           (wanted & 1U << CONVOLVE_WEIGHT ? 1U << CONVOLVE_X : 0);
}

// out = total + gradient * factor, but just total in the rows whose position is less than `lag`.
// Those have no input that far back.
static lt_tensor add_lagged(lt_context *ctx, const lt_tensor total_gradient_factor[3],
                            lt_tensor positions, int64_t lag, lt_tensor out) {
    enum { TOTAL, GRADIENT, FACTOR, POSITIONS, INPUT_COUNT };
    lt_program program = {.inputs = INPUT_COUNT, .outputs = 1};
    const int reaches = lt_program_apply(&program, LT_FN_GREATER_EQUAL, POSITIONS,
                                         lt_program_constant(&program, (float)lag), 0);
    const int sum = lt_program_apply(&program, LT_FN_MULTIPLY_ADD, GRADIENT, FACTOR, TOTAL);
    program.results[0] = (uint8_t)lt_program_apply(&program, LT_FN_WHERE, reaches, sum, TOTAL);
    lt_tensor inputs[LT_PROGRAM_INPUTS] = {[POSITIONS] = positions};
    lt_tensor outputs[LT_PROGRAM_OUTPUTS] = {out};
    memcpy(inputs, total_gradient_factor, POSITIONS * sizeof *inputs);
    lt_run_program(ctx, &program, inputs, outputs);
    return outputs[0];
}

// Each lag pairs the rows from `lag` on with the inputs that many rows before them.
static void convolve_gradient(lt_context *ctx, const lt_call *call, lt_gradients *gradients) {
    if (!has_whole_sequences(ctx, call))
        return;
    const lt_tensor g = gradients->outputs[RESULT], weight = call->inputs[CONVOLVE_WEIGHT];
    const lt_tensor positions = lt_unsqueeze(lt_clone(ctx, call->inputs[CONVOLVE_ROWS], LT_F32), 1);
    const int64_t width = weight.shape[0], rows = g.shape[0];
    lt_tensor *at = gradients->inputs;
    for (int i = CONVOLVE_X; i <= CONVOLVE_WEIGHT; i++)
        if (lt_wants(gradients, i))
            at[i] = lt_full(ctx, 0, 2, call->inputs[i].shape);
    for (int64_t lag = 0; lag < lt_min(width, rows); lag++) {
        const int64_t count = rows - lag, place = width - 1 - lag;
        const lt_tensor later = lt_slice(g, 0, lag, count, 1);
        const lt_tensor its_positions = lt_slice(positions, 0, lag, count, 1);
        if (lt_wants(gradients, CONVOLVE_X)) {
            const lt_tensor total = lt_slice(at[CONVOLVE_X], 0, 0, count, 1);
            add_lagged(ctx, (lt_tensor[]){total, later, lt_select(weight, 0, place)}, its_positions,
                       lag, total);
        }
        if (lt_wants(gradients, CONVOLVE_WEIGHT)) {
            const lt_tensor earlier = lt_slice(call->inputs[CONVOLVE_X], 0, 0, count, 1);
            const lt_tensor products =
                add_lagged(ctx, (lt_tensor[]){lt_full(ctx, 0, LT_SHAPE(1)), later, earlier},
                           its_positions, lag, LT_NO_TENSOR);
            lt_copy(ctx, lt_select(at[CONVOLVE_WEIGHT], 0, place),
                    lt_reduce(ctx, LT_SUM, products, 1U << 0));
        }
    }
    if (lt_wants(gradients, CONVOLVE_BIAS))
        at[CONVOLVE_BIAS] = lt_reduce(ctx, LT_SUM, g, 1U << 0);
}

LT_SCHEMA(CONVOLVE, .required_inputs = 3, RECORDING_POLICY, .shape_rule = convolve_rule,
          .work = convolve_work, .saves = LT_SAVES_INPUTS, .needed_inputs = convolve_needs,
          .gradient = convolve_gradient);

lt_tensor lt_convolve(lt_context *ctx, const lt_recurring *at, lt_tensor x, lt_tensor weight,
                      lt_tensor bias) {
    return lt_result(ctx, &(lt_call){LT_OP_CONVOLVE,
                                     {at->rows, x, weight, bias},
                                     {LT_NO_TENSOR, at->records},
                                     &at->form});
}

// One row of the scan, in simpler ops. Every tensor is seen as [key_heads, heads of each key head,
// key_dim, value_dim], with ones for the axes that it lacks.

enum { KEY_AXIS = 2, VALUE_AXIS = 3 };

static lt_tensor by_key_head(const lt_recurrent_form *form, lt_tensor by_head) {
    return lt_split_axis(by_head, 0, form->heads / form->key_heads);
}

static lt_tensor key_of_row(lt_tensor keys, int64_t row) {
    return lt_unsqueeze(lt_unsqueeze(lt_select(keys, 0, row), 1), VALUE_AXIS);
}

static lt_tensor number_of_row(const lt_recurrent_form *form, lt_tensor numbers, int64_t row) {
    const lt_tensor grouped = by_key_head(form, lt_select(numbers, 0, row));
    return lt_unsqueeze(lt_unsqueeze(grouped, KEY_AXIS), VALUE_AXIS);
}

static lt_tensor look_up(lt_context *ctx, lt_tensor key, lt_tensor matrices) {
    return lt_reduce(ctx, LT_SUM, lt_binary(ctx, LT_FN_MULTIPLY, key, matrices), 1U << KEY_AXIS);
}

lt_tensor lt_scan_write(lt_context *ctx, const lt_recurrent_form *form,
                        const lt_scan_inputs *inputs, int64_t row, lt_tensor matrices) {
    if (!lt_usable(ctx, &matrices))
        return LT_NO_TENSOR;
    const lt_tensor key = key_of_row(inputs->keys, row);
    const lt_tensor kept = lt_unary(ctx, LT_FN_EXP, number_of_row(form, inputs->decays, row));
    const lt_tensor decayed = lt_binary(ctx, LT_FN_MULTIPLY, by_key_head(form, matrices), kept);
    lt_tensor value = lt_unsqueeze(by_key_head(form, lt_select(inputs->values, 0, row)), KEY_AXIS);
    if (form->delta_rule)
        value = lt_binary(ctx, LT_FN_SUBTRACT, value, look_up(ctx, key, decayed));
    value = lt_binary(ctx, LT_FN_MULTIPLY, value, number_of_row(form, inputs->betas, row));
    return lt_reshape(
        ctx, lt_apply(ctx, LT_FN_MULTIPLY_ADD, (lt_tensor[]){key, value, decayed}, LT_NO_TENSOR),
        matrices.rank, matrices.shape);
}

lt_tensor lt_scan_read(lt_context *ctx, const lt_recurrent_form *form, const lt_scan_inputs *inputs,
                       int64_t row, lt_tensor matrices) {
    if (!lt_usable(ctx, &matrices))
        return LT_NO_TENSOR;
    return lt_reshape(ctx,
                      look_up(ctx, key_of_row(inputs->queries, row), by_key_head(form, matrices)),
                      LT_SHAPE(form->heads, form->value_dim));
}

// The scan

static lt_code check_scan_inputs(const lt_call *call, lt_error *err) {
    const lt_recurrent_form *form = call->attributes;
    const lt_tensor *in = call->inputs;
    const int64_t rows = in[LT_SCAN_VALUES].shape[0];
    const int64_t keys[] = {rows, form->key_heads, form->key_dim};
    const int64_t values[] = {rows, form->heads, form->value_dim};
    LT_TRY(check_rows(call, rows, err));
    LT_TRY(lt_check_shape(&in[LT_SCAN_QUERIES], 3, keys, "queries", err));
    LT_TRY(lt_check_shape(&in[LT_SCAN_KEYS], 3, keys, "keys", err));
    LT_TRY(lt_check_shape(&in[LT_SCAN_VALUES], 3, values, "values", err));
    LT_TRY(lt_check_shape(&in[LT_SCAN_DECAYS], 2, values, "decays", err));
    return lt_check_shape(&in[LT_SCAN_BETAS], 2, values, "betas", err);
}

static lt_code scan_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    LT_TRY(check_scan_inputs(call, err));
    outputs[RESULT] = lt_like(&call->inputs[LT_SCAN_VALUES], LT_F32);
    return state_records(call, outputs, err);
}

// It leaves out the records that are read, which only the table knows of.
static double scan_work(const lt_call *call) {
    return 7 * (double)call->inputs[LT_SCAN_VALUES].shape[0] *
           (double)lt_matrix_floats(call->attributes);
}

static void scan_gradient(lt_context *ctx, const lt_call *call, lt_gradients *gradients) {
    const lt_recurrent_form *form = call->attributes;
    lt_call back = {LT_OP_SCAN_BACKWARD, .attributes = form};
    memcpy(back.inputs, call->inputs, sizeof back.inputs);
    back.inputs[LT_SCAN_GRADIENT] = gradients->outputs[RESULT];
    if (has_whole_sequences(ctx, call))
        lt_run(ctx, &back);
    if (lt_failed(ctx))
        return;
    const int64_t group = form->heads / form->key_heads;
    for (int i = LT_SCAN_AT_QUERIES; group > 1 && i <= LT_SCAN_AT_KEYS; i++)
        back.outputs[i] = lt_select(
            lt_reduce(ctx, LT_SUM, lt_split_axis(back.outputs[i], 1, group), 1U << 2), 2, 0);
    gradients->inputs[LT_SCAN_QUERIES] = back.outputs[LT_SCAN_AT_QUERIES];
    gradients->inputs[LT_SCAN_KEYS] = back.outputs[LT_SCAN_AT_KEYS];
    gradients->inputs[LT_SCAN_VALUES] = back.outputs[LT_SCAN_AT_VALUES];
    gradients->inputs[LT_SCAN_DECAYS] = lt_select(back.outputs[LT_SCAN_AT_RATES], 1, 0);
    gradients->inputs[LT_SCAN_BETAS] = lt_select(back.outputs[LT_SCAN_AT_RATES], 1, 1);
}

// The positions are on the device, so it is there that a position of 0 clears the matrices.
static bool expand_scan(lt_context *ctx, lt_call *call) {
    if (lt_tape_is_first_order(ctx->tape))
        return false;
    if (!has_whole_sequences(ctx, call))
        return true;
    const lt_recurrent_form *form = call->attributes;
    const lt_tensor *in = call->inputs;
    const lt_scan_inputs inputs = {.queries = in[LT_SCAN_QUERIES],
                                   .keys = in[LT_SCAN_KEYS],
                                   .values = in[LT_SCAN_VALUES],
                                   .decays = in[LT_SCAN_DECAYS],
                                   .betas = in[LT_SCAN_BETAS]};
    const lt_tensor result = lt_empty(ctx, LT_F32, 3, inputs.values.shape);
    const lt_tensor goes_on = lt_clone(ctx, in[LT_SCAN_ROWS], LT_F32);
    const lt_tensor zeros = lt_full(ctx, 0, LT_SHAPE(form->heads, form->key_dim, form->value_dim));
    lt_tensor matrices = zeros;
    for (int64_t row = 0; row < inputs.values.shape[0] && !lt_failed(ctx); row++) {
        matrices =
            lt_apply(ctx, LT_FN_WHERE, (lt_tensor[]){lt_select(goes_on, 0, row), matrices, zeros},
                     LT_NO_TENSOR);
        matrices = lt_scan_write(ctx, form, &inputs, row, matrices);
        lt_copy(ctx, lt_select(result, 0, row), lt_scan_read(ctx, form, &inputs, row, matrices));
    }
    if (lt_present(&call->outputs[RESULT]))
        lt_copy(ctx, call->outputs[RESULT], result);
    else
        call->outputs[RESULT] = result;
    return true;
}

LT_SCHEMA(SCAN, .required_inputs = 6, RECORDING_POLICY, .shape_rule = scan_rule, .work = scan_work,
          .saves = LT_SAVES_INPUTS, .gradient = scan_gradient, .expand = expand_scan);

lt_tensor lt_scan(lt_context *ctx, const lt_recurring *at, const lt_scan_inputs *inputs,
                  lt_tensor out) {
    return lt_result(ctx, &(lt_call){LT_OP_SCAN,
                                     {at->rows, inputs->queries, inputs->keys, inputs->values,
                                      inputs->decays, inputs->betas},
                                     {out, at->records},
                                     &at->form});
}

static lt_code scan_backward_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_recurrent_form *form = call->attributes;
    const lt_tensor *values = &call->inputs[LT_SCAN_VALUES];
    const int64_t rows = values->shape[0];
    LT_TRY(lt_check_int32(&call->inputs[LT_SCAN_ROWS], "positions", err));
    LT_TRY(check_scan_inputs(call, err));
    outputs[LT_SCAN_AT_QUERIES] = lt_view(NULL, LT_F32, LT_SHAPE(rows, form->heads, form->key_dim));
    outputs[LT_SCAN_AT_KEYS] = outputs[LT_SCAN_AT_QUERIES];
    outputs[LT_SCAN_AT_VALUES] = lt_like(values, LT_F32);
    outputs[LT_SCAN_AT_RATES] = lt_view(NULL, LT_F32, LT_SHAPE(rows, 2, form->heads));
    return lt_check_shape(&call->inputs[LT_SCAN_GRADIENT], 3, values->shape, "the scan's gradient",
                          err);
}

static double scan_backward_work(const lt_call *call) {
    return 5 * scan_work(call);
}

LT_SCHEMA(SCAN_BACKWARD, .required_inputs = 7, RECURRENT_POLICY, .shape_rule = scan_backward_rule,
          .work = scan_backward_work);
