// The one block, and the pass through it. Where nothing is tapped, a step is fused with its
// neighbour; where something is, the same steps run apart, with the same bits.
#include "model/forward/forward.h"

#include "base/util.h"
#include "model/forward/cursor.h"

#include <math.h>

static bool enter(const lt_cursor *at, lt_stage_kind kind, lt_tensor *beside) {
    return at->hooks->enter(at->hooks, lt_stage(at->block, kind), beside) && !lt_failed(at->ctx);
}

// Modules

// [rows, heads * head_dim] as [rows, heads, head_dim].
static lt_tensor by_head(const lt_cursor *at, lt_tensor flat) {
    return lt_split_axis(flat, 1, at->a->head_dim);
}

// Where to write the input of `projection`, which has the taps from `first` to `last` on its way
// there: a 16-bit tensor if it can be one, and otherwise LT_NO_TENSOR.
static lt_tensor narrow_input(const lt_cursor *at, lt_module projection, lt_point first,
                              lt_point last) {
    const lt_tensor *weight = &parameters(at, projection)->weight;
    bool narrows = at->hooks->narrow != LT_NO_DTYPE &&
                   (weight->dtype == at->hooks->narrow || lt_format_of(weight) != LT_UNSCALED);
    for (lt_point point = first; narrows && point <= last; point++)
        narrows = !tapped(at, point);
    return narrows ? lt_empty(at->ctx, at->hooks->narrow,
                              LT_SHAPE(at->hooks->stream.shape[0], weight->shape[1]))
                   : LT_NO_TENSOR;
}

// These three pass over a norm that the family lacks.
static lt_tensor norm_input(const lt_cursor *at, lt_module norm) {
    const lt_tensor stream = at->hooks->stream;
    return lt_has_module(at->a, norm) ? tap_branch(at, facts(at, norm).input, stream) : stream;
}

static lt_tensor normed(const lt_cursor *at, lt_module norm, lt_tensor x, lt_tensor out) {
    lt_norm_arguments arguments = {.x = x, .out = out};
    return lt_has_module(at->a, norm)
               ? lt_normalise(at->ctx, at->a, parameters(at, norm), &arguments)
               : x;
}

static lt_tensor sublayer_input(const lt_cursor *at, lt_module norm, lt_module sublayer,
                                lt_tensor x) {
    if (lt_has_module(at->a, norm))
        tap(at, facts(at, norm).output, x);
    return tap_branch(at, facts(at, sublayer).input, x);
}

// A fused projection: gives its output, and in `outputs` the view of each part's. It is one product
// unless some part's input is edited. `shift`, if present, is added to it.
static lt_tensor project_fused(const lt_cursor *at, lt_module fused, lt_tensor x, lt_tensor shift,
                               lt_tensor *outputs) {
    const lt_module_facts whole = facts(at, fused);
    const int64_t width = lt_axis_size(at->a, whole.out);
    const lt_tensor all = lt_empty(at->ctx, LT_F32, LT_SHAPE(x.shape[0], width));
    if (lt_failed(at->ctx))
        return LT_NO_TENSOR;
    x = tap_branch(at, whole.input, x);

    bool apart = false;
    for (int i = 0; i < whole.parts; i++)
        apart |= tapped(at, facts(at, fused + 1 + i).input) & LT_TAP_EDITS;
    int64_t first = 0;
    for (int i = 0; i < whole.parts; i++) {
        const lt_parameters *part = parameters(at, fused + 1 + i);
        const lt_tensor input = tap_branch(at, facts(at, fused + 1 + i).input, x);
        outputs[i] = lt_slice(all, 1, first, part->weight.shape[0], 1);
        first += part->weight.shape[0];
        if (apart)
            lt_project(at->ctx, part, input, &(lt_finish){.out = outputs[i]});
    }
    if (!apart && !lt_present(&shift))
        foresee(at, whole.output);
    if (!apart)
        lt_project(at->ctx, parameters(at, fused), x, &(lt_finish){.out = all});
    if (lt_present(&shift))
        lt_apply(at->ctx, LT_FN_ADD, (lt_tensor[]){all, shift}, all);

    tap(at, whole.output, all);
    for (int i = 0; i < whole.parts; i++)
        tap(at, facts(at, fused + 1 + i).output, outputs[i]);
    tap(at, lt_point_joined(whole.output), all);
    return all;
}

