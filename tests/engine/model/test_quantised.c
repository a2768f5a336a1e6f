// Quantised checkpoints, changed: what is refused, and matrices that are read in several chunks.
// tests/engine/runtime/quantised holds whole models against transformers.
#include "draft.h"

#include "base/util.h"
#include "cpu/cpu.h"

#include <math.h>

#define PUBLISHED(name) LT_SOURCE_DIR "/tests/engine/runtime/quantised/" name
#define MLP "model.layers.0.mlp."
#define COMPRESSED(rest) "{'quantization_config': {'quant_method': 'compressed-tensors', " rest "}}"
#define WEIGHTS(rest) COMPRESSED("'config_groups': {'g': {'weights': {" rest "}}}")

Test(quantised, other_configs_are_refused_by_name) {
    static const char *const cases[][2] = {
        {"{'quantization_config': {'quant_method': 'gptq'}}", "quant_method is \"gptq\""},
        {"{'quantization_config': {'quant_method': 'mxfp4'}}", "quant_method is \"mxfp4\""},
        {"{'quantization_config': {'load_in_8bit': true}}", "load_in_8bit"},
        {"{'quantization_config': {'quant_method': 'fp8', 'fmt': 'e5m2'}}", "fmt is \"e5m2\""},
        {"{'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [64, 128]}}",
         "weight_block_size"},
        {COMPRESSED("'format': 'pack-quantized'"), "format is \"pack-quantized\""},
        {COMPRESSED("'transform_config': {'config_groups': {}}"), "transform_config"},
        {COMPRESSED("'sparsity_config': {'format': 'sparse-24-bitmask'}"), "sparse-24-bitmask"},
        {WEIGHTS("'type': 'int'"), "config_groups.g.weights.type is \"int\""},
        {WEIGHTS("'num_bits': 6"), "num_bits is 6"},
        {WEIGHTS("'symmetric': false"), "symmetric"},
        {WEIGHTS("'actorder': 'group'"), "actorder is \"group\""},
        {WEIGHTS("'block_structure': [128, 64]"), "block_structure"},
        {"{'quantization_config': 'absent'}", "is F8_E4M3"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        draft *d = draft_open_folder(PUBLISHED("fp8_row"));
        draft_patch(d, cases[i][0]);
        expect_refused_and_close(d, LT_UNIMPLEMENTED, cases[i][1]);
    }
}

Test(quantised, blocks_of_experts_that_do_not_fit_are_refused) {
    draft *d = draft_open_folder(PUBLISHED("gpt_oss"));
    draft_find(d, MLP "experts.down_proj_scales")->name = NULL;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "down_proj_blocks' lacks its U8 scales");

    d = draft_open_folder(PUBLISHED("gpt_oss"));
    draft_tensor *blocks = draft_find(d, MLP "experts.gate_up_proj_blocks");
    blocks->shape[2] *= 2, blocks->shape[3] /= 2;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "must be U8 [experts, out, blocks, 16]");

    d = draft_open_folder(PUBLISHED("gpt_oss"));
    draft_patch(d, "{'intermediate_size': 64}");
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "config.json calls for");
}

Test(quantised, tensors_that_do_not_fit_are_refused) {
    draft *d = draft_open_folder(PUBLISHED("fp8_row"));
    draft_find(d, MLP "up_proj.weight_scale")->name = NULL;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "up_proj.weight' lacks its weight_scale");

    d = draft_open_folder(PUBLISHED("fp8_row"));
    draft_tensor *scales = draft_find(d, MLP "up_proj.weight_scale");
    scales->shape[0] = 24, scales->shape[1] = 2;
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "BF16 scales of shape [24, 2]");

    d = draft_open_folder(PUBLISHED("fp8_row"));
    draft_find(d, MLP "up_proj.weight")->type = "I8";
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "has scales, but is neither FP8 nor packed FP4");

    d = draft_open_folder(PUBLISHED("fp8_row"));
    scales = draft_find(d, MLP "up_proj.weight_scale");
    scales->shape[0] = 1, scales->bytes = 2;
    expect_refused_and_close(d, LT_UNIMPLEMENTED, "are quantised differently");

    d = draft_open_folder(PUBLISHED("fp8_row"));
    ((uint8_t *)draft_find(d, MLP "up_proj.weight")->data)[77] = LT_E4M3_NAN;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "up_proj.weight': an element");

    d = draft_open_folder(PUBLISHED("nvfp4"));
    draft_find(d, MLP "up_proj.weight_global_scale")->name = NULL;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "lacks its weight_global_scale");

    d = draft_open_folder(PUBLISHED("nvfp4"));
    *(float *)draft_find(d, MLP "up_proj.weight_global_scale")->data = 0;
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "up_proj.weight': a scale");

    d = draft_open_folder(PUBLISHED("nvfp4"));
    draft_patch(d, "{'intermediate_size': 32}");
    expect_refused_and_close(d, LT_INVALID_ARGUMENT, "has the shape [64, 48]");
}

static void expect_not_quantised(const char *folder, lt_format format, const char *mentions) {
    lt_error err = {0};
    lt_backend *backend;
    lt_model *model;
    cr_assert_eq(lt_reference_open(&backend, &err), LT_OK);
    lt_model_open(folder, &(lt_model_options){.quantise = format}, backend, &model, &err);
    cr_expect(err.code == LT_INVALID_ARGUMENT && strstr(err.message, mentions), "%s", err.message);
    backend->close(backend);
}

