// The names in the tree. test_families.c holds what they name against transformers.
#include "harness.h"

#include "base/util.h"

#include <limits.h>
#include <stdio.h>

static rig *open_fixture(const char *name) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/tests/fixtures/%s", LT_SOURCE_DIR, name);
    return rig_open(folder);
}

#define HEADS "layers.1.self_attn.attention_"

Test(tree, aliases_lead_to_the_standard_path) {
    static const struct {
        const char *fixture, *alias, *path; // no path: there must be no such name
    } cases[] = {
        {"gpt2", "transformer.h.1.mlp.output", "layers.1.mlp.mlp_output"},
        {"gpt2", "h.1.mlp.c_proj.input", "layers.1.mlp.mlp_neurons"},
        {"gpt2", "embed_tokens.input", "input_ids"},
        {"gpt2", "lm_head.output", "logits"},
        {"gpt2", "transformer.h.1.attn.c_attn.output", "layers.1.self_attn.qkv_proj.output"},
        {"gpt2", "h.1.attn.c_attn.weight", "transformer.h.1.attn.c_attn.weight"},
        {"gpt2", "hook_embed", "token_embeddings"},
        {"gpt2", "hook_pos_embed", "embed_positions.output"},
        {"gpt2", "blocks.1.hook_resid_pre", "layers.1.layer_input"},
        {"gpt2", "blocks.1.hook_resid_mid", "layers.1.layer_mid"},
        {"gpt2", "blocks.1.hook_resid_post", "layers.1.layer_output"},
        {"gpt2", "blocks.1.hook_mlp_in", "layers.1.mlp_norm.input"},
        {"gpt2", "blocks.1.attn.hook_q", HEADS "queries"},
        {"gpt2", "blocks.1.attn.hook_rot_q", NULL},
        {"gpt2", "blocks.1.attn.hook_attn_scores", HEADS "scores"},
        {"gpt2", "blocks.1.attn.hook_pattern", HEADS "probabilities"},
        {"gpt2", "blocks.1.attn.hook_z", HEADS "head_outputs"},
        {"gpt2", "blocks.1.attn.hook_result", HEADS "head_contributions"},
        {"gpt2", "blocks.1.mlp.hook_pre", "layers.1.mlp.up_proj.output"},
        {"gpt2", "blocks.1.mlp.hook_pre_linear", NULL},
        {"gpt2", "blocks.1.mlp.hook_post", "layers.1.mlp.mlp_neurons"},
        {"llama", "model.layers.1.mlp.gate_up_proj.output", "layers.1.mlp.gate_up_proj.output"},
        {"llama", "layers.1.post_attention_layernorm.output", "layers.1.mlp_norm_output"},
        {"llama", "blocks.1.attn.hook_k", HEADS "keys_prerope"},
        {"llama", "blocks.1.attn.hook_rot_k", HEADS "keys"},
        {"llama", "blocks.1.attn.hook_v", HEADS "values"},
        {"llama", "blocks.1.mlp.hook_pre", "layers.1.mlp.gate_proj.output"},
        {"llama", "blocks.1.mlp.hook_pre_linear", "layers.1.mlp.up_proj.output"},
        {"llama", "hook_pos_embed", NULL},
        {"qwen3", "blocks.1.attn.hook_q", "layers.1.self_attn.q_norm.input"},
        {"smollm3", "blocks.1.attn.hook_q", HEADS "queries"},
        {"olmo", "blocks.1.attn.hook_v", NULL},
        {"olmo2", "blocks.1.attn.hook_q", NULL},
        {"olmo2", "blocks.1.hook_mlp_in", "layers.1.mlp_input"},
        {"gemma2", "layers.1.post_attention_layernorm.output", HEADS "output"},
        {"gemma2", "blocks.1.hook_attn_out", HEADS "output"},
        {"gemma2", "blocks.1.hook_mlp_out", "layers.1.mlp.mlp_output"},
        {"gemma2", "model.layers.1.mlp.output", "layers.1.mlp.output"},
        {"gemma2", "lm_head.output", "lm_head.output"},
        {"olmoe", "model.layers.1.mlp.gate.output", "layers.1.mlp.router_logits"},
        {"mixtral", "model.layers.1.mlp.experts.output", "layers.1.mlp.routed_output"},
        {"qwen3_5_text", "layers.0.linear_attn.states", "layers.0.linear_attn.state_output"},
        {"mamba2", "backbone.layers.1.mixer.output", "layers.1.linear_attn.attention_output"},
        {"gpt_neox", "embed_out.weight", "lm_head.weight"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        rig *r = open_fixture(cases[i].fixture);
        const char *alias = cases[i].alias;
        if (cases[i].path)
            cr_expect_str_eq(rig_node(r, alias)->path, cases[i].path, "%s", alias);
        else
            cr_expect_null(lt_tree_find(lt_model_tree(r->model), alias, strlen(alias)), "%s",
                           alias);
        rig_close(r);
    }
}

Test(tree, what_a_family_lacks_has_a_reason) {
    static const char *const cases[][3] = {
        {"gpt2", HEADS "queries_prerope", "learned positions"},
        {"gpt2", "layers.1.mlp.gate_proj.output", "no gate"},
        {"llama", "layers.1.mlp.router_logits", "dense"},
        {"llama", "layers.1.mlp.expert_indices", "dense"},
        {"llama", "layers.1.mlp.expert_weights", "dense"},
        {"qwen3_moe", "layers.1.mlp.router_logits", "this block is dense"},
        {"qwen3_moe", "layers.0.mlp.mlp_neurons", "mixture of experts"},
        {"olmoe", "blocks.1.mlp.hook_pre", "mixture of experts"},
        {"mixtral", "layers.1.mlp.down_proj.output", "mixture of experts"},
        {"smollm3", HEADS "keys_prerope", "this block has no rotary"},
        {"olmo2", "layers.1.attention_norm_output", "after each sublayer"},
        {"olmo3", "layers.1.mlp_norm_output", "after each sublayer"},
        {"llama", HEADS "premix", "no gate"},
        {"llama", "layers.1.linear_attn.decays", "no recurrent blocks"},
        {"qwen3_5_text", "layers.1.linear_attn.state", "this block attends"},
        {"qwen3_5_text", "blocks.0.attn.hook_pattern", "this block is recurrent"},
        {"mamba2", "layers.1.mlp.mlp_output", "no MLP"},
        {"gpt_neox", "blocks.1.hook_resid_mid", "parallel"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        rig *r = open_fixture(cases[i][0]);
        const lt_node *node = rig_node(r, cases[i][1]);
        cr_expect(!node->editable && node->unavailable && strstr(node->unavailable, cases[i][2]),
                  "%s", cases[i][1]);
        rig_close(r);
    }
}

// Paths are resolved on this promise.
static void expect_block_number(const lt_node *node, const char *name, bool in_block) {
    int block = -1;
    for (const char *dot = name; block < 0 && (dot = strchr(dot, '.')); dot++)
        if (dot[1] >= '0' && dot[1] <= '9')
            block = dot[1] - '0';
    cr_expect_eq(block, in_block ? node->block : -1, "%s", name);
}

Test(tree, flags_axes_and_block_numbers) {
    rig *r = open_fixture("gpt_neox");
    const lt_tree *tree = lt_model_tree(r->model);
    for (const lt_node *node = tree->nodes; node < tree->nodes + tree->count; node++) {
        cr_expect_eq(node->mounted, strstr(node->path, "self_attn.attn.") != NULL, "%s",
                     node->path);
        cr_expect_eq(node->weight, strcmp(node->axes[0], "tokens") != 0, "%s", node->path);
        const bool in_block = strstr(node->path, "layers.") != NULL;
        expect_block_number(node, node->path, in_block);
        for (int i = 0; i < node->alias_count; i++)
            expect_block_number(node, node->aliases[i], in_block);
    }
    cr_expect(!rig_node(r, "input_ids")->editable && rig_node(r, "input_ids")->dtype == LT_I32);
    cr_expect(!rig_node(r, HEADS "head_contributions")->editable);
    cr_expect_str_eq(rig_node(r, HEADS "scores")->axes[2], "keys");
    cr_expect_str_eq(rig_node(r, HEADS "keys")->axes[1], "kv_heads");
    cr_expect_str_eq(rig_node(r, "lm_head.weight")->axes[0], "vocab");
    rig_close(r);
}
