// ERNIE 4.5, dense: Llama with a rotary on adjacent pairs.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "use_bias", model);
    model->mlp_bias = model->qkv_bias;
}

const lt_family lt_family_ernie4_5 = {
    .defaults =
        {
            .vocab = 103424,
            .hidden = 1024,
            .intermediate = 3072,
            .blocks = 18,
            .heads = 16,
            .kv_heads = 2,
            .head_dim = 128,
            .max_tokens = 131072,
            .epsilon = 1e-5,
            .eos_tokens = {2},
            .eos_count = 1,
            .tied = true,
            .rope = {.theta = 5e5, .interleaved = true},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
