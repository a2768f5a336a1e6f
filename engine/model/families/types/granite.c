// Granite: Llama with a multiplier on the embeddings, the scores, each sublayer and the logits.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
    lt_config_number(config, "embedding_multiplier", &model->embedding_scale);
    lt_config_number(config, "attention_multiplier", &model->score_scale);
    lt_config_number(config, "residual_multiplier", &model->sublayer_scale);
    double divisor = 1;
    lt_config_number(config, "logits_scaling", &divisor);
    model->logit_scale = 1 / divisor;
}

const lt_family lt_family_granite = {
    .defaults =
        {
            .vocab = 32000,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 2048,
            .epsilon = 1e-6,
            .eos_tokens = {2},
            .eos_count = 1,
            .embedding_scale = 1,
            .sublayer_scale = 1,
            .score_scale = 1,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
