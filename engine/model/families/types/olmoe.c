// OLMoE: Llama with experts, and norms on the queries and keys of all heads together.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_optional_number(config, "clip_qkv", &model->qkv_clip);
    // transformers applies it with flash attention, and with no other kind.
    lt_config_refuse_if_set(config, "sliding_window");
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_read_experts(config, "intermediate_size", model);
    lt_config_flag(config, "norm_topk_prob", &model->renormalised);
}

const lt_family lt_family_olmoe = {
    .defaults =
        {
            .vocab = 50304,
            .hidden = 2048,
            .intermediate = 2048,
            .blocks = 16,
            .heads = 16,
            .max_tokens = 4096,
            .epsilon = 1e-5,
            .qk_norm = LT_QK_ALL_HEADS,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .experts = 64,
            .top_k = 8,
            .expert_intermediate = 2048,
            .eos_tokens = {50279},
            .eos_count = 1,
        },
    .configure = configure,
};
