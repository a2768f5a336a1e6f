#include "model/families/options.h"

#include "base/util.h"

#include <math.h>
#include <string.h>

void lt_read_size(const lt_config *config, const char *key, int limit, int *size) {
    lt_config_count(config, key, size);
    if (*size > limit) {
        lt_config_fail(config, key, "is %d, and the limit is %d", *size, limit);
        *size = limit;
    }
}

void lt_read_universal_sizes(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "vocab_size", LT_MAX_WIDTH, &model->vocab);
    lt_read_size(config, "hidden_size", LT_MAX_WIDTH, &model->hidden);
    lt_read_size(config, "num_hidden_layers", LT_MAX_BLOCKS, &model->blocks);
    lt_read_size(config, "num_attention_heads", LT_MAX_WIDTH, &model->heads);
    lt_config_count(config, "max_position_embeddings", &model->max_tokens);
}

void lt_read_sizes(const lt_config *config, lt_architecture *model) {
    lt_read_universal_sizes(config, model);
    lt_read_size(config, "intermediate_size", LT_MAX_WIDTH, &model->intermediate);
    lt_config_optional_count(config, "num_key_value_heads", &model->kv_heads);
    lt_config_optional_count(config, "head_dim", &model->head_dim);
}

void lt_read_plain_options(const lt_config *config, const char *epsilon_key,
                           lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, epsilon_key, model);
    lt_read_activation(config, "hidden_act", model);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
}

void lt_read_gpt2_options(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "n_embd", LT_MAX_WIDTH, &model->hidden);
    lt_read_size(config, "n_layer", LT_MAX_BLOCKS, &model->blocks);
    lt_read_size(config, "n_head", LT_MAX_WIDTH, &model->heads);
    lt_config_count(config, "n_positions", &model->max_tokens);
    lt_read_universal_sizes(config, model);
    model->intermediate = 4 * model->hidden;
    lt_read_size(config, "n_inner", 4 * LT_MAX_WIDTH, &model->intermediate);

    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_read_activation(config, "activation_function", model);
    bool scaled = true;
    lt_config_flag(config, "scale_attn_weights", &scaled);
    model->score_scale = scaled ? 0 : 1;
    lt_refuse_windows(config, model);
}

void lt_read_gemma_options(const lt_config *config, lt_architecture *model, int period) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_activation", model);
    lt_read_attention_bias(config, "attention_bias", model);
    double scalar = 256;
    lt_config_number(config, "query_pre_attn_scalar", &scalar);
    model->score_scale = 1 / sqrt(scalar);
    lt_config_optional_number(config, "final_logit_softcapping", &model->logit_cap);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_slide_blocks(model, period);
    lt_read_layer_types(config, model);
}

void lt_read_qwen_windows(const lt_config *config, lt_architecture *model) {
    bool slides = false;
    int first = 28;
    lt_config_flag(config, "use_sliding_window", &slides);
    if (slides) {
        model->window = 4096;
        lt_config_optional_count(config, "sliding_window", &model->window);
        lt_config_optional_count(config, "max_window_layers", &first);
    }
    for (int i = first; i < model->blocks; i++)
        model->kinds[i].sliding = model->window > 0;
    lt_read_layer_types(config, model);
}

void lt_read_epsilon(const lt_config *config, const char *key, lt_architecture *model) {
    lt_config_number(config, key, &model->epsilon);
    if (model->epsilon > 1)
        lt_config_fail(config, key, "is %g, and must be at most 1", model->epsilon);
}

void lt_read_activation(const lt_config *config, const char *key, lt_architecture *model) {
#define ACTIVATIONS(X)                \
    X("gelu", GELU)                   \
    X("gelu_python", GELU)            \
    X("gelu_new", GELU_TANH)          \
    X("gelu_fast", GELU_TANH)         \
    X("gelu_accurate", GELU_TANH)     \
    X("gelu_pytorch_tanh", GELU_TANH) \
    X("gelu_python_tanh", GELU_TANH)  \
    X("silu", SILU)                   \
    X("swish", SILU)                  \
    X("hardswish", HARDSWISH)         \
    X("relu", RELU)                   \
    X("sigmoid", SIGMOID)             \
    X("tanh", TANH)                   \
    X("linear", IDENTITY)
#define NAME(name, function) name,
#define FUNCTION(name, function) LT_FN_##function,
    static const char *const names[] = {ACTIVATIONS(NAME)};
    static const lt_function functions[] = {ACTIVATIONS(FUNCTION)};
    const int choice = lt_config_choice(config, key, names, LT_COUNT(names), -1);
    if (choice >= 0)
        model->activation = functions[choice];
}

void lt_read_attention_bias(const lt_config *config, const char *key, lt_architecture *model) {
    lt_config_flag(config, key, &model->qkv_bias);
    model->o_bias = model->qkv_bias;
}

void lt_slide_blocks(lt_architecture *model, int period) {
    for (int i = 0; i < model->blocks; i++)
        model->kinds[i].sliding = period == 0 || (i + 1) % period != 0;
}

