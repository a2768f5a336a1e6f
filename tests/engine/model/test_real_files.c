// Checkpoints as people really save them give the bits that clean ones do.
#include "draft.h"

#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void expect_same_and_close(draft *d, int shards) {
    draft_save(d, shards);
    draft_expect_same(d);
    draft_close(d);
}

#define OLD_ROPE "{'rope_parameters': 'absent', "
#define SCALED "'factor': 4, 'original_max_position_embeddings': 16"

Test(real_files, other_spellings_of_a_config) {
    static const char *const cases[][2] = {
        {"gpt2", "{'n_inner': 128.0, 'activation_function': 'absent', 'scale_attn_weights': 1}"},
        {"gpt2", "{'n_embd': 'absent', 'hidden_size': 32, 'tie_word_embeddings': 'absent'}"},
        {"llama", OLD_ROPE "'rope_theta': 10000, 'rope_scaling': null, 'head_dim': null}"},
        {"llama", OLD_ROPE "'hidden_act': 'absent', 'mlp_bias': 'absent', 'head_dim': 'absent'}"},
        {"llama", "{'quantization_config': null, 'pruned_heads': {}, 'is_causal': true}"},
        {"llama3", OLD_ROPE "'rope_theta': 50, 'rope_scaling': {'type': 'llama3', " SCALED
                            ", 'low_freq_factor': 1, 'high_freq_factor': 2}}"},
        {"gpt_neox", OLD_ROPE "'rotary_pct': 0.5, 'rotary_emb_base': 10000}"},
        {"gemma2", OLD_ROPE "'layer_types': 'absent', 'attn_logit_softcapping': 3}"},
        {"gemma3_text", OLD_ROPE
         "'rope_theta': 50, 'rope_local_base_freq': 200, 'layer_types': 'absent', "
         "'sliding_window_pattern': 2, 'rope_scaling': {'rope_type': 'linear', 'factor': 4}}"},
        {"gemma4_unified_text", "{'per_layer_config': 'absent', 'global_head_dim': 16, "
                                "'num_global_key_value_heads': 1, 'rope_parameters': 'absent'}"},
        {"gemma4_text",
         "{'per_layer_config': 'absent', 'global_head_dim': 16, 'num_global_key_value_heads': 1, "
         "'use_bidirectional_attention': 'vision'}"},
        {"gpt_oss",
         OLD_ROPE "'layer_types': 'absent', 'swiglu_limit': 7.0, 'experts_per_token': 2}"},
        {"glm4_moe", OLD_ROPE "'partial_rotary_factor': 0.5, 'num_nextn_predict_layers': 1}"},
        {"qwen2_moe", "{'layer_types': 'absent', 'qkv_bias': 'absent'}"},
        {"gemma4_mixture", "{'per_layer_config': 'absent', 'global_head_dim': 16, "
                           "'num_global_key_value_heads': 2, 'expert_intermediate_size': null}"},
        {"gptj", "{'rotary': true, 'scale_attn_weights': true, 'tie_word_embeddings': 'absent'}"},
        {"gpt_neo", "{'attention_layers': 'absent', 'summary_type': 'cls_index'}"},
        {"opt", "{'enable_bias': 'absent', 'layer_norm_elementwise_affine': 'absent', "
                "'prefix': '</s>', 'tie_word_embeddings': 'absent'}"},
        {"gemma", OLD_ROPE "'rope_scaling': null, 'hidden_activation': 'gelu_pytorch_tanh'}"},
        {"phi", OLD_ROPE "'rope_theta': 10000.0, 'rope_scaling': null}"},
        {"phi3", OLD_ROPE "'rope_theta': 50, 'partial_rotary_factor': 0.75, 'full_attn_mod': 1, "
                          "'lm_head_bias': false, 'rope_scaling': {'type': 'longrope', "
                          "'short_factor': [1, 1.5, 3], 'long_factor': [2, 5, 9]}}"},
        {"granite", OLD_ROPE "'rope_theta': 10000.0, 'rope_scaling': null}"},
        {"cohere2",
         OLD_ROPE "'layer_types': 'absent', 'sliding_window_pattern': 2, "
                  "'layer_switch': 2, 'rotary_pct': 1.0, 'position_embedding_type': 'rope_gptj', "
                  "'order_of_interleaved_layers': 'local_attn_first'}"},
        {"olmo3",
         "{'rope_parameters': {'sliding_attention': {'rope_theta': 200}}, 'rope_theta': 50, "
         "'rope_scaling': {'rope_type': 'yarn', " SCALED "}}"},
        {"mixtral", OLD_ROPE "'rope_theta': 1e6, 'num_local_experts': 'absent', 'num_experts': 4}"},
        {"olmoe", "{'num_experts': 'absent', 'num_local_experts': 5, 'norm_topk_prob': 'absent'}"},
        {"qwen3_moe", "{'num_experts': 6, 'mlp_only_layers': [7, 1], 'sliding_window': 2}"},
        {"qwen2", "{'layer_types': 'absent'}"},
        {"qwen3", "{'layer_types': 'absent', 'sliding_window': 2, 'max_window_layers': 0}"},
        {"smollm3", "{'no_rope_layers': 'absent', 'no_rope_layer_interval': 2}"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open(cases[i][0]);
        draft_patch(d, cases[i][1]);
        expect_same_and_close(d, 1);
    }
}

Test(real_files, a_byte_order_mark) {
    draft *d = draft_open("qwen3");
    draft_save(d, 1);
    char *config = json_dumps(d->config, 0);
    draft_write(d, "config.json", lt_arena_printf(&d->arena, "\xef\xbb\xbf%s\r\n", config));
    draft_expect_same(d);
    free(config);
    draft_close(d);
}

// Its text model is inside a multimodal one, and blocks that borrow keys have unused projections.
Test(real_files, gemma4_as_it_is_published) {
    draft *d = draft_open("gemma4_text");
    draft_add(d, "model.layers.2.self_attn.k_proj.weight",
              "model.layers.0.self_attn.k_proj.weight");
    draft_add(d, "model.layers.2.self_attn.k_norm.weight",
              "model.layers.0.self_attn.k_norm.weight");
    draft_replace_prefix(d, "model.", "model.language_model.");
    draft_add(d, "model.audio_tower.layers.0.norm_out.weight", "model.language_model.norm.weight");
    d->config = json_pack("{ssso}", "model_type", "gemma4", "text_config", d->config);
    expect_same_and_close(d, 2);
}

Test(real_files, ministral3_as_it_is_published) {
    draft *d = draft_open("ministral3");
    draft_replace_prefix(d, "", "language_model.");
    d->config = json_pack("{ssso}", "model_type", "mistral3", "text_config", d->config);
    expect_same_and_close(d, 2);
}

// Its config is flat, and its text model's tensors have no prefix of their own.
Test(real_files, qwen2_5_vl_as_it_is_published) {
    draft *d = draft_open("qwen2");
    draft_patch(d, OLD_ROPE "'model_type': 'qwen2_5_vl', 'rope_theta': 10000, 'vision_config': {}, "
                            "'rope_scaling': {'type': 'mrope', 'mrope_section': [2, 1, 1]}}");
    draft_add(d, "visual.blocks.0.norm1.weight", "model.norm.weight");
    draft_save(d, 2);
    draft_expect_same(d);
    draft_patch(d, "{'model_type': 'qwen2'}");
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "mrope");
}

