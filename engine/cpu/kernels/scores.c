// The first of the products in queries.h: the queries times the keys.
#include "cpu/kernels/block.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/queries.h"
#include "cpu/kernels/rows.h"

typedef struct {
    const float *queries; // [key_dim, height]
    const float *keys[2]; // for each vector of positions
    uintptr_t ahead[2];   // the next two
    int64_t key_dim;
    float scale;
    float *scores;
    int64_t stride;
} score_tile;

INLINE void score_rows(const score_tile *work, int height, bool prefetches) {
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < height; row++) sums[row][0] = sums[row][1] = splat(0);
    const float *query = work->queries;
    UNROLLED_TWICE for (int64_t at = 0; at < work->key_dim * LT_PAGE_SLOTS; at += LT_PAGE_SLOTS) {
        if (prefetches)
            prefetch(work->ahead[0] + at * sizeof(float));
        if (prefetches && LANES == LINE_FLOATS)
            prefetch(work->ahead[1] + at * sizeof(float));
        vec left = load(work->keys[0] + at), right = load(work->keys[1] + at);
        UNROLLED for (int row = 0; row < height; row++) {
            sums[row][0] = fused(splat(query[row]), left, sums[row][0]);
            sums[row][1] = fused(splat(query[row]), right, sums[row][1]);
        }
        query += height;
    }
    float *scores = work->scores, scale = work->scale;
    const int64_t stride = work->stride;
    UNROLLED for (int row = 0; row < height; row++) {
        store(scores + row * stride, sums[row][0] * scale);
        store(scores + row * stride + LANES, sums[row][1] * scale);
    }
}

static void score_any_rows(const score_tile *work, int64_t height) {
#define SCORE_CASE(rows)              \
    case rows:                        \
        score_rows(work, rows, true); \
        break;
    switch (height) { TILE_HEIGHTS(SCORE_CASE) }
}

// The keys of a vector of positions, as on a page. Where a fork has put them on several pages, they
// are gathered into `spare`.
static const float *keys_from(const bundle *queries, int64_t position, float *spare) {
    interval seen = seen_by(queries, 0, queries->count);
    interval wanted = overlap(seen, (interval){position, position + LANES});
    const int32_t *slots = queries->slots;
    if (is_empty(wanted)) // any keys will do
        return key_at(&queries->cache, slots[seen.first] / LT_PAGE_SLOTS * LT_PAGE_SLOTS);
    int32_t base = slots[wanted.first] - (int32_t)(wanted.first - position), strays = 0;
    for (int64_t at = wanted.first; at < wanted.end; at++)
        strays |= slots[at] ^ (base + (int32_t)(at - position));
    if (!strays)
        return key_at(&queries->cache, base);
    row_fill(spare, queries->cache.key_dim * LT_PAGE_SLOTS, 0);
    for (int64_t at = wanted.first; at < wanted.end; at++) {
        const float *key = key_at(&queries->cache, slots[at]);
        for (int64_t i = 0; i < queries->cache.key_dim; i++)
            spare[i * LT_PAGE_SLOTS + at - position] = key[i * LT_PAGE_SLOTS];
    }
    return spare;
}

// The page of keys at a position, or past the last, a page of the values that come next.
static uintptr_t page_ahead(const bundle *queries, int64_t position) {
    interval seen = seen_by(queries, 0, queries->count);
    bool is_key = position < seen.end;
    if (!is_key)
        position = lt_min(seen.first + position - seen.end, seen.end - 1);
    uint32_t slot = (uint32_t)queries->slots[position] / LT_PAGE_SLOTS * LT_PAGE_SLOTS;
    return (uintptr_t)(is_key ? key_at(&queries->cache, slot) : value_at(&queries->cache, slot));
}

static void cap_scores(const bundle *queries, float cap) {
    for (int64_t query = 0; query < queries->count; query++) {
        float *scores = queries->weights + query * queries->stride;
        interval seen = queries->seen[query];
        for (int64_t at = seen.first / LANES * LANES; at < seen.end; at += LANES)
            store(scores + at, vec_tanh(load(scores + at) / cap) * cap);
    }
}

void score_bundle(const bundle *queries, float scale, float soft_cap) {
    int64_t key_dim = queries->cache.key_dim, count = queries->count, height = tile_height(count);
    float *spare = queries->scratch, *laid_out = spare + 2 * LT_PAGE_SLOTS * key_dim;
    storage vectors = {(char *)queries->vectors, LT_F32};
    for (int64_t first = 0; first < count; first += height) {
        slab rows = {&vectors, first * key_dim, key_dim, 1, lt_min(height, count - first), key_dim};
        read_panel(laid_out + first * key_dim, rows.rows, &rows);
    }
    interval seen = seen_by(queries, 0, count);
    for (int64_t position = seen.first / PANEL * PANEL; position < seen.end; position += PANEL) {
        score_tile work = {.key_dim = key_dim, .scale = scale, .stride = queries->stride};
        for (int64_t half = 0; half < 2; half++) {
            work.keys[half] =
                keys_from(queries, position + half * LANES, spare + half * LT_PAGE_SLOTS * key_dim);
            work.ahead[half] =
                page_ahead(queries, position + lt_max(PANEL, LT_PAGE_SLOTS) + half * LANES);
        }
        for (int64_t first = 0; first < count; first += height) {
            int64_t rows = lt_min(height, count - first);
            interval here = {position, position + PANEL};
            if (is_empty(overlap(here, seen_by(queries, first, rows))))
                continue;
            work.queries = laid_out + first * key_dim;
            work.scores = queries->weights + first * queries->stride + position;
            if (rows == TILE_ROWS && first > 0) // The first tile has asked for the next keys.
                score_rows(&work, TILE_ROWS, false);
            else
                score_any_rows(&work, rows);
        }
    }
    if (soft_cap != 0)
        cap_scores(queries, soft_cap);
}

// Starts on a whole unit, to sum as a softmax of the whole row does.
void normalise_scores(float *scores, interval seen, float sink) {
    int64_t start = seen.first / SUM_UNIT * SUM_UNIT;
    row_fill(scores + start, seen.first - start, -INFINITY);
    row_softmax(scores + start, scores + start, seen.end - start, true, sink);
}
