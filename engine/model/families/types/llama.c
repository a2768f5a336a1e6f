// Llama 1 to 3, SmolLM and SmolLM2. The other families say how they differ from it.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_llama = {
    .names =
        {
            .base = "model",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "embed_tokens",
                    [LT_BLOCK] = "layers",
                    [LT_ATTENTION_NORM] = "input_layernorm",
                    [LT_ATTENTION] = "self_attn",
                    [LT_Q_PROJ] = "self_attn.q_proj",
                    [LT_K_PROJ] = "self_attn.k_proj",
                    [LT_V_PROJ] = "self_attn.v_proj",
                    [LT_Q_NORM] = "self_attn.q_norm",
                    [LT_K_NORM] = "self_attn.k_norm",
                    [LT_Q_A_PROJ] = "self_attn.q_a_proj",
                    [LT_Q_A_NORM] = "self_attn.q_a_layernorm",
                    [LT_Q_B_PROJ] = "self_attn.q_b_proj",
                    [LT_DIRECT_Q_PROJ] = "self_attn.q_proj",
                    [LT_KV_A_PROJ] = "self_attn.kv_a_proj_with_mqa",
                    [LT_KV_A_NORM] = "self_attn.kv_a_layernorm",
                    [LT_KV_B_PROJ] = "self_attn.kv_b_proj",
                    [LT_SINKS] = "self_attn.sinks",
                    [LT_O_PROJ] = "self_attn.o_proj",
                    [LT_RECURRENT] = "linear_attn",
                    [LT_IN_PROJ_QKV] = "linear_attn.in_proj_qkv",
                    [LT_IN_PROJ_Z] = "linear_attn.in_proj_z",
                    [LT_IN_PROJ_B] = "linear_attn.in_proj_b",
                    [LT_IN_PROJ_A] = "linear_attn.in_proj_a",
                    [LT_CONVOLUTION] = "linear_attn.conv1d",
                    [LT_A_LOG] = "linear_attn.A_log",
                    [LT_DT_BIAS] = "linear_attn.dt_bias",
                    [LT_GATED_NORM] = "linear_attn.norm",
                    [LT_OUT_PROJ] = "linear_attn.out_proj",
                    [LT_MLP_NORM] = "post_attention_layernorm",
                    [LT_MLP] = "mlp",
                    [LT_ROUTER] = "mlp.gate",
                    [LT_EXPERTS] = "mlp.experts",
                    [LT_EXPERTS_GATE_UP] = "mlp.experts.gate_up_proj",
                    [LT_EXPERTS_GATE_UP_BIAS] = "mlp.experts.gate_up_proj_bias",
                    [LT_EXPERTS_DOWN] = "mlp.experts.down_proj",
                    [LT_EXPERTS_DOWN_BIAS] = "mlp.experts.down_proj_bias",
                    [LT_SELECTION_BIAS] = "mlp.gate.e_score_correction_bias",
                    [LT_SHARED_EXPERTS] = "mlp.shared_experts",
                    [LT_SHARED_GATE_PROJ] = "mlp.shared_experts.gate_proj",
                    [LT_SHARED_UP_PROJ] = "mlp.shared_experts.up_proj",
                    [LT_SHARED_DOWN_PROJ] = "mlp.shared_experts.down_proj",
                    [LT_SHARED_GATE] = "mlp.shared_expert_gate",
                    [LT_GATE_PROJ] = "mlp.gate_proj",
                    [LT_UP_PROJ] = "mlp.up_proj",
                    [LT_DOWN_PROJ] = "mlp.down_proj",
                    [LT_FINAL_NORM] = "norm",
                    [LT_LM_HEAD] = "lm_head",
                },
            .expert_projections = {"gate_proj", "up_proj", "down_proj"},
        },
    .defaults =
        {
            .vocab = 32000,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 2048,
            .epsilon = 1e-6,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
