#include "properties.h"

enum { SHORT = 288, MOST_POSITIONS = 1408, FORKS = 3, MOST_ROWS = 64 };

typedef struct {
    int32_t slots[MOST_POSITIONS];
    lt_key_row places[MOST_POSITIONS];
    lt_attending at;
} sequence;

static lt_attending with_rows(trial *t, lt_attending at, const lt_key_row *rows, int64_t count) {
    at.rows = lt_upload(t->ctx, rows, LT_BYTE, LT_SHAPE(count * (int64_t)sizeof *rows));
    at.how.host_rows = rows;
    return at;
}

// Each position goes to one of `forks` pages, in a cache that is otherwise NaN.
static void fill_cache(trial *t, lt_context *ctx, sequence *to, int forks, lt_tensor keys,
                       lt_tensor values, lt_tensor frequencies, lt_tensor queries) {
    int64_t length = keys.shape[0], pages = lt_div_up(length, LT_PAGE_SLOTS), fork = 0;
    for (int32_t position = 0; position < length; position++) {
        if (pick(t, 0, 20) == 0)
            fork = pick(t, 0, forks - 1);
        to->slots[position] = (int32_t)(fork * pages * LT_PAGE_SLOTS) + position;
        to->places[position] = (lt_key_row){to->slots, position};
    }
    to->at.cache = lt_full(
        t->ctx, NAN,
        LT_SHAPE(forks * pages, keys.shape[1], LT_PAGE_SLOTS, keys.shape[2] + values.shape[2]));
    to->at = with_rows(t, to->at, to->places, length);
    lt_cache_write(ctx, &to->at, keys, values, frequencies, queries);
}

static lt_tensor attend(trial *t, lt_context *ctx, const sequence *in, const int32_t *positions,
                        lt_tensor queries, bool in_steps) {
    lt_key_row rows[MOST_ROWS];
    int64_t count = queries.shape[0];
    for (int64_t row = 0; row < count; row++)
        rows[row] = in->places[positions[row]];
    lt_attending at = with_rows(t, in->at, rows, count);
    if (!in_steps)
        return lt_attention(ctx, &at, queries, LT_NO_TENSOR);
    lt_tensor scores =
        lt_attention_scores(ctx, &at, queries, positions[count - 1] + pick(t, 1, 70));
    lt_attention_normalise(ctx, &at, scores);
    lt_attention_mask(ctx, &at, scores, NAN);
    return lt_attention_mix(ctx, &at, scores, LT_NO_TENSOR);
}

