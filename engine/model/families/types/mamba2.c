// Mamba 2: each block is a norm and a recurrent mixer, with no attention and no MLP.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "vocab_size", LT_MAX_WIDTH, &model->vocab);
    lt_read_size(config, "hidden_size", LT_MAX_WIDTH, &model->hidden);
    lt_read_size(config, "num_hidden_layers", LT_MAX_BLOCKS, &model->blocks);
    lt_config_count(config, "max_position_embeddings", &model->max_tokens);
    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_flag(config, "use_bias", &model->recurrent_bias);
    lt_config_flag(config, "use_conv_bias", &model->convolution_bias);
    lt_read_step_limits(config, model);
    lt_read_recurrent_sizes(config,
                            (lt_recurrent_keys){.heads = "num_heads",
                                                .key_heads = "n_groups",
                                                .key_dim = "state_size",
                                                .value_dim = "head_dim",
                                                .convolution_width = "conv_kernel"},
                            model);
    lt_check_expansion(config, "expand", model);
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].mixer = LT_MIXER_RECURRENT;
    model->heads = model->recurrent.heads;
    model->kv_heads = model->recurrent.key_heads;
    model->head_dim = model->recurrent.value_dim;
}

const lt_family lt_family_mamba2 = {
    .names =
        {
            .base = "backbone",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "embeddings",
                    [LT_ATTENTION_NORM] = "norm",
                    // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): it joins the paths.
                    LT_MAMBA_MODULES(mixer),
                    [LT_FINAL_NORM] = "norm_f",
                },
        },
    .defaults =
        {
            .vocab = 32768,
            .hidden = 4096,
            .blocks = 64,
            .max_tokens = 1 << 18, // It has no positions, and so its config has no limit.
            .epsilon = 1e-5,
            .recurrent = {.heads = 128,
                          .key_heads = 8,
                          .key_dim = 128,
                          .value_dim = 64,
                          .convolution_width = 4},
            .convolution_bias = true,
            .activation = LT_FN_SILU,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
