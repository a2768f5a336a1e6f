// BLOOM and BLOOMZ: ALiBi, a norm on the embeddings, and qkv interleaved by head.
#include "model/families/family.h"

// Nothing in the model limits a run's length, so the config's training length does.
static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "n_layer", LT_MAX_BLOCKS, &model->blocks);
    lt_read_size(config, "n_head", LT_MAX_WIDTH, &model->heads);
    lt_config_count(config, "seq_length", &model->max_tokens);
    lt_read_universal_sizes(config, model);
    lt_read_size(config, "n_embed", LT_MAX_WIDTH, &model->hidden);
    model->intermediate = 4 * model->hidden;
    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_config_refuse_if_set(config, "apply_residual_connection_post_layernorm");
    lt_refuse_windows(config, model);

    int slices = 1; // With these two, transformers drops the biases of both sublayers' outputs.
    lt_config_count(config, "pretraining_tp", &slices);
    bool sliced = false;
    lt_config_flag(config, "slow_but_exact", &sliced);
    if (sliced && slices > 1)
        lt_config_refuse(config, "slow_but_exact");
}

const lt_family lt_family_bloom = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "word_embeddings",
                    [LT_EMBED_NORM] = "word_embeddings_layernorm",
                    [LT_BLOCK] = "h",
                    [LT_ATTENTION] = "self_attention",
                    [LT_QKV_PROJ] = "self_attention.query_key_value",
                    [LT_O_PROJ] = "self_attention.dense",
                    [LT_UP_PROJ] = "mlp.dense_h_to_4h",
                    [LT_DOWN_PROJ] = "mlp.dense_4h_to_h",
                    [LT_FINAL_NORM] = "ln_f",
                },
            .attention_adds = true,
            .mlp_adds = true,
        },
    .defaults =
        {
            .vocab = 250880,
            .hidden = 64,
            .blocks = 2,
            .heads = 8,
            .max_tokens = 2048,
            .embedding_norm = true,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .epsilon = 1e-5,
            .qkv_bias = true,
            .o_bias = true,
            .interleaved_qkv = true,
            .alibi = 8,
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU_TANH,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
