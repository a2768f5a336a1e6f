// The rows that expressions read, from the step that makes them to their last use.
#include "runtime/core/state.h"

#include "base/util.h"
#include "runtime/operands/operand_store.h"

#include <inttypes.h>
#include <stdlib.h>

bool lt_store_wants(const lt_job *job, const lt_store *store, int position) {
    return lt_store_uses(store, position) > 0 &&
           job->stores[store->index].readers_gone < store->readers;
}

static bool make_room(lt_store_state *state) {
    if (state->count < state->capacity)
        return true;
    int capacity = state->capacity ? 2 * state->capacity : 1;
    lt_chunk *chunks = realloc(state->chunks, (size_t)capacity * sizeof *chunks);
    if (chunks) {
        state->chunks = chunks;
        state->capacity = capacity;
    }
    return chunks;
}

lt_tensor lt_store_reserve(lt_job *job, const lt_store *store, int first, int count) {
    lt_context *ctx = &job->engine->ctx;
    lt_store_state *state = &job->stores[store->index];
    int64_t limit = job->engine->info.limits.max_held_memory;
    if (job->memory.held + 4 * (int64_t)count * store->id.width > limit)
        lt_context_fail(
            ctx, LT_RESOURCE_EXHAUSTED,
            "the values that its runs wait to read pass max_held_memory, which is %" PRId64, limit);
    if (!make_room(state))
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED, "the server ran out of memory");
    lt_scope scope = lt_scope_open(ctx);
    lt_chunk chunk = {lt_retain(lt_empty(ctx, LT_F32, LT_SHAPE(count, store->id.width))), first,
                      count};
    lt_scope_close(ctx, scope);
    if (!lt_job_check(job))
        return LT_NO_TENSOR;
    for (int i = 0; i < count; i++)
        chunk.uses_left += lt_store_uses(store, first + i);
    lt_ledger_add(&job->memory, lt_bytes(&chunk.rows));
    state->chunks[state->count++] = chunk;
    return chunk.rows;
}

static void mark_untidy(lt_job *job, lt_store_state *state) {
    if (state->untidy)
        return;
    state->untidy = true;
    state->next_untidy = job->untidy;
    job->untidy = state;
}

static lt_chunk *find_chunk(const lt_store_state *state, int position) {
    for (int low = 0, high = state->count; low < high;) {
        int middle = (low + high) / 2;
        lt_chunk *chunk = &state->chunks[middle];
        if (position < chunk->first)
            high = middle;
        else if (position >= chunk->first + chunk->count)
            low = middle + 1;
        else
            return chunk;
    }
    return NULL;
}

// Uses up to `most` consecutive positions, as many as one chunk has.
static lt_tensor take_rows(lt_job *job, const lt_store *store, int position, int64_t most) {
    lt_store_state *state = store ? &job->stores[store->index] : NULL;
    lt_chunk *chunk = state ? find_chunk(state, position) : NULL;
    if (!chunk)
        return lt_context_fail(&job->engine->ctx, LT_UNKNOWN, "position %d was not kept", position);
    int64_t count = lt_min(most, chunk->first + chunk->count - position);
    chunk->uses_left -= count;
    if (chunk->uses_left == 0)
        mark_untidy(job, state);
    return lt_slice(chunk->rows, 0, position - chunk->first, count, 1);
}

float *lt_store_take_row(lt_job *job, const lt_store *store, int position) {
    lt_tensor row = take_rows(job, store, position, 1);
    return lt_job_check(job) ? lt_data(&row) : NULL;
}

void lt_stores_unclaim(lt_job *job, const lt_store_list *claims) {
    for (int i = 0; i < claims->count; i++) {
        lt_store_state *state = &job->stores[claims->items[i]->index];
        if (++state->readers_gone < claims->items[i]->readers)
            continue;
        for (int j = 0; j < state->count; j++)
            state->chunks[j].uses_left = 0;
        mark_untidy(job, state);
    }
}

static void tidy_store(lt_job *job, lt_store_state *state, bool all) {
    int kept = 0;
    for (int i = 0; i < state->count; i++) {
        if (!all && state->chunks[i].uses_left > 0) {
            state->chunks[kept++] = state->chunks[i];
        } else {
            lt_ledger_add(&job->memory, -lt_bytes(&state->chunks[i].rows));
            lt_release(&state->chunks[i].rows);
        }
    }
    state->count = kept;
    state->untidy = false;
    if (kept == 0) {
        free(state->chunks);
        state->chunks = NULL;
        state->capacity = 0;
    }
}

