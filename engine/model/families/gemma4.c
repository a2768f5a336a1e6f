#include "model/families/gemma4.h"

#include "model/families/options.h"

#include <stdlib.h>
#include <string.h>

const char *const lt_gemma4_keys[] = {"use_bidirectional_attention", "per_layer_config",
                                      "num_kv_shared_layers", NULL};

// transformers saves the sizes by block, in place of the two keys that were published.
static void read_sizes_by_block(const lt_config *config, lt_architecture *model) {
    const lt_config blocks = lt_config_object(config, "per_layer_config");
    const char *name, *key;
    json_t *entry, *unused;
    json_object_foreach((json_t *)blocks.object, name, entry) {
        char *end;
        const long block = strtol(name, &end, 10);
        if (end == name || *end || block < 0 || block >= model->blocks) {
            lt_config_fail(&blocks, name, "must be the number of one of the %d blocks",
                           model->blocks);
            return;
        }
        const lt_config own = lt_config_object(&blocks, name);
        lt_read_size(&own, "head_dim", LT_MAX_WIDTH, &model->kinds[block].head_dim);
        lt_config_count(&own, "num_key_value_heads", &model->kinds[block].kv_heads);
        json_object_foreach(entry, key, unused) if (strcmp(key, "head_dim") != 0 &&
                                                    strcmp(key, "num_key_value_heads") != 0)
            lt_config_refuse(&own, key);
    }
}

static void read_full_blocks(const lt_config *config, lt_architecture *model) {
    int head_dim = 512, kv_heads = 0;
    bool one_projection = false;
    lt_read_size(config, "global_head_dim", LT_MAX_WIDTH, &head_dim);
    lt_config_optional_count(config, "num_global_key_value_heads", &kv_heads);
    lt_config_flag(config, "attention_k_eq_v", &one_projection);
    const bool by_block = json_object_get(config->object, "per_layer_config") != NULL;
    for (lt_block_kind *kind = model->kinds; kind < model->kinds + model->blocks; kind++) {
        kind->values_from_keys = one_projection && !kind->sliding;
        kind->head_dim = kind->sliding || by_block ? 0 : head_dim;
        kind->kv_heads = kind->values_from_keys && !by_block ? kv_heads : 0;
    }
    read_sizes_by_block(config, model);
}

static void read_borrowers(const lt_config *config, lt_architecture *model) {
    bool wide = false;
    lt_config_optional_count(config, "num_kv_shared_layers", &model->borrowers);
    lt_config_flag(config, "use_double_wide_mlp", &wide);
    if (model->borrowers >= model->blocks) {
        lt_config_fail(config, "num_kv_shared_layers", "is %d, and must be less than the %d blocks",
                       model->borrowers, model->blocks);
        model->borrowers = 0;
    }
    for (int block = model->blocks - model->borrowers; block < model->blocks; block++)
        model->kinds[block].double_mlp = wide;
}

static void read_rotaries(const lt_config *config, lt_architecture *model) {
    lt_config_refuse_if_set(config, "rope_scaling");
    lt_config_refuse_if_set(config, "rope_theta");
    lt_config_refuse_if_set(config, "partial_rotary_factor");
    model->sliding_rope = (lt_rope){.theta = 1e4};
    model->rope =
        (lt_rope){.kind = LT_ROPE_PROPORTIONAL, .theta = 1e6, .factor = 1, .proportion = 0.25};
    if (!lt_config_has(config, "rope_parameters"))
        return;
    const lt_config parameters = lt_config_object(config, "rope_parameters");
    for (int block = 0; block < model->blocks; block++) {
        const bool sliding = model->kinds[block].sliding;
        const lt_config own =
            lt_config_object(&parameters, sliding ? "sliding_attention" : "full_attention");
        lt_rope *rope = sliding ? &model->sliding_rope : &model->rope;
        if (!lt_config_has(&own, "rope_theta") || !lt_config_has(&own, "rope_type"))
            lt_config_fail(config, "rope_parameters",
                           "must give a rope_type and a rope_theta under full_attention and "
                           "sliding_attention");
        *rope = (lt_rope){.theta = rope->theta};
        lt_rope_read(&own, model->max_tokens, rope);
    }
}

void lt_read_gemma4_options(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_activation", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_optional_number(config, "final_logit_softcapping", &model->logit_cap);
    // Under "vision", only the tokens of an image look ahead.
    lt_config_choice(config, "use_bidirectional_attention", (const char *[]){"vision"}, 1, 0);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_slide_blocks(model, 6);
    lt_read_layer_types(config, model);
    model->kinds[model->blocks - 1].sliding = false; // transformers insists.
    read_full_blocks(config, model);
    read_borrowers(config, model);
    read_rotaries(config, model);
}
