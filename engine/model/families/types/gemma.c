// The first Gemma: Llama with scaled embeddings, and gains that are one more than their weights.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
}

const lt_family lt_family_gemma = {
    .defaults =
        {
            .vocab = 256000,
            .hidden = 3072,
            .intermediate = 24576,
            .blocks = 28,
            .heads = 16,
            .kv_heads = 16,
            .head_dim = 256,
            .max_tokens = 8192,
            .epsilon = 1e-6,
            .eos_tokens = {1},
            .eos_count = 1,
            .scaled_embeddings = true,
            .tied = true,
            .norm = LT_GEMMA_NORM,
            .rope = {.theta = 1e4},
            .activation = LT_FN_GELU_TANH,
        },
    .configure = configure,
};
