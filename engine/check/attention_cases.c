// The rotary and paged attention. The order inside a page is the back end's own, so a cache is
// filled by cache_write and seen through the ops that read it.
#include "check/trial.h"

static lt_tensor frequencies_of(lt_trial *trial, int64_t half) {
    double *values = LT_TRIAL_NEW(trial, double, half);
    for (int64_t i = 0; i < half; i++)
        values[i] = pow(10000, -(double)i / (double)half);
    return lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 1, &half);
}

// A sine, a cosine and three roundings, of values below 2.
static const lt_tolerance rotated = {2e-6};

typedef struct {
    lt_layout layout;
    int64_t shape[3], half, positions;
    lt_rotary_attributes how;
    bool in_place;
} rotary_setup;

static void rotary(lt_trial *trial, const void *setup) {
    const rotary_setup *s = setup;
    double *positions = LT_TRIAL_NEW(trial, double, s->shape[0]);
    for (int64_t i = 1; i < s->shape[0]; i++)
        positions[i] = (double)lt_trial_pick(trial, s->positions);
    lt_tensor x = lt_trial_random(trial, LT_F32, s->layout, 3, s->shape);
    lt_tensor out = s->in_place ? x : lt_trial_blank(trial, LT_F32, LT_DENSE, 3, s->shape);
    lt_tensor frequencies = frequencies_of(trial, s->half);
    lt_rotary(&trial->ctx, x, lt_trial_tensor(trial, positions, LT_I32, LT_DENSE, 1, s->shape),
              frequencies, s->how, out);
    lt_trial_expect(trial, "the rotated heads", out, rotated);
}

// The rows at `first`, then every `gap` + 1 below `length`. With `shared`, that many of its first
// slots are the sequence before's. A length of -1 is a padding row.
typedef struct {
    int32_t length, first, gap, shared;
} sequence;

enum { SEQUENCES = 6 };

typedef struct {
    int32_t heads, kv_heads, head_dim;
    sequence sequences[SEQUENCES];
    lt_layout layout;
    int32_t window;
    float soft_cap;
    int32_t first_head, head_count; // 0: all
    bool decoding;                  // no host rows are given
    int64_t half;                   // of the rotary
    int32_t first_turned;
    bool interleaved;
    double query_scale; // 0: 4
    int32_t value_dim;  // 0: head_dim
    bool sinks, alibi, coarse_alibi;
} attend_setup, rotate_setup, causal_setup, infinite_setup;

typedef struct {
    lt_key_row *items;
    int64_t count;
} row_list;

typedef struct {
    row_list written, attending;
    int64_t pages, keys;
} scene;

// Gives the sequence pages of its own, backward. A slot that no row sees is never written, and so
// holds NaN.
static int32_t *add_sequence(lt_trial *trial, scene *all, const sequence *one, int32_t window,
                             const int32_t *before) {
    int32_t *slots = LT_TRIAL_NEW(trial, int32_t, one->length);
    all->pages += lt_div_up(one->length, LT_PAGE_SLOTS);
    for (int32_t i = 0; i < one->length; i++)
        slots[i] =
            before && i < one->shared
                ? before[i]
                : (int32_t)(all->pages - 1 - i / LT_PAGE_SLOTS) * LT_PAGE_SLOTS + i % LT_PAGE_SLOTS;
    lt_tensor table = lt_trial_table(trial, slots, (size_t)one->length * sizeof *slots);
    for (int32_t i = one->shared; i < one->length; i++)
        if (window == 0 || i > one->first - window)
            all->written.items[all->written.count++] = (lt_key_row){lt_data(&table), i};
    for (int32_t i = one->first; i < one->length; i += one->gap + 1)
        all->attending.items[all->attending.count++] = (lt_key_row){lt_data(&table), i};
    all->keys = lt_max(all->keys, one->length + 3);
    return slots;
}

