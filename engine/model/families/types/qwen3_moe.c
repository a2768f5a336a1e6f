// Qwen3's mixtures: Qwen3 with experts, in all its blocks or in some.
#include "model/families/family.h"

// Unlike the dense Qwen3, it has no use for max_window_layers.
static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    bool slides = false;
    lt_config_flag(config, "use_sliding_window", &slides);
    if (slides) {
        model->window = 4096;
        lt_config_optional_count(config, "sliding_window", &model->window);
    }
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_read_qwen_mixture(config, model);
}

const lt_family lt_family_qwen3_moe = {
    .defaults =
        {
            .vocab = 151936,
            .hidden = 2048,
            .intermediate = 6144,
            .blocks = 24,
            .heads = 32,
            .kv_heads = 4,
            .max_tokens = 32768,
            .epsilon = 1e-6,
            .qk_norm = LT_QK_EACH_HEAD,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .experts = 128,
            .top_k = 8,
            .expert_intermediate = 768,
        },
    .configure = configure,
};
