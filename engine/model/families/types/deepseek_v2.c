// DeepSeek-V2 and V2-Lite: latent attention, shared experts, and a softmax router.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_latent_options(config, model);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
    const bool greedy = lt_config_choice(config, "topk_method",
                                         (const char *[]){"group_limited_greedy", "greedy"}, 2, 1);
    lt_read_deepseek_mixture(config, 2, 0, model);
    lt_check_deepseek_routing(config, model);
    if (greedy)
        model->expert_groups = 0;
    else if (!lt_config_has(config, "n_group"))
        lt_config_fail(config, "n_group", "is missing, and group_limited_greedy needs it");
    if (model->renormalised) // DeepSeek's code heeds it, and transformers does not.
        lt_config_refuse(config, "norm_topk_prob");
}

// transformers has no default for num_experts_per_tok. This one is both published models'.
const lt_family lt_family_deepseek_v2 = {
    .defaults =
        {
            .vocab = 102400,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .head_dim = 192,
            .value_dim = 128,
            .max_tokens = 2048,
            .epsilon = 1e-6,
            .latent = {.kv_rank = 512, .query_rank = 1536, .rotary_dim = 64},
            .rope = {.theta = 1e4, .interleaved = true},
            .activation = LT_FN_SILU,
            .experts = 64,
            .top_k = 6,
            .expert_intermediate = 1407,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
