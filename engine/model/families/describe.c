#include "model/families/describe.h"

#include "base/util.h"
#include "model/families/family.h"
#include "model/families/qwen_vl.h"

#include <math.h>
#include <string.h>

// After the families come other names that checkpoints give to some of them.
static const char *const model_types[] = {
#define LT_FAMILY(name) #name,
#include "family_list.h"
#undef LT_FAMILY
    "kimi_k2",
};
static const lt_family *const families[] = {
#define LT_FAMILY(name) &lt_family_##name,
#include "family_list.h"
    &lt_family_deepseek_v3,
};

// Multimodal models that pass plain text to their `text_config`'s model unchanged.
typedef struct {
    const char *model_type;
    const lt_family *text_family; // unless the text config names another
    bool tied;                    // by default
    bool capped;                  // its head has the text model's soft cap
    bool fixed; // its text model is of that family, whatever the text config names
    bool flat;  // with no `text_config`, its own config has the text model's options
} multimodal;

static const multimodal multimodals[] = {
    {"gemma3", &lt_family_gemma3_text, true},
    {"gemma4", &lt_family_gemma4_text, true, .capped = true},
    {"gemma4_unified", &lt_family_gemma4_unified_text, true, .capped = true},
    {"llava", &lt_family_llama, false},
    {"mistral3", &lt_family_mistral, true},
    {"qwen2_5_vl", &lt_qwen2_5_vl_text, false, .fixed = true, .flat = true},
    {"qwen3_vl", &lt_qwen3_vl_text, false, .fixed = true},
    {"qwen3_5", &lt_family_qwen3_5_text, false},
    {"qwen3_5_moe", &lt_family_qwen3_5_moe_text, false},
};

static const multimodal *find_multimodal(const lt_config *config) {
    const char *type = json_string_value(lt_config_get(config, "model_type"));
    for (int i = 0; type && i < LT_COUNT(multimodals); i++)
        if (strcmp(type, multimodals[i].model_type) == 0)
            return &multimodals[i];
    return NULL;
}

// Whether the family stores the module only as a part of a fused projection.
static bool is_fused_part(const lt_native_names *names, lt_module module) {
    const lt_module fused = lt_fused_in(module);
    return fused && names->modules[fused];
}

static lt_native_names complete_names(lt_native_names names) {
    const lt_native_names *llama = &lt_family_llama.names;
    if (!names.base)
        names.base = llama->base;
    if (!names.expert_projections[0])
        memcpy((void *)names.expert_projections, (const void *)llama->expert_projections,
               sizeof names.expert_projections);
    LT_EACH_MODULE(module)
        if (!names.modules[module] && !is_fused_part(&names, module))
            names.modules[module] = llama->modules[module];
    return names;
}

static bool is_listed(const char *key, const char *const *list) {
    while (list && *list && strcmp(*list, key) != 0)
        list++;
    return list && *list;
}

// Options of any family that change what it computes.
static void refuse_unsupported(const lt_config *config, const char *const *own_keys) {
    static const char *const others[] = {
        "add_cross_attention",
        "use_bidirectional_attention",
        "per_layer_config",
        "pruned_heads",
        "is_encoder_decoder",
        "attention_chunk_size",
        "num_kv_shared_layers",
        "configuration_files", // has transformers read another config
        "decoder",
        "generator",
        "text_encoder", // and these, another part of this one
    };
    for (int i = 0; i < LT_COUNT(others); i++)
        if (!is_listed(others[i], own_keys))
            lt_config_refuse_if_set(config, others[i]);
    bool causal = true;
    if (lt_config_has(config, "is_causal"))
        lt_config_flag(config, "is_causal", &causal);
    if (!causal)
        lt_config_refuse(config, "is_causal");
}

