#include "cpu/kernels/queries.h"

#include "cpu/kernels/block.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/rows.h"

static interval overlap(interval a, interval b) {
    return (interval){lt_max(a.first, b.first), lt_min(a.end, b.end)};
}

static bool is_empty(interval positions) {
    return positions.first >= positions.end;
}

// What any of `count` queries sees.
static interval seen_by(const bundle *queries, int64_t first, int64_t count) {
    return (interval){queries->seen[first].first, queries->seen[first + count - 1].end};
}

typedef struct {
    const float *queries; // [key_dim, height]
    const float *keys[2]; // for each vector of positions
    uintptr_t ahead[2];   // the next two
    int64_t key_dim;
    float scale;
    float *scores;
    int64_t stride;
} score_tile;

INLINE void score_rows(const score_tile *work, int height) {
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < height; row++) sums[row][0] = sums[row][1] = splat(0);
    const float *query = work->queries;
    for (int64_t at = 0; at < work->key_dim * LT_PAGE_SLOTS; at += LT_PAGE_SLOTS) {
        prefetch(work->ahead[0] + at * sizeof(float));
        if (LANES == LINE_FLOATS)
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
#define SCORE_CASE(rows)        \
    case rows:                  \
        score_rows(work, rows); \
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
            score_any_rows(&work, rows);
        }
    }
    if (soft_cap != 0)
        cap_scores(queries, soft_cap);
}

enum { MIX_ROWS = 6, VALUES_AHEAD = 16 };

// Goes on with the chains of some queries, over `count` keys that they all see.
typedef struct {
    const float *weights;
    int64_t stride;
    const float *const *values; // and VALUES_AHEAD more, to prefetch
    int64_t count;
    float *chains;
    int64_t value_dim, chain_stride;
} mix_tile;

// Over `vectors` vectors of the head from `column` on. A single one may be incomplete.
INLINE void mix_columns(const mix_tile *work, int64_t column, int height, int vectors) {
    vec sums[2 * TILE_ROWS];
    float *chains = work->chains + column;
    const int64_t stride = work->stride, chain_stride = work->chain_stride;
    UNROLLED for (int i = 0; i < height * vectors; i++) sums[i] =
        load(chains + i / vectors * chain_stride + i % vectors * LANES);
    for (int64_t key = 0; key < work->count; key++) {
        const float *value = work->values[key] + column;
        vec parts[4];
        UNROLLED for (int i = 0; i < vectors; i++) {
            parts[i] =
                vectors > 1 ? load(value + i * LANES) : load_part(value, work->value_dim - column);
            if (i * LANES % LINE_FLOATS == 0)
                prefetch((uintptr_t)(work->values[key + VALUES_AHEAD] + column + i * LANES));
        }
        UNROLLED for (int row = 0; row < height; row++) {
            vec weight = splat(work->weights[row * stride + key]);
            UNROLLED for (int i = 0; i < vectors; i++) sums[row * vectors + i] =
                fused(weight, parts[i], sums[row * vectors + i]);
        }
    }
    UNROLLED for (int i = 0; i < height * vectors; i++)
        store(chains + i / vectors * chain_stride + i % vectors * LANES, sums[i]);
}

INLINE void mix_rows(const mix_tile *work, int height) {
    const int vectors = TILE_ROWS >= 2 * MIX_ROWS || height <= 2 ? 4 : 2;
    int64_t column = 0;
    for (; column + vectors * LANES <= work->value_dim; column += vectors * LANES)
        mix_columns(work, column, height, vectors);
    for (; column < work->value_dim; column += LANES)
        mix_columns(work, column, height, 1);
}

// One block of positions.
typedef struct {
    const bundle *queries;
    interval positions;
    const float *values[MIX_BLOCK + VALUES_AHEAD];
    int64_t chain_stride;
} value_block;

static void mix_interval(const value_block *block, int64_t first, int64_t height, interval keys) {
    const bundle *queries = block->queries;
    keys = overlap(keys, block->positions);
    if (is_empty(keys))
        return;
    mix_tile work = {queries->weights + first * queries->stride + keys.first,
                     queries->stride,
                     block->values + (keys.first - block->positions.first),
                     keys.end - keys.first,
                     queries->scratch + first * block->chain_stride,
                     queries->cache.value_dim,
                     block->chain_stride};
#define MIX_CASE(rows)         \
    case rows:                 \
        mix_rows(&work, rows); \
        break;
    switch (height) { LOW_HEIGHTS(MIX_CASE) }
}

// Queries go together over the keys that they all see, and alone before and after those.
static void mix_queries(const value_block *block, int64_t first, int64_t height) {
    const interval *seen = block->queries->seen + first;
    interval common = {seen[height - 1].first, lt_max(seen[0].end, seen[height - 1].first)};
    for (int64_t i = 0; i < height && block->positions.first < common.first; i++)
        mix_interval(block, first + i, 1, overlap(seen[i], (interval){0, common.first}));
    mix_interval(block, first, height, common);
    for (int64_t i = 0; i < height && block->positions.end > common.end; i++)
        mix_interval(block, first + i, 1, (interval){common.end, seen[i].end});
}

void mix_bundle(const bundle *queries) {
    int64_t value_dim = queries->cache.value_dim, count = queries->count;
    int64_t height = lt_div_up(count, lt_div_up(count, MIX_ROWS));
    interval seen = seen_by(queries, 0, count);
    value_block block = {queries, .chain_stride = lt_round_up(value_dim, LINE_FLOATS)};
    row_fill(queries->vectors, count * value_dim, 0);
    for (int64_t start = seen.first / MIX_BLOCK * MIX_BLOCK; start < seen.end; start += MIX_BLOCK) {
        block.positions = overlap(seen, (interval){start, start + MIX_BLOCK});
        for (int64_t at = block.positions.first; at < block.positions.end + VALUES_AHEAD; at++)
            block.values[at - block.positions.first] =
                value_at(&queries->cache, queries->slots[lt_min(at, seen.end - 1)]);
        row_fill(queries->scratch, count * block.chain_stride, 0);
        for (int64_t first = 0; first < count; first += height)
            mix_queries(&block, first, lt_min(height, count - first));
        for (int64_t query = 0; query < count; query++) {
            float *mix = queries->vectors + query * value_dim;
            const float *chain = queries->scratch + query * block.chain_stride;
            for (int64_t at = 0; at < value_dim; at += LANES)
                store_part(mix + at, load_part(mix + at, value_dim - at) + load(chain + at),
                           value_dim - at);
        }
    }
}
