// The recurrent families as their publishers ship them, and what is refused of them.
#include "draft.h"

#include "base/util.h"

#define PUBLISHED_ROPE                                                                \
    "'partial_rotary_factor': 'absent', 'rope_parameters': {'rope_type': 'default', " \
    "'rope_theta': 10000, 'partial_rotary_factor': 0.5, 'mrope_interleaved': true, "  \
    "'mrope_section': [1, 1, 0]}"

Test(recurrent, other_spellings_of_a_config) {
    static const char *const cases[][2] = {
        {"qwen3_5_text", "{'layer_types': ['mamba', 'attention'], 'output_gate_type': 'swish'}"},
        {"qwen3_next", "{'layer_types': 'absent', 'full_attention_interval': 2, 'rope_scaling': "
                       "null, 'rope_parameters': 'absent', 'rope_theta': 10000, "
                       "'use_sliding_window': false}"},
        {"mamba2", "{'rms_norm': true, 'norm_before_gate': true, 'intermediate_size': 24, "
                   "'expand': 'absent', 'chunk_size': 256, 'use_conv_bias': 'absent'}"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open(cases[i][0]);
        draft_patch(d, cases[i][1]);
        draft_save(d, 1);
        draft_expect_same(d);
        draft_close(d);
    }
}

// The text model lies beside a vision tower and a block that predicts further tokens, and a few of
// its tensors are in float32.
Test(recurrent, qwen3_5_as_published) {
    static const char *const cases[][3] = {{"qwen3_5_text", "qwen3_5", "0"},
                                           {"qwen3_5_moe_text", "qwen3_5_moe", "1"}};
    static const char *const left_out[] = {"model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight",
                                           "mtp.layers.0.self_attn.q_proj.weight"};
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open(cases[i][0]);
        const char *mixer = lt_arena_printf(&d->arena, "model.layers.%s.linear_attn", cases[i][2]);
        draft_widen(d, draft_find(d, lt_arena_printf(&d->arena, "%s.A_log", mixer)));
        draft_widen(d, draft_find(d, lt_arena_printf(&d->arena, "%s.norm.weight", mixer)));
        draft_replace_prefix(d, "model.", "model.language_model.");
        for (int j = 0; j < LT_COUNT(left_out); j++)
            draft_add(d, left_out[j], "lm_head.weight");
        draft_patch(d, "{'attn_output_gate': true, 'full_attention_interval': 4, "
                       "'mlp_only_layers': [], 'mamba_ssm_dtype': 'float32', "
                       "'mtp_num_hidden_layers': 1, 'mtp_use_dedicated_embeddings': false, "
                       "'tie_word_embeddings': 'absent', " PUBLISHED_ROPE "}");
        d->config = json_pack("{ssso}", "model_type", cases[i][1], "text_config", d->config);
        draft_patch(d, "{'tie_word_embeddings': false, 'vision_config': {'depth': 1}}");
        draft_save(d, 2);
        draft_expect_same(d);
        draft_close(d);
    }
}

// Older versions of transformers write a bare word, and newer ones an object.
Test(recurrent, an_infinite_limit_on_steps_is_none) {
    static const char *const limits[] = {"Infinity", "{'__float__': 'Infinity'}"};
    draft *d = draft_open("mamba2");
    const int length = d->fixture->prompt_length;
    draft_patch(d, "{'time_step_limit': 'absent'}");
    draft_save(d, 1);
    rig *plain = rig_open(d->folder);
    const float *unlimited = rig_run(plain, d->fixture->prompt, 0, length);
    const lt_expected limited = lt_fixture_value(d->fixture, "logits");
    cr_expect_gt(lt_expected_error(&limited, unlimited), 20 * LT_FIXTURE_TOLERANCE);

    char *config = json_dumps(d->config, 0);
    for (int i = 0; i < LT_COUNT(limits); i++) {
        draft_write(
            d, "config.json",
            lt_arena_printf(&d->arena, "{'time_step_limit': [0.0, %s], %s", limits[i], config + 1));
        rig *r = rig_open(d->folder);
        cr_expect_arr_eq(rig_run(r, d->fixture->prompt, 0, length), unlimited,
                         (size_t)(length * r->facts->vocab) * sizeof(float));
        rig_close(r);
    }
    free(config);
    rig_close(plain);
    draft_close(d);
}

