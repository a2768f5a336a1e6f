#include "model/families/mixtures.h"

#include "base/util.h"
#include "model/families/options.h"

// transformers takes these for one another in most families.
static void read_expert_count(const lt_config *config, lt_architecture *model) {
    static const char *const keys[] = {"num_experts", "num_local_experts", "n_routed_experts"};
    const char *first = NULL;
    for (int i = 0; i < LT_COUNT(keys); i++) {
        if (!lt_config_has(config, keys[i]))
            continue;
        int count = model->experts;
        lt_config_optional_count(config, keys[i], &count);
        if (count > 0) // With none, the blocks are dense.
            lt_read_size(config, keys[i], LT_MAX_EXPERTS, &count);
        if (first && count != model->experts)
            lt_config_fail(config, keys[i], "is %d, and must equal %s", count, first);
        model->experts = count;
        first = keys[i];
    }
}

void lt_read_top_k(const lt_config *config, const char *key, lt_architecture *model) {
    lt_config_count(config, key, &model->top_k);
    if (model->experts > 0 && model->top_k > model->experts)
        lt_config_fail(config, key, "is %d, and there are only %d experts", model->top_k,
                       model->experts);
}

void lt_read_experts(const lt_config *config, const char *width_key, lt_architecture *model) {
    read_expert_count(config, model);
    lt_read_size(config, width_key, LT_MAX_WIDTH, &model->expert_intermediate);
    lt_read_top_k(config, "num_experts_per_tok", model);
}

static void read_qwen_dense_blocks(const lt_config *config, lt_architecture *model) {
    int period = 1;
    lt_config_count(config, "decoder_sparse_step", &period);
    for (int block = 0; block < model->blocks; block++)
        model->kinds[block].dense = (block + 1) % period != 0;

    const json_t *listed = lt_config_get(config, "mlp_only_layers");
    bool sound = !listed || json_is_array(listed);
    for (size_t i = 0; i < json_array_size(listed); i++) {
        int block = model->blocks;
        sound &= lt_json_whole(json_array_get(listed, i), &block);
        if (block < model->blocks)
            model->kinds[block].dense = true;
    }
    if (!sound)
        lt_config_fail(config, "mlp_only_layers", "must be a list of blocks' numbers");
}

void lt_read_qwen_mixture(const lt_config *config, lt_architecture *model) {
    lt_read_experts(config, "moe_intermediate_size", model);
    lt_config_flag(config, "norm_topk_prob", &model->renormalised);
    read_qwen_dense_blocks(config, model);
    if (model->shared_gate)
        lt_read_size(config, "shared_expert_intermediate_size", LT_MAX_WIDTH,
                     &model->shared_intermediate);
}

static void read_groups(const lt_config *config, lt_architecture *model) {
    lt_config_count(config, "n_group", &model->expert_groups);
    lt_config_count(config, "topk_group", &model->chosen_groups);
    const int groups = model->expert_groups, chosen = model->chosen_groups;
    if (groups == chosen || groups == 0) {
        model->expert_groups = 0;
        return;
    }
    const int least = model->sigmoid_routing ? 2 : 1; // as many as make up a group's score
    if (model->experts % groups != 0 || model->experts / groups < least)
        lt_config_fail(config, "n_group",
                       "is %d, and must divide the %d experts into groups of %d or more", groups,
                       model->experts, least);
    else if (chosen > groups || chosen * (model->experts / groups) < model->top_k)
        lt_config_fail(config, "topk_group",
                       "is %d, and must be at most n_group, and hold the %d experts of a token",
                       chosen, model->top_k);
}

void lt_read_deepseek_mixture(const lt_config *config, int shared, int dense,
                              lt_architecture *model) {
    lt_read_experts(config, "moe_intermediate_size", model);
    lt_config_flag(config, "norm_topk_prob", &model->renormalised);
    if (model->routed_scale == 0)
        model->routed_scale = 1;
    lt_config_number(config, "routed_scaling_factor", &model->routed_scale);
    read_groups(config, model);

    lt_config_optional_count(config, "n_shared_experts", &shared);
    if ((int64_t)shared * model->expert_intermediate > LT_MAX_WIDTH)
        lt_config_fail(config, "n_shared_experts", "is %d, which makes them wider than %d", shared,
                       LT_MAX_WIDTH);
    else
        model->shared_intermediate = shared * model->expert_intermediate;

    lt_config_optional_count(config, "first_k_dense_replace", &dense);
    for (int block = 0; block < model->blocks; block++)
        model->kinds[block].dense = block < dense;
}