void attention_ignores_batch_and_pages(trial *t) {
    static const int64_t head_dims[] = {2, 6, 16, 20, 64, 80};
    lt_context *ctx = t->ctx;
    int64_t head_dim = head_dims[t->round % LT_COUNT(head_dims)], kv_heads = pick(t, 1, 2);
    int64_t heads = kv_heads * pick(t, 1, 4), length = pick(t, 1, SHORT);
    sequence forked = {
        .at.how = {.form = {.scale = 0.4F}, .heads = (int32_t)heads, .rotary = {.scale = 1.1F}}};
    forked.at.how.rotary.interleaved = pick(t, 0, 1);
    const lt_rotary_attributes rotary = forked.at.how.rotary;
    forked.at.how.form.soft_cap = pick(t, 0, 2) ? 0 : 3;
    forked.at.how.form.window = pick(t, 0, 1) ? 0 : (int32_t)pick(t, 1, t->round % 4 ? 150 : 8);
    const int64_t value_dim = pick(t, 0, 2) ? head_dim : pick(t, 1, 70);
    forked.at.how.value_dim = (int32_t)value_dim;
    if (pick(t, 0, 1))
        forked.at.terms.sinks = noise(t, 4, LT_SHAPE(heads));
    if (forked.at.how.form.soft_cap == 0 && pick(t, 0, 1))
        forked.at.terms.slopes = noise(t, 0.02F, LT_SHAPE(heads));
    sequence straight = forked, plain = forked;

    lt_tensor keys = noise(t, 1, LT_SHAPE(length, kv_heads, head_dim));
    lt_tensor values = noise(t, 1, LT_SHAPE(length, kv_heads, value_dim));
    lt_tensor queries = noise(t, 1, LT_SHAPE(length, heads, head_dim));
    // Only the last row may be touched by this.
    ((float *)lt_data(&values))[lt_elements(&values) - 1] = INFINITY;
    lt_tensor frequencies = noise(t, 1, LT_SHAPE(pick(t, 1, head_dim / 2)));
    int32_t positions[MOST_POSITIONS];
    for (int32_t position = 0; position < length; position++)
        positions[position] = position;
    lt_tensor all = lt_upload(ctx, positions, LT_I32, LT_SHAPE(length));
    lt_tensor turned_keys = lt_rotary(t->alone, keys, all, frequencies, rotary, LT_NO_TENSOR);
    lt_tensor turned = lt_rotary(t->alone, queries, all, frequencies, rotary, LT_NO_TENSOR);
    fill_cache(t, ctx, &forked, FORKS, keys, values, frequencies, queries);
    fill_cache(t, ctx, &straight, 1, turned_keys, values, LT_NO_TENSOR, LT_NO_TENSOR);
    fill_cache(t, t->reference, &plain, 1, turned_keys, values, LT_NO_TENSOR, LT_NO_TENSOR);
    expect_same_bits(t, "rotated queries", queries, turned);

    int32_t *first = positions + MOST_ROWS, widest_gap = t->round % 5 ? 1 : 20;
    for (int64_t position = length - 1, rows = pick(t, 1, MOST_ROWS); position >= 0 && rows > 0;
         rows--, position -= pick(t, 1, widest_gap))
        *--first = (int32_t)position;
    int64_t count = positions + MOST_ROWS - first;
    queries = lt_slice(queries, 0, 0, count, 1);
    lt_tensor whole = attend(t, ctx, &forked, first, queries, false);
    expect_same_bits(t, "on whole pages", attend(t, t->alone, &straight, first, queries, false),
                     whole);
    expect_same_bits(t, "in steps", attend(t, ctx, &forked, first, queries, true), whole);

    for (int draw = 0; draw < 3; draw++) {
        int64_t row = pick(t, 0, count - 1), head = pick(t, 0, heads - 1);
        lt_tensor query = lt_slice(lt_slice(queries, 0, row, 1, 1), 1, head, heads - head, 1);
        lt_tensor result = lt_slice(lt_slice(whole, 0, row, 1, 1), 1, head, heads - head, 1);
        forked.at.how.first_head = plain.at.how.first_head = (int32_t)head;
        expect_same_bits(t, "one row", attend(t, ctx, &forked, first + row, query, draw), result);
        expect_close(t, "reference", result,
                     attend(t, t->reference, &plain, first + row, query, false), 1e-5F);
    }
}

// The threads outnumber one row's heads, and so divide its keys. A batch mixes whole blocks.
void long_attention_ignores_threads_and_batch(trial *t) {
    const int64_t length = pick(t, 1200, MOST_POSITIONS), heads = pick(t, 1, 2);
    const int64_t kv_heads = pick(t, 1, heads), value_dim = t->round % 4 ? 64 : pick(t, 1, 20);
    sequence forked = {.at.how = {.form = {.scale = 0.4F, .window = t->round % 3 ? 0 : 1030},
                                  .heads = (int32_t)heads,
                                  .value_dim = (int32_t)value_dim}};
    if (t->round % 2) {
        forked.at.terms.sinks = noise(t, 4, LT_SHAPE(heads));
        forked.at.terms.slopes = noise(t, 0.002F, LT_SHAPE(heads));
    } else {
        forked.at.how.form.soft_cap = 3;
    }
    sequence plain = forked;
    const lt_tensor keys = noise(t, 1, LT_SHAPE(length, kv_heads, 8));
    const lt_tensor values = noise(t, 1, LT_SHAPE(length, kv_heads, value_dim));
    fill_cache(t, t->ctx, &forked, FORKS, keys, values, LT_NO_TENSOR, LT_NO_TENSOR);
    fill_cache(t, t->reference, &plain, 1, keys, values, LT_NO_TENSOR, LT_NO_TENSOR);

    int32_t positions[MOST_ROWS];
    const int64_t count = pick(t, 25, 40), few = 2 / heads, row = pick(t, 0, count - few);
    for (int64_t i = 0; i < count; i++)
        positions[i] = (int32_t)(length - count + i);
    const lt_tensor queries = noise(t, 1, LT_SHAPE(count, heads, 8));
    const lt_tensor some = lt_slice(queries, 0, row, few, 1);
    const lt_tensor got = attend(t, t->ctx, &forked, positions + row, some, false);
    expect_same_bits(t, "one thread", got,
                     attend(t, t->alone, &forked, positions + row, some, false));
    expect_same_bits(
        t, "a batch", got,
        lt_slice(attend(t, t->ctx, &forked, positions, queries, false), 0, row, few, 1));
    expect_close(t, "reference", got, attend(t, t->reference, &plain, positions + row, some, false),
                 1e-5F);
}
