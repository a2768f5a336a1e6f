#include "model/forward/attention.h"

#include "model/forward/per_head.h"
#include "model/forward/sublayer.h"

// [rows, heads * width] as [rows, heads, width].
static lt_tensor by_head(lt_tensor flat, int width) {
    return lt_present(&flat) ? lt_split_axis(flat, 1, width) : flat;
}

static lt_attention_layer attention_layer(const lt_cursor *at) {
    return (lt_attention_layer){
        .block = at->block->index,
        .form = at->block->form,
        .terms = {.slopes = at->model->slopes, .sinks = parameters(at, LT_SINKS)->weight},
        .value_dim = at->block->value_dim};
}

static void clip(const lt_cursor *at, lt_tensor x) {
    if (at->a->qkv_clip != 0)
        lt_clip(at->ctx, x, (float)at->a->qkv_clip);
}

static lt_rotary_attributes rotary_form(const lt_block_spec *b) {
    return (lt_rotary_attributes){.scale = b->rope->scale != 0 ? (float)b->rope->scale : 1,
                                  .interleaved = b->rope->interleaved};
}

static void rotate_in_place(const lt_cursor *at, lt_tensor flat) {
    const lt_tensor x = by_head(flat, at->block->key_dim);
    if (at->block->rope)
        lt_rotary(at->ctx, x, at->hooks->positions, block_weights(at)->frequencies,
                  rotary_form(at->block), x);
}

// Leaves the rotation to the attention layer, unless its result is tapped.
static void rotate(const lt_cursor *at, lt_tensor queries, lt_tensor keys,
                   lt_attention_layer *layer) {
    if (!at->block->rope)
        return;
    tap(at, LT_AT_QUERIES_PREROPE, queries);
    if (!lt_present(&keys)) {
        rotate_in_place(at, queries);
        return;
    }
    tap(at, LT_AT_KEYS_PREROPE, keys);
    if (tapped(at, LT_AT_QUERIES) || tapped(at, LT_AT_KEYS)) {
        rotate_in_place(at, queries);
        rotate_in_place(at, keys);
    } else {
        layer->frequencies = block_weights(at)->frequencies;
        layer->rotary = rotary_form(at->block);
    }
}

static void store(const lt_cursor *at, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values) {
    const lt_block_spec *b = at->block;
    if (!lt_failed(at->ctx))
        at->hooks->store(at->hooks, layer, by_head(queries, b->key_dim), by_head(keys, b->key_dim),
                         by_head(values, b->value_dim));
}

// Whether the queries wait for LT_STAGE_ATTEND, which spares the rows that only lend their keys.
static bool defers_queries(const lt_cursor *at) {
    return at->hooks->has_lenders && at->hooks->has_lenders(at->hooks, at->block->index) &&
           !tapped_between(at, LT_AT_QUERY_INPUTS, LT_AT_VALUE_INPUTS) &&
           !tapped_between(at, LT_AT_QKV_INPUT, LT_AT_VALUES);
}

static lt_tensor project(const lt_cursor *at, lt_module part, lt_tensor x) {
    return lt_project(at->ctx, parameters(at, part), x, &(lt_finish){0});
}

// Makes an untapped projection the queries, keys or values that the attention layer takes.
static lt_tensor prepare(const lt_cursor *at, lt_module norm, lt_tensor y) {
    lt_norm_in_place(at, norm, y);
    clip(at, y);
    if (norm != LT_V_NORM)
        rotate_in_place(at, y);
    return y;
}

static void store_without_queries(const lt_cursor *at, lt_tensor x) {
    lt_tensor keys = LT_NO_TENSOR, values = LT_NO_TENSOR;
    if (has(at, LT_K_PROJ)) {
        keys = project(at, LT_K_PROJ, x);
        values = has(at, LT_V_PROJ) ? project(at, LT_V_PROJ, x) : lt_clone(at->ctx, keys, LT_F32);
        prepare(at, LT_K_NORM, keys);
        prepare(at, LT_V_NORM, values);
    }
    const lt_attention_layer layer = attention_layer(at);
    store(at, &layer, LT_NO_TENSOR, keys, values);
}

lt_carried lt_store_keys(const lt_cursor *at) {
    const lt_tensor raw = lt_norm_input(at, LT_ATTENTION_NORM);
    const lt_tensor normed =
        lt_normed(at, LT_ATTENTION_NORM, raw,
                  lt_narrow_input(at, LT_QKV_PROJ, LT_AT_QUERY_INPUTS, LT_AT_V_INPUT));
    const lt_tensor shift = lt_tap_head_inputs(at, raw, normed);
    const lt_tensor x = lt_sublayer_input(at, LT_ATTENTION_NORM, LT_ATTENTION, normed);
    if (defers_queries(at)) {
        store_without_queries(at, x);
        return (lt_carried){.rows = x, .deferred = true};
    }

    lt_tensor parts[LT_MOST_PARTS] = {0};
    const lt_tensor qkv = lt_project_fused(at, LT_QKV_PROJ, x, shift, parts);
    const lt_tensor queries = parts[0], keys = parts[1]; // A block that borrows its keys has none.
    const lt_tensor values = at->block->values_from_keys && lt_present(&keys)
                                 ? lt_clone(at->ctx, keys, LT_F32)
                                 : parts[2];
    lt_norm_in_place(at, LT_Q_NORM, queries);
    lt_norm_in_place(at, LT_K_NORM, keys);
    lt_norm_in_place(at, LT_V_NORM, values);
    clip(at, qkv);
    lt_attention_layer layer = attention_layer(at);
    rotate(at, queries, keys, &layer);

    tap(at, LT_AT_QUERIES, queries);
    if (lt_present(&keys)) {
        tap(at, LT_AT_KEYS, keys);
        tap(at, LT_AT_VALUES, values);
    }
    store(at, &layer, queries, keys, values);
    return (lt_carried){.rows = queries};
}

lt_tensor lt_attend(const lt_cursor *at, lt_carried carried, const lt_finish *sum) {
    const lt_block_spec *b = at->block;
    const lt_tensor queries = carried.deferred
                                  ? prepare(at, LT_Q_NORM, project(at, LT_Q_PROJ, carried.rows))
                                  : carried.rows;
    lt_attention_layer layer = attention_layer(at);
    layer.out = by_head(lt_narrow_input(at, LT_O_PROJ, LT_AT_SCORES, LT_AT_HEAD_CONTRIBUTIONS),
                        b->value_dim);
    if (lt_failed(at->ctx))
        return LT_NO_TENSOR;
    lt_tensor heads = at->hooks->attend(at->hooks, &layer, by_head(queries, b->key_dim));
    heads =
        lt_reshape(at->ctx, heads, LT_SHAPE(queries.shape[0], (int64_t)b->heads * b->value_dim));
    tap(at, LT_AT_HEAD_OUTPUTS, heads);
    tap(at, LT_AT_O_INPUT, heads);
    lt_tap_head_contributions(at, heads);
    return lt_project_and_end(at, (lt_ending){LT_O_PROJ, LT_ATTENTION, LT_ATTENTION_POST_NORM},
                              heads, sum);
}