static scene scene_of(lt_trial *trial, const attend_setup *s) {
    int64_t most = SEQUENCES;
    for (int i = 0; i < SEQUENCES; i++)
        most += lt_max(s->sequences[i].length, 0);
    scene all = {
        {LT_TRIAL_NEW(trial, lt_key_row, most)}, {LT_TRIAL_NEW(trial, lt_key_row, most)}, 1};
    const int32_t *before = NULL;
    for (int i = 0; i < SEQUENCES && s->sequences[i].length; i++) {
        if (s->sequences[i].length > 0)
            before = add_sequence(trial, &all, &s->sequences[i], s->window, before);
        else
            all.written.items[all.written.count++] = all.attending.items[all.attending.count++] =
                (lt_key_row){NULL, -1};
    }
    return all;
}

static lt_attending with_rows(lt_trial *trial, lt_attending at, row_list rows, bool on_host) {
    at.rows = lt_trial_table(trial, rows.items, (size_t)rows.count * sizeof *rows.items);
    at.how.host_rows = on_host ? rows.items : NULL;
    return at;
}

static int32_t value_dim_of(const attend_setup *s) {
    return s->value_dim ? s->value_dim : s->head_dim;
}

// An empty cache, with the rows that write it.
static lt_attending writer_of(lt_trial *trial, const attend_setup *s, const scene *all) {
    lt_attending at = {
        .how = {
            .form = {.scale = 1 / sqrtf((float)s->head_dim),
                     .soft_cap = s->soft_cap,
                     .window = s->window,
                     .coarse_alibi = s->coarse_alibi},
            .heads = s->heads,
            .value_dim = s->value_dim,
            .rotary = {.scale = 1.25F, .first = s->first_turned, .interleaved = s->interleaved}}};
    at.cache = lt_trial_blank(
        trial, trial->ctx.backend->cache_dtype, LT_DENSE,
        LT_SHAPE(all->pages, s->kv_heads, LT_PAGE_SLOTS, s->head_dim + value_dim_of(s)));
    at.terms = lt_trial_head_terms(trial, s->heads, s->alibi, s->sinks);
    return with_rows(trial, at, all->written, true);
}

// Exact in the subject's cache type, so that rounding to it loses nothing.
static lt_tensor heads_of(lt_trial *trial, const attend_setup *s, int64_t rows, int64_t heads,
                          double scale) {
    double *values =
        lt_trial_noise(trial, rows * heads * s->head_dim, scale, trial->subject->cache_dtype);
    return lt_trial_tensor(trial, values, LT_F32, s->layout, LT_SHAPE(rows, heads, s->head_dim));
}

static lt_attending filled_cache(lt_trial *trial, const attend_setup *s, const scene *all) {
    lt_attending at = writer_of(trial, s, all);
    lt_tensor keys = heads_of(trial, s, all->written.count, s->kv_heads, 1);
    attend_setup of_values = *s;
    of_values.head_dim = value_dim_of(s);
    lt_tensor values = heads_of(trial, &of_values, all->written.count, s->kv_heads, 1);
    lt_cache_write(&trial->ctx, &at, keys, values, LT_NO_TENSOR, LT_NO_TENSOR);
    lt_trial_ignore(trial, at.cache);
    at.how.first_head = s->first_head;
    return with_rows(trial, at, all->attending, !s->decoding);
}

// A mean of values below 1, whose weights carry the scores' error. With a 16-bit cache each weight
// is rounded to its type too.
static lt_tolerance mixed(const lt_trial *trial, double query_scale) {
    lt_dtype dtype = trial->subject->cache_dtype;
    return (lt_tolerance){1e-6 * query_scale + (dtype == LT_F32 ? 0 : lt_unit_gap(dtype))};
}

