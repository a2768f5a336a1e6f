// The rotary, alone and fused with the write to the cache.
#include "cuda/kernels/cache.cuh"

namespace {

// A head is cut into `parts`: first the pairs that turn, then the elements that pass through.
struct rotation {
    lt_rotary_attributes form;
    const float *frequencies;
    int pairs, parts;
};

rotation plan_rotation(const lt_tensor *frequencies, int64_t head_dim, lt_rotary_attributes form) {
    int pairs = lt_present(frequencies) ? (int)frequencies->shape[0] : 0;
    return {form, (const float *)address(frequencies), pairs, (int)head_dim - pairs};
}

struct head_target {
    void *data;
    lt_dtype dtype;
    int64_t at;
    overflow_report overflows;
    int64_t row;
};

DEVICE void write_element(const head_target &to, int i, float value) {
    store(to.data, to.dtype, to.at + i, value);
    if (to.dtype == LT_F16 && overflows<__half>(value))
        raise_overflow(to.overflows, to.row);
}

// Writes one part of a head. `to` may be `from`.
DEVICE void rotate(const rotation &how, int part, int32_t position, const float *from,
                   const head_target &to) {
    if (part >= how.pairs) {
        const int i = part - how.pairs < how.form.first ? part - how.pairs : part + how.pairs;
        write_element(to, i, from[i]);
        return;
    }
    const int low = how.form.first + (how.form.interleaved ? 2 * part : part);
    const int high = low + (how.form.interleaved ? 1 : how.pairs);
    float x = from[low], y = from[high], sine, cosine;
    sincosf((float)position * how.frequencies[part], &sine, &cosine);
    sine *= how.form.scale;
    cosine *= how.form.scale;
    write_element(to, low, x * cosine - y * sine);
    write_element(to, high, y * cosine + x * sine);
}

struct rotary_task {
    rotation how;
    rows_of<const float> from;
    rows_of<float> to;
    const int32_t *positions;
    int64_t heads, items;
};

__global__ void rotary_kernel(const rotary_task task) {
    FOR_EACH_ITEM(item, task.items) {
        int64_t row = item, part = divide(&row, task.how.parts), head = divide(&row, task.heads);
        rotate(task.how, (int)part, task.positions[row], row_at(task.from, row, head),
               {row_at(task.to, row, head), LT_F32});
    }
}

struct write_task {
    rotation how;
    const lt_key_row *rows;
    paged_cache cache;
    rows_of<const float> keys, values;
    rows_of<float> queries;
    int64_t heads, items; // A row's heads are its keys', its values' and its queries', in turn.
    overflow_report overflows;
};

__global__ void cache_write_kernel(const write_task task) {
    const int kv_heads = task.cache.kv_heads;
    FOR_EACH_ITEM(item, task.items) {
        int64_t row = item;
        int part = (int)divide(&row, task.how.parts), head = (int)divide(&row, task.heads);
        const lt_key_row key_row = task.rows[row];
        if (key_row.position < 0)
            continue;
        if (head >= 2 * kv_heads) {
            float *query = row_at(task.queries, row, head - 2 * kv_heads);
            rotate(task.how, part, key_row.position, query, {query, LT_F32});
            continue;
        }
        int which = head < kv_heads ? KEYS : VALUES, kv_head = head - which * kv_heads;
        int64_t at = vector_at(task.cache, key_row.slots[key_row.position], which, kv_head);
        const head_target to = {task.cache.data, task.cache.dtype, at, task.overflows, row};
        if (which == KEYS) {
            rotate(task.how, part, key_row.position, row_at(task.keys, row, kv_head), to);
            continue;
        }
        const float *value = row_at(task.values, row, kv_head);
        for (int i = part; i < task.cache.value_dim; i += task.how.parts)
            write_element(to, i, value[i]);
    }
}

} // namespace

lt_code lt_cuda_run_ROTARY(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *x = &call->inputs[0];
    rotation how = plan_rotation(&call->inputs[2], x->shape[2],
                                 *(const lt_rotary_attributes *)call->attributes);
    rotary_task task = {how,
                        as_rows<const float>(x),
                        as_rows<float>(&call->outputs[0]),
                        (const int32_t *)address(&call->inputs[1]),
                        x->shape[1],
                        x->shape[0] * x->shape[1] * how.parts};
    return launch(device, err, each_item(device, task.items), rotary_kernel, task);
}

lt_code lt_cuda_run_CACHE_WRITE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *keys = &call->inputs[1], *queries = &call->outputs[1];
    rotation how = plan_rotation(&call->inputs[3], keys->shape[2],
                                 ((const lt_attention_attributes *)call->attributes)->rotary);
    int64_t heads = 2 * keys->shape[1] + (lt_present(queries) ? queries->shape[1] : 0);
    write_task task = {
        how,
        (const lt_key_row *)address(&call->inputs[0]),
        as_cache(&call->outputs[0], (const lt_attention_attributes *)call->attributes),
        as_rows<const float>(keys),
        as_rows<const float>(&call->inputs[2]),
        as_rows<float>(queries),
        heads,
        keys->shape[0] * heads * how.parts,
        overflow_report_of(call)};
    return launch(device, err, each_item(device, task.items), cache_write_kernel, task);
}
