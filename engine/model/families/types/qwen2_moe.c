// Qwen1.5's and Qwen2's mixtures: Qwen2 with routed experts and a gated shared one.
#include "model/families/family.h"

// Every other block slides, below max_window_layers.
static void read_windows(const lt_config *config, lt_architecture *model) {
    bool slides = false;
    int end = 28;
    lt_config_flag(config, "use_sliding_window", &slides);
    if (slides) {
        model->window = 4096;
        lt_config_optional_count(config, "sliding_window", &model->window);
        lt_config_optional_count(config, "max_window_layers", &end);
    }
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].sliding = slides && i % 2 == 0 && i < end;
    lt_read_layer_types(config, model);
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_flag(config, "qkv_bias", &model->qkv_bias);
    read_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_read_qwen_mixture(config, model);
}

const lt_family lt_family_qwen2_moe = {
    .names = {.modules = {LT_QWEN_SHARED_EXPERT}},
    .defaults =
        {
            .vocab = 151936,
            .hidden = 2048,
            .intermediate = 5632,
            .blocks = 24,
            .heads = 16,
            .kv_heads = 16,
            .max_tokens = 32768,
            .epsilon = 1e-6,
            .qkv_bias = true,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .experts = 60,
            .top_k = 4,
            .expert_intermediate = 1408,
            .shared_intermediate = 5632,
            .shared_gate = true,
        },
    .configure = configure,
};
