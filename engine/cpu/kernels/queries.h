// Attention's two products, for a bundle of queries that read the same head of one sequence.
//
// A score is one chain of fused multiply-adds along the head. A mix is such a chain over the keys
// seen in each block of MIX_BLOCK positions, and the blocks are added up in order. Neither depends
// on the other queries, and a slot that a query does not see never reaches its result.
#ifndef LT_CPU_KERNELS_QUERIES_H
#define LT_CPU_KERNELS_QUERIES_H

#include "cpu/kernels/cache.h"
#include "cpu/kernels/storage.h"

enum { BUNDLE = 48, MIX_BLOCK = 128 };

// Positions from `first` to before `end`.
typedef struct {
    int64_t first, end;
} interval;

typedef struct {
    head_cache cache;
    const int32_t *slots;
    int64_t count;
    interval seen[BUNDLE]; // neither end falls from one query to the next, and there is no gap
    // [count, stride], by position: scores and then probabilities. A row has room for every
    // position seen, rounded up to SUM_UNIT.
    float *weights;
    int64_t stride;
    float *vectors; // the queries [count, key_dim], and then the mixes [count, value_dim]
    float *scratch; // bundle_scratch_floats of them
} bundle;

// What a row sees, of the first `keys` positions.
static inline interval seen_from(const lt_key_row *row, int32_t window, int64_t keys) {
    int64_t end = (int64_t)row->position + 1, first = window > 0 ? lt_max(end - window, 0) : 0;
    return (interval){lt_min(first, keys), lt_min(end, keys)};
}

static inline interval overlap(interval a, interval b) {
    return (interval){lt_max(a.first, b.first), lt_min(a.end, b.end)};
}

static inline bool is_empty(interval positions) {
    return positions.first >= positions.end;
}

// What any of `count` queries sees.
static inline interval seen_by(const bundle *queries, int64_t first, int64_t count) {
    return (interval){queries->seen[first].first, queries->seen[first + count - 1].end};
}

// `head_dim` is the larger of the two widths.
static inline int64_t bundle_scratch_floats(int64_t head_dim) {
    return lt_max(BUNDLE + 2 * LT_PAGE_SLOTS, MIX_BLOCK) * lt_round_up(head_dim, LINE_FLOATS);
}

// The scores of the positions that a query does not see are left undefined.
void score_bundle(const bundle *queries, float scale, float soft_cap) PER_SET(score_bundle);
// From one query's scores to its probabilities. `sink` is as in row_softmax.
void normalise_scores(float *scores, interval seen, float sink) PER_SET(normalise_scores);
void mix_bundle(const bundle *queries) PER_SET(mix_bundle);

#endif
