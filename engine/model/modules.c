#include "model/modules.h"

#include <stddef.h>

// Why a block may lack a module

static const char *never(const lt_block_spec *b) {
    (void)b;
    return "there is no such module";
}

static const char *no_learned_positions(const lt_block_spec *b) {
    return b->model->learned_positions ? NULL : "this family has no learned positions";
}

static const char *no_pre_norm(const lt_block_spec *b) {
    return b->model->norms == LT_NORMS_AFTER
               ? "this family norms after each sublayer, not before it"
               : NULL;
}

static const char *no_post_norm(const lt_block_spec *b) {
    return b->model->norms == LT_NORMS_BEFORE
               ? "this family norms before each sublayer, not after it"
               : NULL;
}

static const char *no_attention(const lt_block_spec *b) {
    return b->mixer == LT_MIXER_RECURRENT
               ? "this block is recurrent, with no attention; use linear_attn and its values"
               : NULL;
}

static const char *no_recurrence(const lt_block_spec *b) {
    if (b->mixer == LT_MIXER_RECURRENT)
        return NULL;
    return b->model->recurrent.heads > 0 ? "this block attends, and is not recurrent; use self_attn"
                                         : "this family has no recurrent blocks; use self_attn";
}

static const char *not_delta_net(const lt_block_spec *b) {
    return b->recurrent.delta_rule ? NULL : "this block is Mamba 2, not a gated delta net";
}

static const char *not_mamba(const lt_block_spec *b) {
    return b->recurrent.delta_rule ? "this block is a gated delta net, not Mamba 2" : NULL;
}

static const char *no_mlp(const lt_block_spec *b) {
    return b->mlp.width > 0 || b->mlp.experts > 0
               ? NULL
               : "this family's blocks have no MLP; use linear_attn's values and layer_output";
}

static const char *no_mlp_norm(const lt_block_spec *b) {
    if (b->model->one_norm)
        return "this model's attention and MLP read one norm; use attention_norm_output, or "
               "mlp_input for the MLP alone";
    return no_mlp(b) ? no_mlp(b) : no_pre_norm(b);
}

static const char *no_qk_norm(const lt_block_spec *b) {
    return b->model->qk_norm == LT_QK_UNNORMED ? "this family does not norm its queries and keys"
                                               : NULL;
}

const char *lt_why_no_keys(const lt_block_spec *b) {
    return b->keys_from == b->index ? NULL
                                    : "this block attends to the keys and values of the last block "
                                      "of its kind, sliding or full, that has its own";
}

static const char *no_key_norm(const lt_block_spec *b) {
    return lt_why_no_keys(b) ? lt_why_no_keys(b) : no_qk_norm(b);
}

static const char *no_value_projection(const lt_block_spec *b) {
    return b->values_from_keys && !lt_why_no_keys(b)
               ? "this block makes its values from k_proj's output"
               : lt_why_no_keys(b);
}

static const char *no_value_norm(const lt_block_spec *b) {
    return b->model->value_norm ? lt_why_no_keys(b) : "this family does not norm its values";
}

static const char *no_per_layer_input(const lt_block_spec *b) {
    return b->model->per_layer_width > 0 ? NULL : "this model has no per-layer embeddings";
}

static const char *no_block_scale(const lt_block_spec *b) {
    return b->model->scaled_blocks ? NULL : "this family does not scale its blocks' outputs";
}

static const char *no_mixture_beside(const lt_block_spec *b) {
    return b->model->experts_beside_mlp ? NULL : "this model has no experts beside a dense MLP";
}

static const char *no_embedding_norm(const lt_block_spec *b) {
    return b->model->embedding_norm ? NULL : "this family does not norm its embeddings";
}

static const char *no_latents(const lt_block_spec *b) {
    return b->model->latent.kv_rank > 0 ? NULL : "this family's attention has no latents";
}

static const char *no_query_latent(const lt_block_spec *b) {
    return no_latents(b) || b->model->latent.query_rank > 0
               ? no_latents(b)
               : "this model's queries have no latent; use q_proj";
}

static const char *no_direct_queries(const lt_block_spec *b) {
    return no_query_latent(b) ? no_latents(b)
                              : "this model's queries come from a latent; use q_b_proj";
}

static const char *no_plain_qkv(const lt_block_spec *b) {
    return no_latents(b) ? NULL
                         : "this family's heads are expanded from latents, and have no projections "
                           "or inputs of their own";
}

