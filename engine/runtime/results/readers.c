#include "runtime/results/readers.h"

#include "ops/cards.h"
#include "runtime/operands/job_operands.h"
#include "runtime/results/gradients.h"
#include "runtime/results/stores.h"

#include <stdlib.h>

bool lt_reader_open(lt_reader *reader, const lt_formula *formula, const lt_evaluation_host *host) {
    lt_job *job = reader->job;
    bool opened = lt_evaluation_open(&reader->evaluation, formula, host, job->constants);
    reader->evaluation.ledger = &job->memory;
    return opened;
}

// Where a read's rows are found.
typedef struct {
    const lt_run_state *run;
    const lt_run_state
        *giver; // of a free read's numbers: a follower's generated ids are its leader's
    const lt_lane *through;
    lt_store_id id;
} origin;

static origin find_origin(const lt_reader *reader, const lt_read *read) {
    bool own = read->run == LT_OWN_RUN;
    int run = own ? reader->lane->run : read->run;
    const lt_job *job = reader->job;
    const lt_run_plan *plan = &job->plan.runs[run];
    return (origin){
        &job->runs[run], lt_state_of_run(job, read->predicted ? lt_chooser_of(plan) : plan),
        own ? reader->lane : job->plan.runs[run].lane, lt_read_store_id(&job->plan, run, read)};
}

// The position before which a free read's rows are there.
static int end_of_numbers(const origin *from, const lt_read *read) {
    return read->predicted ? from->run->plan->prompt - 1 + from->giver->chosen : from->run->known;
}

lt_rows_ready lt_reader_ready(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                              int64_t begin, int64_t end) {
    const lt_reader *reader = (const lt_reader *)evaluation;
    if (read->gradient)
        return lt_reader_gradient_ready(reader, read, begin, end);
    const origin from = find_origin(reader, read);
    const bool in_step = reader->in_step && lt_read_precedes(read, reader->site);
    for (int64_t i = begin; i < end; i++) {
        int position = (int)lt_pick_at(&read->rows, i);
        const lt_lane_state *owner = lt_state_of(
            reader->job, lt_read_is_free(read)
                             ? from.giver->plan->lane
                             : lt_lane_owner(from.through, position, lt_store_stage(&from.id)));
        const int computed = in_step ? owner->planned : owner->next;
        if (position < (lt_read_is_free(read) ? end_of_numbers(&from, read) : computed))
            continue;
        if (owner->status == LT_LANE_FAILED && i == begin)
            lt_context_fail(ctx, LT_OUT_OF_RANGE, "%s%s",
                            read->run == LT_OWN_RUN ? "" : "a run that it reads stopped short: ",
                            owner->failure);
        return (lt_rows_ready){i, owner->status == LT_LANE_FINISHED};
    }
    return (lt_rows_ready){end, false};
}

static lt_tensor read_numbers(lt_context *ctx, const origin *from, const lt_read *read,
                              int64_t begin, int64_t end) {
    int32_t *numbers = malloc((size_t)(end - begin) * sizeof *numbers);
    if (!numbers)
        return lt_context_fail_memory(ctx);
    const int shift = from->giver->plan->prompt - from->run->plan->prompt + read->predicted;
    for (int64_t i = begin; i < end; i++) {
        int32_t position = (int32_t)lt_pick_at(&read->rows, i);
        numbers[i - begin] =
            read->point == LT_AT_INPUT_IDS ? from->giver->tokens[position + shift] : position;
    }
    lt_tensor uploaded = lt_upload(ctx, numbers, LT_I32, LT_SHAPE(end - begin, 1));
    free(numbers);
    return uploaded;
}

lt_tensor lt_reader_read(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                         int64_t begin, int64_t end) {
    const lt_reader *reader = (const lt_reader *)evaluation;
    if (read->gradient)
        return lt_reader_gradient(reader, ctx, read, begin, end);
    const origin from = find_origin(reader, read);
    if (lt_read_is_free(read))
        return read_numbers(ctx, &from, read, begin, end);
    lt_tensor all = LT_NO_TENSOR;
    for (int64_t i = begin; i < end && !lt_failed(ctx);) {
        int position = (int)lt_pick_at(&read->rows, i), stage = lt_store_stage(&from.id);
        const lt_lane *owner = lt_lane_owner(from.through, position, stage);
        int64_t count = 1;
        while (i + count < end && lt_pick_at(&read->rows, i + count) == position + count &&
               lt_lane_owner(from.through, position + (int)count, stage) == owner)
            count++;
        // Those rows may have come in several steps.
        const lt_store_id id = lt_store_id_in(owner, from.id);
        for (const lt_store *store = lt_lane_store(owner, &id); count > 0;) {
            lt_tensor part = lt_store_take_rows(reader->job, store, position, count);
            if (lt_failed(ctx) || part.shape[0] == end - begin)
                return part;
            lt_follow(ctx, &part);
            if (!lt_present(&all))
                all = lt_empty(ctx, LT_F32, LT_SHAPE(end - begin, read->width));
            if (!lt_failed(ctx))
                lt_copy(ctx, lt_slice(all, 0, i - begin, part.shape[0], 1), part);
            i += part.shape[0];
            position += (int)part.shape[0];
            count -= part.shape[0];
        }
    }
    return all;
}

int64_t lt_reader_last_stretch(const lt_reader *reader, const lt_read *read, int64_t end) {
    const origin from = find_origin(reader, read);
    const int stage = lt_store_stage(&from.id);
    const lt_lane *owner =
        lt_lane_owner(from.through, (int)lt_pick_at(&read->rows, end - 1), stage);
    while (end > 0 &&
           lt_lane_owner(from.through, (int)lt_pick_at(&read->rows, end - 1), stage) == owner)
        end--;
    return end;
}

lt_tensor lt_reader_operand(lt_evaluation *evaluation, lt_context *ctx, int operand) {
    return lt_job_operand(((const lt_reader *)evaluation)->job, ctx, operand);
}
