// GLM-4.5 and its successors: DeepSeek-V3's mixture beside plain attention, half of which turns.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_flag(config, "attention_bias", &model->qkv_bias);
    bool normed = false;
    lt_config_flag(config, "use_qk_norm", &normed);
    model->qk_norm = normed ? LT_QK_EACH_HEAD : LT_QK_UNNORMED;
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_read_deepseek_mixture(config, 1, 1, model);
}

const lt_family lt_family_glm4_moe = {
    .defaults =
        {
            .vocab = 151552,
            .hidden = 4096,
            .intermediate = 10944,
            .blocks = 46,
            .heads = 96,
            .kv_heads = 8,
            .max_tokens = 131072,
            .epsilon = 1e-5,
            .rope = {.theta = 1e4, .fraction = 0.5},
            .activation = LT_FN_SILU,
            .experts = 128,
            .top_k = 8,
            .expert_intermediate = 1408,
            .renormalised = true,
            .sigmoid_routing = true,
            .expert_groups = 1,
            .chosen_groups = 1,
        },
    .configure = configure,
};
