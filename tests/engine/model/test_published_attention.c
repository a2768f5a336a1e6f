// The families with latent attention or ALiBi, as their publishers ship them. Each config has the
// published one's keys and spellings, with a fixture's sizes.
#include "draft.h"

#include "base/util.h"
#include "model/families/describe.h"

#include <math.h>

#define IDS "'bos_token_id': 0, 'eos_token_id': 0, 'vocab_size': 45, 'use_cache': true, "
#define LATENT                                                                                  \
    IDS "'attention_bias': true, 'attention_dropout': 0.0, 'hidden_act': 'silu', "              \
        "'hidden_size': 32, 'intermediate_size': 40, 'num_hidden_layers': 2, "                  \
        "'num_attention_heads': 4, 'num_key_value_heads': 4, 'kv_lora_rank': 10, "              \
        "'qk_nope_head_dim': 6, 'qk_rope_head_dim': 8, 'v_head_dim': 5, 'rms_norm_eps': 1e-3, " \
        "'max_position_embeddings': 64, 'rope_theta': 50, 'rope_scaling': {'beta_fast': 32, "   \
        "'beta_slow': 1, 'factor': 4, 'mscale': 1.0, 'mscale_all_dim': 0.707, "                 \
        "'original_max_position_embeddings': 16, 'type': 'yarn'}, 'aux_loss_alpha': 0.001, "    \
        "'first_k_dense_replace': 0, 'moe_intermediate_size': 10, 'moe_layer_freq': 1, "        \
        "'n_group': 3, 'topk_group': 2, 'n_routed_experts': 9, 'n_shared_experts': 2, "         \
        "'num_experts_per_tok': 2, 'routed_scaling_factor': 1.7, 'seq_aux': true, "             \
        "'pretraining_tp': 1, 'tie_word_embeddings': false, 'auto_map': {'AutoConfig': 'x.Y'}, "
#define V3                                                                         \
    LATENT "'ep_size': 1, 'norm_topk_prob': true, 'num_nextn_predict_layers': 1, " \
           "'q_lora_rank': 14, 'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc', "
#define FALCON                                                                        \
    IDS "'model_type': 'falcon', 'hidden_size': 24, 'ffn_hidden_size': 40, "          \
        "'num_hidden_layers': 2, 'layer_norm_epsilon': 1e-3, 'hidden_dropout': 0.0, " \
        "'apply_residual_connection_post_layernorm': false, "

static draft *open_with_config(const char *fixture, const char *config) {
    draft *d = draft_open(fixture);
    json_object_clear(d->config);
    draft_patch(d, config);
    return d;
}

static void expect_same_and_close(draft *d) {
    draft_save(d, 2);
    draft_expect_same(d);
    draft_close(d);
}

