// Brings one key head's keys and values from their slots to shared memory, a step at a time. While
// a block works on one step, the next is on its way, and the slots of the one after are being read.
// Every thread of the block makes each call.
#ifndef LT_CUDA_KERNELS_KEY_STREAM_CUH
#define LT_CUDA_KERNELS_KEY_STREAM_CUH

#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/warp_products.cuh"

template <typename F> struct __align__(16) key_stages {
    typename F::vector vectors[2][VALUES + 1][F::STEP];
    int64_t offsets[2][F::STEP]; // of the keys in the cache; -1 for those outside the stream
};

// The keys from `first` up to `end`. Those around them come as zeros.
struct key_stream {
    const int32_t *slots;
    int kv_head, first, end;
    int first_column, columns; // of the values that are wanted
};

template <typename F> DEVICE int32_t read_slot(const key_stream &stream, int step) {
    const int key = step + (int)threadIdx.x;
    return threadIdx.x < F::STEP && key >= stream.first && key < stream.end ? stream.slots[key]
                                                                            : -1;
}

template <typename F>
DEVICE void note_slot(key_stages<F> &stages, const paged_cache &cache, const key_stream &stream,
                      int step, int32_t slot) {
    if (threadIdx.x < F::STEP)
        stages.offsets[stage_of<F>(step)][threadIdx.x] =
            slot < 0 ? -1 : vector_at(cache, slot, KEYS, stream.kv_head);
}

// Needs a barrier since the step's note_slot. Eight lanes take 128 bytes of a key and of its value.
template <typename F>
DEVICE void fetch_step(key_stages<F> &stages, const paged_cache &cache, const key_stream &stream,
                       int step) {
    typedef typename F::element T;
    const int64_t *offsets = stages.offsets[stage_of<F>(step)];
    const int64_t to_value = vector_at(cache, 0, VALUES, 0) + stream.first_column;
    auto &to = stages.vectors[stage_of<F>(step)];
    if ((cache.key_dim | cache.value_dim) % F::PIECE != 0 || (uintptr_t)cache.data % 16 != 0) {
#pragma unroll 1
        for (unsigned item = threadIdx.x; item < 2 * F::STEP * F::WIDTH; item += blockDim.x) {
            const int i = item % F::WIDTH, key = item / F::WIDTH / 2, which = item / F::WIDTH % 2;
            const bool real =
                offsets[key] >= 0 && i < (which == KEYS ? cache.key_dim : stream.columns);
            to[which][key][i] =
                real ? ((const T *)cache.data)[offsets[key] + which * to_value + i] : T();
        }
        return;
    }
#pragma unroll 2
    for (unsigned key = threadIdx.x / 8; key < F::STEP; key += blockDim.x / 8) {
        const int64_t offset = offsets[key];
#pragma unroll 8 // More would spill registers.
        for (int pass = 0; pass < F::PIECES / 8; pass++) {
            const int i = (pass * 8 + threadIdx.x % 8) * F::PIECE;
            const bool of_key = offset >= 0 && i < cache.key_dim;
            const bool of_value = offset >= 0 && i < stream.columns;
            const T *data = (const T *)cache.data;
            copy_async(&to[KEYS][key][i], data + (of_key ? offset + i : 0), of_key ? 16 : 0);
            if (pass * 8 * F::PIECE < F::COLUMNS)
                copy_async(&to[VALUES][key][i], data + (of_value ? offset + to_value + i : 0),
                           of_value ? 16 : 0);
        }
    }
    commit_copies();
}

// Starts the stream, and gives its first step.
template <typename F>
DEVICE int open_stream(key_stages<F> &stages, const paged_cache &cache, const key_stream &stream) {
    const int step = stream.first / F::STEP * F::STEP;
    const int32_t slots[] = {read_slot<F>(stream, step), read_slot<F>(stream, step + F::STEP)};
    __syncthreads();
    note_slot(stages, cache, stream, step, slots[0]);
    note_slot(stages, cache, stream, step + F::STEP, slots[1]);
    __syncthreads();
    if (step < stream.end)
        fetch_step(stages, cache, stream, step);
    return step;
}

// Calls `use` with a step's keys and values, which it may overwrite. Steps are taken in order.
template <typename F, typename Use>
DEVICE void take_step(key_stages<F> &stages, const paged_cache &cache, const key_stream &stream,
                      int step, Use use) {
    wait_for_copies<0>();
    __syncthreads();
    if (step + F::STEP < stream.end)
        fetch_step(stages, cache, stream, step + F::STEP);
    const int32_t slot = read_slot<F>(stream, step + 2 * F::STEP);
    use(stages.vectors[stage_of<F>(step)][KEYS], stages.vectors[stage_of<F>(step)][VALUES]);
    note_slot(stages, cache, stream, step + 2 * F::STEP, slot);
}

#endif
