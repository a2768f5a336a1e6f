// VaultGemma: Gemma 2 without the norms after the sublayers.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_gemma_options(config, model, 2);
    lt_config_optional_number(config, "attn_logit_softcapping", &model->score_cap);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_vaultgemma = {
    .names =
        {
            .modules =
                {
                    [LT_MLP_NORM] = "pre_feedforward_layernorm",
                },
        },
    .defaults =
        {
            .vocab = 256000,
            .hidden = 2304,
            .intermediate = 9216,
            .blocks = 26,
            .heads = 8,
            .kv_heads = 4,
            .head_dim = 256,
            .max_tokens = 8192,
            .scaled_embeddings = true,
            .tied = true,
            .norm = LT_GEMMA_NORM,
            .epsilon = 1e-6,
            .window = 4096,
            .logit_cap = 30,
            .score_cap = 50,
            .rope = {.theta = 1e4},
            .activation = LT_FN_GELU_TANH,
            .eos_tokens = {1},
            .eos_count = 1,
        },
    .configure = configure,
};