Test(real_files, qwen3_vl_as_it_is_published) {
    draft *d = draft_open("qwen3");
    draft_patch(d, OLD_ROPE "'model_type': 'qwen3_vl_text', 'rope_theta': 10000, 'rope_scaling': "
                            "{'rope_type': 'default', 'mrope_interleaved': true, "
                            "'mrope_section': [4, 2, 2]}}");
    draft_replace_prefix(d, "model.", "model.language_model.");
    draft_add(d, "model.visual.blocks.0.norm1.weight", "model.language_model.norm.weight");
    d->config = json_pack("{ssso}", "model_type", "qwen3_vl", "text_config", d->config);
    expect_same_and_close(d, 2);
}

Test(real_files, shards) {
    expect_same_and_close(draft_open("llama3"), 3);
    expect_same_and_close(draft_open("gpt2"), 2);
}

// The fixture has them stacked.
Test(real_files, experts_one_by_one_in_shards) {
    static const char *const names[] = {"gate", "up", "down"};
    draft *d = draft_open("qwen3_moe");
    const char *stacks[] = {"model.layers.0.mlp.experts.gate_up_proj",
                            "model.layers.0.mlp.experts.down_proj"};
    for (int i = 0; i < 6 * 3; i++) {
        const int expert = i / 3, part = i % 3, each = part < 2 ? 2 : 1;
        const char *name = lt_arena_printf(
            &d->arena, "model.layers.0.mlp.experts.%d.%s_proj.weight", expert, names[part]);
        draft_tensor *one = draft_add(d, name, stacks[part / 2]);
        one->rank = 2;
        one->shape[0] = one->shape[1] / each;
        one->shape[1] = one->shape[2];
        one->bytes /= 6 * each;
        one->data = (char *)one->data + (expert * each + part % 2) * one->bytes;
    }
    for (int i = 0; i < LT_COUNT(stacks); i++)
        draft_find(d, stacks[i])->name = NULL;
    expect_same_and_close(d, 3);
}

