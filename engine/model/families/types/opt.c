// OPT: learned positions from row 2 on, LayerNorm, biases and ReLU.
#include "model/families/family.h"

// OPT-350M alone norms the stream itself, has no final norm, and projects its embeddings.
static void refuse_post_norm(const lt_config *config, const lt_architecture *model) {
    bool before = true;
    int width = model->hidden;
    lt_config_flag(config, "do_layer_norm_before", &before);
    lt_config_count(config, "word_embed_proj_dim", &width);
    if (!before)
        lt_config_refuse(config, "do_layer_norm_before");
    if (width != model->hidden)
        lt_config_refuse(config, "word_embed_proj_dim");
    lt_config_refuse_if_set(config, "_remove_final_layer_norm");
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_universal_sizes(config, model);
    lt_read_size(config, "ffn_dim", LT_MAX_WIDTH, &model->intermediate);
    lt_read_activation(config, "activation_function", model);
    lt_read_attention_bias(config, "enable_bias", model);
    model->mlp_bias = model->qkv_bias;
    bool affine = true;
    lt_config_flag(config, "layer_norm_elementwise_affine", &affine);
    model->norm = affine ? LT_LAYER_NORM : LT_BARE_LAYER_NORM;
    lt_refuse_windows(config, model);
    refuse_post_norm(config, model);
}

const lt_family lt_family_opt = {
    .names =
        {
            .modules =
                {
                    [LT_EMBED_TOKENS] = "decoder.embed_tokens",
                    [LT_EMBED_POSITIONS] = "decoder.embed_positions",
                    [LT_BLOCK] = "decoder.layers",
                    [LT_ATTENTION_NORM] = "self_attn_layer_norm",
                    [LT_O_PROJ] = "self_attn.out_proj",
                    [LT_MLP_NORM] = "final_layer_norm",
                    [LT_UP_PROJ] = "fc1",
                    [LT_DOWN_PROJ] = "fc2",
                    [LT_FINAL_NORM] = "decoder.final_layer_norm",
                },
        },
    .defaults =
        {
            .vocab = 50272,
            .hidden = 768,
            .intermediate = 3072,
            .blocks = 12,
            .heads = 12,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .eos_tokens = {2},
            .eos_count = 1,
            .learned_positions = true,
            .position_offset = 2,
            .tied = true,
            .qkv_bias = true,
            .ungated = true,
            .activation = LT_FN_RELU,
        },
    .configure = configure,
};