// The modules that end a sublayer.
typedef struct {
    lt_module projection, sublayer, post_norm;
} ending;

// Whether the sublayer's output goes straight into the sum, so that its last op can add it.
static bool ends_plainly(const lt_cursor *at, ending end) {
    return !lt_has_module(at->a, end.post_norm) && !tapped(at, facts(at, end.sublayer).output);
}

// Takes a sublayer's output, y. Gives what it adds to the stream, or the sum if `sum` says what to
// add.
static lt_tensor end_sublayer(const lt_cursor *at, ending end, lt_tensor y, const lt_finish *sum) {
    tap(at, facts(at, end.sublayer).output, y);
    if (lt_has_module(at->a, end.post_norm)) {
        const lt_module_facts norm = facts(at, end.post_norm);
        tap(at, norm.input, y);
        lt_norm_arguments arguments = {.x = y, .out = y};
        const bool fused = !tapped(at, norm.output) && !at->a->parallel;
        if (fused)
            arguments = (lt_norm_arguments){.how = {.placement = LT_NORM_THEN_ADD},
                                            .x = y,
                                            .residual = at->hooks->stream,
                                            .out = sum->out};
        y = lt_normalise(at->ctx, at->a, parameters(at, end.post_norm), &arguments);
        if (fused)
            return y;
        tap(at, norm.output, y);
    }
    return lt_finish_apart(at->ctx, y, sum);
}

// The same, from the input of the sublayer's last projection.
static lt_tensor project_and_end(const lt_cursor *at, ending end, lt_tensor x,
                                 const lt_finish *sum) {
    const lt_point projected = facts(at, end.projection).output;
    if (ends_plainly(at, end))
        return project_then(at, end.projection, projected, x, sum);
    return end_sublayer(at, end, project_then(at, end.projection, projected, x, &(lt_finish){0}),
                        sum);
}

// Attention

static lt_attention_layer attention_layer(const lt_cursor *at) {
    const lt_architecture *a = at->a;
    double scale = a->score_scale != 0 ? a->score_scale : 1 / sqrt(a->head_dim);
    if (a->scale_by_depth)
        scale /= at->block + 1;
    return (lt_attention_layer){.block = at->block,
                                .form = {.scale = (float)scale,
                                         .soft_cap = (float)a->score_cap,
                                         .window = a->sliding[at->block] ? a->window : 0}};
}

static void norm_in_place(const lt_cursor *at, lt_module norm, lt_tensor flat) {
    const lt_tensor x = at->a->qk_norm == LT_QK_EACH_HEAD ? by_head(at, flat) : flat;
    tap(at, facts(at, norm).input, flat);
    lt_normalise(at->ctx, at->a, parameters(at, norm), &(lt_norm_arguments){.x = x, .out = x});
    tap(at, facts(at, norm).output, flat);
}

static float rotary_scale(const lt_rope *rope) {
    return rope->scale != 0 ? (float)rope->scale : 1;
}

static void rotate_in_place(const lt_cursor *at, const lt_rope *rope, lt_tensor flat) {
    lt_rotary(at->ctx, by_head(at, flat), at->hooks->positions,
              at->model->blocks[at->block].frequencies, rotary_scale(rope), by_head(at, flat));
}

// Leaves the rotation to the attention layer, unless its result is tapped.
static void rotate(const lt_cursor *at, lt_tensor queries, lt_tensor keys,
                   lt_attention_layer *layer) {
    const lt_rope *rope = lt_block_rope(at->a, at->block);
    if (!rope)
        return;
    tap(at, LT_AT_QUERIES_PREROPE, queries);
    tap(at, LT_AT_KEYS_PREROPE, keys);
    if (!tapped(at, LT_AT_QUERIES) && !tapped(at, LT_AT_KEYS)) {
        layer->frequencies = at->model->blocks[at->block].frequencies;
        layer->rotary_scale = rotary_scale(rope);
        return;
    }
    rotate_in_place(at, rope, queries);
    rotate_in_place(at, rope, keys);
}

