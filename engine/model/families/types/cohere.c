// Command R: parallel blocks with one norm, a rotary on adjacent pairs, and scaled logits.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "layer_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_number(config, "logit_scale", &model->logit_scale);
    lt_config_refuse_if_set(config, "use_qk_norm"); // whose gains differ from head to head
}

const lt_family lt_family_cohere = {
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
            .rope = {.theta = 5e5, .interleaved = true},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
