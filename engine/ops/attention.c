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

static lt_code check_cache(const lt_tensor *cache, const lt_attention_attributes *how,
                           lt_error *err) {
    if (cache->rank == 4 && cache->shape[1] > 0 && cache->shape[2] == LT_PAGE_SLOTS &&
        lt_key_dim(cache, how) > 0 && lt_value_dim(cache, how) > 0)
        return LT_OK;
    return lt_refuse(err,
                     "a cache has the shape [pages, kv_heads, %d, key_dim + value_dim], not %s",
                     LT_PAGE_SLOTS, LT_TEXT(cache));
}

lt_code lt_check_head_terms(const lt_attention_form *form, const lt_tensor *terms, int64_t heads,
                            lt_error *err) {
    const lt_tensor *slopes = &terms[0], *sinks = &terms[1];
    if (lt_present(slopes) && form->soft_cap != 0)
        return lt_refuse(err, "attention takes ALiBi's slopes or a soft cap, not both");
    if (lt_present(slopes))
        LT_TRY(lt_check_shape(slopes, 1, &heads, "ALiBi's slopes", err));
    return lt_present(sinks) ? lt_check_shape(sinks, 1, &heads, "the sinks", err) : LT_OK;
}

// For the ops that take rows, the cache and a tensor by head.
static lt_code check_reader(const lt_call *call, const char *what, lt_error *err) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *cache = &call->inputs[1], *by_head = &call->inputs[2];
    LT_TRY(check_rows(call, by_head, what, err));
    LT_TRY(check_cache(cache, how, err));
    if (how->heads < 1 || how->heads % cache->shape[1] != 0)
        return lt_refuse(err, "%d heads cannot share %" PRId64 " key heads evenly", how->heads,
                         cache->shape[1]);
    if (how->first_head < 0 || how->first_head + by_head->shape[1] > how->heads)
        return lt_refuse(err, "%" PRId64 " heads from head %d on are not among the %d there are",
                         by_head->shape[1], how->first_head, how->heads);
    return lt_check_head_terms(&how->form, &call->inputs[LT_SLOPES_INPUT], how->heads, err);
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
    const lt_attention_attributes *how = call->attributes;
    LT_TRY(check_rows(call, keys, "keys", err));
    LT_TRY(check_cache(cache, how, err));
    const int64_t rows = keys->shape[0], kv_heads = cache->shape[1];
    const int64_t key_dim = lt_key_dim(cache, how), value_dim = lt_value_dim(cache, how);
    LT_TRY(lt_check_shape(keys, LT_SHAPE(rows, kv_heads, key_dim), "keys", err));
    LT_TRY(lt_check_shape(&call->inputs[2], LT_SHAPE(rows, kv_heads, value_dim), "values", err));
    outputs[0] = *cache;
    if (lt_present(frequencies) != lt_present(queries))
        return lt_refuse(err, "cache_write takes frequencies and queries together, or neither");
    if (!lt_present(queries))
        return LT_OK;
    outputs[1] = lt_like(queries, LT_F32);
    LT_TRY(lt_check_shape(queries, LT_SHAPE(rows, lt_max(queries->shape[1], 1), key_dim), "queries",
                          err));
    return check_rotary(&how->rotary, frequencies, key_dim, err);
}

static double cache_write_work(const lt_call *call) {
    const lt_tensor *queries = &call->outputs[1];
    return (double)lt_elements(&call->inputs[1]) + (double)lt_elements(&call->inputs[2]) +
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
static double product_work(const lt_call *call, int64_t width) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *by_head = &call->inputs[2];
    double seen = how->host_rows ? 0 : (double)by_head->shape[0];
    for (int64_t row = 0; how->host_rows && row < by_head->shape[0]; row++)
        seen += (double)lt_min((int64_t)how->host_rows[row].position + 1,
                               how->form.window ? how->form.window : INT32_MAX);
    return 2 * seen * (double)by_head->shape[1] * (double)width;
}

static double attention_work(const lt_call *call) {
    return product_work(call, call->inputs[1].shape[3]);
}

static lt_code attention_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *cache = &call->inputs[1], *queries = &call->inputs[2];
    LT_TRY(check_reader(call, "queries", err));
    outputs[0] = lt_like(queries, LT_F32);
    outputs[0].shape[2] = lt_value_dim(cache, call->attributes);
    return lt_check_shape(
        queries,
        LT_SHAPE(queries->shape[0], queries->shape[1], lt_key_dim(cache, call->attributes)),
        "queries", err);
}

#define READER_POLICY \
    .required_inputs = 3, .has_attributes = true, .input_policy = {LT_TABLE, CACHE}

LT_SCHEMA(ATTENTION, READER_POLICY, .output_policy = {LT_NARROW}, .shape_rule = attention_rule,
          .work = attention_work, .saves = LT_SAVES_INPUTS | LT_SAVES_OUTPUTS);

lt_tensor lt_attention(lt_context *ctx, const lt_attending *at, lt_tensor queries, lt_tensor out) {
    return lt_result(ctx,
                     &(lt_call){LT_OP_ATTENTION,
                                {at->rows, at->cache, queries, at->terms.slopes, at->terms.sinks},
                                {out},
                                &at->how});
}

static lt_code scores_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    LT_TRY(attention_rule(call, outputs, err));
    outputs[0].shape[2] = ((const lt_attention_attributes *)call->attributes)->keys;
    return check_keys(call, &outputs[0], err);
}

static double scores_work(const lt_call *call) {
    return product_work(call, call->inputs[2].shape[2]) + (double)lt_elements(&call->outputs[0]);
}

LT_SCHEMA(ATTENTION_SCORES, READER_POLICY, .shape_rule = scores_rule, .work = scores_work,
          .saves = LT_SAVES_INPUTS);

lt_tensor lt_attention_scores(lt_context *ctx, const lt_attending *at, lt_tensor queries,
                              int64_t keys) {
    lt_attention_attributes how = at->how;
    how.keys = keys;
    lt_call call = {LT_OP_ATTENTION_SCORES,
                    {at->rows, at->cache, queries, at->terms.slopes},
                    .attributes = &how};
    return lt_result(ctx, &call);
}

void lt_attention_normalise(lt_context *ctx, const lt_attending *at, lt_tensor scores) {
    const lt_softmax_attributes how = {.empty_is_zero = true};
    lt_tensor sinks = at->terms.sinks;
    if (lt_present(&sinks) && lt_has_axis(ctx, &scores, 2))
        sinks = lt_slice(sinks, 0, at->how.first_head, scores.shape[1], 1);
    lt_call call = {LT_OP_SOFTMAX, {lt_as_rows(ctx, scores), sinks}, .attributes = &how};
    lt_result_by_rows(ctx, &call, &scores, scores);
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
    outputs[0].shape[2] = lt_value_dim(&call->inputs[1], call->attributes);
    return check_keys(call, &call->inputs[2], err);
}

static double mix_work(const lt_call *call) {
    return product_work(call, call->outputs[0].shape[2]);
}

LT_SCHEMA(ATTENTION_MIX, READER_POLICY, .shape_rule = mix_rule, .work = mix_work,
          .saves = LT_SAVES_INPUTS);

lt_tensor lt_attention_mix(lt_context *ctx, const lt_attending *at, lt_tensor probabilities,
                           lt_tensor out) {
    lt_call call = {LT_OP_ATTENTION_MIX, {at->rows, at->cache, probabilities}, {out}, &at->how};
    return lt_result(ctx, &call);
}
