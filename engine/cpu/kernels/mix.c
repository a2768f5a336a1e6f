// The second of the products in queries.h: the probabilities times the values.
#include "cpu/kernels/queries.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/tile.h"

enum { MIX_ROWS = 6, MIX_VECTORS = 2 * TILE_ROWS / MIX_ROWS, VALUES_AHEAD = 16 };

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
    const int vectors = height <= 2 ? 4 : MIX_VECTORS;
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

static void mix_block(const bundle *queries, int64_t start) {
    const int64_t value_dim = queries->cache.value_dim, count = queries->count;
    const int64_t height = lt_div_up(count, lt_div_up(count, MIX_ROWS));
    const interval seen = seen_by(queries, 0, count);
    value_block block; // Too large to clear.
    block.queries = queries;
    block.positions = overlap(seen, (interval){start, start + MIX_BLOCK});
    block.chain_stride = lt_round_up(value_dim, LINE_FLOATS);
    for (int64_t at = block.positions.first; at < block.positions.end + VALUES_AHEAD; at++)
        block.values[at - block.positions.first] =
            value_at(&queries->cache, queries->slots[lt_min(at, seen.end - 1)]);
    row_fill(queries->scratch, count * block.chain_stride, 0);
    for (int64_t first = 0; first < count; first += height)
        mix_queries(&block, first, lt_min(height, count - first));
    for (int64_t query = 0; query < count; query++)
        row_add(queries->vectors + query * value_dim, queries->scratch + query * block.chain_stride,
                value_dim);
}

// Most blocks of a long prompt are seen whole by every query of a tall bundle. Their values are
// copied into strips, which tiles read as a product's read a panel.

enum { QUERIES_WORTH_STRIPS = 4 * MIX_ROWS, STRIP = MIX_VECTORS * LANES };

static bool suits_strips(const bundle *queries, int64_t start) {
    return queries->count >= QUERIES_WORTH_STRIPS && queries->cache.value_dim % STRIP == 0 &&
           queries->seen[queries->count - 1].first <= start &&
           start + MIX_BLOCK <= queries->seen[0].end;
}

INLINE void mix_strip(const bundle *queries, int64_t start, int64_t first, int64_t column,
                      int height) {
    const int64_t stride = queries->stride, value_dim = queries->cache.value_dim;
    const float *weights = queries->weights + first * stride + start;
    const float *strip = queries->scratch + column * MIX_BLOCK;
    vec sums[MIX_ROWS * MIX_VECTORS];
    UNROLLED for (int i = 0; i < height * MIX_VECTORS; i++) sums[i] = splat(0);
    UNROLLED_TWICE for (int64_t key = 0; key < MIX_BLOCK; key++, strip += STRIP) {
        vec parts[MIX_VECTORS];
        UNROLLED for (int64_t i = 0; i < MIX_VECTORS; i++) parts[i] = load(strip + i * LANES);
        UNROLLED for (int row = 0; row < height; row++) {
            const vec weight = splat(weights[row * stride + key]);
            UNROLLED for (int i = 0; i < MIX_VECTORS; i++) sums[row * MIX_VECTORS + i] =
                fused(weight, parts[i], sums[row * MIX_VECTORS + i]);
        }
    }
    store_sums(queries->vectors + first * value_dim + column, value_dim, true, sums, height,
               MIX_VECTORS);
}

static void copy_strips(const bundle *queries, int64_t start) {
    const head_cache cache = queries->cache;
    float *strips = queries->scratch;
    for (int64_t key = 0; key < MIX_BLOCK; key++, strips += STRIP) {
        const float *value = value_at(&cache, queries->slots[start + key]);
        for (int64_t column = 0; column < cache.value_dim; column += STRIP)
            UNROLLED for (int64_t i = 0; i < STRIP; i += LANES)
                store(strips + column * MIX_BLOCK + i, load(value + column + i));
    }
}

static void prefetch_values(const bundle *queries, interval positions) {
    positions = overlap(positions, seen_by(queries, 0, queries->count));
    for (int64_t position = positions.first; position < positions.end; position++) {
        const float *value = value_at(&queries->cache, queries->slots[position]);
        for (int64_t at = 0; at < queries->cache.value_dim; at += LINE_FLOATS)
            prefetch((uintptr_t)(value + at));
    }
}

// Each tile prefetches its share of the next block.
static void mix_block_in_strips(const bundle *queries, int64_t start) {
    const int64_t value_dim = queries->cache.value_dim, count = queries->count;
    const int64_t share = lt_div_up(MIX_BLOCK, lt_div_up(count, MIX_ROWS) * value_dim / STRIP);
    int64_t ahead = start + MIX_BLOCK;
    copy_strips(queries, start);
    for (int64_t first = 0; first < count; first += MIX_ROWS) {
        for (int64_t column = 0; column < value_dim; column += STRIP, ahead += share) {
            prefetch_values(queries, (interval){ahead, ahead + share});
#define STRIP_CASE(rows)                                \
    case rows:                                          \
        mix_strip(queries, start, first, column, rows); \
        break;
            switch (lt_min(MIX_ROWS, count - first)) { LOW_HEIGHTS(STRIP_CASE) }
        }
    }
}

void mix_bundle(const bundle *queries) {
    const interval seen = seen_by(queries, 0, queries->count);
    row_fill(queries->vectors, queries->count * queries->cache.value_dim, 0);
    for (int64_t start = seen.first / MIX_BLOCK * MIX_BLOCK; start < seen.end; start += MIX_BLOCK)
        (suits_strips(queries, start) ? mix_block_in_strips : mix_block)(queries, start);
}