static const char *no_sinks(const lt_block_spec *b) {
    return b->model->sinks ? NULL : "this family has no attention sinks";
}

static const char *no_experts(const lt_block_spec *b) {
    if (b->mlp.experts > 0)
        return NULL;
    return b->model->experts > 0 ? "this block is dense, not a mixture of experts"
                                 : "this model is dense, not a mixture of experts";
}

static const char *no_selection_bias(const lt_block_spec *b) {
    return b->model->sigmoid_routing ? NULL : "this family chooses experts by their logits alone";
}

static const char *no_expert_bias(const lt_block_spec *b) {
    return b->model->expert_bias ? NULL : "this family's experts have no biases";
}

static const char *no_shared_experts(const lt_block_spec *b) {
    if (b->mlp.shared_width > 0)
        return NULL;
    return no_experts(b) ? no_experts(b) : "this model has routed experts alone, and none shared";
}

static const char *no_shared_gate(const lt_block_spec *b) {
    return b->model->shared_gate ? no_shared_experts(b) : "this family has no shared experts' gate";
}

static const char *no_dense_mlp(const lt_block_spec *b) {
    if (b->mlp.width > 0)
        return NULL;
    return "this block is a mixture of experts, each with projections and neurons of its own; "
           "use expert_indices, expert_weights and mlp_output";
}

static const char *no_gate(const lt_block_spec *b) {
    return b->model->ungated ? "this family has no gate in its MLP; use up_proj" : no_dense_mlp(b);
}

// The table

// clang-format off
#define POINTS(from, to) .input = LT_AT_##from, .output = LT_AT_##to
#define AXES(from, to) .in = LT_AXIS_##from, .out = LT_AXIS_##to
#define AROUND(point) POINTS(point##_INPUT, point##_OUTPUT)
#define CONTAINER(point) .kind = LT_CONTAINER, AROUND(point), AXES(HIDDEN, HIDDEN)
#define NORM(point, axis) .kind = LT_NORM, AROUND(point), AXES(axis, axis), .bias = LT_NORM_BIAS
#define PROJECTION(point, from, to) .kind = LT_PROJECTION, AROUND(point), AXES(from, to)
#define STACK(from, to) .kind = LT_STACK, AROUND(EXPERTS), AXES(from, to)
// Its point says only which section of the model it belongs to.
#define PARAMETER(point, from, to) .kind = LT_PARAMETER, POINTS(point, point), AXES(from, to)
#define LT_AXIS_NONE LT_NO_AXIS

