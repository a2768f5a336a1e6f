// Ministral 3: Mistral with YaRN, and queries that grow past the original context.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
    const lt_config parameters = lt_rope_parameters(config);
    if (!parameters.object) {
        model->rope = model->sliding_rope = (lt_rope){.kind = LT_ROPE_YARN,
                                                      .theta = 1e6,
                                                      .factor = 16,
                                                      .original_tokens = 16384,
                                                      .beta_fast = 32,
                                                      .beta_slow = 1,
                                                      .scale = 1};
        return;
    }
    if (!lt_config_has(&parameters, "llama_4_scaling_beta"))
        lt_config_fail(&parameters, "llama_4_scaling_beta", "is missing, and this family needs it");
    lt_config_optional_number(&parameters, "llama_4_scaling_beta", &model->query_growth);
}

const lt_family lt_family_ministral3 = {
    .defaults =
        {
            .vocab = 131072,
            .hidden = 4096,
            .intermediate = 14336,
            .blocks = 34,
            .heads = 32,
            .kv_heads = 8,
            .head_dim = 128,
            .max_tokens = 262144,
            .epsilon = 1e-5,
            .eos_tokens = {2},
            .eos_count = 1,
            .query_growth = 0.1,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