void lt_job_tidy(lt_job *job, bool all) {
    for (; job->untidy; job->untidy = job->untidy->next_untidy)
        tidy_store(job, job->untidy, all);
    for (int i = 0; all && i < job->plan.store_count; i++)
        tidy_store(job, &job->stores[i], true);
    for (int i = 0; all && i < job->plan.operands.count; i++)
        lt_release(&job->operands[i]);
}

bool lt_reader_open(lt_reader *reader, const lt_formula *formula, const lt_evaluation_host *host) {
    lt_job *job = reader->job;
    bool opened = lt_evaluation_open(&reader->evaluation, formula, host, job->constants);
    reader->evaluation.ledger = &job->memory;
    return opened;
}

// Where a read's rows are found.
typedef struct {
    const lt_run_state *run;
    const lt_lane *through;
    lt_store_id id;
} origin;

static origin find_origin(const lt_reader *reader, const lt_read *read) {
    bool own = read->run == LT_OWN_RUN;
    int run = own ? reader->lane->run : read->run;
    const lt_job *job = reader->job;
    return (origin){&job->runs[run], own ? reader->lane : job->plan.runs[run].lane,
                    lt_read_store_id(&job->plan, run, read, reader->edit)};
}

lt_rows_ready lt_reader_ready(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                              int64_t begin, int64_t end) {
    const lt_reader *reader = (const lt_reader *)evaluation;
    if (read->gradient)
        return lt_reader_gradient_ready(reader, read, begin, end);
    const origin from = find_origin(reader, read);
    for (int64_t i = begin; i < end; i++) {
        int position = (int)lt_pick_at(&read->rows, i);
        const lt_lane_state *owner = lt_state_of(
            reader->job, lt_read_is_free(read)
                             ? from.run->plan->lane
                             : lt_lane_owner(from.through, position, lt_store_stage(&from.id)));
        const int computed = reader->in_step ? owner->planned : owner->next;
        if (position < (lt_read_is_free(read) ? from.run->known : computed))
            continue;
        if (owner->status == LT_LANE_FAILED && i == begin)
            lt_context_fail(ctx, LT_OUT_OF_RANGE, "%s%s",
                            read->run == LT_OWN_RUN ? "" : "a run that it reads stopped short: ",
                            owner->failure);
        return (lt_rows_ready){i, owner->status == LT_LANE_FINISHED};
    }
    return (lt_rows_ready){end, false};
}

static lt_tensor read_numbers(lt_context *ctx, const lt_run_state *run, const lt_read *read,
                              int64_t begin, int64_t end) {
    int32_t *numbers = malloc((size_t)(end - begin) * sizeof *numbers);
    if (!numbers)
        return lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED, "the server ran out of memory");
    for (int64_t i = begin; i < end; i++) {
        int32_t position = (int32_t)lt_pick_at(&read->rows, i);
        numbers[i - begin] = read->point == LT_AT_INPUT_IDS ? run->tokens[position] : position;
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
        return read_numbers(ctx, from.run, read, begin, end);
    lt_tensor all = LT_NO_TENSOR;
    for (int64_t i = begin; i < end && !lt_failed(ctx);) {
        int position = (int)lt_pick_at(&read->rows, i), stage = lt_store_stage(&from.id);
        const lt_lane *owner = lt_lane_owner(from.through, position, stage);
        int64_t count = 1;
        while (i + count < end && lt_pick_at(&read->rows, i + count) == position + count &&
               lt_lane_owner(from.through, position + (int)count, stage) == owner)
            count++;
        // Those may have come in several steps.
        for (const lt_store *store = lt_lane_store(owner, &from.id); count > 0;) {
            lt_tensor part = take_rows(reader->job, store, position, count);
            if (lt_failed(ctx) || part.shape[0] == end - begin)
                return part;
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

lt_tensor lt_reader_operand(lt_evaluation *evaluation, lt_context *ctx, int operand) {
    lt_job *job = ((const lt_reader *)evaluation)->job;
    const lt_operand_spec *spec = job->plan.operands.items[operand];
    if (spec->kept)
        return lt_operand_tensor(spec->kept);
    if (lt_present(&job->operands[operand]))
        return job->operands[operand];
    lt_tensor given;
    if (ctx->backend->host_memory && spec->bytes > 0 &&
        (uintptr_t)spec->data % sizeof(float) == 0) {
        job->borrowed[operand] =
            (lt_buffer){(void *)spec->data, (int64_t)spec->bytes, .references = 1};
        given = lt_view(&job->borrowed[operand], spec->dtype, (int)spec->rank, spec->shape);
    } else {
        given = lt_upload(ctx, spec->data, spec->dtype, (int)spec->rank, spec->shape);
    }
    given = lt_contiguous(ctx, given, spec->dtype == LT_I32 ? LT_I32 : LT_F32);
    return job->operands[operand] = lt_retain(given);
}
