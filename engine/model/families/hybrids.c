#include "model/families/hybrids.h"

#include "model/families/options.h"

#include <float.h>
#include <math.h>
#include <string.h>

void lt_read_recurrent_sizes(const lt_config *config, lt_recurrent_keys keys,
                             lt_architecture *model) {
    lt_recurrent_form *form = &model->recurrent;
    lt_read_size(config, keys.heads, LT_MAX_WIDTH, &form->heads);
    lt_read_size(config, keys.key_heads, LT_MAX_WIDTH, &form->key_heads);
    lt_read_size(config, keys.key_dim, LT_MAX_RECURRENT_KEY_DIM, &form->key_dim);
    lt_read_size(config, keys.value_dim, LT_MAX_WIDTH, &form->value_dim);
    lt_read_size(config, keys.convolution_width, LT_MAX_CONVOLUTION_WIDTH,
                 &form->convolution_width);
    if (form->heads % form->key_heads != 0)
        lt_config_fail(config, keys.key_heads, "is %d, and must divide the %d of %s",
                       form->key_heads, form->heads, keys.heads);
    if (lt_matrix_floats(form) > LT_MAX_WIDTH)
        lt_config_fail(config, keys.heads,
                       "is %d, and that many matrices of %d by %d pass the limit of %d numbers",
                       form->heads, form->key_dim, form->value_dim, LT_MAX_WIDTH);
}

static bool is_either(const char *text, const char *name, const char *older_name) {
    return text && (strcmp(text, name) == 0 || strcmp(text, older_name) == 0);
}

void lt_read_recurrent_blocks(const lt_config *config, int period, lt_architecture *model) {
    const json_t *types = lt_config_by_block(config, "layer_types", model->blocks);
    for (int i = 0; i < model->blocks; i++) {
        const char *type = json_string_value(json_array_get(types, (size_t)i));
        const bool attends = types ? is_either(type, "full_attention", "attention")
                                   : period > 0 && (i + 1) % period == 0;
        if (types && !attends && !is_either(type, "linear_attention", "mamba"))
            lt_config_fail(config, "layer_types",
                           "has '%s' for block %d, and only full_attention and linear_attention "
                           "are supported",
                           type ? type : "", i);
        model->kinds[i].mixer = attends ? LT_MIXER_ATTENTION : LT_MIXER_RECURRENT;
    }
}

// Published configs state these, and transformers takes them for granted.
static void refuse_other_gates(const lt_config *config) {
    static const char *const activations[] = {"silu", "swish"};
    bool gated = true;
    lt_config_flag(config, "attn_output_gate", &gated);
    if (!gated)
        lt_config_refuse(config, "attn_output_gate");
    lt_config_choice(config, "output_gate_type", activations, 2, 0);
}

// Qwen3.5's rotary has three axes, but a text's tokens have the same position on each.
void lt_read_qwen_hybrid(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_number(config, "partial_rotary_factor", &model->rope.fraction);
    lt_read_rope(config, "rope_theta", model);
    refuse_other_gates(config);

    lt_read_recurrent_sizes(config,
                            (lt_recurrent_keys){.heads = "linear_num_value_heads",
                                                .key_heads = "linear_num_key_heads",
                                                .key_dim = "linear_key_head_dim",
                                                .value_dim = "linear_value_head_dim",
                                                .convolution_width = "linear_conv_kernel_dim"},
                            model);
    int period = 4;
    lt_config_count(config, "full_attention_interval", &period);
    lt_read_recurrent_blocks(config, period, model);
}

void lt_check_expansion(const lt_config *config, const char *key, const lt_architecture *model) {
    const lt_recurrent_form *form = &model->recurrent;
    int expansion = 2;
    lt_config_count(config, key, &expansion);
    if ((int64_t)expansion * model->hidden != (int64_t)form->heads * form->value_dim)
        lt_config_fail(config, key,
                       "is %d, and that many times hidden_size must make %d heads of %d", expansion,
                       form->heads, form->value_dim);
}

// Infinity is a bare word, which reaches us as a string, or an object that holds that string. NAN
// for anything else that is not a number.
static double limit_of(const json_t *item) {
    const json_t *tagged = json_object_get(item, "__float__");
    const char *word = json_string_value(tagged ? tagged : item);
    if (word && strcmp(word, "Infinity") == 0)
        return INFINITY;
    return json_is_number(item) ? json_number_value(item) : NAN;
}

void lt_read_step_limits(const lt_config *config, lt_architecture *model) {
    const json_t *limits = lt_config_get(config, "time_step_limit");
    if (!limits)
        return;
    const double least = limit_of(json_array_get(limits, 0));
    const double most = limit_of(json_array_get(limits, 1));
    if (json_array_size(limits) != 2 || !(least <= FLT_MAX && least <= most && most > 0)) {
        lt_config_fail(config, "time_step_limit",
                       "must be two numbers, the least step and then the most, which is above 0");
        return;
    }
    model->least_step = fmax(least, 0);
    model->most_step = most > FLT_MAX ? 0 : most;
}
