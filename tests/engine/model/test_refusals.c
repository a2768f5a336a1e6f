// What cannot be served is refused, with its name and a remedy.
#include "draft.h"

#include "base/util.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const char *fixture, *patch, *mentions;
} bad_config;

static void expect_configs_refused(const bad_config *cases, int count, lt_code code) {
    for (int i = 0; i < count; i++) {
        draft *d = draft_open(cases[i].fixture);
        draft_patch(d, cases[i].patch);
        expect_refused_and_close(d, code, cases[i].mentions);
    }
}

Test(refusals, options_that_we_lack) {
    static const bad_config cases[] = {
        {"qwen3", "{'model_type': 'mamba'}", "model_type is \"mamba\""},
        {"qwen3", "{'model_type': 'mamba'}", "ministral3, mistral"},
        {"qwen3", "{'model_type': 'paligemma', 'text_config': {'model_type': 'gemma2'}}",
         "paligemma"},
        {"qwen3", "{'model_type': 'llava', 'text_config': {'model_type': 'mamba'}}",
         "text_config.model_type"},
        {"opt", "{'do_layer_norm_before': false}", "do_layer_norm_before"},
        {"opt", "{'word_embed_proj_dim': 16}", "word_embed_proj_dim"},
        {"cohere", "{'use_qk_norm': true}", "use_qk_norm"},
        {"gpt_oss", "{'swiglu_limit': 5}", "swiglu_limit"},
        {"gemma4_text", "{'use_bidirectional_attention': 'all'}", "use_bidirectional_attention"},
        {"gemma4_text", "{'per_layer_config': {'1': {'sliding_window': 2}}}", "1.sliding_window"},
        {"qwen3", "{'quantization_config': {'quant_method': 'awq'}}", "quantization_config"},
        {"qwen3", "{'hidden_act': 'xielu'}", "hidden_act is \"xielu\""},
        {"qwen3", "{'rope_scaling': {'type': 'dynamic', 'factor': 2}}",
         "rope_scaling.type is \"dynamic\""},
        {"qwen3", "{'rope_parameters': {'rope_type': 'longrope'}}", "longrope"},
        {"qwen3", "{'rope_parameters': {'full_attention': {}}}", "rope_parameters"},
        {"qwen3", "{'rope_parameters': {'partial_rotary_factor': 0.5}}", "partial_rotary_factor"},
        {"qwen3", "{'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
        {"qwen3", "{'rope_interleaved': true}", "rope_interleaved"},
        {"qwen3", "{'is_causal': false}", "is_causal"},
        {"qwen3", "{'per_layer_config': {'1': {'head_dim': 4}}}", "per_layer_config"},
        {"gemma3_text", "{'use_bidirectional_attention': true}", "use_bidirectional_attention"},
        {"gemma3_text", "{'rope_parameters': {'sliding_attention': {'rope_type': 'axial'}}}",
         "rope_parameters.sliding_attention.rope_type"},
        {"olmoe", "{'sliding_window': 4}", "sliding_window"},
        {"mixtral", "{'layer_types': ['sliding_attention', 'full_attention']}", "layer_types"},
        {"gpt_bigcode", "{'add_cross_attention': true}", "add_cross_attention"},
        {"gpt2_by_depth", "{'pruned_heads': {'0': [1]}}", "pruned_heads"},
    };
    expect_configs_refused(cases, LT_COUNT(cases), LT_UNIMPLEMENTED);
}

Test(refusals, configs_that_make_no_sense) {
    static const bad_config cases[] = {
        {"qwen3", "{'model_type': 'absent'}", "model_type is missing"},
        {"qwen3", "{'hidden_size': '32'}", "hidden_size is \"32\""},
        {"qwen3", "{'hidden_size': 32.5}", "hidden_size is 32.5"},
        {"qwen3", "{'num_attention_heads': 0}", "num_attention_heads is 0"},
        {"qwen3", "{'num_attention_heads': 2000000}", "must make a width"},
        {"qwen3", "{'num_hidden_layers': 100000}", "the limit is 512"},
        {"qwen3", "{'vocab_size': 1e15}", "vocab_size"},
        {"qwen3", "{'num_key_value_heads': 3}", "must divide the 4 heads"},
        {"qwen3", "{'head_dim': 15}", "head_dim must leave an even number"},
        {"qwen3", "{'rms_norm_eps': 0}", "rms_norm_eps"},
        {"qwen3", "{'rms_norm_eps': 2}", "at most 1"},
        {"qwen3", "{'attention_bias': 'no'}", "true or false"},
        {"qwen3", "{'eos_token_id': 'x'}", "eos_token_id"},
        {"qwen3", "{'rope_parameters': 7}", "must be an object"},
        {"qwen3", "{'rope_parameters': {'rope_type': 'linear'}}",
         "rope_parameters.factor is missing"},
        {"qwen3", "{'rope_scaling': {'factor': 2}}", "rope_scaling.rope_type is missing"},
        {"llama3", "{'rope_scaling': {'type': 'linear', 'factor': 2}}", "hides the rope_theta"},
        {"qwen3", "{'layer_types': ['full_attention']}", "each of the 2 blocks"},
        {"qwen3", "{'layer_types': ['full_attention', 'linear_attention']}", "linear_attention"},
        {"gemma2", "{'sliding_window': null}", "block 0 is a sliding one"},
        {"olmo3", "{'rope_parameters': {'rope_type': 'yarn', 'factor': 8}}", "which blocks"},
        {"gpt_neox", "{'rope_parameters': {'partial_rotary_factor': 2}}", "partial_rotary_factor"},
        {"olmoe", "{'num_experts_per_tok': 6}", "only 5 experts"},
        {"olmoe", "{'num_experts_per_tok': 0}", "num_experts_per_tok is 0"},
        {"olmoe", "{'num_experts': 100000}", "the limit is 4096"},
        {"olmoe", "{'num_local_experts': 4}", "must equal num_experts"},
        {"qwen3_moe", "{'mlp_only_layers': 1}", "mlp_only_layers must be a list"},
        {"qwen3_moe", "{'mlp_only_layers': [-1]}", "mlp_only_layers must be a list"},
        {"qwen3_moe", "{'decoder_sparse_step': 0}", "decoder_sparse_step is 0"},
        {"smollm3", "{'no_rope_layers': [1, 'no']}", "no_rope_layers"},
    };
    expect_configs_refused(cases, LT_COUNT(cases), LT_INVALID_ARGUMENT);
}

Test(refusals, configs_of_other_weights) {
    static const bad_config cases[] = {
        {"qwen3", "{'num_hidden_layers': 3, 'layer_types': 'absent'}",
         "no tensor 'model.layers.2.input_layernorm.weight'"},
        {"qwen3", "{'vocab_size': 16000000}", "[45, 32], but config.json calls for [16000000, 32]"},
        {"qwen3", "{'num_key_value_heads': 4}", "k_proj.weight' has the shape [32, 32]"},
        {"qwen3", "{'attention_bias': true}", "no tensor 'model.layers.0.self_attn.q_proj.bias'"},
        {"qwen3", "{'model_type': 'llama'}", "_norm.weight' has no place in the llama model"},
        {"qwen2", "{'model_type': 'mistral'}", "_proj.bias' has no place"},
        {"mixtral", "{'num_local_experts': 3}", "gate.weight' has the shape [4, 32]"},
        {"mixtral", "{'intermediate_size': 16}", "experts.0.w1.weight' has the shape [12, 32]"},
        {"qwen3_moe", "{'moe_intermediate_size': 5}", "config.json calls for [6, 10, 32]"},
        {"qwen3_moe", "{'mlp_only_layers': []}", "no tensor 'model.layers.1.mlp.gate.weight'"},
        {"qwen3_moe", "{'decoder_sparse_step': 2}", "layers.0.mlp.gate_proj.weight'"},
        {"gpt_bigcode_mha", "{'model_type': 'gpt2'}",
         "[72, 24], but config.json calls for [24, 72]"},
    };
    expect_configs_refused(cases, LT_COUNT(cases), LT_INVALID_ARGUMENT);
}

Test(refusals, a_weight_of_another_type) {
    draft *d = draft_open("qwen3");
    draft_find(d, "model.layers.1.mlp.up_proj.weight")->type = "I16";
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "up_proj.weight' is I16");
}

