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

// `head_dim` is the larger of the two widths.
static inline int64_t bundle_scratch_floats(int64_t head_dim) {
    return (BUNDLE + 2 * LT_PAGE_SLOTS) * lt_round_up(head_dim, LINE_FLOATS);
}

// The scores of the positions that a query does not see are left undefined.
void score_bundle(const bundle *queries, float scale, float soft_cap) PER_SET(score_bundle);
void mix_bundle(const bundle *queries) PER_SET(mix_bundle);

#endif
