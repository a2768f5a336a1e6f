#include "runtime/results/reductions.h"

#include "base/util.h"
#include "runtime/core/failure.h"
#include "runtime/core/outbox.h"

#include <inttypes.h>
#include <stdlib.h>

// What some consecutive runs of a reduction come to. It is kept at the index of the first of them.
typedef struct {
    // Absent until there is a row. A sum is [1, elements]. Hits are [elements, LT_HIT_PARTS, n],
    // with equal values in the order of their runs and positions.
    lt_tensor total;
    int64_t count; // as in lt_value_event
    int64_t span;  // the runs that it stands for, a power of two; 0 while its run is open
} partial;

typedef struct lt_reduction_state {
    partial **partials; // by the index of a run among the reduction's
} lt_reduction_state;

lt_code lt_reductions_prepare(lt_job *job, lt_error *err) {
    if (!(job->reductions.states =
              LT_NEW(&job->arena, lt_reduction_state, job->plan.reductions.count)))
        return lt_fail_memory(err);
    for (int i = 0; i < job->plan.reductions.count; i++) {
        int runs = job->plan.reductions.items[i]->runs.count;
        if (!(job->reductions.states[i].partials = LT_NEW(&job->arena, partial *, runs)))
            return lt_fail_memory(err);
    }
    return LT_OK;
}

static int64_t bytes_of(const partial *part) {
    return lt_present(&part->total) ? lt_bytes(&part->total) : 0;
}

static void set_total(lt_job *job, partial *part, lt_tensor total) {
    int64_t limit = job->engine->info.limits.max_held_memory, before = bytes_of(part);
    total = lt_retain(total);
    lt_release(&part->total);
    part->total = total;
    lt_ledger_add(&job->memory, bytes_of(part) - before);
    if (bytes_of(part) > before && job->memory.held > limit)
        lt_context_fail(&job->engine->ctx, LT_RESOURCE_EXHAUSTED,
                        "its reductions hold more than max_held_memory, which is %" PRId64, limit);
}

static void drop_partial(lt_job *job, partial **part) {
    if (*part)
        set_total(job, *part, LT_NO_TENSOR);
    free(*part);
    *part = NULL;
}

// If it gives NULL, there is a failure in the engine's context.
static partial *partial_of(lt_job *job, const lt_contribution *of) {
    partial **part = &job->reductions.states[of->reduction->index].partials[of->run_index];
    if (!*part && !(*part = calloc(1, sizeof **part)))
        lt_context_fail_memory(&job->engine->ctx);
    return *part;
}

// Hits

static lt_tensor best_hits(lt_context *ctx, lt_tensor hits, int64_t k) {
    lt_tensor values, winners;
    lt_topk(ctx, lt_select(hits, 1, LT_HIT_VALUE), lt_min(k, hits.shape[2]), &values, &winners);
    return lt_gather(ctx, hits, lt_unsqueeze(winners, 1));
}

static lt_tensor upload_positions(lt_context *ctx, const lt_pick *pick, int64_t begin,
                                  int64_t count) {
    float *positions = malloc((size_t)count * sizeof *positions);
    if (!positions)
        return lt_context_fail_memory(ctx);
    for (int64_t i = 0; i < count; i++)
        positions[i] = pick ? (float)lt_pick_at(pick, begin + i) : -1;
    lt_tensor uploaded = lt_upload(ctx, positions, LT_F32, LT_SHAPE(count));
    free(positions);
    return uploaded;
}

static lt_tensor hits_of_rows(lt_context *ctx, const lt_contribution *of, lt_tensor rows,
                              int64_t begin) {
    int64_t count = rows.shape[0], kept = lt_min(of->reduction->how.k, count);
    lt_tensor values = lt_transpose(rows, 0, 1);
    if (of->lacks_first_rows)
        begin = of->positions->count - count;
    lt_tensor positions = upload_positions(ctx, of->positions, begin, count);
    if (kept < count) {
        lt_tensor winners;
        lt_topk(ctx, values, kept, &values, &winners);
        positions = lt_index_select(ctx, positions, 0,
                                    lt_reshape(ctx, winners, LT_SHAPE(rows.shape[1] * kept)));
        positions = lt_reshape(ctx, positions, LT_SHAPE(rows.shape[1], kept));
    }
    lt_tensor hits = lt_empty(ctx, LT_F32, LT_SHAPE(rows.shape[1], LT_HIT_PARTS, kept));
    lt_copy(ctx, lt_select(hits, 1, LT_HIT_VALUE), values);
    lt_copy(ctx, lt_select(hits, 1, LT_HIT_RUN),
            lt_full(ctx, (float)of->reduction->runs.items[of->run_index], LT_SHAPE(1)));
    lt_copy(ctx, lt_select(hits, 1, LT_HIT_POSITION), positions);
    return hits;
}