static const lt_module_facts modules[LT_MODULE_COUNT] = {
    [LT_NO_MODULE] = {"", .absence = never},
    [LT_EMBED_TOKENS] = {"embed_tokens", LT_EMBEDDING, POINTS(INPUT_IDS, TOKEN_EMBEDDINGS),
        AXES(VOCAB, HIDDEN)},
    [LT_EMBED_POSITIONS] = {"embed_positions", LT_EMBEDDING,
        POINTS(POSITION_IDS, POSITION_EMBEDDINGS), AXES(POSITIONS, HIDDEN),
        .absence = no_learned_positions},
    [LT_EMBED_PER_LAYER] = {"embed_tokens_per_layer", LT_EMBEDDING, POINTS(INPUT_IDS, INPUT_IDS),
        AXES(PER_LAYER_VOCAB, ALL_PER_LAYER), .by_block = true, .absence = no_per_layer_input},
    [LT_PER_LAYER_MODEL_PROJ] = {"per_layer_model_projection", LT_PROJECTION,
        POINTS(INPUT_IDS, INPUT_IDS), AXES(HIDDEN, ALL_PER_LAYER),
        .by_block = true, .absence = no_per_layer_input},
    [LT_PER_LAYER_NORM] = {"per_layer_projection_norm", LT_NORM, POINTS(INPUT_IDS, INPUT_IDS),
        AXES(PER_LAYER, PER_LAYER), .by_block = true, .absence = no_per_layer_input},

    [LT_EMBED_NORM] = {"embed_norm", NORM(EMBED_NORM, HIDDEN), .absence = no_embedding_norm},

    [LT_BLOCK] = {"", CONTAINER(LAYER)},
    [LT_ATTENTION_NORM] = {"attention_norm", NORM(ATTENTION_NORM, HIDDEN),
        .parent = LT_BLOCK, .absence = no_pre_norm},
    [LT_ATTENTION] = {"self_attn", CONTAINER(ATTENTION),
        .parent = LT_BLOCK, .absence = no_attention},
    [LT_QKV_PROJ] = {"self_attn.qkv_proj", PROJECTION(QKV, HIDDEN, QKV), .absence = no_plain_qkv,
        .parent = LT_ATTENTION, .bias = LT_QKV_BIAS, .parts = {LT_Q_PROJ, LT_K_PROJ, LT_V_PROJ}},
    [LT_Q_PROJ] = {"self_attn.q_proj", PROJECTION(Q, HIDDEN, FLAT_QUERIES),
        .parent = LT_QKV_PROJ, .bias = LT_QKV_BIAS},
    [LT_K_PROJ] = {"self_attn.k_proj", PROJECTION(K, HIDDEN, FLAT_KEYS), .absence = lt_why_no_keys,
        .parent = LT_QKV_PROJ, .bias = LT_QKV_BIAS},
    [LT_V_PROJ] = {"self_attn.v_proj", PROJECTION(V, HIDDEN, FLAT_VALUES),
        .absence = no_value_projection,
        .parent = LT_QKV_PROJ, .bias = LT_QKV_BIAS},
    [LT_Q_A_PROJ] = {"self_attn.q_a_proj", PROJECTION(Q_A, HIDDEN, QUERY_LATENT),
        .parent = LT_ATTENTION, .absence = no_query_latent, .bias = LT_O_BIAS},
    [LT_Q_A_NORM] = {"self_attn.q_a_layernorm", NORM(Q_A_NORM, QUERY_LATENT),
        .parent = LT_ATTENTION, .absence = no_query_latent},
    [LT_Q_B_PROJ] = {"self_attn.q_b_proj", PROJECTION(Q_B, QUERY_LATENT, FLAT_QUERIES),
        .parent = LT_ATTENTION, .absence = no_query_latent},
    [LT_DIRECT_Q_PROJ] = {"self_attn.q_proj", PROJECTION(Q_B, HIDDEN, FLAT_QUERIES),
        .parent = LT_ATTENTION, .absence = no_direct_queries},
    [LT_KV_A_PROJ] = {"self_attn.kv_a_proj_with_mqa", PROJECTION(KV_A, HIDDEN, COMPRESSED_KV),
        .parent = LT_ATTENTION, .absence = no_latents, .bias = LT_O_BIAS},
    [LT_KV_A_NORM] = {"self_attn.kv_a_layernorm", NORM(KV_A_NORM, KV_LATENT),
        .parent = LT_ATTENTION, .absence = no_latents},
    [LT_KV_B_PROJ] = {"self_attn.kv_b_proj", PROJECTION(KV_B, KV_LATENT, EXPANDED_KV),
        .parent = LT_ATTENTION, .absence = no_latents},
    [LT_Q_NORM] = {"self_attn.q_norm", NORM(Q_NORM, FLAT_QUERIES), .heads = LT_AXIS_HEADS,
        .parent = LT_ATTENTION, .absence = no_qk_norm},
    [LT_K_NORM] = {"self_attn.k_norm", NORM(K_NORM, FLAT_KEYS), .heads = LT_AXIS_KV_HEADS,
        .parent = LT_ATTENTION, .absence = no_key_norm},
    [LT_V_NORM] = {"self_attn.v_norm", NORM(V_NORM, VALUE_DIM), .heads = LT_AXIS_KV_HEADS,
        .bare = true, .parent = LT_ATTENTION, .absence = no_value_norm},
    [LT_SINKS] = {"self_attn.sinks", PARAMETER(SCORES, NONE, HEADS),
        .parent = LT_ATTENTION, .absence = no_sinks},
    [LT_O_PROJ] = {"self_attn.o_proj", PROJECTION(O, FLAT_OUTPUTS, HIDDEN),
        .parent = LT_ATTENTION, .bias = LT_O_BIAS},
    [LT_RECURRENT] = {"linear_attn", CONTAINER(ATTENTION),
        .parent = LT_BLOCK, .absence = no_recurrence},
    [LT_IN_PROJ] = {"linear_attn.in_proj", PROJECTION(IN_PROJ, HIDDEN, MAMBA_PROJECTION),
        .parent = LT_RECURRENT, .absence = not_mamba, .bias = LT_RECURRENT_BIAS},
    [LT_IN_PROJ_QKVZ] = {"linear_attn.qkvz_proj", PROJECTION(IN_QKVZ, HIDDEN, QKVZ),
        .parent = LT_RECURRENT, .absence = not_delta_net, .parts = {LT_IN_PROJ_QKV, LT_IN_PROJ_Z}},
    [LT_IN_PROJ_QKV] = {"linear_attn.in_proj_qkv", PROJECTION(IN_QKV, HIDDEN, CHANNELS),
        .parent = LT_RECURRENT, .absence = not_delta_net},
    [LT_IN_PROJ_Z] = {"linear_attn.in_proj_z", PROJECTION(IN_Z, HIDDEN, FLAT_OUTPUTS),
        .parent = LT_RECURRENT, .absence = not_delta_net},
    [LT_IN_PROJ_BA] = {"linear_attn.ba_proj", PROJECTION(IN_BA, HIDDEN, BA),
        .parent = LT_RECURRENT, .absence = not_delta_net, .parts = {LT_IN_PROJ_B, LT_IN_PROJ_A}},
    [LT_IN_PROJ_B] = {"linear_attn.in_proj_b", PROJECTION(IN_B, HIDDEN, HEADS),
        .parent = LT_RECURRENT, .absence = not_delta_net},
    [LT_IN_PROJ_A] = {"linear_attn.in_proj_a", PROJECTION(IN_A, HIDDEN, HEADS),
        .parent = LT_RECURRENT, .absence = not_delta_net},
    [LT_CONVOLUTION] = {"linear_attn.conv1d", LT_DEPTHWISE, AROUND(CONVOLUTION),
        AXES(CHANNELS, CHANNELS), .parent = LT_RECURRENT, .bias = LT_CONVOLUTION_BIAS},
    [LT_A_LOG] = {"linear_attn.A_log", PARAMETER(DECAYS, NONE, HEADS), .parent = LT_RECURRENT},
    [LT_DT_BIAS] = {"linear_attn.dt_bias", PARAMETER(DECAYS, NONE, HEADS), .parent = LT_RECURRENT},
    [LT_SKIP] = {"linear_attn.D", PARAMETER(VALUES, NONE, HEADS),
        .parent = LT_RECURRENT, .absence = not_mamba},
    [LT_GATED_NORM] = {"linear_attn.norm", NORM(GATED_NORM, FLAT_OUTPUTS), .parent = LT_RECURRENT},
    [LT_OUT_PROJ] = {"linear_attn.out_proj", PROJECTION(O, FLAT_OUTPUTS, HIDDEN),
        .parent = LT_RECURRENT, .bias = LT_RECURRENT_BIAS},
    [LT_ATTENTION_POST_NORM] = {"attention_post_norm", NORM(ATTENTION_POST_NORM, HIDDEN),
        .parent = LT_BLOCK, .absence = no_post_norm},

    [LT_MLP_NORM] = {"mlp_norm", NORM(MLP_NORM, HIDDEN),
        .parent = LT_BLOCK, .absence = no_mlp_norm},
    [LT_MLP] = {"mlp", CONTAINER(MLP), .parent = LT_BLOCK, .absence = no_mlp},
    [LT_ROUTER] = {"mlp.router", LT_PROJECTION, POINTS(ROUTER_INPUT, ROUTER_LOGITS),
        AXES(HIDDEN, EXPERTS), .parent = LT_MLP, .absence = no_experts, .bias = LT_EXPERT_BIAS},
    [LT_ROUTER_NORM] = {"mlp.router_norm", NORM(ROUTER_NORM, HIDDEN), .bare = true,
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_ROUTER_SCALE] = {"mlp.router.scale", PARAMETER(ROUTER_INPUT, NONE, HIDDEN),
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_EXPERT_SCALES] = {"mlp.router.per_expert_scale", PARAMETER(EXPERT_WEIGHTS, NONE, EXPERTS),
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_EXPERTS_NORM] = {"mlp.experts_norm", NORM(EXPERTS_NORM, HIDDEN),
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_EXPERTS_POST_NORM] = {"mlp.experts_post_norm", NORM(EXPERTS_POST_NORM, HIDDEN),
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_DENSE_POST_NORM] = {"mlp.dense_post_norm", NORM(DENSE_POST_NORM, HIDDEN),
        .parent = LT_MLP, .absence = no_mixture_beside},
    [LT_SELECTION_BIAS] = {"mlp.router.e_score_correction_bias",
        PARAMETER(ROUTER_LOGITS, NONE, EXPERTS), .parent = LT_ROUTER, .absence = no_selection_bias},
    [LT_EXPERTS] = {"mlp.experts", CONTAINER(EXPERTS), .parent = LT_MLP, .absence = no_experts},
    [LT_EXPERTS_GATE_UP] = {"mlp.experts.gate_up_proj", STACK(HIDDEN, EXPERT_GATE_UP),
        .parent = LT_EXPERTS},
    [LT_EXPERTS_DOWN] = {"mlp.experts.down_proj", STACK(EXPERT_INTERMEDIATE, HIDDEN),
        .parent = LT_EXPERTS},
    [LT_EXPERTS_GATE_UP_BIAS] = {"mlp.experts.gate_up_proj_bias",
        PARAMETER(EXPERTS_INPUT, EXPERTS, EXPERT_GATE_UP),
        .parent = LT_EXPERTS, .absence = no_expert_bias},
    [LT_EXPERTS_DOWN_BIAS] = {"mlp.experts.down_proj_bias",
        PARAMETER(EXPERTS_INPUT, EXPERTS, HIDDEN), .parent = LT_EXPERTS, .absence = no_expert_bias},
    [LT_SHARED_EXPERTS] = {"mlp.shared_experts", CONTAINER(SHARED),
        .parent = LT_MLP, .absence = no_shared_experts},
    [LT_SHARED_GATE_UP_PROJ] = {"mlp.shared_experts.gate_up_proj",
        PROJECTION(GATE_UP, HIDDEN, SHARED_GATE_UP), .parent = LT_SHARED_EXPERTS,
        .bias = LT_MLP_BIAS, .parts = {LT_SHARED_GATE_PROJ, LT_SHARED_UP_PROJ}},
    [LT_SHARED_GATE_PROJ] = {"mlp.shared_experts.gate_proj",
        PROJECTION(GATE, HIDDEN, SHARED_INTERMEDIATE),
        .parent = LT_SHARED_EXPERTS, .bias = LT_MLP_BIAS},
    [LT_SHARED_UP_PROJ] = {"mlp.shared_experts.up_proj",
        PROJECTION(UP, HIDDEN, SHARED_INTERMEDIATE),
        .parent = LT_SHARED_EXPERTS, .bias = LT_MLP_BIAS},
    [LT_SHARED_DOWN_PROJ] = {"mlp.shared_experts.down_proj", LT_PROJECTION,
        POINTS(NEURONS, DOWN_OUTPUT), AXES(SHARED_INTERMEDIATE, HIDDEN),
        .parent = LT_SHARED_EXPERTS, .bias = LT_MLP_BIAS},
    [LT_SHARED_GATE] = {"mlp.shared_expert_gate", PROJECTION(SHARED_GATE, HIDDEN, ONE),
        .parent = LT_MLP, .absence = no_shared_gate},
    [LT_GATE_UP_PROJ] = {"mlp.gate_up_proj", PROJECTION(GATE_UP, HIDDEN, GATE_UP),
        .parent = LT_MLP, .absence = no_gate, .bias = LT_MLP_BIAS,
        .parts = {LT_GATE_PROJ, LT_UP_PROJ}},
    [LT_GATE_PROJ] = {"mlp.gate_proj", PROJECTION(GATE, HIDDEN, INTERMEDIATE),
        .parent = LT_MLP, .absence = no_gate, .bias = LT_MLP_BIAS},
    [LT_UP_PROJ] = {"mlp.up_proj", PROJECTION(UP, HIDDEN, INTERMEDIATE),
        .parent = LT_MLP, .absence = no_dense_mlp, .bias = LT_MLP_BIAS},
    [LT_DOWN_PROJ] = {"mlp.down_proj", LT_PROJECTION, POINTS(NEURONS, DOWN_OUTPUT),
        AXES(INTERMEDIATE, HIDDEN), .parent = LT_MLP, .absence = no_dense_mlp, .bias = LT_MLP_BIAS},
    [LT_MLP_POST_NORM] = {"mlp_post_norm", NORM(MLP_POST_NORM, HIDDEN),
        .parent = LT_BLOCK, .absence = no_post_norm},

    [LT_PER_LAYER_GATE] = {"per_layer_input_gate", PROJECTION(PER_LAYER_GATE, HIDDEN, PER_LAYER),
        .parent = LT_BLOCK, .absence = no_per_layer_input},
    [LT_PER_LAYER_PROJ] = {"per_layer_projection", PROJECTION(PER_LAYER_PROJ, PER_LAYER, HIDDEN),
        .parent = LT_BLOCK, .absence = no_per_layer_input},
    [LT_PER_LAYER_POST_NORM] = {"post_per_layer_input_norm", NORM(PER_LAYER_POST_NORM, HIDDEN),
        .parent = LT_BLOCK, .absence = no_per_layer_input},
    [LT_BLOCK_SCALE] = {"layer_scalar", PARAMETER(LAYER_OUTPUT, NONE, ONE),
        .parent = LT_BLOCK, .absence = no_block_scale},

    [LT_FINAL_NORM] = {"norm", NORM(FINAL_NORM, HIDDEN)},
    [LT_LM_HEAD] = {"lm_head", PROJECTION(HEAD, HIDDEN, VOCAB), .bias = LT_HEAD_BIAS},
};
// clang-format on

