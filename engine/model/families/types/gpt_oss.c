// gpt-oss: sinks in attention, every other block sliding, and biased experts with a clamped gate.
#include "model/families/family.h"

#include <math.h>

// transformers has the gate's constants in its code, and uses no hidden_act.
static void check_gate(const lt_config *config) {
    double limit = LT_CLAMPED_GATE_LIMIT;
    lt_config_number(config, "swiglu_limit", &limit);
    if (limit != LT_CLAMPED_GATE_LIMIT)
        lt_config_refuse(config, "swiglu_limit");
    lt_config_choice(config, "hidden_act", (const char *[]){"silu"}, 1, 0);
}

// Its default is not the plain rotary.
static void read_rope(const lt_config *config, lt_architecture *model) {
    lt_read_rope(config, "rope_theta", model);
    if (lt_config_has(config, "rope_parameters") || lt_config_has(config, "rope_scaling"))
        return;
    model->rope = model->sliding_rope = (lt_rope){.kind = LT_ROPE_YARN,
                                                  .theta = model->rope.theta,
                                                  .factor = 32,
                                                  .original_tokens = 4096,
                                                  .beta_fast = 32,
                                                  .beta_slow = 1,
                                                  .fractional_ramp = true,
                                                  .scale = 0.1 * log(32) + 1};
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_slide_blocks(model, 2);
    lt_read_layer_types(config, model);
    read_rope(config, model);
    lt_read_experts(config, "intermediate_size", model);
    if (model->experts == 0)
        lt_config_refuse(config, "num_local_experts");
    check_gate(config);
}

const lt_family lt_family_gpt_oss = {
    .names = {.modules = {[LT_ROUTER] = "mlp.router"}, .transposed_experts = true},
    .defaults =
        {
            .vocab = 201088,
            .hidden = 2880,
            .intermediate = 2880,
            .blocks = 36,
            .heads = 64,
            .kv_heads = 8,
            .head_dim = 64,
            .max_tokens = 131072,
            .epsilon = 1e-5,
            .qkv_bias = true,
            .sinks = true,
            .window = 128,
            .rope = {.theta = 150000},
            .activation = LT_FN_SILU,
            .experts = 128,
            .top_k = 4,
            .expert_intermediate = 2880,
            .renormalised = true,
            .expert_bias = true,
            .clamped_experts = true,
        },
    .configure = configure,
};
