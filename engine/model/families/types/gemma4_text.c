// Gemma 4: the small ones have per-layer embeddings, and one has experts beside each dense MLP.
#include "model/families/family.h"
#include "model/families/gemma4.h"

static void read_per_layer_embeddings(const lt_config *config, lt_architecture *model) {
    lt_config_optional_count(config, "hidden_size_per_layer_input", &model->per_layer_width);
    lt_read_size(config, "vocab_size_per_layer_input", LT_MAX_WIDTH, &model->per_layer_vocab);
    if ((int64_t)model->per_layer_width * model->blocks > LT_MAX_WIDTH)
        lt_config_fail(config, "hidden_size_per_layer_input", "times the blocks must be at most %d",
                       LT_MAX_WIDTH);
    if (model->per_layer_width > 0 && model->per_layer_vocab < model->vocab)
        lt_config_fail(config, "vocab_size_per_layer_input", "must be at least vocab_size");
}

static void read_mixture(const lt_config *config, lt_architecture *model) {
    static const char *const keys[] = {"num_experts", "top_k_experts", "moe_intermediate_size"};
    lt_config_flag(config, "enable_moe_block", &model->experts_beside_mlp);
    lt_read_size(config, keys[0], LT_MAX_EXPERTS, &model->experts);
    lt_read_top_k(config, keys[1], model);
    lt_read_size(config, keys[2], LT_MAX_WIDTH, &model->expert_intermediate);
    for (int i = 0; i < 3 && model->experts_beside_mlp; i++)
        if (!lt_config_has(config, keys[i]))
            lt_config_fail(config, keys[i], "is missing, and enable_moe_block needs it");
    if (!model->experts_beside_mlp)
        model->experts = 0;
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_gemma4_options(config, model);
    read_per_layer_embeddings(config, model);
    read_mixture(config, model);
}

const lt_family lt_family_gemma4_text = {
    .names =
        {
            .modules =
                {
                    LT_GEMMA4_NAMES,
                    [LT_EMBED_PER_LAYER] = "embed_tokens_per_layer",
                    [LT_PER_LAYER_MODEL_PROJ] = "per_layer_model_projection",
                    [LT_PER_LAYER_NORM] = "per_layer_projection_norm",
                    [LT_ROUTER_NORM] = "router.norm",
                    [LT_ROUTER] = "router.proj",
                    [LT_ROUTER_SCALE] = "router.scale",
                    [LT_EXPERT_SCALES] = "router.per_expert_scale",
                    [LT_EXPERTS_NORM] = "pre_feedforward_layernorm_2",
                    [LT_EXPERTS] = "experts",
                    [LT_EXPERTS_GATE_UP] = "experts.gate_up_proj",
                    [LT_EXPERTS_DOWN] = "experts.down_proj",
                    [LT_EXPERTS_POST_NORM] = "post_feedforward_layernorm_2",
                    [LT_DENSE_POST_NORM] = "post_feedforward_layernorm_1",
                    [LT_PER_LAYER_GATE] = "per_layer_input_gate",
                    [LT_PER_LAYER_PROJ] = "per_layer_projection",
                    [LT_PER_LAYER_POST_NORM] = "post_per_layer_input_norm",
                },
        },
    .defaults =
        {
            LT_GEMMA4_DEFAULTS,
            .max_tokens = 131072,
            .window = 512,
            .per_layer_width = 256,
            .per_layer_vocab = 262144,
            .renormalised = true,
        },
    .configure = configure,
    .own_keys = lt_gemma4_keys,
};
