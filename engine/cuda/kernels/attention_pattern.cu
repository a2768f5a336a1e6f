// Attention with its pattern made real, for taps. One thread sums each element, in order, so its
// bits depend on no other row.
#include "cuda/kernels/cache.cuh"

namespace {

enum { CHUNK = 8 }; // A chunk of a 16-bit vector is one 16-byte load.

template <typename T> struct __align__(16) chunk_of {
    T at[CHUNK];
};

// A key's elements from `first`, a multiple of CHUNK, with zeros past its end.
template <typename T>
DEVICE chunk_of<T> load_chunk(const paged_cache &cache, int64_t vector, int first) {
    const T *from = (const T *)cache.data + vector + first;
    chunk_of<T> chunk;
    if (first + CHUNK <= cache.key_dim && (uintptr_t)from % sizeof(uint4) == 0) {
#pragma unroll
        for (int i = 0; i < (int)(sizeof chunk / sizeof(uint4)); i++)
            ((uint4 *)&chunk)[i] = ((const uint4 *)from)[i];
        return chunk;
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        put(&chunk.at[i], first + i < cache.key_dim ? widen(from[i]) : 0.0F);
    return chunk;
}

DEVICE bool sees(int position, int window, int64_t key) {
    return key >= first_seen(position, window) && key <= position;
}

DEVICE float score_of(const attention_task &task, float product) {
    float score = product * task.form.scale;
    return task.form.soft_cap > 0 ? task.form.soft_cap * tanhf(score / task.form.soft_cap) : score;
}

DEVICE int kv_head_of(const attention_task &task, int64_t head) {
    return (task.first_head + (int)head) / task.group;
}

template <typename T>
__global__ void scores_kernel(const attention_task task, int64_t keys, int64_t items) {
    FOR_EACH_ITEM(item, items) {
        int64_t row = item, key = divide(&row, keys), head = divide(&row, task.heads);
        const lt_key_row key_row = task.rows[row];
        float score = -INFINITY;
        if (sees(key_row.position, task.form.window, key)) {
            const float *query = row_at(task.in, row, head);
            int64_t vector =
                vector_at(task.cache, key_row.slots[key], KEYS, kv_head_of(task, head));
            float product = 0;
            for (int first = 0; first < task.cache.key_dim; first += CHUNK) {
                chunk_of<T> chunk = load_chunk<T>(task.cache, vector, first);
#pragma unroll
                for (int i = 0; i < CHUNK; i++)
                    if (first + i < task.cache.key_dim)
                        product = fmaf(query[first + i], widen(chunk.at[i]), product);
            }
            score = score_of(task, product);
            if (task.terms.slopes)
                score = with_alibi(score, task.form, task.terms.slopes[task.first_head + head],
                                   (int)key, key_row.position);
        }
        row_at(task.out, row, head)[key] = score;
    }
}

template <typename T>
lt_code run_scores(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->outputs[0].shape, items = shape[0] * shape[1] * shape[2];
    return launch(device, err, each_item(device, items), scores_kernel<T>, as_attention(call),
                  shape[2], items);
}

struct mask_task {
    const lt_key_row *rows;
    rows_of<float> pattern;
    int64_t heads, keys, items;
    int window;
    float fill;
};

__global__ void mask_kernel(const mask_task task) {
    FOR_EACH_ITEM(item, task.items) {
        int64_t row = item, key = divide(&row, task.keys), head = divide(&row, task.heads);
        if (!sees(task.rows[row].position, task.window, key))
            row_at(task.pattern, row, head)[key] = task.fill;
    }
}

__global__ void mix_kernel(const attention_task task, int64_t keys, int64_t items) {
    FOR_EACH_ITEM(item, items) {
        int64_t row = item, i = divide(&row, task.cache.value_dim), head = divide(&row, task.heads);
        const lt_key_row key_row = task.rows[row];
        const float *probabilities = row_at(task.in, row, head);
        int64_t end = smaller((int64_t)key_row.position + 1, keys);
        int kv_head = kv_head_of(task, head);
        float sum = 0;
        for (int key = first_seen(key_row.position, task.form.window); key < end; key++) {
            int64_t vector = vector_at(task.cache, key_row.slots[key], VALUES, kv_head);
            sum =
                fmaf(probabilities[key], load(task.cache.data, task.cache.dtype, vector + i), sum);
        }
        row_at(task.out, row, head)[i] = sum;
    }
}

} // namespace

lt_code lt_cuda_run_ATTENTION_SCORES(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    return FOR_FLOAT_TYPE(call->inputs[1].dtype, run_scores, device, call, err);
}

lt_code lt_cuda_run_ATTENTION_MASK(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_attention_attributes *how = (const lt_attention_attributes *)call->attributes;
    const int64_t *shape = call->outputs[0].shape;
    mask_task task = {(const lt_key_row *)address(&call->inputs[0]),
                      as_rows<float>(&call->outputs[0]),
                      shape[1],
                      shape[2],
                      shape[0] * shape[1] * shape[2],
                      how->form.window,
                      how->fill};
    return launch(device, err, each_item(device, task.items), mask_kernel, task);
}

lt_code lt_cuda_run_ATTENTION_MIX(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->outputs[0].shape, items = shape[0] * shape[1] * shape[2];
    return launch(device, err, each_item(device, items), mix_kernel, as_attention(call),
                  call->inputs[2].shape[2], items);
}
