// Command R7B and Command A: Command R with sliding blocks, which alone have a rotary.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "layer_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_number(config, "logit_scale", &model->logit_scale);
    int period = 4;
    lt_config_count(config, "sliding_window_pattern", &period);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_slide_blocks(model, period);
    lt_read_layer_types(config, model);
    lt_read_rope(config, "rope_theta", model);
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].no_rotary = !model->kinds[i].sliding;
}

const lt_family lt_family_cohere2 = {
    .defaults =
        {
            .vocab = 256000,
            .hidden = 8192,
            .intermediate = 22528,
            .blocks = 40,
            .heads = 64,
            .max_tokens = 8192,
            .epsilon = 1e-5,
            .eos_tokens = {255001},
            .eos_count = 1,
            .tied = true,
            .logit_scale = 0.0625,
            .norm = LT_LAYER_NORM,
            .unbiased_norms = true,
            .parallel = true,
            .one_norm = true,
            .window = 4096,
            .rope = {.theta = 1e4, .interleaved = true},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