void lt_read_layer_types(const lt_config *config, lt_architecture *model) {
    const json_t *types = lt_config_by_block(config, "layer_types", model->blocks);
    for (int i = 0; types && i < model->blocks; i++) {
        const char *type = json_string_value(json_array_get(types, (size_t)i));
        model->kinds[i].sliding = type && strcmp(type, "sliding_attention") == 0;
        if (!model->kinds[i].sliding && !(type && strcmp(type, "full_attention") == 0))
            lt_config_fail(config, "layer_types",
                           "has '%s' for block %d, and only full_attention and sliding_attention "
                           "are supported",
                           type ? type : "", i);
    }
}

void lt_read_one_window(const lt_config *config, lt_architecture *model) {
    const bool slides = model->window > 0;
    if (slides)
        lt_slide_blocks(model, 0);
    lt_read_layer_types(config, model);
    for (int i = 0; i < model->blocks; i++)
        if (model->kinds[i].sliding != slides)
            lt_config_refuse(config, "layer_types");
}

void lt_refuse_windows(const lt_config *config, lt_architecture *model) {
    int window = 0;
    lt_config_optional_count(config, "sliding_window", &window);
    if (window > 0 && window < model->max_tokens)
        lt_config_fail(config, "sliding_window",
                       "is %d, and transformers applies that to this family only in its cache or "
                       "with flash attention; remove it, or lower max_position_embeddings to it",
                       window);
    lt_read_one_window(config, model);
}

// What the older spelling keeps beside `rope_scaling`.
static void read_outer_rope(const lt_config *config, const char *theta_key, lt_rope *rope) {
    lt_config_number(config, theta_key, &rope->theta);
    double fraction = rope->fraction != 0 ? rope->fraction : 1;
    lt_config_number(config, "partial_rotary_factor", &fraction);
    if (rope->fraction != 0 && strcmp(theta_key, "rope_theta") == 0) // GPT-NeoX has other names.
        rope->fraction = fraction;
    if (fraction != 1 && rope->fraction == 0)
        lt_config_refuse(config, "partial_rotary_factor");
    lt_config_refuse_if_set(config, "rope_interleaved");
}

static bool is_by_layer_type(const lt_config *parameters) {
    return lt_config_has(parameters, "full_attention") ||
           lt_config_has(parameters, "sliding_attention");
}

static const char *rope_key(const lt_config *config) {
    const bool older = json_object_size(lt_config_object(config, "rope_scaling").object) > 0;
    return older ? "rope_scaling" : "rope_parameters";
}

lt_config lt_rope_parameters(const lt_config *config) {
    return lt_config_object(config, rope_key(config));
}

void lt_read_rope(const lt_config *config, const char *theta_key, lt_architecture *model) {
    const lt_config parameters = lt_rope_parameters(config);
    if (is_by_layer_type(&parameters))
        lt_config_refuse(config, rope_key(config));
    read_outer_rope(config, theta_key, &model->rope);
    lt_config_number(config, "original_max_position_embeddings", &model->rope.original_tokens);
    lt_rope_read(&parameters, model->max_tokens, &model->rope);
    model->sliding_rope = model->rope;

    // transformers drops rope_parameters for rope_scaling, which nobody who has both can mean.
    const lt_config newer = lt_config_object(config, "rope_parameters");
    double theta = model->rope.theta;
    lt_config_number(&newer, "rope_theta", &theta);
    if (theta != model->rope.theta)
        lt_config_fail(config, "rope_scaling",
                       "hides the rope_theta in rope_parameters; move its keys there");
}

void lt_read_rope_by_layer_type(const lt_config *config, lt_architecture *model) {
    const lt_config parameters = lt_config_object(config, "rope_parameters");
    const lt_config full = lt_config_object(&parameters, "full_attention");
    const lt_config sliding = lt_config_object(&parameters, "sliding_attention");
    const lt_config scaling = lt_config_object(config, "rope_scaling");
    read_outer_rope(config, "rope_theta", &model->rope);
    if (json_object_size(scaling.object) > 0) {
        lt_config_number(&full, "rope_theta", &model->rope.theta);
        lt_rope_read(&scaling, model->max_tokens, &model->rope);
    } else {
        lt_rope_read(&full, model->max_tokens, &model->rope);
    }
    lt_rope_read(&sliding, model->max_tokens, &model->sliding_rope);

    // Versions of transformers disagree about which blocks a single set of parameters is for.
    lt_rope single = {0};
    if (!is_by_layer_type(&parameters))
        lt_rope_read(&parameters, model->max_tokens, &single);
    if (single.kind != LT_ROPE_DEFAULT ||
        (single.theta != 0 &&
         (single.theta != model->rope.theta || single.theta != model->sliding_rope.theta)))
        lt_config_fail(config, "rope_parameters",
                       "must say which blocks it is for; put it under full_attention and "
                       "sliding_attention");
}