// Folding

// Joins two totals, either of which may be absent.
static lt_tensor join(lt_context *ctx, const lt_reduction_plan *reduction, lt_tensor earlier,
                      lt_tensor later) {
    if (!lt_present(&earlier) || !lt_present(&later))
        return lt_present(&earlier) ? earlier : later;
    if (reduction->how.kind != LT_REDUCTION_TOP_K)
        return lt_binary(ctx, LT_FN_ADD, earlier, later);
    lt_tensor both = lt_concat(ctx, (lt_tensor[]){earlier, later}, 2, 2);
    return both.shape[2] > reduction->how.k ? best_hits(ctx, both, reduction->how.k) : both;
}

// The value as [rows, elements].
static lt_tensor flatten(lt_context *ctx, const lt_reduction_plan *reduction, lt_tensor value,
                         int token_axis) {
    lt_tensor row = lt_row_shape(&value, token_axis);
    if (!lt_same_shape(&row, &reduction->row))
        return lt_context_fail(ctx, LT_OUT_OF_RANGE,
                               "a run stopped early, so it has the shape %s, where its reduction "
                               "needs %s",
                               lt_shape_text(&row).text, lt_shape_text(&reduction->row).text);
    for (int axis = token_axis; axis > 0; axis--)
        value = lt_transpose(value, axis, axis - 1);
    int64_t count = token_axis == LT_ABSENT_AXIS ? 1 : value.shape[0];
    return lt_reshape(ctx, lt_contiguous(ctx, value, LT_F32), LT_SHAPE(count, lt_elements(&row)));
}

static void add_rows(lt_job *job, const lt_contribution *to, lt_tensor rows, int64_t begin) {
    lt_context *ctx = &job->engine->ctx;
    partial *part = partial_of(job, to);
    if (!part || lt_failed(ctx) || rows.shape[0] == 0)
        return;
    part->count += rows.shape[0];
    if (to->reduction->how.kind == LT_REDUCTION_TOP_K) {
        set_total(job, part,
                  join(ctx, to->reduction, part->total, hits_of_rows(ctx, to, rows, begin)));
        return;
    }
    if (!lt_present(&part->total))
        set_total(job, part, lt_full(ctx, 0, LT_SHAPE(1, rows.shape[1])));
    lt_reduce_onto(ctx, LT_SUM, part->total, rows, 0);
}

void lt_reductions_add(lt_job *job, const lt_contribution *to, int token_axis, lt_tensor value,
                       int64_t begin) {
    lt_context *ctx = &job->engine->ctx;
    lt_scope scope = lt_scope_open(ctx);
    ctx->faults = NULL;
    add_rows(job, to, flatten(ctx, to->reduction, value, token_axis), begin);
    lt_scope_close(ctx, scope);
}

// Joins `later` into `earlier`, and frees it.
static void absorb(lt_job *job, const lt_reduction_plan *reduction, partial *earlier,
                   partial *later) {
    lt_context *ctx = &job->engine->ctx;
    lt_scope scope = lt_scope_open(ctx);
    lt_tensor total = lt_retain(join(ctx, reduction, earlier->total, later->total));
    earlier->count += later->count;
    drop_partial(job, &later);
    set_total(job, earlier, total);
    lt_release(&total);
    lt_scope_close(ctx, scope);
}

// Takes a finished run up the tree, until it meets a part that is not finished.
static void climb(lt_job *job, const lt_reduction_plan *reduction, partial *part,
                  int64_t run_index) {
    partial **partials = job->reductions.states[reduction->index].partials;
    for (part->span = 1; part->span < reduction->runs.count; part->span *= 2) {
        int64_t other = run_index ^ part->span;
        if (other >= reduction->runs.count)
            continue;
        partial *sibling = partials[other];
        if (!sibling || sibling->span != part->span)
            return;
        partial *later = other < run_index ? part : sibling;
        part = other < run_index ? sibling : part;
        partials[lt_max(run_index, other)] = NULL;
        run_index = lt_min(run_index, other);
        absorb(job, reduction, part, later);
    }
}

static void end_contribution(lt_job *job, const lt_contribution *of) {
    lt_context *ctx = &job->engine->ctx;
    partial *part = partial_of(job, of);
    if (!part)
        return;
    if (of->reduction->how.kind == LT_REDUCTION_MEAN_OVER_RUNS && lt_present(&part->total)) {
        lt_with_number(ctx, LT_FN_DIVIDE, part->total, (float)part->count, part->total);
        part->count = 1;
    }
    climb(job, of->reduction, part, of->run_index);
}