// 65,520 is the least that rounds to float16's infinity.
Test(refusals, a_weight_too_large_for_float16) {
    static const struct {
        bool wide;
        float value;
        bool loads;
    } cases[] = {{true, 65519, true}, {true, -65520}, {false, 65280, true}, {false, 65536}};
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open("llama3");
        draft_tensor *up = draft_find(d, "model.layers.1.mlp.up_proj.weight");
        ((uint16_t *)up->data)[5] = lt_float_to_bf16(cases[i].value);
        if (cases[i].wide) {
            draft_widen(d, up);
            ((float *)up->data)[5] = cases[i].value;
        }
        draft_save(d, 1);
        lt_error err = {0};
        rig *r = rig_try_open(d->folder, LT_F16, &err);
        cr_assert_eq(r != NULL, cases[i].loads, "case %d: %s", i, err.message);
        if (r)
            rig_close(r);
        else
            cr_expect(strstr(err.message, "up_proj.weight") && strstr(err.message, "for float16"));
        rig_close(rig_open(d->folder));
        draft_close(d);
    }
}

Test(refusals, a_missing_expert_and_a_shared_one) {
    const char *down = "model.layers.1.block_sparse_moe.experts.3.w2.weight";
    draft *d = draft_open("mixtral");
    draft_find(d, down)->name = NULL;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, down);
    d = draft_open("mixtral");
    draft_add(d, "model.layers.1.block_sparse_moe.shared_expert.w2.weight", down);
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "shared_expert.w2.weight' has no place");
}

