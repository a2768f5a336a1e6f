#include "runtime/results/gradients.h"

#include "base/util.h"
#include "ops/queue.h"
#include "ops/tape.h"
#include "runtime/core/failure.h"
#include "runtime/core/reservations.h"
#include "runtime/results/stores.h"
#include "trace/gradient/batch.h"

#include <inttypes.h>
#include <stdlib.h>

// While a job holds less than this part of max_held_memory, a batch may wait for more passes.
enum { WAITS_BELOW = 8 };

typedef struct lt_pass_state {
    lt_reader reader;
    const lt_gradient_plan *plan;
    lt_run_state *run;
    int inputs_ready;
    bool started;
    int member; // its index in the job's batch, while `in_batch`
    bool in_batch;
    lt_gradient_pass *result; // once it has finished
    int64_t bytes;            // of the result
} lt_pass_state;

typedef struct lt_batch_state {
    lt_reader operands;
    lt_arena arena;
    LT_LIST(lt_pass_state *) owners; // NULL for one whose run has closed
    lt_gradient_pass **passes;       // by member; the batch owns them until it has finished
    int owners_left;
    lt_gradient_batch *batch;
    lt_queue queue;
    int64_t rows, tape_ops;
    int64_t bytes; // the most that it needs, which count as held once it has started
    bool is_full;
} lt_batch_state;

static const lt_evaluation_host host = {.operand = lt_reader_operand};

static void close_batch(lt_job *job) {
    lt_batch_state *state = job->gradients.batch;
    lt_queue_clear(&state->queue);
    lt_gradient_batch_free(state->batch);
    for (int i = 0; state->passes && i < state->owners.count; i++) {
        lt_gradient_pass_free(state->passes[i]);
        if (state->owners.items[i])
            state->owners.items[i]->in_batch = false;
    }
    lt_ledger_add(&job->memory, -state->bytes);
    lt_arena_free(&state->arena);
    free(state);
    job->gradients.batch = NULL;
}

bool lt_run_open_passes(lt_job *job, lt_run_state *run) {
    const int count = run->plan->passes.count;
    if (count > 0 && !(run->passes = calloc((size_t)count, sizeof *run->passes)))
        return false;
    for (int i = 0; i < count; i++)
        run->passes[i] = (lt_pass_state){
            {{.host = &host}, job, run->plan->lane}, &run->plan->passes.items[i], run};
    return true;
}

void lt_run_close_passes(lt_run_state *run) {
    for (int i = 0; run->passes && i < run->plan->passes.count; i++) {
        lt_pass_state *state = &run->passes[i];
        lt_job *job = state->reader.job;
        lt_ledger_add(&job->memory, -state->bytes);
        lt_gradient_pass_free(state->result);
        if (!state->in_batch)
            continue;
        job->gradients.batch->owners.items[state->member] = NULL;
        if (--job->gradients.batch->owners_left == 0)
            close_batch(job);
    }
    free(run->passes);
    run->passes = NULL;
}

// Reading

bool lt_run_awaits_gradients(const lt_run_state *run) {
    for (int i = 0; i < run->plan->passes.count; i++)
        if (run->plan->passes.items[i].before_rows && !(run->passes && run->passes[i].result))
            return true;
    return false;
}

// The pass that a read needs, or NULL until that pass has finished.
static const lt_gradient_pass *pass_for(const lt_reader *reader, const lt_read *read) {
    const lt_run_state *run = &reader->job->runs[reader->lane->run];
    return run->passes[lt_find_pass(run->plan, read->gradient->scalar)].result;
}

lt_rows_ready lt_reader_gradient_ready(const lt_reader *reader, const lt_read *read, int64_t begin,
                                       int64_t end) {
    const lt_gradient_pass *pass = pass_for(reader, read);
    return pass ? lt_gradient_ready(pass, read, end) : (lt_rows_ready){begin, false};
}

lt_tensor lt_reader_gradient(const lt_reader *reader, lt_context *ctx, const lt_read *read,
                             int64_t begin, int64_t end) {
    return lt_gradient_read(pass_for(reader, read), ctx, read, begin, end);
}

// Choosing a batch

static void fail_run(lt_job *job, lt_run_state *run, lt_error why) {
    lt_error_context(&why, "grad");
    lt_run_note_failure(job, run, &why);
}

// The rows of an input that there will ever be, or -1 if that is not yet known.
static int64_t final_rows(lt_pass_state *state, lt_context *ctx, const lt_read *read) {
    lt_evaluation *reader = &state->reader.evaluation;
    lt_rows_ready rows = lt_reader_ready(reader, ctx, read, 0, read->rows.count);
    if (rows.end == read->rows.count || rows.never)
        return rows.end;
    lt_reader_ready(reader, ctx, read, rows.end, read->rows.count); // fails if its lane has
    return -1;
}

