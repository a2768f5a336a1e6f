// GPT-Neo: GPT-2 with unscaled scores, separate projections, and local blocks.
#include "model/families/family.h"

#include <string.h>

// Gives blocks from `first` on a list of kinds, over and over. Returns the next block, or -1.
static int repeat_kinds(const json_t *kinds, int times, int first, lt_architecture *model) {
    const int64_t count = (int64_t)json_array_size(kinds);
    if (first < 0 || count == 0 || first + count * times > model->blocks)
        return -1;
    for (int i = 0; i < count * times; i++) {
        const char *kind = json_string_value(json_array_get(kinds, (size_t)(i % count)));
        if (!kind || (strcmp(kind, "local") != 0 && strcmp(kind, "global") != 0))
            return -1;
        model->kinds[first + i].sliding = strcmp(kind, "local") == 0;
    }
    return first + (int)(count * times);
}

// attention_layers is attention_types written out, and overrules it.
static void read_local_blocks(const lt_config *config, lt_architecture *model) {
    const bool written_out = lt_config_has(config, "attention_layers");
    const char *key = written_out ? "attention_layers" : "attention_types";
    const json_t *list = lt_config_get(config, key);
    int end = written_out ? repeat_kinds(list, 1, 0, model) : 0;
    for (; !list && end < 24 && end < model->blocks; end++)
        model->kinds[end].sliding = end % 2 == 1;
    for (size_t i = 0; !written_out && i < json_array_size(list); i++) {
        const json_t *pair = json_array_get(list, i);
        int times;
        end = lt_json_whole(json_array_get(pair, 1), &times)
                  ? repeat_kinds(json_array_get(pair, 0), times, end, model)
                  : -1;
    }
    if (end != model->blocks)
        lt_config_fail(config, key, "must say global or local for each of the %d blocks",
                       model->blocks);
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "num_layers", LT_MAX_BLOCKS, &model->blocks);
    lt_read_size(config, "num_heads", LT_MAX_WIDTH, &model->heads);
    lt_read_universal_sizes(config, model);
    model->intermediate = 4 * model->hidden;
    lt_read_size(config, "intermediate_size", 4 * LT_MAX_WIDTH, &model->intermediate);
    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_read_activation(config, "activation_function", model);
    lt_refuse_windows(config, model);
    model->window = 256;
    lt_config_count(config, "window_size", &model->window);
    read_local_blocks(config, model);
}

const lt_family lt_family_gpt_neo = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "wte",
                    [LT_EMBED_POSITIONS] = "wpe",
                    [LT_BLOCK] = "h",
                    [LT_ATTENTION_NORM] = "ln_1",
                    [LT_ATTENTION] = "attn.attention",
                    [LT_Q_PROJ] = "attn.attention.q_proj",
                    [LT_K_PROJ] = "attn.attention.k_proj",
                    [LT_V_PROJ] = "attn.attention.v_proj",
                    [LT_O_PROJ] = "attn.attention.out_proj",
                    [LT_MLP_NORM] = "ln_2",
                    [LT_UP_PROJ] = "mlp.c_fc",
                    [LT_DOWN_PROJ] = "mlp.c_proj",
                    [LT_FINAL_NORM] = "ln_f",
                },
        },
    .defaults =
        {
            .vocab = 50257,
            .hidden = 2048,
            .blocks = 24,
            .heads = 16,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .eos_tokens = {50256},
            .eos_count = 1,
            .learned_positions = true,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .o_bias = true,
            .score_scale = 1,
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU_TANH,
        },
    .configure = configure,
};