Test(published_attention, configs) {
    static const char *const cases[][2] = {
        {"deepseek_v3", "{" V3 "'model_type': 'deepseek_v3'}"},
        {"deepseek_v3", "{" V3 "'model_type': 'kimi_k2'}"},
        {"deepseek_v2",
         "{" LATENT
         "'model_type': 'deepseek_v2', 'q_lora_rank': null, 'mlp_bias': true, 'norm_topk_prob': "
         "false, 'scoring_func': 'softmax', 'topk_method': 'group_limited_greedy'}"},
        {"falcon",
         "{" FALCON "'num_attention_heads': 6, 'alibi': false, 'bias': false, 'multi_query': true, "
         "'new_decoder_architecture': false, 'parallel_attn': true}"},
        {"falcon_grouped",
         "{" FALCON "'num_attention_heads': 6, 'num_kv_heads': 2, 'bias': true, 'multi_query': "
         "true, 'new_decoder_architecture': true, 'parallel_attn': true}"},
        {"falcon_alibi",
         "{" FALCON "'num_attention_heads': 12, 'alibi': true, 'bias': true, 'multi_query': false, "
         "'new_decoder_architecture': false, 'parallel_attn': false}"},
        {"mpt",
         "{" IDS
         "'model_type': 'mpt', 'd_model': 24, 'n_heads': 3, 'n_layers': 2, 'expansion_ratio': 4, "
         "'max_seq_len': 2048, 'emb_pdrop': 0, 'embedding_fraction': 1.0, 'init_config': {'name': "
         "'kaiming_normal_'}, 'learned_pos_emb': true, 'logit_scale': null, 'no_bias': true, "
         "'norm_type': 'low_precision_layernorm', 'layer_norm_epsilon': 1e-3, 'attn_config': "
         "{'alibi': true, 'alibi_bias_max': 5, 'attn_impl': 'torch', 'attn_pdrop': 0, 'attn_type': "
         "'multihead_attention', 'attn_uses_sequence_id': false, 'clip_qkv': 1.5, 'prefix_lm': "
         "false, 'qk_ln': false, 'softmax_scale': 0.5}}"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++)
        expect_same_and_close(open_with_config(cases[i][0], cases[i][1]));
}

Test(published_attention, bloom_has_no_base_and_older_keys) {
    draft *d = open_with_config(
        "bloom",
        "{" IDS "'model_type': 'bloom', 'n_embed': 24, 'n_inner': null, 'n_layer': 2, "
        "'num_attention_heads': 6, 'layer_norm_epsilon': 1e-3, "
        "'apply_residual_connection_post_layernorm': false, 'attention_softmax_in_fp32': true, "
        "'bias_dropout_fusion': true, 'masked_softmax_fusion': true, 'offset_alibi': 100, "
        "'pretraining_tp': 4, 'skip_bias_add': true, 'slow_but_exact': false, 'seq_length': 2048}");
    draft_replace_prefix(d, "transformer.", "");
    expect_same_and_close(d);
}

Test(published_attention, glm_counts_its_dense_blocks_and_has_one_that_drafts) {
    draft *d = draft_open("glm4_moe_lite");
    draft_patch(
        d, "{'topk_method': 'noaux_tc', 'partial_rotary_factor': 1.0, 'rope_theta': 10000, "
           "'rope_scaling': null, 'rope_parameters': 'absent', 'num_nextn_predict_layers': 1}");
    draft_add(d, "model.layers.2.eh_proj.weight", "model.layers.0.self_attn.o_proj.weight");
    draft_add(d, "model.layers.2.shared_head.norm.weight", "model.norm.weight");
    expect_same_and_close(d);

    json_t *config = json_pack("{sssi}", "model_type", "glm4_moe_lite", "first_k_dense_replace", 1);
    lt_description description;
    lt_error err = {0};
    cr_assert_eq(lt_description_read(config, NULL, &description, &err), LT_OK, "%s", err.message);
    cr_expect(description.architecture.kinds[0].dense && !description.architecture.kinds[1].dense);
    json_decref(config);
}

Test(published_attention, other_mathematics_is_refused_by_name) {
    static const struct {
        const char *fixture, *patch;
        lt_code code;
        const char *mentions;
    } cases[] = {
        {"deepseek_v3", "{'moe_layer_freq': 2}", LT_UNIMPLEMENTED, "moe_layer_freq"},
        {"deepseek_v3", "{'scoring_func': 'softmax'}", LT_UNIMPLEMENTED, "scoring_func"},
        {"deepseek_v3", "{'topk_method': 'greedy'}", LT_UNIMPLEMENTED, "topk_method"},
        {"deepseek_v3", "{'num_key_value_heads': 2}", LT_INVALID_ARGUMENT, "num_key_value_heads"},
        {"deepseek_v3", "{'qk_rope_head_dim': 7}", LT_INVALID_ARGUMENT, "qk_rope_head_dim"},
        {"deepseek_v2", "{'norm_topk_prob': true}", LT_UNIMPLEMENTED, "norm_topk_prob"},
        {"deepseek_v2", "{'n_group': null}", LT_INVALID_ARGUMENT, "n_group"},
        {"glm4_moe_lite", "{'mlp_layer_types': 'absent'}", LT_UNIMPLEMENTED, "first_k_dense"},
        {"glm4_moe_lite", "{'mlp_layer_types': ['dense', 3]}", LT_INVALID_ARGUMENT, "block 1"},
        {"bloom", "{'apply_residual_connection_post_layernorm': true}", LT_UNIMPLEMENTED,
         "apply_residual"},
        {"bloom", "{'slow_but_exact': true, 'pretraining_tp': 2}", LT_UNIMPLEMENTED, "slow_but"},
        {"falcon", "{'num_ln_in_parallel_attn': 2}", LT_INVALID_ARGUMENT, "num_ln_in_parallel"},
        {"falcon_grouped", "{'parallel_attn': false}", LT_INVALID_ARGUMENT, "parallel_attn"},
        {"falcon_grouped", "{'num_kv_heads': 4}", LT_INVALID_ARGUMENT, "num_kv_heads"},
        {"mpt", "{'attn_config': {'alibi': false}}", LT_UNIMPLEMENTED, "attn_config.alibi"},
        {"mpt", "{'attn_config': {'prefix_lm': true}}", LT_UNIMPLEMENTED, "prefix_lm"},
        {"mpt", "{'attn_config': {'qk_ln': true}}", LT_UNIMPLEMENTED, "qk_ln"},
        {"mpt", "{'attn_config': {'attn_type': 'multiquery_attention'}}", LT_UNIMPLEMENTED,
         "attn_type"},
        {"mpt", "{'no_bias': false}", LT_UNIMPLEMENTED, "no_bias"},
        {"mpt", "{'logit_scale': 'inv_sqrt_d_model'}", LT_UNIMPLEMENTED, "logit_scale"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open(cases[i].fixture);
        draft_patch(d, cases[i].patch);
        expect_refused_and_close(d, cases[i].code, cases[i].mentions);
    }
}
