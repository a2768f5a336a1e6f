// Adapters from PEFT, and PyTorch's own files. tests/tools/generators/models/saved.py writes them.
#include "draft.h"

#include "base/util.h"
#include "files/json.h"

#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#define SAVED LT_SOURCE_DIR "/tests/engine/model/saved/"

// The fixture, with links to the files of one of the saved folders.
static draft *open_with(const char *fixture, const char *saved) {
    draft *d = draft_open(fixture);
    draft_save(d, 1);
    glob_t found;
    cr_assert_eq(glob(lt_arena_printf(&d->arena, SAVED "%s/*", saved), 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        cr_assert_eq(symlink(found.gl_pathv[i], draft_path(d, basename(found.gl_pathv[i]))), 0);
    globfree(&found);
    return d;
}

Test(saved, give_the_logits_of_transformers_and_peft) {
    lt_error err = {0};
    lt_tensor_file file;
    cr_assert_eq(lt_tensor_file_open(SAVED "expected.safetensors", &file, &err), LT_OK);
    cr_assert_geq(file.count, 15);
    for (const lt_stored_tensor *case_ = file.tensors; case_ < file.tensors + file.count; case_++) {
        char fixture[64], saved[64];
        cr_assert_eq(sscanf(case_->name, "%63[^/]/%63s", fixture, saved), 2);
        draft *d = open_with(fixture, saved);
        const bool adapted = access(draft_path(d, "adapter_config.json"), F_OK) == 0;
        if (!adapted)
            cr_assert_eq(unlink(draft_path(d, "model.safetensors")), 0);
        float *values = LT_NEW(&d->arena, float, lt_stored_count(case_));
        cr_assert_eq(lt_tensor_file_read(&file, case_, 0, case_->bytes, values, &err), LT_OK);
        const lt_expected want = {
            values, 2, {case_->shape[0], case_->shape[1]}, lt_stored_count(case_)};

        rig *plain = rig_open(d->fixture->folder), *r = rig_open(d->folder);
        const int32_t *prompt = d->fixture->prompt;
        const int length = d->fixture->prompt_length;
        cr_expect_lt(lt_expected_error(&want, rig_run(r, prompt, 0, length)), LT_FIXTURE_TOLERANCE,
                     "%s", saved);
        cr_expect_eq(lt_expected_error(&want, rig_run(plain, prompt, 0, length)) > 1e-2, adapted,
                     "%s", saved);
        cr_expect_eq(plain->facts->weights.low != r->facts->weights.low, adapted, "%s", saved);
        rig_close(plain);
        rig_close(r);
        draft_close(d);
    }
    lt_tensor_file_close(&file);
}

Test(saved, an_adapter_leaves_tied_what_it_does_not_change) {
    draft *d = open_with("gpt2_by_depth", "conv1d");
    rig *r = rig_open(d->folder);
    cr_expect_eq(rig_node(r, "lm_head.weight")->tensor.buffer,
                 rig_node(r, "embed_tokens.weight")->tensor.buffer);
    rig_close(r);
    draft_close(d);
}

static void patch_adapter(draft *d, const char *json) {
    const char *path = draft_path(d, "adapter_config.json");
    json_t *config = d->config;
    lt_error err = {0};
    cr_assert_eq(lt_json_read(path, &d->config, &err), LT_OK);
    draft_patch(d, json);
    cr_assert(unlink(path) == 0 && json_dump_file(d->config, path, 0) == 0);
    json_decref(d->config);
    d->config = config;
}

Test(saved, what_cannot_be_merged_is_refused_by_name) {
    static const struct {
        const char *patch;
        lt_code code;
        const char *mentions;
    } cases[] = {
        {"{'peft_type': 'IA3'}", LT_UNIMPLEMENTED, "peft_type is \"IA3\""},
        {"{'init_lora_weights': 'pissa'}", LT_UNIMPLEMENTED, "init_lora_weights is \"pissa\""},
        {"{'alora_invocation_tokens': [4]}", LT_UNIMPLEMENTED, "alora_invocation_tokens"},
        {"{'layer_replication': [[0, 2]]}", LT_UNIMPLEMENTED, "layer_replication"},
        {"{'target_parameters': ['down_proj']}", LT_UNIMPLEMENTED, "target_parameters"},
        {"{'trainable_token_indices': [4]}", LT_UNIMPLEMENTED, "trainable_token_indices"},
        {"{'use_a_later_method': true}", LT_UNIMPLEMENTED, "use_a_later_method"},
        {"{'r': 4}", LT_INVALID_ARGUMENT, "call for floats [4, 32]"},
        {"{'rank_pattern': {'(': 3}}", LT_INVALID_ARGUMENT, "fails as a regular expression"},
        {"{'use_dora': false}", LT_INVALID_ARGUMENT, "lora_magnitude_vector' has no place"},
        {"{'target_modules': ['v_proj']}", LT_INVALID_ARGUMENT, "down_proj.lora_A.weight' is of"},
        {"{'target_modules': 'v_proj|down_proj'}", LT_INVALID_ARGUMENT, "leaves out"},
        {"{'exclude_modules': '.*v_proj'}", LT_INVALID_ARGUMENT, "v_proj.lora_A.weight' is of"},
        {"{'layers_to_transform': 0}", LT_INVALID_ARGUMENT, "layers.1.self_attn.v_proj.lora_A"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = open_with("llama3", "dora");
        patch_adapter(d, cases[i].patch);
        expect_refused_and_close(d, cases[i].code, cases[i].mentions);
    }
    draft *d = open_with("qwen3", "all_linear");
    patch_adapter(d, "{'use_dora': true}");
    draft_expect_refused(d, LT_INVALID_ARGUMENT, "lacks the lora_magnitude_vector");
    cr_assert_eq(unlink(draft_path(d, "adapter_model.safetensors")), 0);
    expect_refused_and_close(d, LT_NOT_FOUND, "no adapter_model.safetensors");
    expect_refused_and_close(open_with("qwen3", "conv1d"), LT_INVALID_ARGUMENT, "has no place");

    d = draft_open("qwen3");
    draft_add(d, "model.layers.0.mlp.up_proj.lora_A.default.weight", "model.norm.weight");
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "lora_A.default.weight' is a LoRA's");
}