lt_module_facts lt_module_facts_of(const lt_block_spec *block, lt_module module) {
    lt_module_facts facts = modules[module];
    for (int i = 0; i < LT_MOST_PARTS && facts.parts[i]; i++)
        if (lt_has_module(block, facts.parts[i]))
            facts.parts[facts.part_count++] = facts.parts[i];
    if (module == LT_Q_NORM || module == LT_K_NORM) {
        if (block->model->qk_norm == LT_QK_EACH_HEAD)
            facts.in = facts.out = LT_AXIS_KEY_DIM;
        else
            facts.heads = LT_NO_AXIS;
    }
    if (module == LT_Q_PROJ && block->model->output_gate)
        facts.out = LT_AXIS_GATED_QUERIES;
    if (module == LT_GATED_NORM && block->recurrent.delta_rule) {
        facts.heads = LT_AXIS_HEADS;
        facts.in = facts.out = LT_AXIS_VALUE_DIM;
    }
    if (module == LT_EMBED_TOKENS && block->model->embedding_scale != 0)
        facts.output = LT_AT_EMBEDDING_OUTPUT;
    if (module == LT_LM_HEAD && block->model->logit_cap == 0 && block->model->logit_scale == 0)
        facts.output = LT_AT_LOGITS;
    return facts;
}

