// EXAONE 4: norms after the sublayers and on each head. Where some blocks slide, they alone turn.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    // Checkpoints spell the pattern in letters beside layer_types, which transformers follows.
    int period = 4;
    if (!lt_config_has(config, "layer_types"))
        lt_config_count(config, "sliding_window_pattern", &period);
    if (model->window > 0)
        lt_slide_blocks(model, period);
    lt_read_layer_types(config, model);
    lt_read_rope(config, "rope_theta", model);
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].no_rotary = model->window > 0 && !model->kinds[i].sliding;
}

const lt_family lt_family_exaone4 = {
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
            .vocab = 102400,
            .hidden = 4096,
            .intermediate = 16384,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 32,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .eos_tokens = {2},
            .eos_count = 1,
            .norms = LT_NORMS_AFTER,
            .qk_norm = LT_QK_EACH_HEAD,
            .window = 4096,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