static void check_pattern(lt_trial *trial, const attend_setup *s, const lt_attending *at,
                          lt_tensor queries, int64_t keys, lt_tensor fused) {
    lt_context *ctx = &trial->ctx;
    double scale = s->query_scale > 0 ? s->query_scale : 4;
    lt_tensor pattern = lt_trial_blank(trial, LT_F32, s->layout,
                                       LT_SHAPE(queries.shape[0], queries.shape[1], keys));
    lt_attention_attributes how = at->how;
    how.keys = keys;
    lt_run(ctx, &(lt_call){LT_OP_ATTENTION_SCORES,
                           {at->rows, at->cache, queries, at->terms.slopes},
                           {pattern},
                           &how});
    lt_trial_expect(trial, "scores", pattern, (lt_tolerance){1e-6 * scale, 2e-6});
    lt_attention_normalise(ctx, at, pattern);
    lt_attention_mask(ctx, at, pattern, NAN); // which the mix must not read
    lt_tensor out = lt_trial_blank(trial, LT_F32, s->layout, 3, fused.shape);
    lt_attention_mix(ctx, at, pattern, out);
    lt_trial_expect(trial, "the mix", out, mixed(trial, scale));
    lt_attention_mask(ctx, at, pattern, -2);
    lt_trial_expect(trial, "the masked pattern", pattern, (lt_tolerance){1e-6 * scale});
    if (trial->on_cpu)
        lt_trial_same(trial, "fused attention", fused, out);
}

// A row has the same bits as a generated one, and a head the same alone.
static void check_alone(lt_trial *trial, lt_attending at, row_list rows, lt_tensor queries,
                        lt_tensor together) {
    int64_t head = queries.shape[1] - 1;
    lt_attending one_head = at;
    one_head.how.first_head += (int32_t)head;
    lt_trial_same(
        trial, "a head alone",
        lt_attention(&trial->ctx, &one_head, lt_slice(queries, 1, head, 1, 1), LT_NO_TENSOR),
        lt_slice(together, 1, head, 1, 1));
    for (int64_t row = rows.count - 1; row >= 0; row -= 7) {
        lt_attending one = with_rows(trial, at, (row_list){rows.items + row, 1}, false);
        lt_trial_same(
            trial, "a row alone",
            lt_attention(&trial->ctx, &one, lt_slice(queries, 0, row, 1, 1), LT_NO_TENSOR),
            lt_slice(together, 0, row, 1, 1));
    }
}

static void attend(lt_trial *trial, const void *setup) {
    const attend_setup *s = setup;
    scene all = scene_of(trial, s);
    lt_attending at = filled_cache(trial, s, &all);
    double scale = s->query_scale > 0 ? s->query_scale : 4;
    lt_tensor queries =
        heads_of(trial, s, all.attending.count, s->head_count ? s->head_count : s->heads, scale);
    lt_tensor out = lt_trial_blank(trial, LT_F32, s->layout,
                                   LT_SHAPE(queries.shape[0], queries.shape[1], value_dim_of(s)));
    lt_attention(&trial->ctx, &at, queries, out);
    const lt_dtype narrow = trial->subject->cache_dtype;
    if (narrow != LT_F32) {
        const lt_tensor rounded = lt_trial_blank(trial, narrow, s->layout, 3, out.shape);
        lt_trial_same(trial, "the 16-bit result", lt_attention(&trial->ctx, &at, queries, rounded),
                      lt_clone(&trial->ctx, out, narrow));
    }
    lt_trial_expect(trial, "attention", out, mixed(trial, scale));
    check_pattern(trial, s, &at, queries, all.keys, out);
    if (trial->keeps_bits)
        check_alone(trial, at, all.attending, queries, out);
}

