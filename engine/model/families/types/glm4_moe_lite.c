// GLM-4.7-Flash: DeepSeek-V3's block, with a list that says which blocks are dense.
#include "model/families/family.h"

#include <string.h>

// transformers passes over this family's first_k_dense_replace.
static void read_dense_blocks(const lt_config *config, lt_architecture *model) {
    const json_t *types = lt_config_by_block(config, "mlp_layer_types", model->blocks);
    for (int i = 0; i < model->blocks; i++) {
        const char *type = !types ? (i == 0 ? "dense" : "sparse")
                                  : json_string_value(json_array_get(types, (size_t)i));
        const bool dense = type && strcmp(type, "dense") == 0;
        if (!dense && !(type && strcmp(type, "sparse") == 0))
            lt_config_fail(config, "mlp_layer_types", "must have dense or sparse for block %d", i);
        if (!types && dense != model->kinds[i].dense)
            lt_config_refuse(config, "first_k_dense_replace");
        model->kinds[i].dense = dense;
    }
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_latent_options(config, model);
    int synonym = model->latent.rotary_dim;
    lt_config_count(config, "head_dim", &synonym);
    if (synonym != model->latent.rotary_dim)
        lt_config_fail(config, "head_dim", "is %d, and must equal qk_rope_head_dim", synonym);
    lt_config_flag(config, "rope_interleave", &model->latent.sorts_pairs);
    lt_read_deepseek_mixture(config, 1, 1, model);
    lt_check_deepseek_routing(config, model);
    read_dense_blocks(config, model);
}

const lt_family lt_family_glm4_moe_lite = {
    .defaults =
        {
            .vocab = 154880,
            .hidden = 2048,
            .intermediate = 10240,
            .blocks = 47,
            .heads = 20,
            .head_dim = 256,
            .value_dim = 256,
            .max_tokens = 202752,
            .epsilon = 1e-5,
            .latent = {.kv_rank = 512, .query_rank = 768, .rotary_dim = 64, .sorts_pairs = true},
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .experts = 64,
            .top_k = 4,
            .expert_intermediate = 1536,
            .renormalised = true,
            .routed_scale = 1.8,
            .sigmoid_routing = true,
            .expert_groups = 1,
            .chosen_groups = 1,
            .eos_tokens = {1},
            .eos_count = 1,
        },
    .configure = configure,
};
