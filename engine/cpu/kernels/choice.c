// The kernels that choose among a row's entries: topk and sample. Neither sorts the row.
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

// A number that orders floats: the two zeros are equal, and NaN is above everything.
static uint32_t rank_of(float value) {
    uint32_t bits = lt_float_bits(value + 0.0F);
    if (isnan(value))
        return UINT32_MAX;
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

static float value_of(uint32_t rank) {
    return lt_bits_float(rank >> 31 ? rank & 0x7fffffffU : ~rank);
}

// Of equal values, the earlier is the greater entry.
static uint64_t entry_of(const float *row, int64_t index, bool smallest) {
    const uint32_t rank = rank_of(row[index]);
    return (uint64_t)(smallest ? ~rank : rank) << 32 | (UINT32_MAX - (uint32_t)index);
}

static int32_t index_of(uint64_t entry) {
    return (int32_t)(UINT32_MAX - (uint32_t)entry);
}

// Puts an entry at or below `at` in a heap whose least entry is first.
static void sift(uint64_t *heap, int64_t count, int64_t at, uint64_t entry) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (entry <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static void keep_greatest(uint64_t *heap, int64_t k, const float *row, int64_t count,
                          bool smallest) {
    const float sign = smallest ? -1 : 1;
    for (int64_t at = k - 1; at >= 0; at--)
        sift(heap, k, at, entry_of(row, at, smallest));
    float least = sign * row[index_of(heap[0])];
    for (int64_t first = k; first < count && (smallest || !isnan(least)); first += LANES) {
        if (!any(~(sign * load_padded(row + first, count - first, sign * -INFINITY) <= least)))
            continue;
        for (int64_t at = first; at < lt_min(first + LANES, count); at++) {
            if (sign * row[at] <= least || entry_of(row, at, smallest) < heap[0])
                continue;
            sift(heap, k, 0, entry_of(row, at, smallest));
            least = sign * row[index_of(heap[0])];
        }
    }
}

static void topk_range(void *argument, int64_t begin, int64_t end, int worker) {
    const kernel_job *job = argument;
    const lt_call *call = job->call;
    uint64_t *heap = lt_worker_scratch(job->cpu, worker);
    int64_t k = call->outputs[0].shape[1];
    for (int64_t at = begin; at < end; at++) {
        const float *row = row_of(&call->inputs[0], at);
        float *values = row_of(&call->outputs[0], at);
        int32_t *indices = row_of(&call->outputs[1], at);
        keep_greatest(heap, k, row, call->inputs[0].shape[1],
                      ((const lt_topk_attributes *)call->attributes)->smallest);
        for (int64_t left = k - 1; left >= 0; left--) {
            indices[left] = index_of(heap[0]);
            values[left] = row[indices[left]];
            sift(heap, left, 0, heap[left]);
        }
    }
}

lt_code KERNEL(TOPK)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->inputs[0].shape;
    int64_t k = call->outputs[0].shape[1];
    LT_TRY(lt_cpu_reserve(lt_cpu_of(backend), 0, k * (int64_t)sizeof(uint64_t), err));
    return split_call(backend, call, shape[0], 0.3 * (double)shape[1] + 200.0 * (double)k,
                      topk_range);
}

// The tokens still in the draw. Both rows are padded to whole units, and a token that is out has a
// logit of -inf and no weight.
typedef struct {
    float *logits, *weights;
    float *tops; // no logit of a unit is above its top
    int64_t count;
} candidates;

// The weight, or the number, of the tokens whose logits reach `floor`.
static double measure(const candidates *tokens, float floor, bool by_weight) {
    double total = 0;
    for (int64_t first = 0; first < tokens->count; first += SUM_UNIT) {
        if (tokens->tops[first / SUM_UNIT] < floor)
            continue;
        vec unit[UNIT_VECTORS];
        UNROLLED for (int64_t i = 0; i < UNIT_VECTORS; i++) {
            vec each = by_weight ? load(tokens->weights + first + i * LANES) : splat(1);
            unit[i] = (vec)((load(tokens->logits + first + i * LANES) >= floor) & (ivec)each);
        }
        total += add_unit(unit);
    }
    return total;
}

// Keeps the fewest of the likeliest tokens whose measure reaches `wanted`. It finds the last one's
// logit by bisection.
static void keep_likeliest(const candidates *tokens, float largest, double wanted, bool by_weight) {
    uint32_t enough = rank_of(-INFINITY), too_high = rank_of(largest) + 1;
    double kept = 0; // the measure at `too_high`
    for (int64_t first = 0; first < tokens->count; first += SUM_UNIT)
        tokens->tops[first / SUM_UNIT] = row_max(tokens->logits + first, SUM_UNIT);
    while (too_high - enough > 1) {
        uint32_t middle = enough + (too_high - enough) / 2;
        double reached = measure(tokens, value_of(middle), by_weight);
        if (reached >= wanted)
            enough = middle;
        else
            too_high = middle, kept = reached;
    }
    float last = value_of(enough);
    for (int64_t first = 0; first < tokens->count; first += LANES) {
        vec logits = load(tokens->logits + first), weights = load(tokens->weights + first);
        ivec stays = logits > last;
        for (int lane = 0; lane < LANES && kept < wanted && any(logits == last); lane++) {
            if (logits[lane] != last)
                continue;
            stays[lane] = -1;
            kept += by_weight ? weights[lane] : 1;
        }
        store(tokens->logits + first, choose(stays, logits, splat(-INFINITY)));
        store(tokens->weights + first, choose(stays, weights, splat(0)));
    }
}

// The first token at which the running weight passes the mark, or else the last that has any.
static int64_t token_at(const candidates *tokens, double mark) {
    double before = 0;
    int64_t at = 0;
    for (; at + SUM_UNIT < tokens->count; at += SUM_UNIT) {
        double unit = row_sum(tokens->weights + at, SUM_UNIT);
        if (before + unit > mark)
            break;
        before += unit;
    }
    for (; at < tokens->count; at++) {
        before += tokens->weights[at];
        if (before > mark)
            return at;
    }
    do
        at--;
    while (tokens->weights[at] == 0);
    return at;
}

static int64_t draw_token(const candidates *tokens, const float *row, int64_t vocab, float largest,
                          const lt_sampling *how) {
    for (int64_t at = 0; at < tokens->count; at += LANES) {
        vec logits = load_padded(row + at, vocab - at, -INFINITY);
        store(tokens->logits + at, logits);
        vec weights = vec_exp((logits - largest) / how->temperature);
        store(tokens->weights + at, choose(is_nan(weights), splat(0), weights));
    }
    if (how->top_k > 0 && how->top_k < vocab)
        keep_likeliest(tokens, largest, how->top_k, false);
    if (how->top_p > 0 && how->top_p < 1)
        keep_likeliest(tokens, largest, how->top_p * row_sum(tokens->weights, vocab), true);
    for (int64_t at = 0; how->min_p > 0 && at < tokens->count; at += LANES) {
        const vec weights = load(tokens->weights + at);
        store(tokens->weights + at, choose(weights >= how->min_p, weights, splat(0)));
    }
    return token_at(tokens, how->draw * row_sum(tokens->weights, vocab));
}

static void adjust(float *row, const lt_sampling *how) {
    for (int i = 0; i < how->adjustment_count; i++) {
        const lt_adjustment *entry = &how->adjustments[i];
        float logit = row[entry->token] + entry->bias;
        if (entry->in_prompt || entry->generated)
            logit = logit > 0 ? logit / how->repetition_penalty : logit * how->repetition_penalty;
        if (entry->generated)
            logit =
                logit - (float)entry->generated * how->frequency_penalty - how->presence_penalty;
        row[entry->token] = logit;
    }
}

static int64_t choose_token(const candidates *tokens, const float *row, int64_t vocab,
                            float largest, const lt_sampling *how) {
    if (how->adjustment_count > 0) {
        row = memcpy(tokens->logits, row, (size_t)vocab * sizeof *row);
        adjust(tokens->logits, how);
        largest = row_max(row, vocab);
    }
    if (!isfinite(largest))
        return -1;
    return how->temperature > 0 ? draw_token(tokens, row, vocab, largest, how)
                                : row_argmax(row, vocab);
}

static void sample_range(void *argument, int64_t begin, int64_t end, int worker) {
    const kernel_job *job = argument;
    const lt_call *call = job->call;
    int64_t vocab = call->inputs[0].shape[1], padded = lt_round_up(vocab, SUM_UNIT);
    float *scratch = lt_worker_scratch(job->cpu, worker);
    const candidates tokens = {scratch, scratch + padded, scratch + 2 * padded, padded};
    for (int64_t at = begin; at < end; at++) {
        const lt_sampling *how = (const lt_sampling *)lt_data(&call->inputs[1]) + at;
        const float *row = row_of(&call->inputs[0], at);
        int32_t *token = row_of(&call->outputs[0], at);
        float *logprob = row_of(&call->outputs[1], at);
        *token = 0;
        *logprob = 0;
        if (how->skip)
            continue;
        float largest = row_max(row, vocab);
        if (!isfinite(largest) || how->forced >= vocab) {
            *token = -1;
            continue;
        }
        *token = how->forced >= 0 ? how->forced
                                  : (int32_t)choose_token(&tokens, row, vocab, largest, how);
        if (*token >= 0)
            *logprob = row[*token] - largest - (float)log(row_exp(NULL, row, vocab, largest));
    }
}

lt_code KERNEL(SAMPLE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->inputs[0].shape;
    int64_t bytes = (2 * SUM_UNIT + 1) * lt_div_up(shape[1], SUM_UNIT) * (int64_t)sizeof(float);
    LT_TRY(lt_cpu_reserve(lt_cpu_of(backend), 0, bytes, err));
    return split_call(backend, call, shape[0], 2.0 * (double)shape[1], sample_range);
}