// Taps each head's own copy of the norm's input `x`, for the queries, the keys or the values. If it
// is edited, `shift` gets what that changes in the projection: exactly 0 for an unedited head.
static void tap_head_inputs(const lt_cursor *at, int part, lt_tensor x, lt_tensor common,
                            lt_tensor shift) {
    lt_context *ctx = at->ctx;
    const int64_t rows = x.shape[0], hidden = at->a->hidden;
    const int64_t heads = part == 0 ? at->a->heads : at->a->kv_heads;
    const lt_scope scope = lt_scope_open(ctx);
    const lt_tensor flat = lt_empty(ctx, LT_F32, LT_SHAPE(rows, heads * hidden));
    if (!lt_failed(ctx)) {
        lt_copy(ctx, lt_split_axis(flat, 1, hidden), lt_split_axis(x, 1, hidden));
        tap(at, LT_AT_QUERY_INPUTS + part, flat);
    }
    if (!lt_failed(ctx) && tapped(at, LT_AT_QUERY_INPUTS + part) & LT_TAP_EDITS) {
        const lt_tensor own = lt_split_axis(flat, 1, hidden);
        normed(at, LT_ATTENTION_NORM, own, own);
        lt_apply(ctx, LT_FN_SUBTRACT, (lt_tensor[]){own, lt_split_axis(common, 1, hidden)}, own);
        if (!lt_failed(ctx))
            lt_gemm(ctx, &(lt_gemm_arguments){
                             .a = lt_transpose(own, 0, 1),
                             .b = lt_transpose(parameters(at, LT_Q_PROJ + part)->weight, 0, 1),
                             .along = LT_ALONG_N,
                             .offsets = lt_slice(at->model->head_ends, 0, 0, heads, 1),
                             .outputs = {shift},
                         });
    }
    lt_scope_close(ctx, scope);
}

// Gives what edits of the heads' inputs add to the fused projection, if there are any.
static lt_tensor split_by_head(const lt_cursor *at, lt_tensor x, lt_tensor common) {
    unsigned flags = 0;
    for (int part = 0; part < 3; part++)
        flags |= tapped(at, LT_AT_QUERY_INPUTS + part);
    const lt_tensor shift =
        flags & LT_TAP_EDITS
            ? lt_full(at->ctx, 0, LT_SHAPE(x.shape[0], lt_axis_size(at->a, LT_AXIS_QKV)))
            : LT_NO_TENSOR;
    int64_t first = 0;
    for (int part = 0; part < 3 && flags && !lt_failed(at->ctx); part++) {
        const int64_t width = parameters(at, LT_Q_PROJ + part)->weight.shape[0];
        if (tapped(at, LT_AT_QUERY_INPUTS + part))
            tap_head_inputs(at, part, x, common,
                            lt_present(&shift) ? lt_slice(shift, 1, first, width, 1) : shift);
        first += width;
    }
    return shift;
}

// Whether the queries wait for LT_STAGE_ATTEND, which spares the rows that only lend their keys.
static bool defers_queries(const lt_cursor *at) {
    bool defers = at->hooks->has_lenders && at->hooks->has_lenders(at->hooks, at->block);
    for (lt_point point = LT_AT_QUERY_INPUTS; defers && point <= LT_AT_VALUES; point++)
        defers = !tapped(at, point) || point == LT_AT_ATTENTION_NORM_OUTPUT ||
                 point == LT_AT_ATTENTION_INPUT;
    return defers;
}

// The queries, the keys or the values alone, as the attention layer takes them.
static lt_tensor project_apart(const lt_cursor *at, lt_module part, lt_tensor x) {
    const lt_tensor y = lt_project(at->ctx, parameters(at, part), x, &(lt_finish){0});
    const lt_rope *rope = lt_block_rope(at->a, at->block);
    if (lt_failed(at->ctx))
        return LT_NO_TENSOR;
    if (part != LT_V_PROJ && at->a->qk_norm != LT_QK_UNNORMED)
        norm_in_place(at, part == LT_Q_PROJ ? LT_Q_NORM : LT_K_NORM, y);
    if (at->a->qkv_clip != 0)
        lt_clip(at->ctx, y, (float)at->a->qkv_clip);
    if (part != LT_V_PROJ && rope)
        rotate_in_place(at, rope, y);
    return y;
}