// cache_write rotates views of a fused projection to the bits of the rotary op.
static void rotate(lt_trial *trial, const void *setup) {
    const rotate_setup *s = setup;
    lt_context *ctx = &trial->ctx;
    scene all = scene_of(trial, s);
    int64_t rows = all.written.count;
    double *numbers = LT_TRIAL_NEW(trial, double, rows);
    for (int64_t i = 0; i < rows; i++)
        numbers[i] = all.written.items[i].position;
    lt_tensor positions = lt_trial_tensor(trial, numbers, LT_I32, LT_DENSE, 1, &rows);
    lt_tensor qkv = heads_of(trial, s, rows, s->heads + 2 * s->kv_heads, 1);
    lt_tensor queries = lt_slice(qkv, 1, 0, s->heads, 1);
    lt_tensor keys = lt_slice(qkv, 1, s->heads, s->kv_heads, 1);
    lt_tensor values = lt_slice(qkv, 1, s->heads + s->kv_heads, s->kv_heads, 1);
    lt_tensor frequencies = frequencies_of(trial, s->half);
    lt_attending fused = writer_of(trial, s, &all), apart = writer_of(trial, s, &all);
    const lt_rotary_attributes how = fused.how.rotary;
    lt_tensor turned = lt_rotary(ctx, queries, positions, frequencies, how, LT_NO_TENSOR);
    lt_cache_write(ctx, &apart, lt_rotary(ctx, keys, positions, frequencies, how, LT_NO_TENSOR),
                   values, LT_NO_TENSOR, LT_NO_TENSOR);
    lt_cache_write(ctx, &fused, keys, values, frequencies, queries);
    lt_trial_expect(trial, "queries", queries, rotated);
    lt_trial_same(trial, "queries rotated with the write", queries, turned);
    trial->allows_nan = true; // in the slots that are not written
    lt_trial_same(trial, "keys rotated with the write", fused.cache, apart.cache);
}

// A key and a value of NaN in one row leave whole the rows that do not see it. It is in the
// sequence's last row, or with a window in its first.
static void causal(lt_trial *trial, const void *setup) {
    const causal_setup *s = setup;
    scene all = scene_of(trial, s);
    lt_attending at = filled_cache(trial, s, &all);
    const int64_t rows = all.attending.count, spoilt = s->window ? 0 : rows - 1;
    const int64_t seeing = s->window ? s->window : 1, first_whole = s->window;
    lt_tensor queries = heads_of(trial, s, rows, s->heads, 4);
    lt_tensor before = lt_attention(&trial->ctx, &at, queries, LT_NO_TENSOR);
    lt_attending one = with_rows(trial, at, (row_list){all.attending.items + spoilt, 1}, true);
    lt_tensor nan = lt_trial_blank(trial, LT_F32, LT_DENSE, LT_SHAPE(1, s->kv_heads, s->head_dim));
    lt_cache_write(&trial->ctx, &one, nan, nan, LT_NO_TENSOR, LT_NO_TENSOR);
    lt_trial_ignore(trial, at.cache);
    lt_tensor after = lt_attention(&trial->ctx, &at, queries, LT_NO_TENSOR);
    lt_tensor whole = lt_slice(after, 0, first_whole, rows - seeing, 1);
    lt_trial_expect(trial, "the rows beside a NaN", whole, mixed(trial, 4));
    lt_trial_same(trial, "the rows beside a NaN", whole,
                  lt_slice(before, 0, first_whole, rows - seeing, 1));
    trial->allows_nan = true;
    lt_trial_expect(trial, "the rows that see a NaN", lt_slice(after, 0, spoilt, seeing, 1),
                    LT_EXACT);
}

// One infinite element of a value in the middle reaches that column of the later rows, and no more.
static void infinite(lt_trial *trial, const void *setup) {
    const infinite_setup *s = setup;
    scene all = scene_of(trial, s);
    lt_attending at = filled_cache(trial, s, &all);
    const int64_t rows = all.attending.count, shape[] = {1, s->kv_heads, s->head_dim};
    double *values = LT_TRIAL_NEW(trial, double, shape[1] * shape[2]);
    lt_tensor key = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 3, shape);
    values[s->head_dim - 3] = -INFINITY;
    lt_attending one = with_rows(trial, at, (row_list){all.attending.items + rows / 2, 1}, true);
    lt_cache_write(&trial->ctx, &one, key,
                   lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 3, shape), LT_NO_TENSOR,
                   LT_NO_TENSOR);
    lt_trial_ignore(trial, at.cache);
    lt_tensor queries = heads_of(trial, s, rows, s->heads, 1);
    lt_tensor out = lt_attention(&trial->ctx, &at, queries, LT_NO_TENSOR);
    lt_trial_expect(trial, "attention", out, mixed(trial, 1));
    if (trial->keeps_bits)
        check_alone(trial, at, all.attending, queries, out);
}

