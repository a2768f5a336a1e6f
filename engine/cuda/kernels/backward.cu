// The fused backward kernels of norms, activations and attention.
#include "cuda/kernels/block.cuh"

namespace {

// Norms

struct norm_backward_task {
    lt_norm_backward_attributes how;
    rows_of<const float> gradient, x;
    const float *gain;
    rows_of<float> out;
    int64_t n;
};

DEVICE float at_normed(const norm_backward_task &task, int64_t i) {
    float g = row_at(task.gradient, blockIdx.x)[i];
    return task.gain ? g * (task.gain[i] + (float)task.how.gemma) : g;
}

// A block for each row.
__global__ void __launch_bounds__(MAX_THREADS) norm_backward_kernel(const norm_backward_task task) {
    const float *x = row_at(task.x, blockIdx.x), n = (float)task.n;
    float mean = 0, common = 0, squares = 0, along = 0;
    if (task.how.centres) {
        FOR_BLOCK_ITEM(i, task.n) {
            mean += x[i];
            common += at_normed(task, i);
        }
        mean = fold_block(LT_SUM, mean) / n;
        common = fold_block(LT_SUM, common) / n;
    }
    FOR_BLOCK_ITEM(i, task.n) {
        squares = fmaf(x[i] - mean, x[i] - mean, squares);
        along = fmaf(x[i] - mean, at_normed(task, i), along);
    }
    float variance = fold_block(LT_SUM, squares) / n + task.how.epsilon;
    float rstd = 1.0F / sqrtf(variance);
    along = fold_block(LT_SUM, along) / n / variance;
    FOR_BLOCK_ITEM(i, task.n) {
        row_at(task.out, blockIdx.x)[i] =
            fmaf(x[i] - mean, -along, at_normed(task, i) - common) * rstd;
    }
}

// Activations

struct gate_backward_task {
    rows_of<const float> gradient, gate, up;
    rows_of<float> at_gate, at_up;
    int64_t rows, n;
    lt_function activation;
};

// An activation is x times the weight that this gives.
DEVICE float weight_and_slope(lt_function activation, float x, float *slope) {
    if (activation == LT_FN_GELU) {
        float below = 0.5F * erfcf(-x * 0.70710678118654752F);
        *slope = fmaf(0.39894228040143268F * expf(-0.5F * x * x), x, below);
        return below;
    }
    const bool cubic = activation == LT_FN_GELU_TANH;
    const float linear = cubic ? 1.5957691216057307F * x : x, bend = cubic ? 0.044715F * x * x : 0;
    float s = 1.0F / (1.0F + expf(-linear * (1.0F + bend)));
    *slope = fmaf(s * (1.0F - s), linear * (1.0F + 3.0F * bend), s);
    return s;
}

__global__ void __launch_bounds__(ITEM_THREADS)
    gate_backward_kernel(const gate_backward_task task) {
    FOR_EACH_ITEM(item, task.rows * task.n) {
        int64_t row = item, column = divide(&row, task.n);
        float g = row_at(task.gradient, row)[column], x = row_at(task.gate, row)[column], slope;
        float weight = weight_and_slope(task.activation, x, &slope);
        if (task.up.data) {
            row_at(task.at_up, row)[column] = g * (x * weight);
            g *= row_at(task.up, row)[column];
        }
        row_at(task.at_gate, row)[column] = g * slope;
    }
}

// Attention. A block works on squares of SIDE queries by SIDE keys of one head: a lane has a key,
// and a warp SHARE queries. One kernel goes along the keys for some queries, and another then goes
// along the queries for some keys, so that every sum is one thread's and needs no atomics.

enum { SIDE = WARP, SQUARE_WARPS = 8, SHARE = SIDE / SQUARE_WARPS };
enum { SQUARE_THREADS = (int)SQUARE_WARPS * (int)WARP };
enum { QUERIES, KEYS, VALUES, GRADIENT, INPUTS };

// Of one query's softmax.
struct summary {
    float largest, total; // its score, and the sum of exp(score - largest)
    float expected;       // the mean, under its probabilities, of the gradients at them
};

struct attention_backward_task {
    lt_sequence_attributes how; // with a window, if only as long as the keys
    rows_of<const float> in[INPUTS];
    rows_of<float> out[VALUES + 1];
    summary *summaries; // [heads, rows], for each sequence
    int64_t rows, keys;
    int heads, group, head_dim;
    const lt_sequence_end *ends; // NULL for one sequence
    int blocks;                  // for each sequence
};

// The task of the block's sequence alone.
DEVICE attention_backward_task own_sequence(attention_backward_task task) {
    if (!task.ends)
        return task;
    const int index = blockIdx.x / task.blocks;
    const lt_sequence_end start = index > 0 ? task.ends[index - 1] : lt_sequence_end{0, 0};
#pragma unroll
    for (int i = 0; i < INPUTS; i++)
        task.in[i].data = row_at(task.in[i], i == KEYS || i == VALUES ? start.keys : start.rows);
#pragma unroll
    for (int i = 0; i <= VALUES; i++)
        task.out[i].data = row_at(task.out[i], i == QUERIES ? start.rows : start.keys);
    task.summaries += (int64_t)start.rows * task.heads;
    task.rows = task.ends[index].rows - start.rows;
    task.keys = task.ends[index].keys - start.keys;
    return task;
}

struct square {
    int64_t first_row, first_key;
    int head;
};

struct square_memory {
    float staged[INPUTS][SIDE][SIDE + 1];
    float shares[SIDE][SIDE + 1], slopes[SIDE][SIDE + 1]; // by query, then key
};

// What a query makes of a key.
struct meeting {
    float score; // -inf if it is not seen
    float at_share, slope;
};

// Element `i` of one of the square's queries, keys, values or gradients; 0 past their end.
DEVICE float element(const attention_backward_task &task, const square &at, int input, int index,
                     int i) {
    const bool by_key = input == KEYS || input == VALUES;
    const int64_t row = (by_key ? at.first_key : at.first_row) + index;
    if (row >= (by_key ? task.keys : task.rows) || i >= task.head_dim)
        return 0;
    return row_at(task.in[input], row, by_key ? at.head / task.group : at.head)[i];
}

// Every thread calls it. It is a barrier too.
DEVICE void meet(const attention_backward_task &task, const square &at, square_memory &shared,
                 meeting (&met)[SHARE]) {
    const int lane = threadIdx.x % WARP, mine = threadIdx.x / WARP * SHARE;
    float products[SHARE] = {}, at_shares[SHARE] = {};
    for (int first = 0; first < task.head_dim; first += SIDE) {
#pragma unroll
        for (int input = 0; input < INPUTS; input++)
            for (int j = mine; j < mine + SHARE; j++)
                shared.staged[input][j][lane] = element(task, at, input, j, first + lane);
        __syncthreads();
        for (int i = 0; i < smaller((int)SIDE, task.head_dim - first); i++) {
            const float key = shared.staged[KEYS][lane][i], value = shared.staged[VALUES][lane][i];
#pragma unroll
            for (int j = 0; j < SHARE; j++) {
                products[j] = fmaf(shared.staged[QUERIES][mine + j][i], key, products[j]);
                at_shares[j] = fmaf(shared.staged[GRADIENT][mine + j][i], value, at_shares[j]);
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int j = 0; j < SHARE; j++) {
        const int64_t row = at.first_row + mine + j;
        const int64_t distance = task.keys - task.rows + row - (at.first_key + lane);
        met[j] = {products[j] * task.how.scale, at_shares[j], task.how.scale};
        if (task.how.soft_cap > 0) {
            const float t = tanhf(met[j].score / task.how.soft_cap);
            met[j].score = t * task.how.soft_cap;
            met[j].slope *= fmaf(-t, t, 1.0F);
        }
        if (row >= task.rows || distance < 0 || distance >= task.how.window)
            met[j] = {-INFINITY, 0, 0};
    }
}

// Leaves a square's probabilities, and the gradients at its products, in shared memory.
DEVICE void share_out(const attention_backward_task &task, const square &at, square_memory &shared,
                      const summary (&of)[SHARE]) {
    meeting met[SHARE];
    meet(task, at, shared, met);
#pragma unroll
    for (int j = 0; j < SHARE; j++) {
        const int row = threadIdx.x / WARP * SHARE + j, key = threadIdx.x % WARP;
        const bool seen = met[j].score != -INFINITY;
        const float share = seen ? expf(met[j].score - of[j].largest) / of[j].total : 0;
        shared.shares[row][key] = share;
        shared.slopes[row][key] =
            seen ? share * (met[j].at_share - of[j].expected) * met[j].slope : 0;
    }
    __syncthreads();
}

// Adds `weights`, or its transpose for an output by key, times the square's vectors of `input`.
DEVICE void add_product(const attention_backward_task &task, const square &at, int output,
                        const float (&weights)[SIDE][SIDE + 1], int input, bool starts) {
    const int mine = threadIdx.x / WARP * SHARE;
    const bool by_key = output != QUERIES;
    const int64_t first = (by_key ? at.first_key : at.first_row) + mine;
    for (int i = threadIdx.x % WARP; i < task.head_dim; i += WARP) {
        float sums[SHARE] = {};
        for (int other = 0; other < SIDE; other++) {
            const float factor = element(task, at, input, other, i);
#pragma unroll
            for (int j = 0; j < SHARE; j++)
                sums[j] = fmaf(by_key ? weights[other][mine + j] : weights[mine + j][other], factor,
                               sums[j]);
        }
#pragma unroll
        for (int j = 0; j < SHARE; j++) {
            if (first + j < (by_key ? task.keys : task.rows)) {
                float *to = row_at(task.out[output], first + j, at.head) + i;
                *to = starts ? sums[j] : *to + sums[j];
            }
        }
    }
}

// Rescales a summary that is still a sum.
DEVICE summary raised(summary of, float largest) {
    const float kept = of.largest == -INFINITY ? 0 : expf(of.largest - largest);
    return {largest, of.total * kept, of.expected * kept};
}

__global__ void __launch_bounds__(SQUARE_THREADS)
    along_keys_kernel(const __grid_constant__ attention_backward_task all) {
    LT_SHARED(square_memory, shared);
    const attention_backward_task task = own_sequence(all);
    const int block = blockIdx.x % task.blocks;
    square at = {(int64_t)(block / task.heads) * SIDE, 0, block % task.heads};
    if (at.first_row >= task.rows)
        return;
    const int64_t position = task.keys - task.rows + at.first_row;
    const int64_t low = larger((int64_t)0, position + 1 - task.how.window);
    const int64_t end = smaller(task.keys, position + SIDE);
    summary of[SHARE];
#pragma unroll
    for (int j = 0; j < SHARE; j++)
        of[j] = {-INFINITY, 0, 0};
    for (at.first_key = low; at.first_key < end; at.first_key += SIDE) {
        meeting met[SHARE];
        meet(task, at, shared, met);
#pragma unroll
        for (int j = 0; j < SHARE; j++) {
            if (met[j].score == -INFINITY)
                continue;
            of[j] = raised(of[j], fold(LT_MAX, of[j].largest, met[j].score));
            const float weight = expf(met[j].score - of[j].largest);
            of[j].total += weight;
            of[j].expected = fmaf(weight, met[j].at_share, of[j].expected);
        }
    }
#pragma unroll
    for (int j = 0; j < SHARE; j++) {
        const int64_t row = at.first_row + threadIdx.x / WARP * SHARE + j;
        of[j] = raised(of[j], fold_warp(LT_MAX, of[j].largest));
        of[j].total = fold_warp(LT_SUM, of[j].total);
        of[j].expected = fold_warp(LT_SUM, of[j].expected) / of[j].total;
        if (row < task.rows && threadIdx.x % WARP == 0)
            task.summaries[at.head * task.rows + row] = of[j];
    }
    for (at.first_key = low; at.first_key < end; at.first_key += SIDE) {
        share_out(task, at, shared, of);
        add_product(task, at, QUERIES, shared.slopes, KEYS, at.first_key == low);
    }
}

__global__ void __launch_bounds__(SQUARE_THREADS)
    along_queries_kernel(const __grid_constant__ attention_backward_task all) {
    LT_SHARED(square_memory, shared);
    const attention_backward_task task = own_sequence(all);
    const int block = blockIdx.x % task.blocks;
    square at = {0, (int64_t)(block / task.heads) * SIDE, block % task.heads};
    if (at.first_key >= task.keys)
        return;
    const int64_t own_row = at.first_key - (task.keys - task.rows); // of the first key; may be < 0
    const int64_t low = larger((int64_t)0, own_row);
    // One square at least, which writes zeros for keys that no query sees.
    const int64_t end = larger(low + 1, smaller(task.rows, own_row + SIDE - 1 + task.how.window));
    for (at.first_row = low; at.first_row < end; at.first_row += SIDE) {
        summary of[SHARE];
#pragma unroll
        for (int j = 0; j < SHARE; j++) {
            const int64_t row = at.first_row + threadIdx.x / WARP * SHARE + j;
            of[j] = task.summaries[at.head * task.rows + smaller(row, task.rows - 1)];
        }
        share_out(task, at, shared, of);
        add_product(task, at, KEYS, shared.slopes, QUERIES, at.first_row == low);
        add_product(task, at, VALUES, shared.shares, GRADIENT, at.first_row == low);
    }
}

} // namespace

lt_code lt_cuda_run_NORM_BACKWARD(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *out = &call->outputs[0];
    const norm_backward_task task = {*(const lt_norm_backward_attributes *)call->attributes,
                                     as_rows<const float>(&call->inputs[0]),
                                     as_rows<const float>(&call->inputs[1]),
                                     (const float *)address(&call->inputs[2]),
                                     as_rows<float>(out),
                                     out->shape[1]};
    return launch(device, err, {out->shape[0], threads_for(task.n, 4), 0}, norm_backward_kernel,
                  task);
}

lt_code lt_cuda_run_GATE_BACKWARD(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *out = &call->outputs[0];
    const gate_backward_task task = {as_rows<const float>(&call->inputs[0]),
                                     as_rows<const float>(&call->inputs[1]),
                                     as_rows<const float>(&call->inputs[2]),
                                     as_rows<float>(out),
                                     as_rows<float>(&call->outputs[1]),
                                     out->shape[0],
                                     out->shape[1],
                                     ((const lt_gate_attributes *)call->attributes)->activation};
    return launch(device, err, each_item(device, task.rows * task.n), gate_backward_kernel, task);
}

lt_code lt_cuda_run_ATTENTION_BACKWARD(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->inputs[QUERIES].shape, *keys = call->inputs[KEYS].shape;
    attention_backward_task task = {};
    task.how = *(const lt_sequence_attributes *)call->attributes;
    task.how.window = task.how.window ? task.how.window : (int32_t)keys[0];
    for (int i = 0; i < INPUTS; i++)
        task.in[i] = as_rows<const float>(&call->inputs[i]);
    for (int i = 0; i <= VALUES; i++)
        task.out[i] = as_rows<float>(&call->outputs[i]);
    task.rows = shape[0];
    task.keys = keys[0];
    task.heads = (int)shape[1];
    task.group = (int)(shape[1] / keys[1]);
    task.head_dim = (int)shape[2];
    LT_TRY(lt_cuda_scratch(device, shape[0] * shape[1] * (int64_t)sizeof(summary),
                           (void **)&task.summaries, err));
    task.ends = (const lt_sequence_end *)address(&call->inputs[INPUTS]);
    const int64_t sequences = lt_sequence_count(call);
    int64_t most_rows = 0, most_keys = 0;
    for (int i = 0; i < sequences; i++) {
        most_rows = lt_max(most_rows, lt_sequence_at(call, i).rows);
        most_keys = lt_max(most_keys, lt_sequence_at(call, i).keys);
    }
    task.blocks = (int)lt_div_up(most_rows, SIDE) * task.heads;
    LT_TRY(
        launch(device, err, {sequences * task.blocks, SQUARE_THREADS, 0}, along_keys_kernel, task));
    task.blocks = (int)lt_div_up(most_keys, SIDE) * task.heads;
    return launch(device, err, {sequences * task.blocks, SQUARE_THREADS, 0}, along_queries_kernel,
                  task);
}