static void read_weights_file(const lt_config *config, lt_description *description) {
    description->weights_file[0] = '\0';
    if (!lt_config_has(config, "transformers_weights"))
        return;
    const char *name = json_string_value(lt_config_get(config, "transformers_weights"));
    if (name && *name && *name != '/' && !strstr(name, "../") &&
        strlen(name) < sizeof description->weights_file)
        memcpy(description->weights_file, name, strlen(name) + 1);
    else
        lt_config_fail(config, "transformers_weights", "must name a file inside the folder");
}

static void settle_heads(const lt_config *config, lt_architecture *model) {
    if (model->kv_heads == 0)
        model->kv_heads = model->heads;
    if (model->head_dim == 0)
        model->head_dim = model->hidden / model->heads;
    if (model->heads % model->kv_heads != 0)
        lt_config_fail(config, "num_key_value_heads", "is %d, and must divide the %d heads",
                       model->kv_heads, model->heads);
    const int64_t width = (int64_t)model->heads * model->head_dim;
    if (width == 0 || width > LT_MAX_WIDTH)
        lt_config_fail(config, "num_attention_heads",
                       "is %d, and that many heads of %d must make a width from 1 to %d",
                       model->heads, model->head_dim, LT_MAX_WIDTH);
}

static bool same_keys(const lt_block_spec *block, int index) {
    const lt_block_spec other = lt_describe_block(block->model, index);
    return block->kv_heads == other.kv_heads && block->key_dim == other.key_dim;
}

static void settle_block(const lt_config *config, lt_architecture *model, int block) {
    if (model->kinds[block].sliding && model->window == 0)
        lt_config_fail(config, "sliding_window", "is off, but block %d is a sliding one", block);
    const lt_block_spec spec = lt_describe_block(model, block);
    if (spec.keys_from < 0)
        lt_config_fail(config, "num_kv_shared_layers",
                       "leaves block %d no block of its kind to take keys from", block);
    else if (spec.keys_from != block && !same_keys(&spec, spec.keys_from))
        lt_config_fail(config, "per_layer_config",
                       "gives block %d other heads than block %d, whose keys it takes", block,
                       spec.keys_from);
    if (model->kinds[block].kv_heads != 0 && spec.heads % spec.kv_heads != 0)
        lt_config_fail(config, "num_global_key_value_heads", "is %d, and must divide the %d heads",
                       spec.kv_heads, spec.heads);
    if ((int64_t)spec.heads * model->kinds[block].head_dim > LT_MAX_WIDTH)
        lt_config_fail(config, "global_head_dim", "times the heads must be at most %d",
                       LT_MAX_WIDTH);
    const lt_rope *rope = spec.rope;
    if (!rope)
        return;
    const int pairs = rope->fraction > 1 ? 0 : lt_rope_pairs(rope, spec.rotary_dim);
    if (pairs == 0 || pairs > spec.rotary_dim / 2)
        lt_config_fail(config, rope->fraction != 0 ? "partial_rotary_factor" : "head_dim",
                       "must leave an even number of each head's %d elements to rotate",
                       spec.key_dim);
    if (rope->kind == LT_ROPE_LONG) {
        if (rope->divisor_count != pairs)
            lt_config_fail(config, "short_factor", "must have %d numbers", pairs);
        model->max_tokens = (int)fmax(1, fmin(model->max_tokens, rope->original_tokens));
    }
    // Checkpoints ask for YaRN's longer context without raising max_position_embeddings.
    if (rope->kind == LT_ROPE_YARN)
        model->max_tokens =
            (int)fmax(model->max_tokens, fmin(rope->original_tokens * rope->factor, INT32_MAX));
    if (model->query_growth != 0 && model->max_tokens > LT_MAX_WIDTH)
        lt_config_fail(config, "max_position_embeddings", "must be at most %d", LT_MAX_WIDTH);
}