void lt_reductions_end_run(lt_job *job, const lt_run_state *run) {
    for (int i = 0; i < run->plan->captures.count && job->failure.code == LT_OK; i++) {
        const lt_capture *capture = &run->plan->captures.items[i];
        for (int j = 0; capture->contributions && j < capture->formula->results.count; j++)
            end_contribution(job, &capture->contributions[j]);
        lt_job_check(job);
    }
}

// Sending

// `value` is absent in a dry run. `hits` is the length of the last axis, for top-k.
static void send_value(lt_job *job, const lt_reduction_plan *reduction, const char *name,
                       lt_dtype dtype, lt_tensor value, int64_t hits, int64_t count) {
    lt_context *ctx = &job->engine->ctx;
    int64_t bytes = lt_present(&value) ? lt_elements(&value) * lt_dtype_bytes(dtype) : 0;
    void *data;
    lt_event *event = lt_outbox_add(job, LT_EVENT_REDUCED, job->runs, (size_t)bytes, &data);
    if (!event)
        return;
    event->value = (lt_value_event){name,
                                    reduction->path,
                                    dtype,
                                    reduction->row.rank,
                                    .data = data,
                                    .bytes = (size_t)bytes,
                                    .count = (uint64_t)count};
    memcpy(event->value.shape, reduction->row.shape, sizeof reduction->row.shape);
    if (reduction->how.kind == LT_REDUCTION_TOP_K)
        event->value.shape[event->value.rank++] = hits;
    if (bytes == 0)
        return;
    int32_t faults = 0;
    lt_tensor watch = lt_full(ctx, 0, LT_SHAPE(1)); // A float's zero is an int's.
    ctx->faults = lt_present(&watch) ? lt_data(&watch) : NULL;
    value = lt_contiguous(ctx, value, dtype);
    ctx->faults = NULL;
    lt_download(ctx, data, value);
    if (lt_dtype_bytes(dtype) == 2)
        lt_download(ctx, &faults, watch);
    if (faults)
        lt_context_fail(ctx, LT_OUT_OF_RANGE, "result \"%.100s\": %s", name, lt_fault_text(faults));
}

static void send_reduction(lt_job *job, const lt_reduction_plan *reduction, lt_tensor total,
                           int64_t count) {
    lt_context *ctx = &job->engine->ctx;
    if (reduction->how.kind == LT_REDUCTION_TOP_K) {
        lt_tensor hits = lt_present(&total) ? best_hits(ctx, total, reduction->how.k) : total;
        for (int i = 0; i < LT_HIT_PARTS; i++)
            send_value(job, reduction, reduction->hit_names[i],
                       i == LT_HIT_VALUE ? reduction->dtype : LT_I32, lt_select(hits, 1, i),
                       lt_min(reduction->how.k, count), count);
        return;
    }
    if (!lt_present(&total) && !job->request->dry_run)
        total = lt_full(ctx, 0, LT_SHAPE(lt_elements(&reduction->row)));
    if (lt_present(&total) && reduction->how.kind != LT_REDUCTION_SUM)
        total = lt_with_number(ctx, LT_FN_DIVIDE, total, (float)count, LT_NO_TENSOR);
    send_value(job, reduction, reduction->name, reduction->dtype, total, 0, count);
}

static bool has_failed_run(const lt_job *job, const lt_reduction_plan *reduction) {
    for (int i = 0; i < reduction->runs.count; i++)
        if (job->runs[reduction->runs.items[i]].error)
            return true;
    return false;
}

void lt_reductions_send(lt_job *job) {
    // A kernel's fault is known only once its run's events have left the outbox.
    if (job->captures.runs_finished < job->plan.run_count || job->outbox.pending.first)
        return;
    lt_context *ctx = &job->engine->ctx;
    while (job->reductions.sent < job->plan.reductions.count && job->failure.code == LT_OK &&
           !lt_job_is_paused(job)) {
        const lt_reduction_plan *reduction = job->plan.reductions.items[job->reductions.sent++];
        partial **root = &job->reductions.states[reduction->index].partials[0];
        lt_scope scope = lt_scope_open(ctx);
        if (job->request->dry_run)
            send_reduction(job, reduction, LT_NO_TENSOR,
                           reduction->how.kind == LT_REDUCTION_MEAN_OVER_RUNS
                               ? reduction->runs.count
                               : reduction->most_rows);
        else if (!has_failed_run(job, reduction))
            send_reduction(job, reduction, (*root)->total, (*root)->count);
        lt_scope_close(ctx, scope);
        drop_partial(job, root);
        lt_job_check(job);
    }
}

void lt_reductions_close(lt_job *job) {
    for (int i = 0; i < job->plan.reductions.count; i++)
        for (int run_index = 0; run_index < job->plan.reductions.items[i]->runs.count; run_index++)
            drop_partial(job, &job->reductions.states[i].partials[run_index]);
}
