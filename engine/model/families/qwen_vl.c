#include "model/families/qwen_vl.h"

#include <string.h>

// Qwen2.5-VL was published with "mrope" as its name for the unscaled rotary.
static void read_rope(const lt_config *config, lt_architecture *model) {
    const lt_config parameters = lt_rope_parameters(config);
    const char *key = lt_config_has(&parameters, "rope_type") ? "rope_type" : "type";
    const char *kind = json_string_value(lt_config_get(&parameters, key));
    if (!kind || strcmp(kind, "mrope") != 0) {
        lt_read_rope(config, "rope_theta", model);
        return;
    }
    lt_config_number(config, "rope_theta", &model->rope.theta);
    lt_config_number(&parameters, "rope_theta", &model->rope.theta);
    model->sliding_rope = model->rope;
}

static void configure_qwen2_5(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_qwen_windows(config, model);
    if (model->window > 0 && !lt_config_has(config, "max_window_layers"))
        lt_config_fail(config, "max_window_layers", "is missing, and use_sliding_window needs it");
    read_rope(config, model);
}

const lt_family lt_qwen2_5_vl_text = {
    .defaults =
        {
            .vocab = 152064,
            .hidden = 8192,
            .intermediate = 29568,
            .blocks = 80,
            .heads = 64,
            .kv_heads = 8,
            .max_tokens = 32768,
            .epsilon = 1e-5,
            .eos_tokens = {151645},
            .eos_count = 1,
            .qkv_bias = true,
            .rope = {.theta = 1e6},
            .activation = LT_FN_SILU,
        },
    .configure = configure_qwen2_5,
};

static void configure_qwen3(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
}

const lt_family lt_qwen3_vl_text = {
    .defaults =
        {
            .vocab = 151936,
            .hidden = 4096,
            .intermediate = 22016,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 32,
            .head_dim = 128,
            .max_tokens = 128000,
            .epsilon = 1e-6,
            .qk_norm = LT_QK_EACH_HEAD,
            .rope = {.theta = 5e5},
            .activation = LT_FN_SILU,
        },
    .configure = configure_qwen3,
};
