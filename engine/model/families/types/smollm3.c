// SmolLM3: Llama with no rotary in some blocks.
#include "model/families/family.h"

// Despite its name, no_rope_layers has a 1 for each block with a rotary.
static void read_rotary_blocks(const lt_config *config, lt_architecture *model) {
    int interval = 4;
    lt_config_count(config, "no_rope_layer_interval", &interval);
    const json_t *list = lt_config_by_block(config, "no_rope_layers", model->blocks);
    for (int i = 0; i < model->blocks; i++) {
        int rotates = (i + 1) % interval;
        if (list && !lt_json_whole(json_array_get(list, (size_t)i), &rotates))
            lt_config_fail(config, "no_rope_layers", "must hold ones and zeros");
        model->kinds[i].no_rotary = rotates == 0;
    }
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
    lt_read_rope(config, "rope_theta", model);
    read_rotary_blocks(config, model);

    bool slides = false;
    lt_config_flag(config, "use_sliding_window", &slides);
    lt_config_optional_count(config, "sliding_window", &model->window);
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].sliding = slides && model->window > 0 && model->kinds[i].no_rotary;
    lt_read_layer_types(config, model);
}

const lt_family lt_family_smollm3 = {
    .defaults =
        {
            .vocab = 128256,
            .hidden = 2048,
            .intermediate = 11008,
            .blocks = 36,
            .heads = 16,
            .kv_heads = 4,
            .max_tokens = 32768,
            .tied = true,
            .epsilon = 1e-6,
            .rope = {.theta = 2e6},
            .activation = LT_FN_SILU,
            .eos_tokens = {128001},
            .eos_count = 1,
        },
    .configure = configure,
};
