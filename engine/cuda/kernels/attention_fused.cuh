// What attention.cu, which plans the fused kernel's launches, shares with that kernel.
#ifndef LT_CUDA_KERNELS_ATTENTION_FUSED_CUH
#define LT_CUDA_KERNELS_ATTENTION_FUSED_CUH

#include "cuda/kernels/cache.cuh"

// Consecutive rows of one sequence, which between them see every key from the first's first on.
struct row_tile {
    int32_t first, count;
};

HOST_DEVICE seen_range seen_by_any(const lt_key_row *rows, row_tile tile, int window) {
    return {first_seen(rows[tile.first].position, window),
            rows[tile.first + tile.count - 1].position};
}

// A padding row has one, which is empty.
HOST_DEVICE int chunks_among(seen_range keys, int chunk_keys) {
    return larger(keys.last, 0) / chunk_keys - keys.first / chunk_keys + 1;
}

// The query heads that share a key head are cut into bundles. A block takes one bundle of one tile:
// a query for each row and head.
struct head_bundles {
    int heads; // in each
    int per_kv_head, count, first_kv_head;
};

struct fused_plan {
    const row_tile *tiles; // in device memory; NULL if each row is a tile
    int tile_count, tile_rows, warps;
    head_bundles bundles;
    int64_t blocks; // a multiple of the bundles

    // Keys are cut into chunks at the multiples of `chunk_keys`. Unless `split_chunks` is 0, the
    // chunks of all tiles are numbered in order. A tile whose numbers are all below it is split:
    // its chunks go to different blocks. Any other goes whole to one block, which works through it
    // chunk by chunk, to the same bits, if `always_by_chunks`.
    int chunk_keys, split_chunks;
    bool always_by_chunks;
    // Results of chunks: [split_chunks + (tile_count if always_by_chunks), bundles, queries].
    float *partials;
};

// A partial result is a query's sums, padded to this, and then its softmax_state.
HOST_DEVICE int partial_sums(int columns) {
    return (columns + 15) / 16 * 16;
}

HOST_DEVICE int partial_floats(int columns) {
    return partial_sums(columns) + 4;
}

// The most warps whose shared memory fits a block.
lt_code lt_cuda_attention_warps(const paged_cache &cache, int *warps, lt_error *err);
lt_code lt_cuda_attend(lt_cuda_device *device, const lt_call *call, const fused_plan &plan,
                       lt_error *err);

#endif
