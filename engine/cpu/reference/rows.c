#include "cpu/reference/reference.h"

#include <stdlib.h>
#include <string.h>

// The program's first output, which a dot product multiplies by its second.
static double computed(const lt_row_op *op, float value, int64_t i, int64_t j) {
    float inputs[LT_PROGRAM_INPUTS] = {value}, outputs[LT_PROGRAM_OUTPUTS];
    for (int n = 1; n < op->program->inputs; n++) {
        const lt_row_input *input = &op->inputs[n - 1];
        inputs[n] = input->data[i * input->strides[0] + j * input->strides[1]];
    }
    lt_reference_program(op->program, inputs, outputs);
    return op->kind == LT_ROW_DOT ? (double)outputs[0] * outputs[1] : outputs[0];
}

static void run_op(const lt_row_op *op, float *row) {
    for (int64_t i = 0; i < op->shape[0]; i++) {
        double sum = 0;
        for (int64_t j = 0; j < op->shape[1]; j++) {
            float *element = row + (op->first + i * op->strides[0] + j * op->strides[1]);
            if (op->kind == LT_ROW_SAVE)
                op->memory[i * op->shape[1] + j] = *element;
            else if (op->kind == LT_ROW_LOAD)
                *element = op->memory[i * op->shape[1] + j];
            else if (op->kind == LT_ROW_EDIT)
                *element = (float)computed(op, *element, i, j);
            else
                sum += computed(op, *element, i, j);
        }
        if (op->kind == LT_ROW_SUM || op->kind == LT_ROW_DOT)
            op->memory[i] = (float)sum;
    }
}

LT_REFERENCE_KERNEL(ROW_OPS) {
    const int32_t *starts = lt_data(&call->inputs[0]);
    const lt_row_op *ops = lt_data(&call->inputs[1]);
    for (int64_t row = 0; row < call->outputs[0].shape[0]; row++)
        for (int32_t op = starts[row]; op < starts[row + 1]; op++)
            run_op(&ops[op], lt_reference_row(&call->outputs[0], row));
    return LT_OK;
}

// A row of logits, the likeliest first.
typedef struct {
    const float *logits;
    int32_t *order;
    int64_t vocab;
} ranked_row;

static double weight(const ranked_row *row, int64_t rank, double temperature) {
    return exp(((double)row->logits[row->order[rank]] - row->logits[row->order[0]]) / temperature);
}

static double total_weight(const ranked_row *row, int64_t count, double temperature) {
    double total = 0;
    for (int64_t rank = 0; rank < count; rank++)
        total += weight(row, rank, temperature);
    return total;
}

static int64_t count_kept(const ranked_row *row, const lt_sampling *how) {
    const int64_t most = how->top_k > 0 ? lt_min(how->top_k, row->vocab) : row->vocab;
    const double wanted = how->top_p * total_weight(row, most, how->temperature);
    const bool by_share = how->top_p > 0 && how->top_p < 1;
    int64_t kept = 1;
    for (double running = weight(row, 0, how->temperature);
         kept < most && !(by_share && running >= wanted) &&
         weight(row, kept, how->temperature) >= how->min_p;
         kept++)
        running += weight(row, kept, how->temperature);
    return kept;
}

static int32_t draw(const ranked_row *row, const lt_sampling *how) {
    int64_t kept = count_kept(row, how);
    int32_t weakest = row->order[kept - 1], token = row->order[0];
    double wanted = how->draw * total_weight(row, kept, how->temperature), running = 0;
    float largest = row->logits[row->order[0]], least = row->logits[weakest];
    for (int32_t id = 0; id < row->vocab && running <= wanted; id++)
        if (row->logits[id] > least || (row->logits[id] == least && id <= weakest)) {
            running += exp(((double)row->logits[id] - largest) / how->temperature);
            token = id;
        }
    return token;
}

static float adjusted(float logit, const lt_adjustment *entry, const lt_sampling *how) {
    logit += entry->bias;
    if (entry->in_prompt || entry->generated > 0)
        logit = logit > 0 ? logit / how->repetition_penalty : logit * how->repetition_penalty;
    if (entry->generated > 0)
        logit = logit - (float)entry->generated * how->frequency_penalty - how->presence_penalty;
    return logit;
}

// Returns false if memory runs out.
static bool choose(const ranked_row *plain, const lt_sampling *how, int32_t *token) {
    *token =
        how->forced < plain->vocab && isfinite(plain->logits[plain->order[0]]) ? how->forced : -1;
    if (how->forced >= 0 || !isfinite(plain->logits[plain->order[0]]))
        return true;
    float *logits = malloc((size_t)plain->vocab * sizeof *logits);
    if (!logits)
        return false;
    memcpy(logits, plain->logits, (size_t)plain->vocab * sizeof *logits);
    for (const lt_adjustment *entry = how->adjustments;
         how->adjustment_count > 0 && entry < how->adjustments + how->adjustment_count; entry++)
        logits[entry->token] = adjusted(logits[entry->token], entry, how);
    const ranked_row row = {logits, lt_reference_ranking(logits, plain->vocab), plain->vocab};
    const bool ranked = row.order != NULL;
    if (ranked && isfinite(logits[row.order[0]]))
        *token = how->temperature > 0 ? draw(&row, how) : row.order[0];
    free(row.order);
    free(logits);
    return ranked;
}

LT_REFERENCE_KERNEL(SAMPLE) {
    const lt_tensor *logits = &call->inputs[0];
    const lt_sampling *settings = lt_data(&call->inputs[1]);
    for (int64_t i = 0; i < logits->shape[0]; i++) {
        ranked_row row = {lt_reference_row(logits, i), .vocab = logits->shape[1]};
        row.order = lt_reference_ranking(row.logits, row.vocab);
        int32_t token = 0;
        if (!row.order || !(settings[i].skip || choose(&row, &settings[i], &token))) {
            free(row.order);
            return lt_fail_memory(err);
        }
        double logprob = 0;
        if (!settings[i].skip && token >= 0)
            logprob = (double)row.logits[token] - row.logits[row.order[0]] -
                      log(total_weight(&row, row.vocab, 1));
        lt_reference_set(&call->outputs[0], i, token);
        lt_reference_set(&call->outputs[1], i, logprob);
        free(row.order);
    }
    return LT_OK;
}