// LT_STAGE_KEYS. Gives the queries, [rows, heads * head_dim], or if they wait, their input.
static lt_tensor store_keys(const lt_cursor *at, bool deferring) {
    tap(at, LT_AT_LAYER_INPUT, at->hooks->stream);
    const lt_tensor raw = norm_input(at, LT_ATTENTION_NORM);
    const lt_tensor common =
        normed(at, LT_ATTENTION_NORM, raw,
               narrow_input(at, LT_QKV_PROJ, LT_AT_QUERY_INPUTS, LT_AT_V_INPUT));
    const lt_tensor shift = split_by_head(at, raw, common);
    const lt_tensor x = sublayer_input(at, LT_ATTENTION_NORM, LT_ATTENTION, common);
    lt_attention_layer layer = attention_layer(at);
    if (deferring) {
        const lt_tensor keys = project_apart(at, LT_K_PROJ, x),
                        values = project_apart(at, LT_V_PROJ, x);
        if (!lt_failed(at->ctx))
            at->hooks->store(at->hooks, &layer, LT_NO_TENSOR, by_head(at, keys),
                             by_head(at, values));
        return x;
    }
    lt_tensor parts[3] = {0};
    const lt_tensor qkv = project_fused(at, LT_QKV_PROJ, x, shift, parts);
    if (lt_failed(at->ctx))
        return LT_NO_TENSOR;
    const lt_tensor queries = parts[0], keys = parts[1], values = parts[2];

    if (at->a->qk_norm != LT_QK_UNNORMED) {
        norm_in_place(at, LT_Q_NORM, queries);
        norm_in_place(at, LT_K_NORM, keys);
    }
    if (at->a->qkv_clip != 0)
        lt_clip(at->ctx, qkv, (float)at->a->qkv_clip);
    rotate(at, queries, keys, &layer);

    tap(at, LT_AT_QUERIES, queries);
    tap(at, LT_AT_KEYS, keys);
    tap(at, LT_AT_VALUES, values);
    if (!lt_failed(at->ctx))
        at->hooks->store(at->hooks, &layer, by_head(at, queries), by_head(at, keys),
                         by_head(at, values));
    return queries;
}

// Each head through its own columns of the output projection: a product grouped along k.
static void tap_head_contributions(const lt_cursor *at, lt_tensor heads) {
    const int64_t rows = heads.shape[0], hidden = at->a->hidden;
    const lt_scope scope = lt_scope_open(at->ctx);
    const lt_tensor flat = lt_empty(at->ctx, LT_F32, LT_SHAPE(rows, at->a->heads * hidden));
    if (!lt_failed(at->ctx))
        lt_gemm(at->ctx, &(lt_gemm_arguments){
                             .a = heads,
                             .b = lt_transpose(parameters(at, LT_O_PROJ)->weight, 0, 1),
                             .along = LT_ALONG_K,
                             .offsets = at->model->head_ends,
                             .outputs = {lt_transpose(lt_split_axis(flat, 1, hidden), 0, 1)},
                             .offset_multiple = at->a->head_dim,
                         });
    tap(at, LT_AT_HEAD_CONTRIBUTIONS, flat);
    lt_scope_close(at->ctx, scope);
}

// LT_STAGE_ATTEND. Adds to the stream; a parallel block instead gives what it is to add.
static lt_tensor attend(const lt_cursor *at, lt_tensor carried, bool deferring) {
    const lt_tensor queries = deferring ? project_apart(at, LT_Q_PROJ, carried) : carried;
    if (lt_failed(at->ctx))
        return LT_NO_TENSOR;
    lt_attention_layer layer = attention_layer(at);
    const lt_tensor narrow = narrow_input(at, LT_O_PROJ, LT_AT_SCORES, LT_AT_HEAD_CONTRIBUTIONS);
    layer.out = lt_present(&narrow) ? by_head(at, narrow) : LT_NO_TENSOR;
    lt_tensor heads = at->hooks->attend(at->hooks, &layer, by_head(at, queries));
    heads = lt_reshape(at->ctx, heads, 2, queries.shape);
    tap(at, LT_AT_HEAD_OUTPUTS, heads);
    tap(at, LT_AT_O_INPUT, heads);
    if (tapped(at, LT_AT_HEAD_CONTRIBUTIONS))
        tap_head_contributions(at, heads);

    const lt_tensor stream = at->a->parallel ? LT_NO_TENSOR : at->hooks->stream;
    return project_and_end(at, (ending){LT_O_PROJ, LT_ATTENTION, LT_ATTENTION_POST_NORM}, heads,
                           &(lt_finish){.addends = {stream}, .out = stream});
}

// The MLP

