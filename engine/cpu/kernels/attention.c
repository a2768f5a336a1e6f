// The kernels that read the cache. All cut their queries into the same bundles and run the same
// steps on them: attention only keeps the steps' results to itself.
#include "cpu/kernels/head_terms.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/long_rows.h"
#include "cpu/kernels/queries.h"
#include "cpu/kernels/rows.h"

// A bundle takes fewer queries where their weights would pass this.
enum { WEIGHT_FLOATS = 1 << 19 };

// Adjacent rows or heads.
typedef struct {
    int32_t first, count;
} span;

typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    const lt_attention_attributes *how;
    const lt_key_row *rows;
    int64_t keys;  // that there is room for in the scores or probabilities
    int64_t group; // heads to a key/value head
    int64_t most_queries, stride;
    int64_t widest; // of the keys and the values
    // Each pair of these is a bundle.
    span *row_spans, *head_spans;
    int64_t row_span_count, head_span_count;
} attending;

static interval seen_at(const attending *all, int64_t row) {
    return seen_from(&all->rows[row], all->how->form.window, all->keys);
}

static void fill_unseen(float *row, int64_t count, interval seen, float value) {
    row_fill(row, seen.first, value);
    row_fill(row + seen.end, count - seen.end, value);
}

static void copy_floats(float *to, const float *from, interval part) {
    memcpy(to + part.first, from + part.first, (size_t)(part.end - part.first) * sizeof *to);
}

// From products to scores, and for the attention op on to probabilities.
static void weigh(const attending *all, const bundle *queries, span heads) {
    const lt_tensor *inputs = all->call->inputs;
    score_bundle(queries, all->how->form.scale, all->how->form.soft_cap);
    for (int64_t i = 0; i < queries->count; i++) {
        const int64_t head = all->how->first_head + heads.first + i % heads.count;
        const interval seen = queries->seen[i];
        float *scores = queries->weights + i * queries->stride;
        add_alibi(scores + seen.first, seen.first, seen.end - 1, &all->how->form,
                  &inputs[LT_SLOPES_INPUT], head);
        if (all->call->op == LT_OP_ATTENTION)
            normalise_scores(scores, seen, sink_of(&inputs[LT_SINKS_INPUT], head));
    }
}

static void attend(const attending *all, bundle *queries, span rows, span heads) {
    const lt_tensor *in = &all->call->inputs[2], *out = &all->call->outputs[0];
    lt_op op = all->call->op;
    const int64_t key_dim = queries->cache.key_dim, value_dim = queries->cache.value_dim;
    interval first_seen = seen_at(all, rows.first);
    bool blind = first_seen.first == first_seen.end; // and then it is the only row

    for (int64_t i = 0; i < queries->count; i++) {
        int64_t row = rows.first + i / heads.count;
        const float *given = head_of(in, row, heads.first + i % heads.count);
        queries->seen[i] = seen_at(all, row);
        if (op == LT_OP_ATTENTION_MIX)
            copy_floats(queries->weights + i * queries->stride, given, queries->seen[i]);
        else
            copy_floats(queries->vectors + i * key_dim, given, (interval){0, key_dim});
    }
    if (op != LT_OP_ATTENTION_MIX && !blind)
        weigh(all, queries, heads);
    if (blind)
        row_fill(queries->vectors, queries->count * value_dim, 0);
    else if (op != LT_OP_ATTENTION_SCORES)
        mix_bundle(queries);

    for (int64_t i = 0; i < queries->count; i++) {
        float *result = head_of(out, rows.first + i / heads.count, heads.first + i % heads.count);
        if (op == LT_OP_ATTENTION_SCORES) {
            copy_floats(result, queries->weights + i * queries->stride, queries->seen[i]);
            fill_unseen(result, all->keys, queries->seen[i], -INFINITY);
        } else {
            copy_floats(result, queries->vectors + i * value_dim, (interval){0, value_dim});
        }
    }
}

// In long sequences a head's bundles follow each other, while its keys are in cache, and the
// longest go first. Short ones go by rows, as the products before and after do.
static void run_bundle(void *argument, int64_t index, int worker) {
    const attending *all = argument;
    const bool by_head = all->stride > MIX_BLOCK;
    const span rows = all->row_spans[by_head ? all->row_span_count - 1 - index % all->row_span_count
                                             : index / all->head_span_count];
    const span heads =
        all->head_spans[by_head ? index / all->row_span_count : index % all->head_span_count];
    bundle queries;
    queries.cache = head_cache_of(&all->call->inputs[1], all->how,
                                  (all->how->first_head + heads.first) / all->group);
    queries.slots = all->rows[rows.first].slots;
    queries.count = rows.count * heads.count;
    queries.stride = all->stride;
    queries.weights = lt_worker_scratch(all->cpu, worker);
    queries.scratch = queries.weights + all->most_queries * all->stride;
    queries.vectors = queries.scratch + bundle_scratch_floats(all->widest);
    attend(all, &queries, rows, heads);
}