Test(recurrent, refusals_name_their_cause) {
    static const struct {
        const char *fixture, *patch;
        lt_code code;
        const char *mentions;
    } cases[] = {
        {"qwen3_5_text", "{'attn_output_gate': false}", LT_UNIMPLEMENTED, "attn_output_gate"},
        {"qwen3_5_text", "{'output_gate_type': 'sigmoid'}", LT_UNIMPLEMENTED, "output_gate_type"},
        {"qwen3_5_moe_text", "{'mlp_only_layers': [0]}", LT_UNIMPLEMENTED, "mlp_only_layers"},
        {"qwen3_5_text", "{'layer_types': ['linear_attention', 'sliding_attention']}",
         LT_INVALID_ARGUMENT, "'sliding_attention' for block 1"},
        {"qwen3_5_text", "{'linear_num_key_heads': 3}", LT_INVALID_ARGUMENT, "must divide the 4"},
        {"qwen3_5_text", "{'linear_key_head_dim': 257}", LT_INVALID_ARGUMENT, "the limit is 256"},
        {"qwen3_5_text", "{'linear_conv_kernel_dim': 3}", LT_INVALID_ARGUMENT, "conv1d.weight"},
        {"qwen3_next", "{'linear_num_value_heads': 16777216, 'linear_value_head_dim': 16777216}",
         LT_INVALID_ARGUMENT, "pass the limit"},
        {"mamba2", "{'conv_kernel': 9}", LT_INVALID_ARGUMENT, "the limit is 8"},
        {"mamba2", "{'expand': 3}", LT_INVALID_ARGUMENT, "expand is 3"},
        {"mamba2", "{'time_step_limit': [2, 1]}", LT_INVALID_ARGUMENT, "time_step_limit"},
        {"mamba2", "{'use_conv_bias': false}", LT_INVALID_ARGUMENT, "conv1d.bias"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open(cases[i].fixture);
        draft_patch(d, cases[i].patch);
        expect_refused_and_close(d, cases[i].code, cases[i].mentions);
    }
}

// FP8 keeps three bits of each weight, so the mixer's output moves by some hundredths of its size.
Test(recurrent, quantised_projections_stay_near) {
    static const char *const cases[][2] = {
        {"qwen3_5_text", "layers.0.linear_attn.in_proj_z.weight"},
        {"qwen3_next", "layers.0.linear_attn.in_proj_z.weight"},
        {"mamba2", "layers.0.linear_attn.in_proj.weight"}};
    const lt_model_options options = {.quantise = LT_FP8_ROW, .dense_embeddings = true};
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_fixture *fixture = lt_fixture_open(cases[i][0]);
        rig *r = rig_open(fixture->folder);
        lt_model *dense = r->model;
        lt_error err = {0};
        cr_assert_eq(lt_model_open(fixture->folder, &options, r->backend, &r->model, &err), LT_OK,
                     "%s", err.message);
        cr_expect_eq(lt_format_of(&rig_node(r, cases[i][1])->tensor), LT_FP8_ROW);
        rig_tap_all(r, LT_TAP_READS);
        rig_run(r, fixture->prompt, 0, fixture->prompt_length);
        const char *path = "layers.0.linear_attn.attention_output";
        const lt_expected want = lt_fixture_value(fixture, path);
        const double error = lt_expected_error(&want, rig_read(r, rig_node(r, path)));
        cr_expect(error > 1e-3 && error < 0.2, "%s is off by %g", cases[i][0], error);
        lt_model_close(dense);
        rig_close(r);
        lt_fixture_close(fixture);
    }
}
