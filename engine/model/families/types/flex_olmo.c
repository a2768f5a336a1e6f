// FlexOlmo: OLMo 2 with experts.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_read_experts(config, "intermediate_size", model);
    lt_config_flag(config, "norm_topk_prob", &model->renormalised);
}

const lt_family lt_family_flex_olmo = {
    .names =
        {
            .modules =
                {
                    [LT_ATTENTION_POST_NORM] = "post_attention_layernorm",
                    [LT_MLP_POST_NORM] = "post_feedforward_layernorm",
                },
        },
    .defaults =
        {
            .vocab = 100352,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 4096,
            .epsilon = 1e-6,
            .eos_tokens = {100257},
            .eos_count = 1,
            .norms = LT_NORMS_AFTER,
            .qk_norm = LT_QK_ALL_HEADS,
            .rope = {.theta = 5e5},
            .experts = 7,
            .top_k = 5,
            .expert_intermediate = 11008,
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
