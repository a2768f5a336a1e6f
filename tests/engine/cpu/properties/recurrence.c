// The convolution, the scan and its gradient. engine/check cuts one sequence into pieces.
#include "properties.h"

enum { CONVOLVED, SCANNED, GRADIENTS, RESULTS = GRADIENTS + LT_MAX_OUTPUTS };

// Runs all three on some of the rows. `inputs` are scan_backward's, and then what is convolved.
static void run_rows(lt_context *ctx, const lt_recurrent_form *form, const lt_tensor *inputs,
                     lt_tensor weight, int64_t first, lt_tensor results[RESULTS]) {
    lt_call back = {LT_OP_SCAN_BACKWARD, .attributes = form};
    const int64_t count = inputs[0].shape[0] - first;
    for (int i = 0; i <= LT_SCAN_GRADIENT; i++)
        back.inputs[i] = lt_slice(inputs[i], 0, first, count, 1);
    const lt_tensor *in = back.inputs;
    const lt_recurring at = {.rows = in[LT_SCAN_ROWS], .form = *form};
    results[CONVOLVED] = lt_convolve(
        ctx, &at, lt_slice(inputs[LT_SCAN_GRADIENT + 1], 0, first, count, 1), weight, LT_NO_TENSOR);
    results[SCANNED] = lt_scan(ctx, &at,
                               &(lt_scan_inputs){.queries = in[LT_SCAN_QUERIES],
                                                 .keys = in[LT_SCAN_KEYS],
                                                 .values = in[LT_SCAN_VALUES],
                                                 .decays = in[LT_SCAN_DECAYS],
                                                 .betas = in[LT_SCAN_BETAS]},
                               LT_NO_TENSOR);
    lt_run(ctx, &back);
    memcpy(results + GRADIENTS, back.outputs, sizeof back.outputs);
}

void scans_ignore_their_neighbours(trial *t) {
    lt_recurrent_form form = {.delta_rule = t->round % 2};
    form.key_heads = (int32_t)pick(t, 1, 2);
    form.heads = form.key_heads * (int32_t)pick(t, 1, 2);
    form.key_dim = (int32_t)pick(t, 1, 40);
    form.value_dim = (int32_t)pick(t, 1, 70);
    form.convolution_width = (int32_t)pick(t, 1, LT_MAX_CONVOLUTION_WIDTH);
    const int64_t first = pick(t, 1, 9), count = pick(t, 1, 14), rows = first + count;
    const int64_t keys[] = {rows, form.key_heads, form.key_dim};
    const int64_t values[] = {rows, form.heads, form.value_dim};
    const int64_t channels = lt_convolved_channels(&form);

    lt_tensor inputs[LT_SCAN_GRADIENT + 2];
    const lt_tensor counts[] = {lt_count_up(t->ctx, first), lt_count_up(t->ctx, count)};
    inputs[LT_SCAN_ROWS] = lt_clone(t->ctx, lt_concat(t->ctx, counts, 2, 0), LT_I32);
    inputs[LT_SCAN_QUERIES] = noise(t, 0.2F, 3, keys);
    inputs[LT_SCAN_KEYS] = noise(t, 0.2F, 3, keys);
    inputs[LT_SCAN_VALUES] = noise(t, 1, 3, values);
    inputs[LT_SCAN_DECAYS] = noise(t, 0.2F, 2, values);
    inputs[LT_SCAN_BETAS] = noise(t, 1, 2, values);
    inputs[LT_SCAN_GRADIENT] = noise(t, 1, 3, values);
    inputs[LT_SCAN_GRADIENT + 1] = noise(t, 1, LT_SHAPE(rows, channels));
    const lt_tensor weight = noise(t, 1, LT_SHAPE(form.convolution_width, channels));

    lt_tensor together[RESULTS], alone[RESULTS], plain[RESULTS];
    run_rows(t->ctx, &form, inputs, weight, 0, together);
    run_rows(t->alone, &form, inputs, weight, first, alone);
    run_rows(t->reference, &form, inputs, weight, 0, plain);
    for (int i = 0; i < RESULTS; i++) {
        expect_close(t, "a recurrent op", together[i], plain[i], 1e-4F);
        expect_same_bits(t, "the second sequence", lt_slice(together[i], 0, first, count, 1),
                         alone[i]);
    }
}
