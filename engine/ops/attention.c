// The rotary, and the ops that use the paged cache.
#include "ops/schemas.h"

#include <stdalign.h>

enum { CACHE = LT_ANY_FLOAT | LT_CACHE };

static lt_code check_rotary(const lt_rotary_attributes *how, const lt_tensor *frequencies,
                            int64_t head_dim, lt_error *err) {
    LT_TRY(lt_check_rank(frequencies, 1, "the rotary's frequencies", err));
    if (how->first < 0 || how->first + 2 * frequencies->shape[0] > head_dim)
        return lt_refuse(
            err, "%" PRId64 " frequencies from element %d on are too many for heads of %" PRId64,
            frequencies->shape[0], how->first, head_dim);
    return LT_OK;
}

static lt_code rotary_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *x = &call->inputs[0], *positions = &call->inputs[1];
    LT_TRY(lt_check_rank(x, 3, "what is rotated", err));
    LT_TRY(lt_check_int32(positions, "positions", err));
    LT_TRY(lt_check_shape(positions, 1, x->shape, "positions", err));
    outputs[0] = lt_like(x, LT_F32);
    return check_rotary(call->attributes, &call->inputs[2], x->shape[2], err);
}

LT_SCHEMA(ROTARY, .required_inputs = 3, .has_attributes = true, .input_policy = {0, LT_TABLE},
          .aliases = {1}, .shape_rule = rotary_rule, .saves = LT_SAVES_INPUTS | LT_NOT_THE_FIRST,
          .attribute_bytes = sizeof(lt_rotary_attributes), .gradient = lt_rotary_gradient);

lt_tensor lt_rotary(lt_context *ctx, lt_tensor x, lt_tensor positions, lt_tensor frequencies,
                    lt_rotary_attributes how, lt_tensor out) {
    return lt_result(ctx, &(lt_call){LT_OP_ROTARY, {x, positions, frequencies}, {out}, &how});
}

// `by_head` is one of the call's [rows, heads, n] tensors.
static lt_code check_rows(const lt_call *call, const lt_tensor *by_head, const char *what,
                          lt_error *err) {
    const lt_attention_attributes *how = call->attributes;
    LT_TRY(lt_check_rank(by_head, 3, what, err));
    if (how->form.window < 0 || !(how->form.soft_cap >= 0))
        return lt_refuse(err, "an attention window or soft cap cannot be negative");
    return lt_check_table(&call->inputs[0], by_head->shape[0], sizeof(lt_key_row),
                          alignof(lt_key_row), "the table of key rows", err);
}

static lt_code check_cache(const lt_tensor *cache, lt_error *err) {
    if (cache->rank == 5 && cache->shape[1] == 2 && cache->shape[2] > 0 &&
        cache->shape[3] == LT_PAGE_SLOTS && cache->shape[4] > 0)
        return LT_OK;
    return lt_refuse(err, "a cache has the shape [pages, 2, kv_heads, %d, head_dim], not %s",
                     LT_PAGE_SLOTS, LT_TEXT(cache));
}

// For the ops that take rows, the cache and a tensor by head.
static lt_code check_reader(const lt_call *call, const char *what, lt_error *err) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *cache = &call->inputs[1], *by_head = &call->inputs[2];
    LT_TRY(check_rows(call, by_head, what, err));
    LT_TRY(check_cache(cache, err));
    if (how->heads < 1 || how->heads % cache->shape[2] != 0)
        return lt_refuse(err, "%d heads cannot share %" PRId64 " key heads evenly", how->heads,
                         cache->shape[2]);
    if (how->first_head < 0 || how->first_head + by_head->shape[1] > how->heads)
        return lt_refuse(err, "%" PRId64 " heads from head %d on are not among the %d there are",
                         by_head->shape[1], how->first_head, how->heads);
    return LT_OK;
}

static lt_code check_heads(const lt_tensor *tensor, int64_t rows, int64_t heads,
                           const lt_tensor *cache, const char *what, lt_error *err) {
    return lt_check_shape(tensor, LT_SHAPE(rows, heads, cache->shape[4]), what, err);
}

// A pattern must have a column for every key that its rows see.
static lt_code check_keys(const lt_call *call, const lt_tensor *pattern, lt_error *err) {
    const lt_key_row *rows = ((const lt_attention_attributes *)call->attributes)->host_rows;
    for (int64_t row = 0; rows && row < pattern->shape[0]; row++)
        if (rows[row].position >= pattern->shape[2])
            return lt_refuse(err, "a pattern of %" PRId64 " keys cannot hold position %d",
                             pattern->shape[2], rows[row].position);
    return LT_OK;
}

static lt_code cache_write_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *keys = &call->inputs[1], *frequencies = &call->inputs[3];
    const lt_tensor *cache = &call->outputs[0], *queries = &call->outputs[1];
    int64_t rows = keys->shape[0];
    LT_TRY(check_rows(call, keys, "keys", err));
    LT_TRY(check_cache(cache, err));
    LT_TRY(check_heads(keys, rows, cache->shape[2], cache, "keys", err));
    LT_TRY(check_heads(&call->inputs[2], rows, cache->shape[2], cache, "values", err));
    outputs[0] = *cache;
    if (lt_present(frequencies) != lt_present(queries))
        return lt_refuse(err, "cache_write takes frequencies and queries together, or neither");
    if (!lt_present(queries))
        return LT_OK;
    outputs[1] = lt_like(queries, LT_F32);
    LT_TRY(check_heads(queries, rows, lt_max(queries->shape[1], 1), cache, "queries", err));
    return check_rotary(&((const lt_attention_attributes *)call->attributes)->rotary, frequencies,
                        cache->shape[4], err);
}

