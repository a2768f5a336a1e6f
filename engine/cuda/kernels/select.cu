// Top-k and sampling. Both find where to cut a row by a radix search over its rank keys, which
// needs no sorted copy. Probabilities are summed as integers, so no order of adding changes a
// token.
#include "cuda/kernels/block.cuh"

#include <float.h>

namespace {

typedef unsigned long long weight;

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

// The entries of a row from `floor` up, each weighing 1, or else its probability.
struct candidates {
    const float *values;
    int64_t n;
    rank_key floor;
    float top, temperature; // 0: each weighs 1
    float unit;             // what the likeliest weighs
    bool smallest;          // as in lt_topk_attributes
};

DEVICE rank_key ordered_key(float value, int64_t index, bool smallest) {
    return key_of(value, index) ^ (smallest ? 0xffffffff00000000ULL : 0);
}

DEVICE weight weight_of(const candidates &row, int64_t i) {
    float value = row.values[i];
    if (ordered_key(value, i, row.smallest) < row.floor)
        return 0;
    if (row.temperature == 0)
        return 1;
    return (weight)(expf((value - row.top) / row.temperature) * row.unit);
}

struct radix_search {
    unsigned low[DIGITS], high[DIGITS]; // Shared memory has native atomics for 32 bits only.
    weight of_lane[WARP];               // the sum of each lane's digits
    rank_key prefix;
    weight wanted;
    bool exact;
};

DEVICE void add_weight(radix_search &search, unsigned digit, weight amount) {
    unsigned low = (unsigned)amount, before = atomicAdd(&search.low[digit], low);
    unsigned high = (unsigned)(amount >> 32) + (before + low < before);
    if (high)
        atomicAdd(&search.high[digit], high);
}

DEVICE weight weight_at(const radix_search &search, int digit) {
    return (weight)search.high[digit] << 32 | search.low[digit];
}

// Goes through the digits from the highest until their weights reach `wanted`, first a lane's share
// at a time and then one by one. Every lane of the first warp calls it.
DEVICE void choose_digit(radix_search &search, rank_key prefix, weight wanted, int shift) {
    enum { LANE_DIGITS = (int)DIGITS / (int)WARP };
    weight own = 0;
#pragma unroll
    for (int i = 0; i < LANE_DIGITS; i++)
        own += weight_at(search, threadIdx.x * LANE_DIGITS + i);
    search.of_lane[threadIdx.x] = own;
    __syncwarp();
    if (threadIdx.x > 0)
        return;
    int lane = WARP - 1;
    for (; lane > 0 && search.of_lane[lane] < wanted; lane--)
        wanted -= search.of_lane[lane];
    int digit = (lane + 1) * LANE_DIGITS - 1;
    for (; digit > lane * LANE_DIGITS && weight_at(search, digit) < wanted; digit--)
        wanted -= weight_at(search, digit);
    search.prefix = prefix | (rank_key)digit << shift;
    search.wanted = wanted;
    search.exact = weight_at(search, digit) == wanted;
}

// A floor that keeps the fewest leading candidates whose weights reach `wanted`, which is at least
// 1 and at most their total. Every thread calls it, and gets the result.
DEVICE rank_key find_floor(const candidates &row, weight wanted) {
    LT_SHARED(radix_search, search);
    rank_key prefix = 0, known = 0;
    for (int shift = 64 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        FOR_BLOCK_ITEM(digit, DIGITS) {
            search.low[digit] = search.high[digit] = 0;
        }
        __syncthreads();
        FOR_BLOCK_ITEM(i, row.n) {
            rank_key key = ordered_key(row.values[i], i, row.smallest);
            weight amount = (key & known) == prefix ? weight_of(row, i) : 0;
            if (amount)
                add_weight(search, (unsigned)(key >> shift) % DIGITS, amount);
        }
        __syncthreads();
        if (threadIdx.x < WARP)
            choose_digit(search, prefix, wanted, shift);
        __syncthreads();
        prefix = search.prefix;
        wanted = search.wanted;
        known |= (rank_key)(DIGITS - 1) << shift;
        if (search.exact)
            break;
    }
    return larger(prefix, row.floor);
}

// A bitonic sort by one block, into falling order. The count is a power of two.
DEVICE void sort_keys(rank_key *keys, int64_t count) {
    for (int64_t run = 2; run <= count; run *= 2) {
        for (int64_t distance = run / 2; distance > 0; distance /= 2) {
            FOR_BLOCK_ITEM(pair, count / 2) {
                int64_t i = 2 * pair - (pair & (distance - 1));
                rank_key first = keys[i], second = keys[i + distance];
                if ((first < second) == ((i & run) == 0)) {
                    keys[i] = second;
                    keys[i + distance] = first;
                }
            }
            __syncthreads();
        }
    }
}

struct topk_task {
    rows_of<const float> from;
    rows_of<float> values;
    rows_of<int32_t> indices;
    int64_t rows, n, k, padded_k;
    rank_key *scratch; // padded_k for each block
    bool smallest;
};

__global__ void __launch_bounds__(MAX_THREADS) topk_kernel(const topk_task task) {
    LT_SHARED(unsigned, found);
    rank_key *keys = task.scratch + blockIdx.x * task.padded_k;
    for (int64_t row = blockIdx.x; row < task.rows; row += gridDim.x) {
        const float *x = row_at(task.from, row);
        if (threadIdx.x == 0)
            found = 0;
        rank_key floor = find_floor({x, task.n, 0, 0, 0, 0, task.smallest}, (weight)task.k);
        FOR_BLOCK_ITEM(i, task.n) {
            rank_key key = ordered_key(x[i], i, task.smallest);
            if (key >= floor)
                keys[atomicAdd(&found, 1U)] = key;
        }
        FOR_BLOCK_ITEM(i, task.padded_k - task.k) {
            keys[task.k + i] = 0;
        }
        __syncthreads();
        sort_keys(keys, task.padded_k);
        FOR_BLOCK_ITEM(i, task.k) {
            int32_t index = index_of(keys[i]);
            row_at(task.values, row)[i] = x[index];
            row_at(task.indices, row)[i] = index;
        }
    }
}

// A block for each short row, such as a router's. A thread counts the keys above its own.
enum { SHORT_ROW = 512 };

__global__ void __launch_bounds__(SHORT_ROW) short_topk_kernel(const topk_task task) {
    struct row_keys {
        rank_key of[SHORT_ROW];
    };
    LT_SHARED(row_keys, keys);
    const bool real = threadIdx.x < task.n;
    const float value = real ? row_at(task.from, blockIdx.x)[threadIdx.x] : 0;
    const rank_key own = keys.of[threadIdx.x] = ordered_key(value, threadIdx.x, task.smallest);
    __syncthreads();
    int rank = 0;
    for (int i = 0; i < task.n; i++)
        rank += keys.of[i] > own;
    if (real && rank < task.k) {
        row_at(task.values, blockIdx.x)[rank] = value;
        row_at(task.indices, blockIdx.x)[rank] = (int32_t)threadIdx.x;
    }
}

DEVICE weight total_weight(const candidates &row) {
    weight total = 0;
    FOR_BLOCK_ITEM(i, row.n) {
        total += weight_of(row, i);
    }
    return fold_block(LT_SUM, total);
}

// The first candidate, by id, at which the running share of the weight passes `draw`. Each thread
// weighs a stretch of ids, and the one whose stretch has it goes through that again.
DEVICE int32_t draw_token(const candidates &row, float draw) {
    struct stretches {
        weight totals[MAX_THREADS];
        int32_t token;
    };
    LT_SHARED(stretches, shared);
    int64_t length = (row.n + blockDim.x - 1) / blockDim.x;
    int64_t first = threadIdx.x * length, end = smaller(first + length, row.n);
    weight own = 0, before = 0;
    for (int64_t i = first; i < end; i++)
        own += weight_of(row, i);
    shared.totals[threadIdx.x] = own;
    weight total = fold_block(LT_SUM, own);
    for (unsigned thread = 0; thread < threadIdx.x; thread++)
        before += shared.totals[thread];
    weight mark = smaller((weight)((double)draw * (double)total), total - 1);
    if (before <= mark && mark < before + own) {
        int64_t i = first;
        while ((before += weight_of(row, i)) <= mark)
            i++;
        shared.token = (int32_t)i;
    }
    __syncthreads();
    return shared.token;
}

DEVICE int32_t sample_token(const float *logits, int64_t vocab, float top, const lt_sampling &how) {
    // The total weight fits in 62 bits even if the whole vocabulary is equally likely.
    candidates row = {logits, vocab, 0, top, 0, ldexpf(1.0F, __clzll(vocab) - 2), false};
    if (how.top_k > 0 && how.top_k < vocab)
        row.floor = find_floor(row, (weight)how.top_k);
    row.temperature = fminf(how.temperature, FLT_MAX);
    if (how.top_p > 0 && how.top_p < 1) {
        weight total = total_weight(row), wanted = (weight)ceil((double)how.top_p * (double)total);
        row.floor = find_floor(row, smaller(larger(wanted, (weight)1), total));
    }
    if (how.min_p > 0) // The greatest index has the lowest key.
        row.floor = larger(row.floor, key_of(top + row.temperature * logf(how.min_p), UINT32_MAX));
    return draw_token(row, how.draw);
}

// No scratch holds a copy of every row, so the logits are changed in place and then put back.
DEVICE int32_t choose_adjusted(float *logits, int64_t vocab, const lt_sampling &how) {
    __syncthreads();
    FOR_BLOCK_ITEM(i, how.adjustment_count) {
        lt_adjustment &entry = how.adjustments[i];
        entry.original = logits[entry.token];
        float logit = entry.original + entry.bias;
        if (entry.in_prompt || entry.generated)
            logit = logit > 0 ? logit / how.repetition_penalty : logit * how.repetition_penalty;
        if (entry.generated)
            logit = logit - (float)entry.generated * how.frequency_penalty - how.presence_penalty;
        logits[entry.token] = logit;
    }
    __syncthreads();
    int32_t token = block_argmax(logits, vocab, 1);
    const float top = logits[token];
    if (!is_finite(top))
        token = -1;
    else if (how.temperature > 0)
        token = sample_token(logits, vocab, top, how);
    __syncthreads();
    FOR_BLOCK_ITEM(i, how.adjustment_count) {
        logits[how.adjustments[i].token] = how.adjustments[i].original;
    }
    __syncthreads();
    return token;
}

struct sample_task {
    rows_of<float> logits;
    const lt_sampling *settings;
    rows_of<int32_t> tokens;
    rows_of<float> logprobs;
    int64_t vocab;
};

// A block for each row. Every branch around a barrier depends on the row alone.
__global__ void __launch_bounds__(MAX_THREADS) sample_kernel(const sample_task task) {
    const lt_sampling how = task.settings[blockIdx.x];
    float *logits = row_at(task.logits, blockIdx.x);
    int32_t token = 0;
    float logprob = 0;
    if (!how.skip) {
        token = block_argmax(logits, task.vocab, 1);
        float top = logits[token], sum = 0;
        if (!is_finite(top) || how.forced >= task.vocab) {
            token = -1;
        } else {
            FOR_BLOCK_ITEM(i, task.vocab) {
                sum += expf(logits[i] - top);
            }
            sum = fold_block(LT_SUM, sum);
            if (how.forced >= 0)
                token = how.forced;
            else if (how.adjustment_count > 0)
                token = choose_adjusted(logits, task.vocab, how);
            else if (how.temperature > 0)
                token = sample_token(logits, task.vocab, top, how);
        }
        logprob = token < 0 ? 0 : logits[token] - top - logf(sum);
    }
    if (threadIdx.x == 0) {
        *row_at(task.tokens, blockIdx.x) = token;
        *row_at(task.logprobs, blockIdx.x) = logprob;
    }
}

} // namespace