// Whether all of a pass's inputs are there. If one will never be, its run fails.
static bool is_ready(lt_pass_state *state, lt_context *ctx) {
    for (; state->inputs_ready < state->plan->inputs.count; state->inputs_ready++) {
        const lt_pass_input *input = &state->plan->inputs.items[state->inputs_ready];
        if (input->stored && final_rows(state, ctx, &input->read) < 0)
            break;
    }
    if (lt_failed(ctx)) {
        fail_run(state->reader.job, state->run, ctx->error);
        state->reader.job->gradients.made_work = true;
        ctx->error.code = LT_OK;
        return false;
    }
    return state->inputs_ready == state->plan->inputs.count;
}

// What a batch may take beyond its first pass. Half is left for what the captures make of it.
static int64_t room_for_batch(const lt_job *job) {
    const lt_limits *limits = &job->engine->info.limits;
    return lt_min(lt_min(limits->max_held_memory - job->memory.held, lt_job_memory_left(job)) / 2,
                  limits->max_expression_memory);
}

// In a batch with others, a pass's stored rows are copied before they are used, and its marks are
// wider.
static int64_t bytes_in_batch(const lt_gradient_plan *plan) {
    return plan->bytes + plan->bytes / 2;
}

// A batch has no more rows than a step, so that none of its ops takes much longer than a step's.
static void try_to_join(lt_job *job, lt_batch_state *batch, lt_pass_state *state, int64_t room) {
    const lt_gradient_plan *plan = state->plan;
    batch->is_full =
        batch->owners.count > 0 && (batch->rows + plan->end_row > job->engine->info.max_step_rows ||
                                    batch->tape_ops + plan->tape_ops > LT_TAPE_OPS / 2 ||
                                    batch->bytes + bytes_in_batch(plan) > room);
    if (batch->is_full)
        return;
    lt_pass_state **owner = LT_PUSH(&batch->arena, &batch->owners);
    batch->is_full = !owner || plan->batch_key == 0;
    if (!owner) {
        lt_job_fail_memory(job);
        return;
    }
    *owner = state;
    batch->rows += plan->end_row;
    batch->tape_ops += plan->tape_ops;
    batch->bytes += bytes_in_batch(plan);
}

// Chooses the first pass that is ready, and as many others with its batch key as fit.
static void choose_members(lt_job *job, lt_batch_state *batch, lt_run_state **from) {
    const int64_t room = room_for_batch(job);
    bool all_started = true;
    for (lt_run_state *run = *from; run && !batch->is_full; run = run->next_open) {
        if (!run->passes)
            continue;
        const int count = run->plan->passes.count;
        while (run->passes_started < count && run->passes[run->passes_started].started)
            run->passes_started++;
        all_started &= run->passes_started == count;
        if (all_started)
            *from = run->next_open;
        for (int i = run->passes_started; i < count && !run->error && !batch->is_full; i++) {
            lt_pass_state *state = &run->passes[i];
            const bool suits = batch->owners.count == 0 ||
                               state->plan->batch_key == batch->owners.items[0]->plan->batch_key;
            if (!state->started && suits && is_ready(state, &job->engine->ctx))
                try_to_join(job, batch, state, room);
        }
    }
    if (batch->owners.count == 1)
        batch->bytes = batch->owners.items[0]->plan->bytes;
}

// A step holds fewer rows than a batch can, the more that is stored of each. So while every step
// starts further lanes, a batch waits for theirs.
static bool should_wait(const lt_job *job, const lt_batch_state *batch, bool lanes_have_started) {
    const bool more_to_come = job->running.started < job->plan.lanes.count ||
                              job->lanes[job->running.started - 1].status == LT_LANE_RUNNING;
    return !batch->is_full && lanes_have_started && more_to_come &&
           job->memory.held < job->engine->info.limits.max_held_memory / WAITS_BELOW;
}

// Running a batch

static void hold(lt_job *job, lt_context *ctx, int64_t bytes) {
    const int64_t limit = job->engine->info.limits.max_held_memory;
    lt_ledger_add(&job->memory, bytes);
    if (job->memory.held > limit)
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED,
                        "what its pass saves, and the values that wait to be read, pass "
                        "max_held_memory, which is %" PRId64,
                        limit);
}

static lt_gradient_pass *take_inputs(lt_pass_state *state, lt_context *ctx) {
    const lt_gradient_plan *plan = state->plan;
    lt_gradient_pass *pass = lt_gradient_pass_new(plan);
    if (!pass)
        lt_context_fail_memory(ctx);
    for (int i = 0; pass && i < plan->inputs.count && !lt_failed(ctx); i++) {
        const lt_read *read = &plan->inputs.items[i].read;
        const int64_t rows = plan->inputs.items[i].stored ? final_rows(state, ctx, read) : 0;
        if (rows <= 0)
            continue;
        // Recalled rows are most of a pass's, and joining them here would copy them once more.
        const int64_t shared =
            plan->inputs.items[i].recalled ? lt_reader_last_stretch(&state->reader, read, rows) : 0;
        lt_evaluation *reader = &state->reader.evaluation;
        const lt_scope scope = lt_scope_open(ctx);
        if (shared > 0)
            pass->shared_rows[i] = lt_retain(lt_reader_read(reader, ctx, read, 0, shared));
        pass->stored[i] = lt_retain(lt_reader_read(reader, ctx, read, shared, rows));
        lt_scope_close(ctx, scope);
    }
    return pass;
}

