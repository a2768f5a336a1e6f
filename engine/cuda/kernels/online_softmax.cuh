// A softmax that takes its scores a step at a time, and the merging of two stretches of keys.
//
// A step or a stretch in which a row sees nothing leaves its bits as they were. So a row gets the
// same result in any company, provided that steps and stretches start at the same keys.
#ifndef LT_CUDA_KERNELS_ONLINE_SOFTMAX_CUH
#define LT_CUDA_KERNELS_ONLINE_SOFTMAX_CUH

#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/warp_products.cuh"

// One row's largest score, and its sum of exp(score - top).
struct __align__(8) softmax_state {
    float top, total;
};

// exp(score - top). It is 0 if both are -inf, and NaN if the score is.
DEVICE float weight_of(float score, float top) {
    return exp2f((score - (top == -INFINITY ? 0.0F : top)) * 1.44269504088896341F);
}

template <int TILES> DEVICE void to_scores(float (&dots)[TILES][4], float scale, float soft_cap) {
    scale_rows(dots, {scale, scale});
    if (soft_cap > 0) {
        const float inverse = 1.0F / soft_cap;
        FOR_EACH_SUM(tile, i, dots) {
            dots[tile][i] = soft_cap * tanhf(dots[tile][i] * inverse);
        }
    }
}

DEVICE bool within(seen_range range, int column) {
    return column >= range.first && column <= range.last;
}

template <int TILES>
DEVICE void fill_unseen(float (&matrix)[TILES][4], const seen_range (&seen)[2], int first_column,
                        float fill) {
    FOR_EACH_SUM(tile, i, matrix) {
        const int column = first_column + step_column(tile) + i % 2;
        matrix[tile][i] = within(seen[i / 2], column) ? matrix[tile][i] : fill;
    }
}

// Turns scores into weights, and gives the factors for what the rows have summed so far. The totals
// are of this lane's columns alone.
template <int TILES>
DEVICE void to_weights(float (&scores)[TILES][4], softmax_state (&rows)[2], float (&kept)[2]) {
    float tops[2] = {rows[0].top, rows[1].top};
    FOR_EACH_SUM(tile, i, scores) {
        tops[i / 2] = fmaxf(tops[i / 2], scores[tile][i]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float top = row_max(tops[half]);
        kept[half] = weight_of(rows[half].top, top);
        rows[half] = {top, rows[half].total * kept[half]};
    }
    FOR_EACH_SUM(tile, i, scores) {
        scores[tile][i] = weight_of(scores[tile][i], rows[i / 2].top);
        rows[i / 2].total += scores[tile][i];
    }
}

// How the sums of an earlier stretch and a later one add up.
struct softmax_merge {
    float earlier, later;
    softmax_state state;
};

DEVICE float merged(const softmax_merge &merge, float earlier, float later) {
    return fmaf(later, merge.later, earlier * merge.earlier);
}

DEVICE softmax_merge merge_of(softmax_state earlier, softmax_state later) {
    const float top = fmaxf(earlier.top, later.top);
    softmax_merge merge = {weight_of(earlier.top, top), weight_of(later.top, top), {top, 0}};
    merge.state.total = merged(merge, earlier.total, later.total);
    return merge;
}

// A sink is a last stretch, of one key, whose value is 0.
DEVICE softmax_merge merge_sink(softmax_state row, float sink) {
    return merge_of(row, {sink, 1});
}

// What normalises a row's sums. A row that saw nothing is 0.
DEVICE float inverse_total(softmax_state row) {
    return row.total == 0 ? 0.0F : 1.0F / row.total;
}

#endif