static double cache_write_work(const lt_call *call) {
    const lt_tensor *queries = &call->outputs[1];
    return 2 * (double)lt_elements(&call->inputs[1]) +
           (lt_present(queries) ? (double)lt_elements(queries) : 0);
}

LT_SCHEMA(CACHE_WRITE, .required_inputs = 3, .has_attributes = true, .input_policy = {LT_TABLE},
          .output_policy = {CACHE | LT_UPDATED, LT_UPDATED}, .shape_rule = cache_write_rule,
          .work = cache_write_work);

void lt_cache_write(lt_context *ctx, const lt_attending *at, lt_tensor keys, lt_tensor values,
                    lt_tensor frequencies, lt_tensor queries) {
    lt_run(ctx, &(lt_call){LT_OP_CACHE_WRITE,
                           {at->rows, keys, values, frequencies},
                           {at->cache, queries},
                           &at->how});
}

// One product with the keys or the values. Without host rows, a row counts as seeing one key.
static double product_work(const lt_call *call) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *by_head = &call->inputs[2];
    double seen = how->host_rows ? 0 : (double)by_head->shape[0];
    for (int64_t row = 0; how->host_rows && row < by_head->shape[0]; row++)
        seen += (double)lt_min((int64_t)how->host_rows[row].position + 1,
                               how->form.window ? how->form.window : INT32_MAX);
    return 2 * seen * (double)by_head->shape[1] * (double)call->inputs[1].shape[4];
}

static double attention_work(const lt_call *call) {
    return 2 * product_work(call);
}

static lt_code attention_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *queries = &call->inputs[2];
    LT_TRY(check_reader(call, "queries", err));
    outputs[0] = lt_like(queries, LT_F32);
    return check_heads(queries, queries->shape[0], queries->shape[1], &call->inputs[1], "queries",
                       err);
}

#define READER_POLICY \
    .required_inputs = 3, .has_attributes = true, .input_policy = {LT_TABLE, CACHE}

LT_SCHEMA(ATTENTION, READER_POLICY, .output_policy = {LT_NARROW}, .shape_rule = attention_rule,
          .work = attention_work, .saves = LT_SAVES_INPUTS | LT_SAVES_OUTPUTS);

lt_tensor lt_attention(lt_context *ctx, const lt_attending *at, lt_tensor queries, lt_tensor out) {
    return lt_result(ctx,
                     &(lt_call){LT_OP_ATTENTION, {at->rows, at->cache, queries}, {out}, &at->how});
}

static lt_code scores_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    LT_TRY(attention_rule(call, outputs, err));
    outputs[0].shape[2] = ((const lt_attention_attributes *)call->attributes)->keys;
    return check_keys(call, &outputs[0], err);
}

static double scores_work(const lt_call *call) {
    return product_work(call) + (double)lt_elements(&call->outputs[0]);
}

LT_SCHEMA(ATTENTION_SCORES, READER_POLICY, .shape_rule = scores_rule, .work = scores_work,
          .saves = LT_SAVES_INPUTS);

lt_tensor lt_attention_scores(lt_context *ctx, const lt_attending *at, lt_tensor queries,
                              int64_t keys) {
    lt_attention_attributes how = at->how;
    how.keys = keys;
    lt_call call = {LT_OP_ATTENTION_SCORES, {at->rows, at->cache, queries}, .attributes = &how};
    return lt_result(ctx, &call);
}

static lt_code mask_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    outputs[0] = lt_like(&call->outputs[0], LT_F32);
    return check_rows(call, &call->outputs[0], "a pattern", err);
}

LT_SCHEMA(ATTENTION_MASK, .required_inputs = 1, .has_attributes = true, .input_policy = {LT_TABLE},
          .output_policy = {LT_UPDATED}, .shape_rule = mask_rule, .saves = LT_SAVES_INPUTS);

void lt_attention_mask(lt_context *ctx, const lt_attending *at, lt_tensor pattern, float fill) {
    lt_attention_attributes how = at->how;
    how.fill = fill;
    lt_run(ctx, &(lt_call){LT_OP_ATTENTION_MASK, {at->rows}, {pattern}, &how});
}

static lt_code mix_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    LT_TRY(check_reader(call, "probabilities", err));
    outputs[0] = lt_like(&call->inputs[2], LT_F32);
    outputs[0].shape[2] = call->inputs[1].shape[4];
    return check_keys(call, &call->inputs[2], err);
}

LT_SCHEMA(ATTENTION_MIX, READER_POLICY, .shape_rule = mix_rule, .work = product_work,
          .saves = LT_SAVES_INPUTS);

lt_tensor lt_attention_mix(lt_context *ctx, const lt_attending *at, lt_tensor probabilities,
                           lt_tensor out) {
    lt_call call = {LT_OP_ATTENTION_MIX, {at->rows, at->cache, probabilities}, {out}, &at->how};
    return lt_result(ctx, &call);
}
