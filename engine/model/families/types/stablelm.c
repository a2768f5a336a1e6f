// StableLM: Llama with LayerNorm and a partial rotary, and maybe parallel blocks with one norm.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "layer_norm_eps", model);
    lt_config_flag(config, "use_qkv_bias", &model->qkv_bias);
    lt_config_flag(config, "use_parallel_residual", &model->parallel);
    model->one_norm = model->parallel;
    lt_config_refuse_if_set(config, "qk_layernorm"); // whose gains differ from head to head
}

const lt_family lt_family_stablelm = {
    .defaults =
        {
            .vocab = 50304,
            .hidden = 2560,
            .intermediate = 6912,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 32,
            .max_tokens = 4096,
            .epsilon = 1e-5,
            .eos_tokens = {0},
            .eos_count = 1,
            .norm = LT_LAYER_NORM,
            .rope = {.theta = 1e4, .fraction = 0.25},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