static bool continues(const attending *all, int64_t row) {
    const lt_key_row *before = &all->rows[row - 1], *here = &all->rows[row];
    interval earlier = seen_at(all, row - 1), later = seen_at(all, row);
    return here->slots == before->slots && here->position > before->position &&
           earlier.first < earlier.end && later.first < later.end && later.first <= earlier.end;
}

static void cut_rows(attending *all, int64_t rows, int64_t most) {
    all->row_span_count = 0;
    for (int32_t row = 0, count; row < rows; row += count) {
        for (count = 1; count < most && row + count < rows && continues(all, row + count);)
            count++;
        all->row_spans[all->row_span_count++] = (span){row, count};
    }
}

static void cut_heads(attending *all, int64_t heads, int64_t most) {
    all->head_span_count = 0;
    for (int32_t head = 0, count; head < heads; head += count) {
        int64_t left_in_group = all->group - (all->how->first_head + head) % all->group;
        count = (int32_t)lt_min(lt_min(most, left_in_group), heads - head);
        all->head_spans[all->head_span_count++] = (span){head, count};
    }
}

static lt_code run_bundles(lt_backend *backend, const lt_call *call, int64_t keys, lt_error *err) {
    lt_cpu *cpu = lt_cpu_of(backend);
    const lt_tensor *cache = &call->inputs[1];
    attending all = {cpu, call, call->attributes, lt_data(&call->inputs[0]), keys};
    int64_t rows = call->outputs[0].shape[0], heads = call->outputs[0].shape[1];
    all.widest = lt_max(lt_key_dim(cache, all.how), lt_value_dim(cache, all.how));
    int64_t longest = 0, seen_in_all = 0;
    for (int64_t row = 0; row < rows; row++) {
        interval seen = seen_at(&all, row);
        longest = lt_max(longest, seen.end);
        seen_in_all += seen.end - seen.first;
    }
    all.group = all.how->heads / cache->shape[1];
    all.stride = lt_round_up(longest, SUM_UNIT) + LINE_FLOATS; // odd, to spread over cache sets
    all.most_queries = lt_min(BUNDLE, lt_max(WEIGHT_FLOATS / all.stride, TILE_ROWS));
    int64_t floats =
        all.most_queries * (all.stride + all.widest) + bundle_scratch_floats(all.widest);
    LT_TRY(lt_cpu_reserve(cpu, (rows + heads) * (int64_t)sizeof(span),
                          floats * (int64_t)sizeof(float), err));
    all.row_spans = lt_shared_scratch(cpu);
    all.head_spans = all.row_spans + rows;

    int64_t most_heads = lt_min(lt_min(all.group, heads), all.most_queries);
    cut_rows(&all, rows, all.most_queries / most_heads);
    cut_heads(&all, heads, most_heads);
    double cycles = (double)seen_in_all * (double)(heads * cache->shape[3]) / 4;
    int threads = cycles < LT_PARALLEL_CYCLES ? 1 : cpu->threads;
    // A group's heads part only when threads would otherwise have nothing to do.
    while (all.row_span_count * all.head_span_count < threads && most_heads > 1)
        cut_heads(&all, heads, most_heads = lt_div_up(most_heads, 2));
    lt_threads_run(cpu->pool, all.row_span_count * all.head_span_count, threads, run_bundle, &all);
    return LT_OK;
}

lt_code KERNEL(ATTENTION)(lt_backend *backend, const lt_call *call, lt_error *err) {
    if (has_long_rows(lt_cpu_of(backend), call))
        return attend_long_rows(lt_cpu_of(backend), call, err);
    return run_bundles(backend, call, INT64_MAX, err);
}

lt_code KERNEL(ATTENTION_SCORES)(lt_backend *backend, const lt_call *call, lt_error *err) {
    return run_bundles(backend, call, call->outputs[0].shape[2], err);
}

lt_code KERNEL(ATTENTION_MIX)(lt_backend *backend, const lt_call *call, lt_error *err) {
    return run_bundles(backend, call, call->inputs[2].shape[2], err);
}

static void mask_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const lt_attention_attributes *how = call->attributes;
    const lt_key_row *rows = lt_data(&call->inputs[0]);
    const lt_tensor *pattern = &call->outputs[0];
    for (int64_t row = begin; row < end; row++)
        for (int64_t head = 0; head < pattern->shape[1]; head++)
            fill_unseen(head_of(pattern, row, head), pattern->shape[2],
                        seen_from(&rows[row], how->form.window, pattern->shape[2]), how->fill);
}

lt_code KERNEL(ATTENTION_MASK)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->outputs[0].shape;
    return split_call(backend, call, shape[0], (double)(shape[1] * shape[2]) / 4, mask_range);
}