static void add_eos_token(const lt_config *config, int token, lt_architecture *model) {
    for (int i = 0; i < model->eos_count; i++)
        if (model->eos_tokens[i] == token)
            return;
    if (model->eos_count == LT_MAX_EOS_TOKENS)
        lt_config_fail(config, "eos_token_id", "has more than %d ids", LT_MAX_EOS_TOKENS);
    else if (token >= 0 && token < model->vocab)
        model->eos_tokens[model->eos_count++] = token;
}

// Gives whether the config says anything of them.
static bool read_eos_tokens(const lt_config *config, lt_architecture *model) {
    const json_t *ids = lt_config_get(config, "eos_token_id");
    const size_t count = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        int token = -1; // as some configs spell none
        if (!lt_json_whole(id, &token) && json_number_value(id) != -1)
            lt_config_fail(config, "eos_token_id", "must be a token id or a list of them");
        add_eos_token(config, token, model);
    }
    return json_object_get(config->object, "eos_token_id") != NULL;
}

static void settle_eos_tokens(const lt_config *const *configs, int count, lt_architecture *model) {
    const int default_count = model->eos_count;
    bool stated = false;
    model->eos_count = 0;
    for (int i = 0; i < count; i++)
        stated |= read_eos_tokens(configs[i], model);
    for (int i = 0; !stated && i < default_count; i++) // They are still there.
        add_eos_token(configs[0], model->eos_tokens[i], model);
}

lt_code lt_description_read(const json_t *config, const json_t *generation,
                            lt_description *description, lt_error *err) {
    err->code = LT_OK;
    const lt_config outer = {config, err};
    const lt_config generating = {generation, err, "generation_config.json's "};
    const multimodal *wrapper = find_multimodal(&outer);
    const bool nested = wrapper && (!wrapper->flat || lt_config_has(&outer, "text_config"));
    const lt_config text = nested ? lt_config_object(&outer, "text_config") : outer;
    const int named = wrapper && wrapper->fixed ? -1
                                                : lt_config_choice(&text, "model_type", model_types,
                                                                   LT_COUNT(families), -1);
    if (named < 0 && !wrapper) {
        lt_config_fail(&outer, "model_type",
                       "is missing; use a checkpoint that transformers saved");
        return err->code;
    }

    const lt_family *family = named >= 0 ? families[named] : wrapper->text_family;
    lt_architecture *model = &description->architecture;
    description->model_type = wrapper ? wrapper->model_type : model_types[named];
    description->names = complete_names(family->names);
    *model = family->defaults;
    description->quantisation = (lt_quantisation){0};
    lt_read_quantisation(&outer, &description->quantisation);
    lt_read_quantisation(&text, &description->quantisation);
    if (description->quantisation.stated == LT_MXFP4 && !family->names.transposed_experts) {
        const lt_config stated = lt_config_object(&outer, "quantization_config");
        lt_config_refuse(&stated, "quant_method"); // Only gpt-oss is stored so.
    }
    refuse_unsupported(&outer, wrapper ? NULL : family->own_keys);
    refuse_unsupported(&text, family->own_keys);
    lt_config_refuse_if_set(&text, "text_config");
    family->configure(&text, model);
    if (family->rename)
        family->rename(model, &description->names);
    lt_config_flag(&text, "tie_word_embeddings", &model->tied);
    if (wrapper) { // The head is the wrapper's own.
        bool tied = wrapper->tied;
        lt_config_flag(&outer, "tie_word_embeddings", &tied);
        model->tied = tied || (model->tied && !wrapper->tied);
        model->head_bias = false;
        model->logit_scale = 0;
        if (!wrapper->capped)
            model->logit_cap = 0;
        description->names.base = "model.language_model";
    }

    read_weights_file(&outer, description);
    settle_heads(&text, model);
    for (int block = 0; block < model->blocks; block++)
        settle_block(&text, model, block);
    const lt_config *const with_eos[] = {&generating, &outer, &text};
    settle_eos_tokens(with_eos, LT_COUNT(with_eos), model);
    return err->code;
}