static void start(lt_job *job, lt_batch_state *state, lt_context *ctx) {
    const int count = state->owners_left = state->owners.count;
    job->gradients.batch = state;
    state->operands = (lt_reader){{.host = &host}, job};
    state->passes = LT_NEW(&state->arena, lt_gradient_pass *, count);
    for (int i = 0; state->passes && i < count; i++) {
        lt_pass_state *owner = state->owners.items[i];
        owner->started = owner->in_batch = true;
        owner->member = i;
        state->passes[i] = take_inputs(owner, ctx);
    }
    if (state->passes && !lt_failed(ctx))
        state->batch = lt_gradient_batch_new(state->owners.items[0]->plan->replayed->model->weights,
                                             state->passes, count, &state->operands.evaluation);
    if (!state->batch)
        lt_context_fail_memory(ctx);
    lt_stores_tidy(job); // The batch's bytes count the rows that it took.
    if (count > 1)
        lt_job_plan_to_hold(job, state->bytes);
    hold(job, ctx, state->bytes);
}

// After the slice's first batch, the captures go next unless there is memory to spare.
static bool start_next(lt_job *job, lt_run_state **from, bool is_first) {
    const bool lanes_have_started = job->running.started > job->gradients.lanes_at_last_batch;
    lt_batch_state chosen = {0}, *state = NULL;
    job->gradients.lanes_at_last_batch = job->running.started;
    choose_members(job, &chosen, from);
    job->gradients.batch_waits =
        chosen.owners.count > 0 && should_wait(job, &chosen, lanes_have_started);
    if (chosen.owners.count > 0 && !job->gradients.batch_waits &&
        (is_first || chosen.bytes <= room_for_batch(job)) && !(state = malloc(sizeof *state)))
        lt_job_fail_memory(job);
    if (!state) {
        lt_arena_free(&chosen.arena);
        return false;
    }
    *state = chosen;
    start(job, state, &job->engine->ctx);
    return true;
}

static void finish(lt_job *job, lt_context *ctx) {
    lt_batch_state *state = job->gradients.batch;
    for (int i = 0; i < state->owners.count; i++) {
        lt_pass_state *owner = state->owners.items[i];
        if (owner && (lt_failed(ctx) || state->passes[i]->failure))
            fail_run(job, owner->run, lt_failed(ctx) ? ctx->error : *state->passes[i]->failure);
    }
    lt_gradient_batch_free(state->batch);
    state->batch = NULL;
    for (int i = 0; i < state->owners.count && !lt_failed(ctx); i++) {
        lt_pass_state *owner = state->owners.items[i];
        if (!owner || state->passes[i]->failure)
            continue;
        owner->result = state->passes[i];
        state->passes[i] = NULL;
        for (int j = 0; j < owner->plan->gradients.count; j++)
            owner->bytes += lt_bytes(&owner->result->totals[j]);
        lt_ledger_add(&job->memory, owner->bytes); // Until now, the batch's bytes counted them.
    }
    ctx->error.code = LT_OK;
    close_batch(job);
}

static bool is_over(const lt_batch_state *state, const lt_context *ctx) {
    return lt_failed(ctx) || (lt_gradient_batch_is_done(state->batch) && !state->queue.first);
}

// Returns whether the batch is over.
static bool work_until(lt_batch_state *state, lt_context *ctx, double deadline) {
    lt_queue_resume(ctx, &state->queue, deadline);
    for (bool first = true; !is_over(state, ctx) && (first || lt_now() <= deadline); first = false)
        if (!lt_queue_step(ctx) && !lt_failed(ctx))
            lt_gradient_batch_advance(state->batch, ctx);
    ctx->queue = NULL;
    return is_over(state, ctx);
}

bool lt_job_differentiate(lt_job *job, double slice_ends) {
    lt_context *ctx = &job->engine->ctx;
    const double deadline = job->engine->options.short_slices ? 0 : slice_ends;
    lt_run_state *from = job->captures.open; // No earlier run has a pass that has yet to start.
    job->gradients.made_work = false;
    for (bool first = true; (first || lt_now() <= deadline) && job->failure.code == LT_OK &&
                            (job->gradients.batch || start_next(job, &from, first));
         first = false) {
        job->gradients.made_work = true;
        if (!work_until(job->gradients.batch, ctx, deadline))
            break;
        finish(job, ctx);
    }
    return job->gradients.made_work;
}
