#include "cpu/kernels/long_rows.h"

#include "cpu/kernels/head_terms.h"
#include "cpu/kernels/queries.h"
#include "cpu/kernels/rows.h"

enum { LEAST_KEYS = 8 * MIX_BLOCK };

typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    const lt_attention_attributes *how;
    const lt_key_row *rows;
    int64_t heads, group; // heads to a row, and to a key/value head
    int64_t blocks;       // of MIX_BLOCK positions, in the longest row
    int64_t value_dim, widest;
    float *weights; // [rows, heads, stride]
    int64_t stride;
    float *parts; // [rows, heads, blocks, value_dim]
} long_rows;

static interval seen_at(const lt_call *call, int64_t row) {
    const lt_attention_attributes *how = call->attributes;
    return seen_from((const lt_key_row *)lt_data(&call->inputs[0]) + row, how->form.window,
                     INT64_MAX);
}

bool has_long_rows(const lt_cpu *cpu, const lt_call *call) {
    const lt_attention_attributes *how = call->attributes;
    const int64_t *shape = call->outputs[0].shape;
    if (shape[0] * shape[1] >= cpu->threads || shape[1] != how->heads ||
        how->heads / call->inputs[1].shape[1] > BUNDLE)
        return false;
    for (int64_t row = 0; row < shape[0]; row++)
        if (seen_at(call, row).end - seen_at(call, row).first >= LEAST_KEYS)
            return true;
    return false;
}

// An item is one block of positions, for one key/value head of one row. This makes its queries a
// bundle, and gives the first one's index among all rows' heads, or -1 if they see nothing there.
static int64_t bundle_at(const long_rows *all, int64_t item, int worker, bundle *queries) {
    const int64_t start = item % all->blocks * MIX_BLOCK, first = item / all->blocks * all->group;
    const int64_t row = first / all->heads;
    const interval seen = overlap(seen_at(all->call, row), (interval){start, start + MIX_BLOCK});
    queries->cache =
        head_cache_of(&all->call->inputs[1], all->how, first % all->heads / all->group);
    queries->slots = all->rows[row].slots;
    queries->count = all->group;
    for (int64_t i = 0; i < all->group; i++)
        queries->seen[i] = seen;
    queries->weights = all->weights + first * all->stride;
    queries->stride = all->stride;
    queries->scratch = lt_worker_scratch(all->cpu, worker);
    queries->vectors = queries->scratch + bundle_scratch_floats(all->widest);
    return is_empty(seen) ? -1 : first;
}

static void score_range(void *argument, int64_t begin, int64_t end, int worker) {
    const long_rows *all = argument;
    for (int64_t item = begin; item < end; item++) {
        bundle queries;
        const int64_t first = bundle_at(all, item, worker, &queries);
        if (first < 0)
            continue;
        for (int64_t i = 0, key_dim = queries.cache.key_dim; i < all->group; i++)
            memcpy(queries.vectors + i * key_dim,
                   head_of(&all->call->inputs[2], first / all->heads, first % all->heads + i),
                   (size_t)key_dim * sizeof(float));
        score_bundle(&queries, all->how->form.scale, all->how->form.soft_cap);
    }
}

static void normalise_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const long_rows *all = argument;
    const lt_tensor *inputs = all->call->inputs;
    for (int64_t query = begin; query < end; query++) {
        const interval seen = seen_at(all->call, query / all->heads);
        float *scores = all->weights + query * all->stride;
        if (is_empty(seen))
            continue;
        add_alibi(scores + seen.first, seen.first, seen.end - 1, &all->how->form,
                  &inputs[LT_SLOPES_INPUT], query % all->heads);
        normalise_scores(scores, seen, sink_of(&inputs[LT_SINKS_INPUT], query % all->heads));
    }
}

static float *part_at(const long_rows *all, int64_t query, int64_t block) {
    return all->parts + (query * all->blocks + block) * all->value_dim;
}

static void mix_range(void *argument, int64_t begin, int64_t end, int worker) {
    const long_rows *all = argument;
    for (int64_t item = begin; item < end; item++) {
        bundle queries;
        const int64_t first = bundle_at(all, item, worker, &queries);
        if (first < 0)
            continue;
        mix_bundle(&queries);
        for (int64_t i = 0; i < all->group; i++)
            memcpy(part_at(all, first + i, item % all->blocks),
                   queries.vectors + i * all->value_dim, (size_t)all->value_dim * sizeof(float));
    }
}

static void add_parts_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const long_rows *all = argument;
    for (int64_t query = begin; query < end; query++) {
        const interval seen = seen_at(all->call, query / all->heads);
        float *mix = head_of(&all->call->outputs[0], query / all->heads, query % all->heads);
        row_fill(mix, all->value_dim, 0);
        for (int64_t block = seen.first / MIX_BLOCK; block * MIX_BLOCK < seen.end; block++)
            row_add(mix, part_at(all, query, block), all->value_dim);
    }
}

lt_code attend_long_rows(lt_cpu *cpu, const lt_call *call, lt_error *err) {
    const lt_tensor *cache = &call->inputs[1];
    const int64_t *shape = call->outputs[0].shape, queries = shape[0] * shape[1];
    long_rows all = {cpu,
                     call,
                     call->attributes,
                     lt_data(&call->inputs[0]),
                     shape[1],
                     shape[1] / cache->shape[1],
                     .value_dim = shape[2]};
    for (int64_t row = 0; row < shape[0]; row++)
        all.blocks = lt_max(all.blocks, lt_div_up(seen_at(call, row).end, MIX_BLOCK));
    all.widest = lt_max(lt_key_dim(cache, all.how), all.value_dim);
    all.stride = all.blocks * MIX_BLOCK + LINE_FLOATS;
    const int64_t shared = queries * (all.stride + all.blocks * all.value_dim);
    const int64_t own = bundle_scratch_floats(all.widest) + all.group * all.widest;
    LT_TRY(lt_cpu_reserve(cpu, shared * (int64_t)sizeof(float), own * (int64_t)sizeof(float), err));
    all.weights = lt_shared_scratch(cpu);
    all.parts = all.weights + queries * all.stride;

    const int64_t items = queries / all.group * all.blocks;
    const double item_cycles = (double)(MIX_BLOCK * all.widest);
    lt_cpu_split(cpu, items, item_cycles, score_range, &all);
    lt_cpu_split(cpu, queries, 2 * (double)all.stride, normalise_range, &all);
    lt_cpu_split(cpu, items, item_cycles, mix_range, &all);
    lt_cpu_split(cpu, queries, (double)(all.blocks * all.value_dim), add_parts_range, &all);
    return LT_OK;
}
