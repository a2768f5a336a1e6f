// Qwen3-Next: the blocks of Qwen3.5's mixtures, with the delta net's projections stored fused.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_qwen_hybrid(config, model);
    lt_read_qwen_mixture(config, model);
}

const lt_family lt_family_qwen3_next = {
    .names =
        {
            .modules =
                {
                    [LT_IN_PROJ_QKVZ] = "linear_attn.in_proj_qkvz",
                    [LT_IN_PROJ_BA] = "linear_attn.in_proj_ba",
                    LT_QWEN_SHARED_EXPERT,
                },
        },
    .defaults =
        {
            LT_QWEN_HYBRID_DEFAULTS,
            .vocab = 151936,
            .hidden = 2048,
            .intermediate = 5632,
            .blocks = 48,
            .kv_heads = 2,
            .stored_by_key_head = true,
            .experts = 512,
            .top_k = 10,
            .expert_intermediate = 512,
            .renormalised = true,
            .shared_intermediate = 512,
            .shared_gate = true,
        },
    .configure = configure,
};
