// The scan, and its gradient. The columns of a head's matrix never meet, so each warp keeps a few
// of them in registers for the whole of a sequence. No sum's order depends on the other rows.
#include "cuda/kernels/sequences.cuh"

namespace {

struct scan_task {
    lt_recurrent_form form;
    lt_record_layout record;
    recurrent_rows rows;
    rows_of<const float> queries, keys, values, decays, betas;
    int64_t turns;
};

scan_task scan_task_of(const lt_call *call, int64_t turns) {
    const lt_recurrent_form *form = (const lt_recurrent_form *)call->attributes;
    return {*form,
            lt_record_layout_of(form),
            recurrent_rows_of(call),
            as_rows<const float>(&call->inputs[LT_SCAN_QUERIES]),
            as_rows<const float>(&call->inputs[LT_SCAN_KEYS]),
            as_rows<const float>(&call->inputs[LT_SCAN_VALUES]),
            as_rows<const float>(&call->inputs[LT_SCAN_DECAYS]),
            as_rows<const float>(&call->inputs[LT_SCAN_BETAS]),
            turns};
}

// What one position puts into one column, which may be past the last.
struct token {
    const float *query, *key;
    float value, kept, beta;
};

DEVICE int key_head_of(const scan_task &task, int head) {
    return head / (task.form.heads / task.form.key_heads);
}

DEVICE token token_of_row(const scan_task &task, int64_t row, int head, int column) {
    return {row_at(task.queries, row, key_head_of(task, head)),
            row_at(task.keys, row, key_head_of(task, head)),
            column < task.form.value_dim ? row_at(task.values, row, head)[column] : 0,
            expf(row_at(task.decays, row)[head]), row_at(task.betas, row)[head]};
}

DEVICE token token_of_record(const scan_task &task, const float *record, int head, int column) {
    const float *value = record + task.record.values + (int64_t)head * task.form.value_dim;
    return {NULL, record + task.record.keys + (int64_t)key_head_of(task, head) * task.form.key_dim,
            column < task.form.value_dim ? value[column] : 0,
            expf(record[task.record.decays + head]), record[task.record.betas + head]};
}

// Forward

__global__ void __launch_bounds__(ITEM_THREADS) record_tokens_kernel(const scan_task task) {
    const lt_record_layout &at = task.record;
    FOR_EACH_ITEM(item, task.rows.count * (at.end - at.keys)) {
        int64_t index = item;
        const int64_t place = at.keys + divide(&index, at.end - at.keys);
        const lt_recurrent_row row = recurrent_row(task.rows, index);
        if (!row.records || row.position < 0)
            continue;
        float value;
        if (place < at.decays) {
            const bool is_key = place < at.values;
            int64_t head = place - (is_key ? at.keys : at.values);
            const int64_t i = divide(&head, is_key ? task.form.key_dim : task.form.value_dim);
            value =
                is_key ? row_at(task.keys, index, head)[i] : row_at(task.values, index, head)[i];
        } else {
            value = place < at.betas ? row_at(task.decays, index)[place - at.decays]
                                     : row_at(task.betas, index)[place - at.betas];
        }
        record_of(task.rows, row, row.position)[place] = value;
    }
}

// A warp has eight columns, which fill a sector of memory, and four lanes share each.
enum { COLUMNS = 8, SHARERS = WARP / COLUMNS, SCAN_THREADS = 128 };

// A lane's elements of one column: those of keys `first`, `first` + SHARERS and so on.
template <int HELD> struct column_share {
    float elements[HELD];
    int head, column, first;
};

#define FOR_EACH_HELD(j) _Pragma("unroll") for (int j = 0; (j) < HELD; (j)++)

DEVICE float add_sharers(float part) {
#pragma unroll
    for (int distance = COLUMNS; distance < WARP; distance *= 2)
        part += __shfl_xor_sync(ALL_LANES, part, distance);
    return part;
}

template <int HELD>
DEVICE void load_key(const scan_task &task, const column_share<HELD> &share, const float *key,
                     float (&held)[HELD]) {
    FOR_EACH_HELD(j) {
        const int i = share.first + j * SHARERS;
        held[j] = i < task.form.key_dim ? key[i] : 0;
    }
}

// In four chains, which cover the latency of a multiply-add.
template <int HELD>
DEVICE float look_up(const column_share<HELD> &share, const float (&key)[HELD]) {
    float sums[4] = {};
    FOR_EACH_HELD(j) {
        sums[j % 4] = fmaf(key[j], share.elements[j], sums[j % 4]);
    }
    return add_sharers((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <int HELD> DEVICE void advance(const scan_task &task, column_share<HELD> &share, token t) {
    float key[HELD];
    load_key(task, share, t.key, key);
    const float news = task.form.delta_rule ? fmaf(-t.kept, look_up(share, key), t.value) : t.value;
    const float written = news * t.beta;
    FOR_EACH_HELD(j) {
        share.elements[j] = fmaf(key[j], written, share.elements[j] * t.kept);
    }
}

// Where element j is in a state, or -1 if it is past the matrix.
template <int HELD>
DEVICE int64_t place_in_state(const scan_task &task, const column_share<HELD> &share, int j) {
    const int i = share.first + j * SHARERS;
    if (i >= task.form.key_dim || share.column >= task.form.value_dim)
        return -1;
    return ((int64_t)share.head * task.form.key_dim + i) * task.form.value_dim + share.column;
}

template <int HELD>
DEVICE void save(const scan_task &task, const column_share<HELD> &share, float *state) {
    if (!state)
        return;
    FOR_EACH_HELD(j) {
        const int64_t place = place_in_state(task, share, j);
        if (place >= 0)
            state[place] = share.elements[j];
    }
}

template <int HELD>
DEVICE void scan_sequence(const scan_task &task, column_share<HELD> &share, int64_t first,
                          int64_t end, const rows_of<float> &out) {
    const lt_recurrent_row start = recurrent_row(task.rows, first);
    FOR_EACH_HELD(j) {
        const int64_t place = place_in_state(task, share, j);
        share.elements[j] = start.from && place >= 0 ? start.from[place] : 0;
    }
    int32_t position = start.known;
    for (int64_t index = first; index < end; index++) {
        const lt_recurrent_row row = recurrent_row(task.rows, index);
        float read = 0;
        if (row.position >= 0) {
            for (; position < row.position; position++)
                advance(task, share,
                        token_of_record(task, record_of(task.rows, row, position), share.head,
                                        share.column));
            const token t = token_of_row(task, index, share.head, share.column);
            float query[HELD];
            load_key(task, share, t.query, query);
            save(task, share, row.before);
            advance(task, share, t);
            position++;
            read = look_up(share, query);
            save(task, share, row.after);
            save(task, share, row.to);
        }
        if (share.first == 0 && share.column < task.form.value_dim)
            row_at(out, index, share.head)[share.column] = read;
    }
}

template <int HELD>
__global__ void __launch_bounds__(SCAN_THREADS)
    scan_kernel(const scan_task task, const rows_of<float> out) {
    const int lane = (int)threadIdx.x % WARP;
    int64_t turn = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    column_share<HELD> share;
    share.column = (int)divide(&turn, (task.form.value_dim + COLUMNS - 1) / COLUMNS) * COLUMNS +
                   lane % COLUMNS;
    share.head = (int)divide(&turn, task.form.heads);
    share.first = lane / COLUMNS;
    if (turn >= task.turns)
        return;
    FOR_EACH_SEQUENCE(first, task.rows, turn, task.turns) {
        scan_sequence(task, share, first, find_start(task.rows, first, 1), out);
    }
}

// Backward. Sums run along both axes here, so a block takes a head, a strip of WARP columns at a
// time. A lane is a column, and a warp has the keys `warp`, `warp` + WARPS and so on. The slope
// stays in registers, and each thread reads back from the scratch only what it wrote there.

enum { WARPS = 8, BACKWARD_THREADS = WARPS * WARP };

struct backward_task {
    scan_task scan;
    rows_of<const float> gradient;
    rows_of<float> at_queries, at_keys, at_values, at_rates;
    // Strips. A head has a checkpoint before each row whose index is a multiple of `interval`, and
    // a block has the matrices of one interval.
    float *checkpoints, *matrices;
    int64_t interval, checkpoint_count;
};

struct strip {
    int head, column, warp;
};

// The sum over a column's keys. Every thread calls it.
DEVICE float add_warps(float part) {
    struct parts {
        float of[WARPS][WARP];
    };
    LT_SHARED(parts, shared);
    shared.of[threadIdx.x / WARP][threadIdx.x % WARP] = part;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        sum += shared.of[warp][threadIdx.x % WARP];
    __syncthreads();
    return sum;
}

DEVICE float held_key(const scan_task &task, const strip &s, const float *key, int j) {
    const int i = s.warp + j * WARPS;
    return i < task.form.key_dim ? key[i] : 0;
}

template <int HELD>
DEVICE float look_up(const scan_task &task, const strip &s, const float *key,
                     const float (&matrix)[HELD]) {
    float sum = 0;
    FOR_EACH_HELD(j) {
        sum = fmaf(held_key(task, s, key, j), matrix[j], sum);
    }
    return add_warps(sum);
}

// What the token writes, before its beta.
template <int HELD>
DEVICE float news_of(const scan_task &task, const strip &s, const token &t,
                     const float (&matrix)[HELD]) {
    return task.form.delta_rule ? fmaf(-t.kept, look_up(task, s, t.key, matrix), t.value) : t.value;
}

template <int HELD>
DEVICE void advance(const scan_task &task, const strip &s, int64_t row, float (&matrix)[HELD]) {
    const token t = token_of_row(task, row, s.head, s.column);
    const float written = news_of(task, s, t, matrix) * t.beta;
    FOR_EACH_HELD(j) {
        matrix[j] = fmaf(held_key(task, s, t.key, j), written, matrix[j] * t.kept);
    }
}

template <int HELD> DEVICE void put(float *strips, int64_t index, const float (&matrix)[HELD]) {
    FOR_EACH_HELD(j) {
        strips[(index * HELD + j) * BACKWARD_THREADS + threadIdx.x] = matrix[j];
    }
}

// An index of -1 gives zeros.
template <int HELD> DEVICE void take(const float *strips, int64_t index, float (&matrix)[HELD]) {
    FOR_EACH_HELD(j) {
        matrix[j] = index < 0 ? 0 : strips[(index * HELD + j) * BACKWARD_THREADS + threadIdx.x];
    }
}

// A head's first strip sets a sum over its columns, and the others add to it. A warp calls it.
DEVICE void add_columns(const strip &s, float *total, float part) {
    const float sum = fold_warp(LT_SUM, part);
    if (s.column % WARP == 0)
        *total = s.column == 0 ? sum : *total + sum;
}

// `slope` is the gradient at the matrix after the row, from later rows, and becomes the one at the
// matrix before it.
template <int HELD>
DEVICE void go_back_over_row(const backward_task &task, const strip &s, int64_t row,
                             const float (&before)[HELD], float (&slope)[HELD]) {
    const scan_task &scan = task.scan;
    const bool inside = s.column < scan.form.value_dim;
    const token t = token_of_row(scan, row, s.head, s.column);
    const float g = inside ? row_at(task.gradient, row, s.head)[s.column] : 0;
    FOR_EACH_HELD(j) {
        slope[j] = fmaf(held_key(scan, s, t.query, j), g, slope[j]);
    }
    const float news = news_of(scan, s, t, before), written = news * t.beta;
    const float at_written = look_up(scan, s, t.key, slope), at_value = at_written * t.beta;
    const float at_recalled = scan.form.delta_rule ? -at_value : 0;
    float at_decay = 0;
    FOR_EACH_HELD(j) {
        const int i = s.warp + j * WARPS;
        if (i < scan.form.key_dim) {
            const float decayed = before[j] * t.kept;
            const float at_decayed = fmaf(t.key[i], at_recalled, slope[j]);
            add_columns(s, row_at(task.at_queries, row, s.head) + i,
                        fmaf(t.key[i], written, decayed) * g);
            add_columns(s, row_at(task.at_keys, row, s.head) + i,
                        fmaf(slope[j], written, decayed * at_recalled));
            at_decay = fmaf(at_decayed, decayed, at_decay);
            slope[j] = at_decayed * t.kept;
        }
    }
    at_decay = add_warps(at_decay);
    if (s.warp > 0)
        return;
    add_columns(s, row_at(task.at_rates, row, 0) + s.head, at_decay);
    add_columns(s, row_at(task.at_rates, row, 1) + s.head, at_written * news);
    if (inside)
        row_at(task.at_values, row, s.head)[s.column] = at_value;
}

template <int HELD>
DEVICE void go_back_over_strip(const backward_task &task, const strip &s, int64_t first,
                               int64_t end) {
    const int64_t checkpoints = s.head * task.checkpoint_count;
    const int64_t matrices = blockIdx.x * task.interval;
    const int64_t last_checkpoint = (end - 1) / task.interval;
    float matrix[HELD] = {}, slope[HELD] = {};
    for (int64_t row = first; row < last_checkpoint * task.interval; row++) {
        advance(task.scan, s, row, matrix);
        if ((row + 1) % task.interval == 0)
            put(task.checkpoints, checkpoints + (row + 1) / task.interval, matrix);
    }
    for (int64_t checkpoint = last_checkpoint; end > first; checkpoint--) {
        const int64_t start = larger(first, checkpoint * task.interval);
        take(task.checkpoints, start == first ? -1 : checkpoints + checkpoint, matrix);
        for (int64_t row = start; row < end - 1; row++) {
            put(task.matrices, matrices + row - start, matrix);
            advance(task.scan, s, row, matrix);
        }
        while (end > start) {
            go_back_over_row(task, s, --end, matrix, slope);
            take(task.matrices, end > start ? matrices + end - 1 - start : -1, matrix);
        }
    }
}

template <int HELD>
__global__ void __launch_bounds__(BACKWARD_THREADS) scan_backward_kernel(const backward_task task) {
    const scan_task &scan = task.scan;
    const int head = (int)blockIdx.x % scan.form.heads, thread = (int)threadIdx.x;
    FOR_EACH_SEQUENCE(first, scan.rows, blockIdx.x / scan.form.heads, scan.turns) {
        const int64_t end = find_start(scan.rows, first, 1);
        for (int column = 0; column < scan.form.value_dim; column += WARP)
            go_back_over_strip<HELD>(task, {head, column + thread % WARP, thread / WARP}, first,
                                     end);
    }
}

// The kernels come in these sizes of key.
enum { SMALL_KEYS = 32, USUAL_KEYS = 128, LARGE_KEYS = LT_MAX_RECURRENT_KEY_DIM };

template <int KEYS> lt_code scan(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_recurrent_form *form = (const lt_recurrent_form *)call->attributes;
    const int64_t rows = call->inputs[LT_SCAN_VALUES].shape[0];
    const int64_t warps = form->heads * lt_div_up(form->value_dim, COLUMNS);
    const scan_task task = scan_task_of(call, turns_for(device, rows, warps, 64));
    if (task.rows.records.data)
        LT_TRY(launch(device, err, each_item(device, rows * (task.record.end - task.record.keys)),
                      record_tokens_kernel, task));
    return launch(device, err,
                  {lt_div_up(task.turns * warps * WARP, SCAN_THREADS), SCAN_THREADS, 0},
                  scan_kernel<KEYS / SHARERS>, task, as_rows<float>(&call->outputs[0]));
}

template <int KEYS>
lt_code scan_backward(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int64_t heads = ((const lt_recurrent_form *)call->attributes)->heads;
    const int64_t rows = call->inputs[LT_SCAN_VALUES].shape[0], strip_floats = KEYS * WARP;
    const int64_t turns = turns_for(device, rows, heads * WARPS, 2 * WARPS);
    const int64_t interval = (int64_t)ceil(sqrt((double)rows / (double)turns)); // the least memory
    const int64_t checkpoint_count = lt_div_up(rows, interval);
    void *scratch;
    LT_TRY(lt_cuda_scratch(device,
                           heads * (checkpoint_count + turns * interval) * strip_floats *
                               (int64_t)sizeof(float),
                           &scratch, err));
    const backward_task task = {scan_task_of(call, turns),
                                as_rows<const float>(&call->inputs[LT_SCAN_GRADIENT]),
                                as_rows<float>(&call->outputs[LT_SCAN_AT_QUERIES]),
                                as_rows<float>(&call->outputs[LT_SCAN_AT_KEYS]),
                                as_rows<float>(&call->outputs[LT_SCAN_AT_VALUES]),
                                as_rows<float>(&call->outputs[LT_SCAN_AT_RATES]),
                                (float *)scratch,
                                (float *)scratch + heads * checkpoint_count * strip_floats,
                                interval,
                                checkpoint_count};
    return launch(device, err, {turns * heads, BACKWARD_THREADS, 0},
                  scan_backward_kernel<KEYS / WARPS>, task);
}

} // namespace

lt_code lt_cuda_run_SCAN(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int keys = ((const lt_recurrent_form *)call->attributes)->key_dim;
    return keys <= SMALL_KEYS   ? scan<SMALL_KEYS>(device, call, err)
           : keys <= USUAL_KEYS ? scan<USUAL_KEYS>(device, call, err)
                                : scan<LARGE_KEYS>(device, call, err);
}

lt_code lt_cuda_run_SCAN_BACKWARD(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int keys = ((const lt_recurrent_form *)call->attributes)->key_dim;
    return keys <= SMALL_KEYS   ? scan_backward<SMALL_KEYS>(device, call, err)
           : keys <= USUAL_KEYS ? scan_backward<USUAL_KEYS>(device, call, err)
                                : scan_backward<LARGE_KEYS>(device, call, err);
}
