#include "model/values.h"

#include "base/util.h"

#include <stddef.h>

// What a value needs of its block.
typedef enum { ALWAYS, PRE_NORM, ROTARY, SEQUENTIAL, GATE, DENSE, EXPERTS } need;

#define VALUE(name, point, ...) \
    { name, LT_AT_##point, __VA_ARGS__ }
#define STREAM(name, point) VALUE(name, point, {LT_AXIS_HIDDEN})
#define HEADS(name, point, heads, inner) \
    VALUE("self_attn.attention_" name, point, {LT_AXIS_##heads, LT_AXIS_##inner})
#define MOUNTED(name, point, axis) \
    VALUE("self_attn.attn." name, point, {LT_AXIS_##axis}, .mounted = true)

static const struct {
    lt_standard_value value;
    need needs;
} values[] = {
    {VALUE("input_ids", INPUT_IDS, .integer = true, .read_only = true)},
    {STREAM("token_embeddings", TOKEN_EMBEDDINGS)},
    {STREAM("layer_input", LAYER_INPUT)},
    {HEADS("query_inputs", QUERY_INPUTS, HEADS, HIDDEN)},
    {HEADS("key_inputs", KEY_INPUTS, KV_HEADS, HIDDEN)},
    {HEADS("value_inputs", VALUE_INPUTS, KV_HEADS, HIDDEN)},
    {STREAM("attention_norm_output", ATTENTION_NORM_OUTPUT), PRE_NORM},
    {HEADS("queries_prerope", QUERIES_PREROPE, HEADS, HEAD_DIM), ROTARY},
    {HEADS("keys_prerope", KEYS_PREROPE, KV_HEADS, HEAD_DIM), ROTARY},
    {HEADS("queries", QUERIES, HEADS, HEAD_DIM)},
    {MOUNTED("query", QUERIES, FLAT_HEADS)},
    {HEADS("keys", KEYS, KV_HEADS, HEAD_DIM)},
    {MOUNTED("key", KEYS, FLAT_KV_HEADS)},
    {HEADS("values", VALUES, KV_HEADS, HEAD_DIM)},
    {MOUNTED("value", VALUES, FLAT_KV_HEADS)},
    {HEADS("scores", SCORES, HEADS, KEYS)},
    {HEADS("probabilities", PROBABILITIES, HEADS, KEYS)},
    {HEADS("head_outputs", HEAD_OUTPUTS, HEADS, HEAD_DIM)},
    {MOUNTED("output", HEAD_OUTPUTS, FLAT_HEADS)},
    {VALUE("self_attn.attention_head_contributions", HEAD_CONTRIBUTIONS,
           {LT_AXIS_HEADS, LT_AXIS_HIDDEN}, .read_only = true)},
    {STREAM("self_attn.attention_output", ATTENTION_OUTPUT)},
    {STREAM("layer_mid", LAYER_MID), SEQUENTIAL},
    {STREAM("mlp_norm_output", MLP_NORM_OUTPUT), PRE_NORM},
    {STREAM("mlp_input", MLP_INPUT)},
    {VALUE("mlp.router_logits", ROUTER_LOGITS, {LT_AXIS_EXPERTS}), EXPERTS},
    {VALUE("mlp.expert_indices", EXPERT_INDICES, {LT_AXIS_TOP_K}, .integer = true), EXPERTS},
    {VALUE("mlp.expert_weights", EXPERT_WEIGHTS, {LT_AXIS_TOP_K}), EXPERTS},
    {VALUE("mlp.gate_up_proj.output", GATE_UP_OUTPUT, {LT_AXIS_GATE_UP}), GATE},
    {VALUE("mlp.gate_proj.output", GATE_OUTPUT, {LT_AXIS_INTERMEDIATE}), GATE},
    {VALUE("mlp.up_proj.output", UP_OUTPUT, {LT_AXIS_INTERMEDIATE}), DENSE},
    {VALUE("mlp.mlp_neurons", NEURONS, {LT_AXIS_INTERMEDIATE}), DENSE},
    {STREAM("mlp.down_proj.output", DOWN_OUTPUT), DENSE},
    {STREAM("mlp.mlp_output", MLP_OUTPUT)},
    {STREAM("layer_output", LAYER_OUTPUT)},
    {STREAM("final_norm_output", FINAL_NORM_OUTPUT)},
    {VALUE("logits", LOGITS, {LT_AXIS_VOCAB})},
};

static const char *why_not(const lt_architecture *model, int block, need needs) {
    if (needs == PRE_NORM && model->norms == LT_NORMS_AFTER)
        return "this family norms after each sublayer, not before it";
    if (needs == ROTARY && model->learned_positions)
        return "this family has learned positions and no rotary; use attention_queries and "
               "attention_keys";
    if (needs == ROTARY && !lt_block_rope(model, block))
        return "this block has no rotary; use attention_queries and attention_keys";
    if (needs == SEQUENTIAL && model->parallel)
        return "this model has parallel blocks, where attention and the MLP both read layer_input";
    if (needs == GATE && model->ungated)
        return "this family has no gate in its MLP; use up_proj";
    if ((needs == GATE || needs == DENSE) && lt_is_mixture(model, block))
        return "this block is a mixture of experts, each with projections and neurons of its own; "
               "use expert_indices, expert_weights and mlp_output";
    if (needs == EXPERTS && model->experts == 0)
        return "this model is dense, not a mixture of experts";
    if (needs == EXPERTS && model->dense[block])
        return "this block is dense, not a mixture of experts";
    return NULL;
}

bool lt_standard_value_at(const lt_architecture *model, int block, int index,
                          lt_standard_value *value) {
    if (index >= LT_COUNT(values))
        return false;
    *value = values[index].value;
    value->unavailable = why_not(model, block, values[index].needs);
    // A sublayer's output is what the block adds.
    if (value->point == LT_AT_ATTENTION_OUTPUT && lt_has_module(model, LT_ATTENTION_POST_NORM))
        value->point = LT_AT_ATTENTION_POST_NORM_OUTPUT;
    if (value->point == LT_AT_MLP_OUTPUT && lt_has_module(model, LT_MLP_POST_NORM))
        value->point = LT_AT_MLP_POST_NORM_OUTPUT;
    return true;
}

// TransformerLens's hook_q and hook_k come before any norm, clip or rotary.
static const char *as_projected(const lt_architecture *model, int block, const char *norm_input,
                                const char *prerope, const char *final) {
    if (model->qk_norm == LT_QK_EACH_HEAD)
        return norm_input;
    if (model->qk_norm == LT_QK_ALL_HEADS || model->qkv_clip != 0)
        return NULL;
    return lt_block_rope(model, block) ? prerope : final;
}

bool lt_hook_name_at(const lt_architecture *model, int block, int index, lt_hook_name *hook) {
    const char *queries = "self_attn.attention_queries", *keys = "self_attn.attention_keys";
    const bool rotary = lt_block_rope(model, block) != NULL;
    const lt_hook_name hooks[] = {
        {"hook_tokens", "input_ids"},
        {"hook_embed", "token_embeddings"},
        {"hook_pos_embed", "embed_positions.output"},
        {"hook_resid_pre", "layer_input"},
        {"hook_q_input", "self_attn.attention_query_inputs"},
        {"hook_k_input", "self_attn.attention_key_inputs"},
        {"hook_v_input", "self_attn.attention_value_inputs"},
        {"attn.hook_q", as_projected(model, block, "self_attn.q_norm.input",
                                     "self_attn.attention_queries_prerope", queries)},
        {"attn.hook_k", as_projected(model, block, "self_attn.k_norm.input",
                                     "self_attn.attention_keys_prerope", keys)},
        {"attn.hook_v", model->qkv_clip == 0 ? "self_attn.attention_values" : NULL},
        {"attn.hook_rot_q", rotary ? queries : NULL},
        {"attn.hook_rot_k", rotary ? keys : NULL},
        {"attn.hook_attn_scores", "self_attn.attention_scores"},
        {"attn.hook_pattern", "self_attn.attention_probabilities"},
        {"attn.hook_z", "self_attn.attention_head_outputs"},
        {"attn.hook_result", "self_attn.attention_head_contributions"},
        {"hook_attn_out", "self_attn.attention_output"},
        {"hook_resid_mid", "layer_mid"},
        {"hook_mlp_in", lt_has_module(model, LT_MLP_NORM) ? "mlp_norm.input" : "mlp_input"},
        {"mlp.hook_pre", model->ungated ? "mlp.up_proj.output" : "mlp.gate_proj.output"},
        {"mlp.hook_pre_linear", model->ungated ? NULL : "mlp.up_proj.output"},
        {"mlp.hook_post", "mlp.mlp_neurons"},
        {"hook_mlp_out", "mlp.mlp_output"},
        {"hook_resid_post", "layer_output"},
    };
    if (index < LT_COUNT(hooks))
        *hook = hooks[index];
    return index < LT_COUNT(hooks);
}