Test(refusals, damaged_files) {
    draft *d = draft_open("qwen3");
    draft_save(d, 2);
    const char *shard = "model-00002-of-00002.safetensors", *index = "model.safetensors.index.json";
    struct stat facts;
    cr_assert(stat(draft_path(d, shard), &facts) == 0 &&
              truncate(draft_path(d, shard), facts.st_size - 1) == 0);
    draft_expect_refused(d, LT_DATA_LOSS, "00002.safetensors: the file is truncated");
    draft_write(d, shard, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    draft_expect_refused(d, LT_FAILED_PRECONDITION, "git lfs pull");
    cr_assert_eq(remove(draft_path(d, shard)), 0);
    draft_expect_refused(d, LT_NOT_FOUND, "lacks the shard model-00002");
    draft_write(d, index, "{'weight_map': {'a': '../model.safetensors'}}");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "in its own folder");
    draft_write(d, index, "{}");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "no weight_map");
    cr_assert_eq(remove(draft_path(d, index)), 0);
    draft_expect_refused(d, LT_NOT_FOUND, index);
    draft_write(d, "generation_config.json", "{'eos_token_id': ");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "generation_config.json: not valid JSON");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "download or copy it again");
    draft_write(d, "config.json", "{\n'a': 1,\n}");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "/config.json: not valid JSON at line 3");
    draft_close(d);
}

Test(refusals, folders_of_something_else) {
    draft *d = draft_open("qwen3");
    draft_expect_refused(d, LT_NOT_FOUND, "has no config.json");
    draft_write(d, "config.json", "{'model_type': 'llama'}");
    draft_expect_refused(d, LT_NOT_FOUND, "has no model.safetensors");
    static const char *const files[][2] = {
        {"q4.gguf", "GGUF"},
        {"pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"},
        {"snapshots", "inside snapshots"},
        {"adapter_config.json", "merge"}};
    for (int i = 0; i < LT_COUNT(files); i++) {
        draft_write(d, files[i][0], "");
        draft_expect_refused(d, LT_NOT_FOUND, files[i][1]);
    }
    lt_error err = {0};
    cr_expect_null(rig_try_open(draft_path(d, "config.json"), LT_NO_DTYPE, &err));
    cr_expect(strstr(err.message, "is not a folder"), "%s", err.message);
    draft_close(d);
}