lt_code lt_cuda_run_TOPK(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *from = &call->inputs[0];
    topk_task task = {as_rows<const float>(from),
                      as_rows<float>(&call->outputs[0]),
                      as_rows<int32_t>(&call->outputs[1]),
                      from->shape[0],
                      from->shape[1],
                      ((const lt_topk_attributes *)call->attributes)->k,
                      1,
                      NULL,
                      ((const lt_topk_attributes *)call->attributes)->smallest};
    if (task.n <= SHORT_ROW)
        return launch(device, err, {task.rows, threads_for(task.n, 1), 0}, short_topk_kernel, task);
    while (task.padded_k < task.k)
        task.padded_k *= 2;
    int64_t block_bytes = task.padded_k * (int64_t)sizeof(rank_key);
    int64_t blocks = lt_min(lt_min(task.rows, (int64_t)device->multiprocessors * 16),
                            lt_max(1, LT_CUDA_SCRATCH_BYTES / block_bytes));
    LT_TRY(lt_cuda_scratch(device, blocks * block_bytes, (void **)&task.scratch, err));
    return launch(device, err, {blocks, threads_for(task.n, 16), 0}, topk_kernel, task);
}

lt_code lt_cuda_run_SAMPLE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *logits = &call->inputs[0];
    sample_task task = {as_rows<float>(logits), (const lt_sampling *)address(&call->inputs[1]),
                        as_rows<int32_t>(&call->outputs[0]), as_rows<float>(&call->outputs[1]),
                        logits->shape[1]};
    return launch(device, err, {logits->shape[0], threads_for(task.vocab, 8), 0}, sample_kernel,
                  task);
}
