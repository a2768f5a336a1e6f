// Phi-3 and Phi-4: Mistral with fused projections, and a rotary that may be partial or longrope.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_phi3 = {
    .names =
        {
            .modules =
                {
                    [LT_QKV_PROJ] = "self_attn.qkv_proj",
                    [LT_GATE_UP_PROJ] = "mlp.gate_up_proj",
                },
        },
    .defaults =
        {
            .vocab = 32064,
            .hidden = 3072,
            .intermediate = 8192,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 4096,
            .epsilon = 1e-5,
            .eos_tokens = {32000},
            .eos_count = 1,
            .rope = {.theta = 1e4, .fraction = 1, .original_tokens = 4096, .takes_longrope = true},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