static lt_tensor neurons(const lt_cursor *at, lt_tensor x) {
    const lt_tensor narrow = narrow_input(at, LT_DOWN_PROJ, LT_AT_UP_OUTPUT, LT_AT_NEURONS);
    if (at->a->ungated)
        return project_then(at, LT_UP_PROJ, LT_AT_UP_OUTPUT, tap_branch(at, LT_AT_UP_INPUT, x),
                            &(lt_finish){.activation = at->a->activation, .out = narrow});
    lt_tensor gate_and_up[2] = {0};
    project_fused(at, LT_GATE_UP_PROJ, x, LT_NO_TENSOR, gate_and_up);
    return lt_gate(at->ctx, at->a->activation, gate_and_up[0], gate_and_up[1],
                   lt_present(&narrow) ? narrow : gate_and_up[0]);
}

// LT_STAGE_MLP. `attention` is a parallel block's, which has yet to be added.
static void feed_forward(const lt_cursor *at, lt_tensor attention) {
    const lt_scope scope = lt_scope_open(at->ctx);
    const lt_tensor stream = at->hooks->stream;
    if (!at->a->parallel)
        tap(at, LT_AT_LAYER_MID, stream);
    const bool mixture = lt_is_mixture(at->a, at->block);
    const lt_tensor narrow = mixture
                                 ? LT_NO_TENSOR
                                 : narrow_input(at, at->a->ungated ? LT_UP_PROJ : LT_GATE_UP_PROJ,
                                                LT_AT_MLP_NORM_OUTPUT, LT_AT_UP_INPUT);
    lt_tensor x = normed(at, LT_MLP_NORM, norm_input(at, LT_MLP_NORM), narrow);
    x = sublayer_input(at, LT_MLP_NORM, LT_MLP, x);
    const ending end = {LT_DOWN_PROJ, LT_MLP, LT_MLP_POST_NORM};
    const lt_finish sum = {.addends = {attention, stream}, .out = stream};
    if (!mixture) {
        const lt_tensor active = neurons(at, x);
        tap(at, LT_AT_NEURONS, active);
        project_and_end(at, end, active, &sum);
    } else if (ends_plainly(at, end) && !lt_present(&attention)) {
        lt_mix_experts(at, x, stream);
    } else {
        end_sublayer(at, end, lt_mix_experts(at, x, LT_NO_TENSOR), &sum);
    }
    lt_scope_close(at->ctx, scope);
}

// The pass

static void run_block(const lt_cursor *at) {
    const bool any_keys = enter(at, LT_STAGE_KEYS, NULL);
    const lt_scope scope = lt_scope_open(at->ctx);
    const bool deferring = any_keys && defers_queries(at);
    lt_tensor carried = any_keys ? store_keys(at, deferring) : LT_NO_TENSOR;
    lt_tensor attention =
        enter(at, LT_STAGE_ATTEND, &carried) ? attend(at, carried, deferring) : LT_NO_TENSOR;
    if (at->a->parallel && enter(at, LT_STAGE_MLP, &attention))
        feed_forward(at, attention);
    lt_scope_close(at->ctx, scope);

    if (!at->a->parallel && enter(at, LT_STAGE_MLP, NULL))
        feed_forward(at, LT_NO_TENSOR);
    if (enter(at, LT_STAGE_EXIT, NULL))
        tap(at, LT_AT_LAYER_OUTPUT, at->hooks->stream);
}

static void embed(const lt_cursor *at) {
    lt_context *ctx = at->ctx;
    const lt_scope scope = lt_scope_open(ctx);
    const lt_tensor stream = at->hooks->stream;
    const lt_tensor tokens =
        lt_index_select(ctx, parameters(at, LT_EMBED_TOKENS)->weight, 0, at->hooks->tokens);
    if (at->a->scaled_embeddings)
        lt_with_number(ctx, LT_FN_MULTIPLY, tokens, (float)sqrt(at->a->hidden), tokens);
    tap(at, LT_AT_TOKEN_EMBEDDINGS, tokens);
    if (at->a->learned_positions) {
        const lt_tensor positions = lt_index_select(ctx, parameters(at, LT_EMBED_POSITIONS)->weight,
                                                    0, at->hooks->positions);
        tap(at, LT_AT_POSITION_EMBEDDINGS, positions);
        lt_apply(ctx, LT_FN_ADD, (lt_tensor[]){tokens, positions}, stream);
    } else {
        lt_copy(ctx, stream, tokens);
    }
    lt_scope_close(ctx, scope);
}

