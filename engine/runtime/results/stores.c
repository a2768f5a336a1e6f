#include "runtime/results/stores.h"

#include "base/util.h"
#include "runtime/core/failure.h"

#include <inttypes.h>
#include <stdlib.h>

// Consecutive positions of a store.
typedef struct {
    lt_tensor rows;
    int first, count;
    int64_t uses_left;
} lt_chunk;

// What a store holds now.
typedef struct lt_store_state {
    lt_chunk *chunks; // by position
    int count, capacity;
    int readers_gone;
    bool untidy; // it has chunks to free, and is in its job's list of such stores
    struct lt_store_state *next_untidy;
} lt_store_state;

lt_code lt_stores_prepare(lt_job *job, lt_error *err) {
    job->stores.states = LT_NEW(&job->arena, lt_store_state, job->plan.store_count);
    return job->stores.states ? LT_OK : lt_fail_memory(err);
}

bool lt_store_wants(const lt_job *job, const lt_store *store, int position) {
    return lt_store_uses(store, position) > 0 &&
           job->stores.states[store->index].readers_gone < store->readers;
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
    lt_store_state *state = &job->stores.states[store->index];
    int64_t limit = job->engine->info.limits.max_held_memory;
    if (job->memory.held + 4 * (int64_t)count * store->id.width > limit)
        lt_context_fail(
            ctx, LT_RESOURCE_EXHAUSTED,
            "the values that its runs wait to read pass max_held_memory, which is %" PRId64, limit);
    if (!make_room(state))
        lt_context_fail_memory(ctx);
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
    state->next_untidy = job->stores.untidy;
    job->stores.untidy = state;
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

lt_tensor lt_store_take_rows(lt_job *job, const lt_store *store, int position, int64_t most) {
    lt_store_state *state = store ? &job->stores.states[store->index] : NULL;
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
    lt_tensor row = lt_store_take_rows(job, store, position, 1);
    return lt_job_check(job) ? lt_data(&row) : NULL;
}

void lt_stores_unclaim(lt_job *job, const lt_store_list *claims) {
    for (int i = 0; i < claims->count; i++) {
        lt_store_state *state = &job->stores.states[claims->items[i]->index];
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

void lt_stores_tidy(lt_job *job) {
    for (; job->stores.untidy; job->stores.untidy = job->stores.untidy->next_untidy)
        tidy_store(job, job->stores.untidy, false);
}

void lt_stores_close(lt_job *job) {
    job->stores.untidy = NULL;
    for (int i = 0; i < job->plan.store_count; i++)
        tidy_store(job, &job->stores.states[i], true);
}
