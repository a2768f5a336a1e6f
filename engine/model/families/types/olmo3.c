// OLMo 3: OLMo 2's block, with three sliding blocks in four, whose rotary is never scaled.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_slide_blocks(model, 4);
    lt_read_layer_types(config, model);
    lt_read_rope_by_layer_type(config, model);
}

const lt_family lt_family_olmo3 = {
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
            .window = 4096,
            .rope = {.theta = 5e5},
            .sliding_rope = {.theta = 5e5},
            .activation = LT_FN_SILU,
            .eos_tokens = {50279},
            .eos_count = 1,
        },
    .configure = configure,
};