static void final_norm(const lt_cursor *at) {
    const lt_tensor stream = at->hooks->stream;
    tap(at, LT_AT_FINAL_NORM_INPUT, stream);
    lt_normalise(at->ctx, at->a, parameters(at, LT_FINAL_NORM),
                 &(lt_norm_arguments){.x = stream, .out = stream});
    tap(at, LT_AT_FINAL_NORM_OUTPUT, stream);
    tap(at, LT_AT_HEAD_INPUT, stream);
}

static lt_tensor head(const lt_cursor *at) {
    const bool apart = at->a->logit_cap != 0 && tapped(at, LT_AT_HEAD_OUTPUT);
    const float cap = (float)at->a->logit_cap;
    const lt_tensor logits = lt_project(at->ctx, parameters(at, LT_LM_HEAD), at->hooks->stream,
                                        &(lt_finish){.soft_cap = apart ? 0 : cap});
    if (apart) {
        tap(at, LT_AT_HEAD_OUTPUT, logits);
        lt_finish_apart(at->ctx, logits, &(lt_finish){.soft_cap = cap, .out = logits});
    }
    tap(at, LT_AT_LOGITS, logits);
    return logits;
}

lt_tensor lt_forward_part(const lt_model *model, lt_forward_hooks *hooks, int part) {
    const lt_architecture *a = &model->description.architecture;
    const lt_cursor at = {model, a, hooks, hooks->ctx, (int)lt_min(part, a->blocks - 1)};
    if (part == 0 && enter(&at, LT_STAGE_EMBED, NULL))
        embed(&at);
    if (part < a->blocks) {
        run_block(&at);
        return LT_NO_TENSOR;
    }
    if (enter(&at, LT_STAGE_FINAL_NORM, NULL))
        final_norm(&at);
    return enter(&at, LT_STAGE_HEAD, NULL) ? head(&at) : LT_NO_TENSOR;
}

lt_tensor lt_forward(const lt_model *model, lt_forward_hooks *hooks) {
    const int blocks = model->description.architecture.blocks;
    for (int block = 0; block < blocks; block++)
        lt_forward_part(model, hooks, block);
    return lt_forward_part(model, hooks, blocks);
}

int lt_block_projections(const lt_model *model, int block,
                         lt_projection found[LT_BLOCK_PROJECTIONS]) {
    const lt_architecture *a = &model->description.architecture;
    const lt_module modules[LT_BLOCK_PROJECTIONS] = {
        LT_QKV_PROJ, LT_O_PROJ, a->ungated ? LT_UP_PROJ : LT_GATE_UP_PROJ, LT_DOWN_PROJ};
    int count = 0;
    for (int i = 0; i < LT_BLOCK_PROJECTIONS; i++) {
        const lt_module_facts its = lt_module_facts_of(a, modules[i]);
        if (lt_block_has_module(a, block, modules[i]))
            found[count++] = (lt_projection){its.output, (int32_t)lt_axis_size(a, its.out)};
    }
    return count;
}

int64_t lt_forward_row_bytes(const lt_model *model) {
    const lt_architecture *a = &model->description.architecture;
    enum { LINE = 16 }; // floats; a tensor starts on a cache line
    const int64_t hidden = lt_round_up(a->hidden, LINE);
    const int64_t intermediate = lt_round_up(a->intermediate, LINE);
    const int64_t heads = lt_round_up(lt_axis_size(a, LT_AXIS_FLAT_HEADS), LINE);
    const int64_t qkv = lt_round_up(lt_axis_size(a, LT_AXIS_QKV), LINE);
    // A sublayer has its norm's output and its own, and a copy for each input that is edited.
    // Attention also has the heads' outputs, and whatever `enter` puts in place of `beside`.
    const int64_t attention = (2 + 6 + 1) * hidden + qkv + 2 * heads;
    const int64_t dense = (2 + 5) * hidden + 2 * intermediate + intermediate / 2; // in 16 bits too
    // A mixture has three vectors by expert and seven by choice, and each choice has its row.
    const int64_t mixture = (2 + 4) * hidden + 3 * lt_round_up(a->experts, LINE) +
                            7 * lt_round_up(a->top_k, LINE) +
                            a->top_k * (hidden + 2 * lt_round_up(a->expert_intermediate, LINE));
    int64_t mlp = 0;
    for (int block = 0; block < a->blocks; block++)
        mlp = lt_max(mlp, lt_is_mixture(a, block) ? mixture : dense);
    return (int64_t)sizeof(float) * (a->parallel ? attention + mlp : lt_max(attention, mlp));
}
