// Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_qwen_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_qwen2 = {
    .defaults =
        {
            .vocab = 151936,
            .hidden = 4096,
            .intermediate = 22016,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 32,
            .max_tokens = 32768,
            .epsilon = 1e-6,
            .qkv_bias = true,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
