// Whatever transformers reads is honoured, refused by name, or listed here as changing no value.
// tests/tools/generators/models/config_keys.py lists what it reads. A key counts as heeded if a
// value that makes no sense is refused by that name; test_configs.c checks what sound values
// mean.
#include "draft.h"

#include "base/util.h"
#include "files/json.h"
#include "model/families/describe.h"

#include <fnmatch.h>
#include <stdio.h>

#define MULTIMODAL "@(gemma3|gemma4|gemma4_unified|llava|mistral3|qwen3_5|qwen3_5_moe)"
#define NO_ROTARY_OPTIONS "@(gpt2|gpt_bigcode|gpt_neo|gptj|opt)"

// Patterns of keys, and of the model_types where they change no value.
static const char *const inert[][2] = {
    // For training.
    {"@(*dropout|*_pdrop|init*|layerdrop|gradient_checkpointing|pretraining_tp|router_aux_loss_"
     "coef)",
     "*"},
    {"@(router_jitter_noise|pad_token_id|bos_token_id)", "*"},
    // For other heads and towers.
    {"@(id2label|label2id|num_labels|problem_type|summary_*|vision_*|*image*|?oi_token_*)", "*"},
    {"@(audio_*|video_*|?oa_token_*)", "*"},
    {"@(*projector_*|spatial_merge_size)", MULTIMODAL},
    // What transformers returns, and how it computes the same thing.
    {"@(output_*|return_*|use_cache|chunk_size_feed_forward|*_implementation|fusion_config)", "*"},
    {"@(dtype|torch_dtype|reorder_and_upcast_attn|*attention_softmax_in_fp32)", "*"},
    // Descriptions, and what it only checks or overwrites.
    {"@(architectures|transformers_version|is_decoder|num_heads|mlp_layer_types)", "*"},
    {"@(head_dim|num_key_value_heads|rope_*|partial_rotary_factor)", NO_ROTARY_OPTIONS},
    {"@(head_dim|rope_*|partial_rotary_factor)", "@(bloom|mpt)"},
    {"@(embedding_fraction|learned_pos_emb)", "mpt"}, // for training; switched off by ALiBi
    {"qk_head_dim", "*"},
    {"rope_theta", "gpt_neox"},
    {"@(num_mtp_layers|num_nextn_predict_layers)", "*"}, // of blocks that only draft tokens
    {"attn_logit_softcapping", "gemma3_text"},
    {"@(layer_types|rope_*|partial_rotary_factor|chunk_size|residual_in_fp32)", "mamba2"},
    {"number_of_conv_states", "*"}, // the room in its cache
    // How Mamba's weights start out.
    {"@(rescale_prenorm_residual|time_step_@(floor|max|min|rank))", "*"},
    // Arguments of from_pretrained, which the generator cannot tell from keys.
    {"@(gguf_file|name_or_path)", "*"},
    // The text model's own are under text_config.
    {"@(head_dim|layer_types|max_position_embeddings|rope_*|partial_rotary_factor)", MULTIMODAL},
};

static bool is_inert(const char *key, const char *model_type) {
    for (int i = 0; i < LT_COUNT(inert); i++)
        if (fnmatch(inert[i][0], key, FNM_EXTMATCH) == 0 &&
            fnmatch(inert[i][1], model_type, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

static json_t *read_lists(void) {
    lt_error err = {0};
    json_t *lists;
    cr_assert_eq(lt_json_read(LT_SOURCE_DIR "/tests/fixtures/config_keys.json", &lists, &err),
                 LT_OK);
    return lists;
}

// `part` is the config, or an object inside it.
static bool is_heeded(const json_t *config, json_t *part, const char *key) {
    lt_description description;
    lt_error err = {0};
    cr_assert_eq(lt_description_read(config, NULL, &description, &err), LT_OK, "%s", err.message);
    json_t *sound = json_incref(json_object_get(part, key));
    json_object_set_new(part, key, json_pack("[s]", "?"));
    const bool heeded =
        lt_description_read(config, NULL, &description, &err) != LT_OK && strstr(err.message, key);
    if (sound)
        json_object_set_new(part, key, sound);
    else
        json_object_del(part, key);
    return heeded;
}

static void check_keys(const json_t *lists, const char *model_type) {
    const json_t *own = json_object_get(lists, model_type);
    cr_assert_not_null(own, "config_keys.json lacks %s; write it again", model_type);
    json_t *keys = json_copy(json_object_get(lists, "every model_type")), *item;
    json_array_extend(keys, (json_t *)own);
    json_t *config = json_pack("{sssb}", "model_type", model_type, "use_sliding_window", true);
    size_t i;
    json_array_foreach(keys, i, item) {
        const char *key = json_string_value(item);
        cr_expect(is_inert(key, model_type) || is_heeded(config, config, key),
                  "%s ignores %s, which transformers reads", model_type, key);
    }
    json_decref(config);
    json_decref(keys);
}

Test(config_keys, none_is_ignored) {
#define LT_FAMILY(name) #name,
    static const char *const model_types[] = {
#include "family_list.h"
        "gemma3", "gemma4", "gemma4_unified", "llava", "mistral3", "qwen3_5", "qwen3_5_moe"};
    json_t *lists = read_lists();
    for (int i = 0; i < LT_COUNT(model_types); i++)
        check_keys(lists, model_types[i]);
    json_decref(lists);
}

// Each key belongs to some kind of rotary; the two lists of factors to longrope, which is refused.
Test(config_keys, none_of_a_rotary_is_ignored) {
    static const char *const kinds[] = {"llama3", "yarn"};
    json_t *lists = read_lists(), *item;
    size_t i;
    json_array_foreach(json_object_get(lists, "rope_parameters"), i, item) {
        const char *key = json_string_value(item);
        bool heeded = fnmatch("@(long|short)_factor", key, FNM_EXTMATCH) == 0;
        for (int kind = 0; kind < LT_COUNT(kinds); kind++) {
            json_t *rope = json_pack("{sssisisi}", "type", kinds[kind], "factor", 4,
                                     "low_freq_factor", 1, "high_freq_factor", 4);
            json_t *config = json_pack("{ssso}", "model_type", "llama", "rope_parameters", rope);
            heeded |= is_heeded(config, rope, key);
            json_decref(config);
        }
        cr_expect(heeded, "rope_parameters.%s is ignored", key);
    }
    json_decref(lists);
}

Test(config_keys, those_that_transformers_never_reads_are_harmless) {
    draft *d = draft_open("gpt_neox");
    draft_patch(d, "{'auto_map': {'AutoModel': 'x.Y'}, 'best_loss': ['?'], 'mlp_bias': ['?']}");
    draft_save(d, 1);
    draft_expect_same(d);
    draft_close(d);
}

// A damaged file is named wherever transformers would load it.
Test(config_keys, no_file_beside_the_weights_is_ignored) {
    json_t *lists = read_lists(), *item;
    size_t i;
    json_array_foreach(json_object_get(lists, "files"), i, item) {
        const char *name = json_string_value(item);
        draft *d = draft_open("qwen3");
        draft_save(d, 1);
        if (fnmatch("?(pytorch_)model.*", name, FNM_EXTMATCH) == 0)
            cr_assert_eq(remove(draft_path(d, "model.safetensors")), 0);
        draft_write(d, "adapter_config.json", "{'peft_type': 'LORA'}");
        draft_write(d, name, "This is not what its name says.");
        draft_expect_refused(d, LT_INVALID_ARGUMENT, lt_arena_printf(&d->arena, "/%s: ", name));
        draft_close(d);
    }
    json_decref(lists);
}