typedef struct {
    double query, key, value; // one element of each
    bool fits;
} overflow_setup;

// A finite number that a float16 cache cannot hold, or a query that its tensor cores cannot.
static void overflow(lt_trial *trial, const void *setup) {
    const overflow_setup *s = setup;
    const attend_setup one_row = {1, 1, 8, {{1}}};
    scene all = scene_of(trial, &one_row);
    lt_attending at = writer_of(trial, &one_row, &all);
    const double elements[] = {s->query, s->key, s->value};
    lt_tensor heads[LT_COUNT(elements)];
    for (int i = 0; i < LT_COUNT(heads); i++) {
        double values[8] = {0};
        values[2 * i] = elements[i];
        heads[i] = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, LT_SHAPE(1, 1, 8));
    }
    lt_cache_write(&trial->ctx, &at, heads[1], heads[2], LT_NO_TENSOR, LT_NO_TENSOR);
    lt_trial_ignore(trial, at.cache);
    lt_attention(&trial->ctx, &at, heads[0], LT_NO_TENSOR);
    if (!s->fits && at.cache.dtype == LT_F16)
        trial->faults = LT_FAULT_OVERFLOW;
}

const lt_op_case lt_attention_cases[] = {
    LT_QUICK_CASE("rotary/whole heads", rotary, LT_DENSE, {5, 3, 64}, 32, 4000, {.scale = 1}),
    LT_CASE("rotary/partial", rotary, LT_PADDED, {4, 2, 21}, 5, 100, {.scale = 1.25F}),
    LT_CASE("rotary/in place", rotary, LT_SPACED, {7, 2, 24}, 9, 100, {.scale = 1}, true),
    LT_CASE("rotary/far positions", rotary, LT_DENSE, {9, 1, 32}, 16, 1 << 20, {.scale = 1}),
    LT_CASE("rotary/no frequencies", rotary, LT_DENSE, {2, 2, 8}, 0, 10, {.scale = 1}),
    LT_QUICK_CASE("rotary/interleaved", rotary, LT_DENSE, {5, 3, 64}, 32, 4000,
                  {.scale = 1, .interleaved = true}),
    LT_CASE("rotary/partial, interleaved in place", rotary, LT_PADDED, {4, 2, 45}, 19, 100,
            {.scale = 1.25F, .interleaved = true}, true),
    LT_CASE("rotary/trailing", rotary, LT_SPACED, {4, 2, 24}, 4, 100, {.scale = 1, .first = 16}),
    LT_CASE("rotary/interleaved in the middle", rotary, LT_PADDED, {4, 2, 31}, 9, 100,
            {.scale = 1, .first = 5, .interleaved = true}),
    LT_CASE("cache_write/interleaved", rotate, 3, 1, 40, {{18}}, .half = 11, .interleaved = true),
    LT_CASE("cache_write/trailing", rotate, 2, 2, 24, {{18}}, .half = 4, .first_turned = 16),
    LT_QUICK_CASE("cache_write/rotated", rotate, 4, 2, 32, {{19}, {3}}, .half = 16),
    LT_CASE("cache_write/partly rotated", rotate, 3, 1, 20, {{18}, {21, .shared = 9}}, LT_PADDED,
            .half = 3),
    LT_QUICK_CASE("attention/prompt", attend, 4, 2, 64, {{37}}),
    LT_CASE("attention/one key", attend, 1, 1, 8, {{1}}),
    LT_CASE("attention/prompts", attend, 3, 3, 16, {{16}, {1}, {17}, {5}}, LT_SPACED),
    LT_CASE("attention/long prompt", attend, 2, 1, 32, {{150}}),
    LT_QUICK_CASE("attention/later chunk", attend, 2, 2, 128, {{90, 69}}),
    LT_CASE("attention/odd heads", attend, 6, 2, 21, {{20}, {35, 34}}, LT_PADDED),
    LT_CASE("attention/heads of 80", attend, 2, 2, 80, {{19}}),
    LT_QUICK_CASE("attention/heads of 256", attend, 2, 1, 256, {{19}, {40, 39}}),
    LT_CASE("attention/multi-query", attend, 12, 1, 16, {{21}, {40, 39}}),
    LT_CASE("attention/rows with gaps", attend, 2, 1, 16, {{100, 2, 4}, {70, 0, 33}}),
    LT_CASE("attention/some heads", attend, 8, 2, 16, {{20}}, .first_head = 3, .head_count = 3),
    LT_CASE("attention/sharp", attend, 2, 1, 16, {{40}}, .query_scale = 200),
    LT_QUICK_CASE("attention/window and cap", attend, 2, 1, 32, {{45, 20}, {6}}, .window = 9,
                  .soft_cap = 2),
    LT_CASE("attention/window of one", attend, 2, 2, 16, {{20, 3}}, .window = 1),
    LT_CASE("attention/long prompt in a window", attend, 2, 1, 16, {{170}}, .window = 40),
    LT_CASE("attention/gaps wider than the window", attend, 1, 1, 16, {{90, 0, 6}}, .window = 5),
    LT_CASE("attention/prompts among long decodes", attend, 2, 1, 16, {{300, 299}, {30}}),
    LT_CASE("attention/wide window", attend, 2, 1, 16, {{200, 170}}, .window = 70),
    LT_QUICK_CASE("attention/forks", attend, 2, 1, 32,
                  {{40, 30}, {42, 19, .shared = 19}, {37, 26, .shared = 26}}),
    LT_CASE("attention/padding", attend, 2, 1, 16, {{-1}, {18}, {-1}, {3}, {-1}}),
    LT_QUICK_CASE("attention/decoding", attend, 4, 2, 64, {{1}, {33, 32}, {-1}, {16, 15}},
                  .decoding = true),
    LT_QUICK_CASE("attention/decoding far on", attend, 2, 1, 32, {{700, 699}, {5, 4}},
                  .decoding = true),
    LT_CASE("attention/decoding forks", attend, 4, 1, 16,
            {{40, 39}, {42, 41, .shared = 19}, {27, 26, .shared = 26}}, .decoding = true),
    LT_CASE("attention/decoding in a window", attend, 2, 2, 20, {{600, 599}, {9, 8}}, LT_PADDED,
            .window = 300, .soft_cap = 3, .decoding = true),
    // A card takes keys in steps of 8 to 32, and in chunks of 256.
    LT_QUICK_CASE("attention/prompt across chunks", attend, 2, 1, 16, {{262, 250}}),
    LT_CASE("attention/many tiles across chunks", attend, 4, 2, 8, {{530, 470}, {258, 255}}),
    LT_CASE("attention/window across chunks", attend, 2, 1, 16, {{560, 500}}, .window = 260,
            .soft_cap = 3),
    LT_CASE("attention/decoding at chunks' ends", attend, 2, 1, 16,
            {{255, 254}, {256, 255}, {257, 256}, {-1}, {512, 511}, {513, 512}}, .decoding = true),
    LT_CASE("attention/decoding a window of one chunk", attend, 2, 1, 16,
            {{511, 510}, {512, 511}, {513, 512}}, .window = 256, .decoding = true),
    LT_CASE("attention/decoding one long row", attend, 2, 1, 8, {{9, 8}, {2400, 2399}, {40, 39}},
            .decoding = true),
    LT_CASE("attention/long odd heads", attend, 3, 1, 21, {{300, 297}, {270, 269}}, LT_PADDED),
    LT_CASE("attention/long heads of 64", attend, 2, 2, 64, {{290, 287}, {260, 259}}),
    LT_CASE("attention/long heads of 72", attend, 2, 1, 72, {{290, 287}, {260, 259}}),
    LT_CASE("attention/long heads of 128", attend, 4, 1, 128, {{290, 287}, {260, 259}}),
    LT_CASE("attention/long heads of 256", attend, 2, 1, 256, {{290, 287}, {260, 259}}),
    LT_CASE("attention/tiles of heads of 192", attend, 4, 1, 192, {{35}}),
    LT_CASE("attention/groups of 7", attend, 14, 2, 8, {{19}, {270, 269}}),
    LT_CASE("attention/groups of 19", attend, 38, 2, 8, {{8}, {270, 269}}),
    LT_CASE("attention/some heads of long rows", attend, 40, 2, 8, {{260, 257}, {270, 269}},
            .first_head = 13, .head_count = 9),
    LT_CASE("attention/many single rows", attend, 1, 1, 8, {{530, 0, 6}}, .window = 5),
    LT_QUICK_CASE("attention/sinks", attend, 4, 2, 16, {{21}, {-1}, {40, 39}}, .window = 9,
                  .sinks = true),
    LT_CASE("attention/sinks across chunks", attend, 6, 2, 8, {{262, 250}, {530, 529}},
            .first_head = 2, .head_count = 3, .sinks = true),
    LT_CASE("attention/decoding with sinks", attend, 2, 1, 16, {{1}, {-1}, {300, 299}},
            .decoding = true, .sinks = true),
    LT_QUICK_CASE("attention/ALiBi", attend, 6, 3, 10, {{37}, {-1}, {20, 19}}, .alibi = true),
    LT_CASE("attention/ALiBi and sinks across chunks", attend, 6, 1, 8, {{262, 240, 2}, {300, 299}},
            .window = 270, .first_head = 1, .head_count = 4, .alibi = true, .sinks = true),
    LT_CASE("attention/coarse ALiBi", attend, 3, 3, 16, {{300, 290}, {9}}, .alibi = true,
            .coarse_alibi = true),
    LT_QUICK_CASE("attention/narrow values", attend, 2, 2, 192, {{19}, {270, 269}},
                  .value_dim = 128),
    LT_CASE("attention/odd narrow values", attend, 4, 2, 24, {{35}, {260, 259}}, LT_PADDED,
            .value_dim = 11),
    LT_CASE("attention/wide values", attend, 2, 1, 16, {{20}, {21, 9, .shared = 9}},
            .value_dim = 72),
    LT_QUICK_CASE("attention/heads of 512", attend, 2, 1, 512, {{19}, {40, 39}}),
    LT_CASE("attention/long heads of 512", attend, 2, 1, 512, {{262, 260}, {260, 259}}),
    LT_CASE("attention/odd heads of 301", attend, 1, 1, 301, {{18}}, .value_dim = 259),
    LT_CASE("attention/an infinite value in a head of 512", infinite, 1, 1, 512, {{18}}),
    LT_CASE("attention/a later NaN", causal, 2, 1, 16, {{21}}),
    LT_CASE("attention/a later NaN in wide heads", causal, 2, 1, 200, {{30}}),
    LT_CASE("attention/a NaN behind the window", causal, 2, 1, 16, {{50}}, .window = 7),
    LT_CASE("attention/an infinite value", infinite, 4, 2, 24, {{45}}),
    LT_CASE("attention/float16's largest", overflow, 65519, -65519, 65519, true),
    LT_CASE("attention/infinities do not overflow", overflow, INFINITY, INFINITY, -INFINITY, true),
    LT_CASE("attention/a query overflows", overflow, .query = -65520),
    LT_CASE("attention/a key overflows", overflow, .key = 65520),
    LT_CASE("attention/a value overflows", overflow, .value = 1e30),
    {0},
};
