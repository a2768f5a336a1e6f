// Mixtral: Mistral with experts, whose weights are always renormalised.
#include "model/families/family.h"

// router_jitter_noise is for training alone.
static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_read_experts(config, "intermediate_size", model);
}

const lt_family lt_family_mixtral = {
    .names = {.stored_mlp = "block_sparse_moe", .expert_projections = {"w1", "w3", "w2"}},
    .defaults =
        {
            .vocab = 32000,
            .hidden = 4096,
            .intermediate = 14336,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 8,
            .max_tokens = 131072,
            .epsilon = 1e-5,
            .rope = {.theta = 1e6},
            .activation = LT_FN_SILU,
            .experts = 8,
            .top_k = 2,
            .expert_intermediate = 14336,
            .renormalised = true,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