Test(real_files, the_index_chooses_between_two_of_a_name) {
    for (int stale = 0; stale < 2; stale++) {
        draft *d = draft_open("qwen3");
        d->count += d->count % 2; // so that the next two go to the first shard and the second
        draft_tensor *copies[] = {draft_add(d, "model.norm.weight", "model.norm.weight"),
                                  draft_add(d, "model.norm.weight", "model.norm.weight")};
        draft_find(d, "model.norm.weight")->name = NULL;
        memset(copies[stale]->data, 0, (size_t)copies[stale]->bytes);
        draft_save(d, 2);
        const char *shards[] = {"model-00001-of-00002.safetensors",
                                "model-00002-of-00002.safetensors"};
        draft_write(
            d, "model.safetensors.index.json",
            lt_arena_printf(&d->arena,
                            "{'weight_map': {'a': '%s', 'b': '%s', 'model.norm.weight': '%s'}}",
                            shards[0], shards[1], shards[!stale]));
        draft_expect_same(d);
        draft_close(d);
    }
}

Test(real_files, names_without_the_base_and_stray_buffers) {
    draft *d = draft_open("gpt2");
    draft_replace_prefix(d, "transformer.", "");
    draft_add(d, "h.0.attn.bias", "wpe.weight")->type = "I32";
    *draft_add(d, "h.0.attn.masked_bias", "wpe.weight") =
        (draft_tensor){"h.0.attn.masked_bias", "BOOL", .bytes = 1, "\1"};
    draft_add(d, "score.weight", "wpe.weight");
    expect_same_and_close(d, 1);

    d = draft_open("llama");
    draft_replace_prefix(d, "model.", "");
    draft_add(d, "layers.1.self_attn.rotary_emb.inv_freq", "norm.weight");
    draft_add(d, "layers.4.input_layernorm.weight", "norm.weight"); // past the config's last block
    expect_same_and_close(d, 1);
}

Test(real_files, either_name_of_gpt_neox_head) {
    draft *d = draft_open("gpt_neox");
    draft_find(d, "embed_out.weight")->name = "lm_head.weight";
    expect_same_and_close(d, 1);
}

static int64_t weight_bytes(const char *folder) {
    rig *r = rig_open(folder);
    const int64_t bytes = r->facts->weight_bytes;
    rig_close(r);
    return bytes;
}

Test(real_files, a_tied_head_is_held_once_however_it_is_stored) {
    draft *d = draft_open("llama");
    const int64_t tied = weight_bytes(d->fixture->folder);
    const int64_t head_bytes = draft_add(d, "lm_head.weight", "model.embed_tokens.weight")->bytes;
    draft_save(d, 1);
    draft_expect_same(d);
    cr_expect_eq(weight_bytes(d->folder), tied);

    draft_patch(d, "{'tie_word_embeddings': false}");
    draft_save(d, 1);
    draft_expect_same(d);
    cr_expect_geq(weight_bytes(d->folder), tied + head_bytes);

    draft_patch(d, "{'tie_word_embeddings': true}");
    draft_find(d, "model.embed_tokens.weight")->name = NULL;
    draft_save(d, 1);
    draft_expect_same(d);
    cr_expect_eq(weight_bytes(d->folder), tied);
    draft_close(d);
}

Test(real_files, a_head_of_its_own_overrules_the_config) {
    draft *d = draft_open("qwen3");
    draft_patch(d, "{'tie_word_embeddings': true}");
    expect_same_and_close(d, 1);
}