Test(quantised, what_cannot_be_quantised_at_load) {
    expect_not_quantised(PUBLISHED("nvfp4"), LT_MXFP8, "is quantised already");
    draft *d = draft_open("llama3");
    ((uint16_t *)draft_find(d, MLP "down_proj.weight")->data)[5] = lt_float_to_bf16(INFINITY);
    draft_save(d, 1);
    for (lt_format format = LT_MXFP8; format <= LT_NVFP4; format++)
        expect_not_quantised(d->folder, format, "down_proj.weight'");
    draft_close(d);
}

static void *resize(draft *d, const char *projection, const char *parameter, const char *type,
                    int64_t rows, int64_t columns) {
    draft_tensor *tensor =
        draft_find(d, lt_arena_printf(&d->arena, MLP "%s.%s", projection, parameter));
    const int64_t bytes = rows * columns * (strcmp(type, "F32") == 0 ? 4 : 1);
    *tensor = (draft_tensor){tensor->name,    type,  2,
                             {rows, columns}, bytes, LT_NEW(&d->arena, char, bytes)};
    return tensor->data;
}

// Rows this long are read 64 at a time, so a chunk starts in the middle of a block of scales.
Test(quantised, a_wide_matrix_keeps_each_scale_in_its_place) {
    enum { ROWS = 136, COLUMNS = 2100, ACROSS = 17 };
    draft *d = draft_open_folder(PUBLISHED("fp8_block"));
    draft_patch(d, "{'intermediate_size': 2100}");
    for (int i = 0; i < 2; i++) {
        resize(d, i ? "up_proj" : "gate_proj", "weight", "F8_E4M3", COLUMNS, ROWS);
        resize(d, i ? "up_proj" : "gate_proj", "weight_scale", "F32", ACROSS, 2);
    }
    uint8_t *codes = resize(d, "down_proj", "weight", "F8_E4M3", ROWS, COLUMNS);
    float *scales = resize(d, "down_proj", "weight_scale", "F32", 2, ACROSS);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        codes[i] = (uint8_t)(i % 127);
    for (int i = 0; i < 2 * ACROSS; i++)
        scales[i] = (float)(i + 1);
    draft_save(d, 2);

    rig *r = rig_open(d->folder);
    const float *got = rig_floats(r, rig_node(r, "layers.0.mlp.down_proj.weight")->tensor);
    int wrong = 0;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        wrong += got[i] != lt_e4m3_to_float(codes[i]) *
                               scales[i / COLUMNS / 128 * ACROSS + i % COLUMNS / 128];
    cr_expect_eq(wrong, 0);
    rig_close(r);
    draft_close(d);
}

// Gives compressed-tensors' tensors the names and shapes of NVIDIA's Model Optimizer.
static void respell_for_modelopt(draft *d) {
    for (draft_tensor *tensor = d->tensors; tensor < d->tensors + d->count; tensor++) {
        const char *leaf = strrchr(tensor->name, '.');
        const int stem = (int)(leaf - tensor->name);
        if (strcmp(leaf, ".weight_packed") == 0)
            tensor->name = lt_arena_printf(&d->arena, "%.*s.weight", stem, tensor->name);
        if (strcmp(leaf, ".weight_global_scale") == 0) {
            tensor->name = lt_arena_printf(&d->arena, "%.*s.weight_scale_2", stem, tensor->name);
            *(float *)tensor->data = 1 / *(float *)tensor->data;
            tensor->rank = 0;
        }
        if (strcmp(leaf, ".weight_scale") == 0 && tensor->shape[tensor->rank - 1] == 1)
            tensor->rank--;
    }
}

Test(quantised, nvidias_checkpoints) {
    static const char *const cases[][2] = {{PUBLISHED("fp8_tensor"), "FP8"},
                                           {PUBLISHED("fp8_row"), "FP8_PER_CHANNEL_PER_TOKEN"},
                                           {PUBLISHED("nvfp4"), "NVFP4"}};
    static const int32_t prompt[] = {3, 17, 5};
    for (int i = 0; i < 2 * LT_COUNT(cases); i++) {
        draft *d = draft_open_folder(cases[i / 2][0]);
        respell_for_modelopt(d);
        const char *scheme = lt_arena_printf(
            &d->arena, "{'quant_method': 'modelopt', 'quant_algo': '%s'}", cases[i / 2][1]);
        draft_patch(d, lt_arena_printf(&d->arena, "{'quantization_config': %s}",
                                       i % 2 ? scheme : "'absent'"));
        if (i % 2 == 0)
            draft_write(d, "hf_quant_config.json",
                        lt_arena_printf(&d->arena, "{'quantization': %s}", scheme));
        draft_save(d, 1);
        rig *published = rig_open(cases[i / 2][0]), *nvidias = rig_open(d->folder);
        cr_expect_arr_eq(rig_run(nvidias, prompt, 0, 3), rig_run(published, prompt, 0, 3),
                         3 * sizeof(float) * (size_t)published->facts->vocab, "case %d", i);
        rig_close(published);
        rig_close(nvidias);
        draft_write(d, "hf_quant_config.json", "{'quantization': {'quant_algo': 'NVFP4_AWQ'}}");
        expect_refused_and_close(d, LT_UNIMPLEMENTED, "quant_algo is \"NVFP4_AWQ\"");
    }
}