lt_section lt_module_section(lt_module module) {
    return lt_point_section(modules[module].input);
}

bool lt_is_within(lt_module module, lt_module outer) {
    while (module && module != outer)
        module = modules[module].parent;
    return module == outer;
}

lt_module lt_fused_in(lt_module part) {
    LT_EACH_MODULE(fused)
        for (int i = 0; i < LT_MOST_PARTS && modules[fused].parts[i]; i++)
            if (modules[fused].parts[i] == part)
                return fused;
    return LT_NO_MODULE;
}

const char *lt_why_absent(const lt_block_spec *block, lt_module module) {
    const lt_module_facts *facts = &modules[module];
    const char *why = facts->parent ? lt_why_absent(block, facts->parent) : NULL;
    return why || !facts->absence ? why : facts->absence(block);
}

bool lt_has_weight(const lt_block_spec *block, lt_module module) {
    return lt_has_module(block, module) && modules[module].kind != LT_CONTAINER &&
           !modules[module].bare &&
           (modules[module].kind != LT_NORM || block->model->norm != LT_BARE_LAYER_NORM);
}

bool lt_has_bias(const lt_block_spec *block, lt_module module) {
    const lt_architecture *model = block->model;
    const bool biased[] = {
        [LT_NORM_BIAS] = model->norm == LT_LAYER_NORM && !model->unbiased_norms,
        [LT_QKV_BIAS] = model->qkv_bias,
        [LT_O_BIAS] = model->o_bias,
        [LT_RECURRENT_BIAS] = model->recurrent_bias,
        [LT_CONVOLUTION_BIAS] = model->convolution_bias,
        [LT_MLP_BIAS] = model->mlp_bias,
        [LT_HEAD_BIAS] = model->head_bias,
        [LT_EXPERT_BIAS] = model->expert_bias,
    };
    return lt_has_weight(block, module) && biased[modules[module].bias];
}