Test(real_files, a_text_model_inside_a_multimodal_one) {
    static const char *const prefixes[] = {"language_model.model.", "model.language_model."};
    for (int i = 0; i < LT_COUNT(prefixes); i++) {
        draft *d = draft_open("gemma3_text");
        draft_replace_prefix(d, "model.", prefixes[i]);
        draft_add(d, "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight",
                  d->tensors[0].name);
        d->config = json_pack("{ssso}", "model_type", "gemma3", "text_config", d->config);
        draft_save(d, 2);
        draft_expect_same(d);
        rig *r = rig_open(d->folder);
        cr_expect_eq(rig_node(r, "model.language_model.layers.1.input"),
                     rig_node(r, "layers.1.layer_input"));
        rig_close(r);
        draft_close(d);
    }
}

Test(real_files, a_snapshot_of_links) {
    draft *d = draft_open("olmo2");
    draft_save(d, 1);
    static const char *const files[][2] = {{"config.json", "1f"}, {"model.safetensors", "2e"}};
    for (int i = 0; i < LT_COUNT(files); i++) {
        cr_assert_eq(rename(draft_path(d, files[i][0]), draft_path(d, files[i][1])), 0);
        cr_assert_eq(symlink(files[i][1], draft_path(d, files[i][0])), 0);
    }
    draft_expect_same(d);
    cr_assert_eq(unlink(draft_path(d, "2e")), 0);
    draft_expect_refused(d, LT_FAILED_PRECONDITION, "links to a file that is gone");
    draft_close(d);
}

Test(real_files, types_mixed_inside_a_fusion) {
    draft *d = draft_open("llama3");
    draft_widen(d, draft_find(d, "model.layers.0.self_attn.k_proj.weight"));
    draft_widen(d, draft_find(d, "model.layers.0.self_attn.v_proj.bias"));
    draft_save(d, 1);
    draft_expect_same(d);
    rig *r = rig_open(d->folder);
    cr_expect_eq(r->facts->dtype, LT_BF16);
    cr_expect_eq(rig_node(r, "layers.0.self_attn.q_proj.weight")->dtype, LT_F32);
    cr_expect_eq(rig_node(r, "layers.1.self_attn.q_proj.weight")->dtype, LT_BF16);
    rig_close(r);
    draft_close(d);
}

Test(real_files, matrices_take_the_type_asked_for) {
    lt_fixture *fixture = lt_fixture_open("gpt_neox");
    lt_error err = {0};
    lt_dtype stored;
    cr_assert(lt_checkpoint_dtype(fixture->folder, &stored, &err) == LT_OK && stored == LT_F16);
    rig *r = rig_try_open(fixture->folder, LT_F32, &err);
    cr_assert(r && r->facts->dtype == LT_F32 && rig_node(r, "lm_head.weight")->dtype == LT_F32);
    const lt_expected want = lt_fixture_value(fixture, "logits");
    cr_expect_lt(lt_expected_error(&want, rig_run(r, fixture->prompt, 0, fixture->prompt_length)),
                 LT_FIXTURE_TOLERANCE);
    rig_close(r);
    lt_fixture_close(fixture);
}

// A matrix of many chunks, plain and transposed, whose elements say where they were.
Test(real_files, large_matrices_arrive_whole) {
    enum { WIDE = 5003, HIDDEN = 32 };
    draft *d = draft_open("gpt2");
    draft_patch(d, "{'n_layer': 1, 'n_inner': 5003, 'vocab_size': 5003}");
    float *counting = LT_NEW(&d->arena, float, WIDE *HIDDEN);
    for (int i = 0; i < WIDE * HIDDEN; i++)
        counting[i] = (float)i;
    const int64_t bytes = (int64_t)sizeof(float) * WIDE * HIDDEN;
    const draft_tensor large[] = {
        {"transformer.wte.weight", "F32", 2, {WIDE, HIDDEN}, bytes, counting},
        {"transformer.h.0.mlp.c_fc.weight", "F32", 2, {HIDDEN, WIDE}, bytes, counting},
        {"transformer.h.0.mlp.c_fc.bias", "F32", 1, {WIDE}, bytes / HIDDEN, counting},
        {"transformer.h.0.mlp.c_proj.weight", "F32", 2, {WIDE, HIDDEN}, bytes, counting},
    };
    for (int i = 0; i < LT_COUNT(large); i++)
        *draft_find(d, large[i].name) = large[i];
    draft_save(d, 1);
    rig *r = rig_open(d->folder);
    for (int i = 0; i < LT_COUNT(large); i++)
        cr_expect_arr_eq(rig_read(r, rig_node(r, large[i].name)), counting, (size_t)large[i].bytes,
                         "%s", large[i].name);
    rig_close(r);
    draft_close(d);
}

