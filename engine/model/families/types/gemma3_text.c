// Gemma 3: Gemma 2's block with query and key norms in place of the scores' soft cap, and five
// sliding blocks in six, which have a rotary of their own.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    int period = 6;
    lt_config_count(config, "sliding_window_pattern", &period);
    lt_read_gemma_options(config, model, period);
    lt_config_number(config, "rope_local_base_freq", &model->sliding_rope.theta);
    lt_read_rope_by_layer_type(config, model);
}

const lt_family lt_family_gemma3_text = {
    .names =
        {
            .modules =
                {
                    [LT_ATTENTION_POST_NORM] = "post_attention_layernorm",
                    [LT_MLP_POST_NORM] = "post_feedforward_layernorm",
                    [LT_MLP_NORM] = "pre_feedforward_layernorm",
                },
        },
    .defaults =
        {
            .vocab = 262208,
            .hidden = 2304,
            .intermediate = 9216,
            .blocks = 26,
            .heads = 8,
            .kv_heads = 4,
            .head_dim = 256,
            .max_tokens = 131072,
            .scaled_embeddings = true,
            .tied = true,
            .norm = LT_GEMMA_NORM,
            .epsilon = 1e-6,
            .window = 4096,
            .norms = LT_NORMS_AROUND,
            .qk_norm = LT_QK_EACH_HEAD,
            .rope = {.theta = 1e6},
            .sliding_rope = {.theta = 1e4},
            .activation = LT_FN_GELU_TANH,
            .eos_tokens = {1},
            .eos_count = 1,
        },
    .configure = configure,
};
