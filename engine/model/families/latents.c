#include "model/families/latents.h"

#include "model/families/options.h"

#include <math.h>

// transformers works `head_dim` out from these, whatever the config says.
static void read_widths(const lt_config *config, int key_dim, lt_architecture *model) {
    lt_latent_form *latent = &model->latent;
    int unturned = key_dim - latent->rotary_dim;
    lt_read_size(config, "qk_nope_head_dim", LT_MAX_WIDTH, &unturned);
    lt_read_size(config, "qk_rope_head_dim", LT_MAX_WIDTH, &latent->rotary_dim);
    if (latent->rotary_dim % 2 != 0)
        lt_config_fail(config, "qk_rope_head_dim", "is %d, and must be even", latent->rotary_dim);
    model->head_dim = unturned + latent->rotary_dim;

    lt_read_size(config, "v_head_dim", LT_MAX_WIDTH / model->heads, &model->value_dim);
    lt_read_size(config, "kv_lora_rank", LT_MAX_WIDTH, &latent->kv_rank);
    lt_config_optional_count(config, "q_lora_rank", &latent->query_rank);
    if (latent->query_rank > 0)
        lt_read_size(config, "q_lora_rank", LT_MAX_WIDTH, &latent->query_rank);
}

// YaRN's mscale multiplies whole queries and keys, not just the part that turns.
static void read_score_scale(const lt_config *config, lt_architecture *model) {
    const lt_config parameters = lt_rope_parameters(config);
    double slope = 0;
    if (model->rope.kind != LT_ROPE_DEFAULT)
        lt_config_optional_number(&parameters, "mscale_all_dim", &slope);
    const double mscale = lt_yarn_scale(model->rope.factor, slope);
    model->score_scale = mscale * mscale / sqrt(model->head_dim);
}

void lt_read_latent_options(const lt_config *config, lt_architecture *model) {
    const int key_dim = model->head_dim;
    lt_read_sizes(config, model);
    if (model->kv_heads != 0 && model->kv_heads != model->heads)
        lt_config_fail(config, "num_key_value_heads",
                       "is %d, and latent attention has a key for each of its %d heads",
                       model->kv_heads, model->heads);
    read_widths(config, key_dim, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_flag(config, "attention_bias", &model->o_bias);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
    read_score_scale(config, model);
}

void lt_check_deepseek_routing(const lt_config *config, const lt_architecture *model) {
    int period = 1;
    lt_config_count(config, "moe_layer_freq", &period);
    if (period != 1)
        lt_config_refuse(config, "moe_layer_freq");
    const char *const scoring = model->sigmoid_routing ? "sigmoid" : "softmax";
    lt_config_choice(config, "scoring_func", &scoring, 1, 0);
    if (model->sigmoid_routing)
        lt_config_choice(config, "topk_method", (const char *[]){"noaux_tc"}, 1, 0);
}
