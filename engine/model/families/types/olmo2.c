// OLMo 2: norms after the sublayers, and on the queries and keys of all heads together.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_olmo2 = {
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
            .vocab = 50304,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .norms = LT_NORMS_AFTER,
            .qk_norm = LT_QK_ALL_HEADS,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .eos_tokens = {50279},
            .eos_count = 1,
        },
    .configure = configure,
};
