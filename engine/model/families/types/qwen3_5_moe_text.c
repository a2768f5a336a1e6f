// Qwen3.5's mixtures: every block has routed experts, whose weights add up to 1, and a shared one.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_qwen_hybrid(config, model);
    lt_read_experts(config, "moe_intermediate_size", model);
    if (model->experts == 0)
        lt_config_refuse(config, "num_experts");
    lt_read_size(config, "shared_expert_intermediate_size", LT_MAX_WIDTH,
                 &model->shared_intermediate);
    lt_config_refuse_if_set(config, "mlp_only_layers");
}

const lt_family lt_family_qwen3_5_moe_text = {
    .names = {.modules = {LT_QWEN_SHARED_EXPERT}},
    .defaults =
        {
            LT_QWEN_HYBRID_DEFAULTS,
            .vocab = 248320,
            .hidden = 2048,
            .blocks = 40,
            .kv_heads = 2,
            .experts = 256,
            .top_k = 8,
            .expert_intermediate = 512,
            .renormalised = true,
            .shared_intermediate = 512,
            .shared_gate = true,
        },
    .configure = configure,
};
