// DeepSeek-V3 and R1, Kimi K2 and Moonlight: latent attention, and sigmoid routing in groups.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_latent_options(config, model);
    lt_config_flag(config, "rope_interleave", &model->latent.sorts_pairs);
    lt_read_deepseek_mixture(config, 1, 3, model);
    lt_check_deepseek_routing(config, model);
}

const lt_family lt_family_deepseek_v3 = {
    .defaults =
        {
            .vocab = 129280,
            .hidden = 7168,
            .intermediate = 18432,
            .blocks = 61,
            .heads = 128,
            .head_dim = 192,
            .value_dim = 128,
            .max_tokens = 4096,
            .epsilon = 1e-6,
            .latent = {.kv_rank = 512, .query_rank = 1536, .rotary_dim = 64, .sorts_pairs = true},
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .experts = 256,
            .top_k = 8,
            .expert_intermediate = 2048,
            .renormalised = true,
            .routed_scale = 2.5,
            .sigmoid_routing = true,
            .expert_groups = 8,
            .chosen_groups = 4,
            .eos_tokens = {1},
            .eos_count = 1,
        },
    .configure = configure,
};