Test(real_files, eos_ids_come_from_both_configs) {
    draft *d = draft_open("qwen3");
    draft_patch(d, "{'eos_token_id': [7, 3, 151643]}");
    draft_save(d, 1);
    draft_write(d, "generation_config.json", "{'eos_token_id': [3, 5.0, -1]}");
    rig *r = rig_open(d->folder);
    cr_assert_eq(r->facts->eos_count, 3);
    cr_expect_arr_eq(r->facts->eos_tokens, ((int32_t[]){3, 5, 7}), 3 * sizeof(int32_t));
    rig_close(r);
    draft_close(d);
}

Test(real_files, names_under_the_wrappers_of_training) {
    static const char *const prefixes[][2] = {
        {"", "_orig_mod."},
        {"", "module._orig_mod."},
        {"model.layers.1.", "model.layers.1._fsdp_wrapped_module._checkpoint_wrapped_module."},
    };
    for (int i = 0; i < LT_COUNT(prefixes); i++) {
        draft *d = draft_open("qwen3");
        draft_replace_prefix(d, prefixes[i][0], prefixes[i][1]);
        expect_same_and_close(d, 1 + i);
    }
    draft *d = draft_open("qwen3");
    draft_add(d, "module.model.norm.weight", "model.norm.weight");
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "'model.norm.weight' is there twice");
}

Test(real_files, weights_that_the_config_names) {
    for (int shards = 1; shards <= 2; shards++) {
        const char *extension = shards == 1 ? "safetensors" : "safetensors.index.json";
        draft *d = draft_open("qwen3");
        const char *tuned = lt_arena_printf(&d->arena, "tuned.%s", extension);
        json_object_set_new(d->config, "transformers_weights", json_string(tuned));
        draft_save(d, shards);
        draft_expect_refused(d, LT_NOT_FOUND, "transformers_weights");
        cr_assert_eq(rename(draft_path(d, lt_arena_printf(&d->arena, "model.%s", extension)),
                            draft_path(d, tuned)),
                     0);
        memset(d->tensors[0].data, 0, (size_t)d->tensors[0].bytes);
        expect_same_and_close(d, 1);
    }
    draft *d = draft_open("qwen3");
    draft_patch(d, "{'transformers_weights': '../model.safetensors'}");
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "inside the folder");
}

Test(real_files, numbers_that_are_not_finite_harm_only_an_option_that_is_read) {
    draft *d = draft_open("qwen3");
    draft_save(d, 1);
    char *config = json_dumps(d->config, 0);
    config[strlen(config) - 1] = ',';
    draft_write(d, "config.json",
                lt_arena_printf(&d->arena, "%s 'best': [Infinity, NaN]}", config));
    draft_expect_same(d);
    draft_write(d, "config.json", lt_arena_printf(&d->arena, "%s 'rms_norm_eps': NaN}", config));
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "rms_norm_eps is \"NaN\"");
    free(config);
    draft_close(d);
}

Test(real_files, a_window_that_no_run_can_reach) {
    draft *d = draft_open("llama");
    draft_patch(d, "{'sliding_window': 256}");
    draft_save(d, 1);
    draft_expect_same(d);
    draft_patch(d, "{'sliding_window': 255}");
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "sliding_window is 255");
}

Test(real_files, stacked_experts_count_in_the_fingerprint) {
    draft *d = draft_open("qwen3_moe");
    *(char *)draft_find(d, "model.layers.0.mlp.experts.down_proj")->data ^= 1;
    draft_save(d, 1);
    rig *clean = rig_open(d->fixture->folder), *other = rig_open(d->folder);
    cr_expect_neq(clean->facts->weights.low, other->facts->weights.low);
    rig_close(clean);
    rig_close(other);
    draft_close(d);
}
