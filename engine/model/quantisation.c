#include "model/quantisation.h"

#include "base/scaled.h"
#include "base/util.h"

#define REQUIRE_ONE_OF(config, key, ...)                         \
    lt_config_choice(config, key, (const char *[]){__VA_ARGS__}, \
                     LT_COUNT(((const char *[]){__VA_ARGS__})), -1)

static void read_block(const lt_config *config, const char *key, lt_quantisation *quantisation) {
    const json_t *block = lt_config_get(config, key);
    const lt_format_traits wanted = lt_traits_of(LT_FP8_BLOCK);
    if (block && (json_array_size(block) != 2 ||
                  json_number_value(json_array_get(block, 0)) != wanted.block_rows ||
                  json_number_value(json_array_get(block, 1)) != wanted.block_columns))
        lt_config_refuse(config, key);
    if (block)
        quantisation->stated = LT_FP8_BLOCK;
}

static void read_scheme(const lt_config *weights, lt_quantisation *quantisation) {
    REQUIRE_ONE_OF(weights, "type", "float");
    int bits = 8;
    lt_config_count(weights, "num_bits", &bits);
    if (bits != 8 && bits != 4)
        lt_config_refuse(weights, "num_bits");
    REQUIRE_ONE_OF(weights, "strategy", "tensor", "channel", "block", "group", "tensor_group");
    read_block(weights, "block_structure", quantisation);
    if (json_is_false(lt_config_get(weights, "symmetric")))
        lt_config_refuse(weights, "symmetric");
    // The other orders are undone before the weights are saved.
    if (!json_is_false(lt_config_get(weights, "actorder")))
        REQUIRE_ONE_OF(weights, "actorder", "weight", "static");
}

static void read_compressed_tensors(const lt_config *config, lt_quantisation *quantisation) {
    REQUIRE_ONE_OF(config, "format", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
                   "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision");
    lt_config_refuse_if_set(config, "transform_config");
    const lt_config sparsity = lt_config_object(config, "sparsity_config");
    REQUIRE_ONE_OF(&sparsity, "format", "dense");
    const lt_config groups = lt_config_object(config, "config_groups");
    const char *name;
    json_t *unused;
    json_object_foreach((json_t *)groups.object, name, unused) {
        const lt_config group = lt_config_object(&groups, name);
        const lt_config weights = lt_config_object(&group, "weights");
        read_scheme(&weights, quantisation);
    }
}

// Its other algorithms have integer weights, or scale each matrix's input as well.
void lt_read_modelopt(const lt_config *config, lt_quantisation *quantisation) {
    quantisation->present |=
        REQUIRE_ONE_OF(config, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4",
                       "W4A16_NVFP4") >= 0;
    lt_config_refuse_if_set(config, "pre_quant_scale");
}

void lt_read_quantisation(const lt_config *config, lt_quantisation *quantisation) {
    const lt_config stated = lt_config_object(config, "quantization_config");
    if (json_object_size(stated.object) == 0)
        return;
    quantisation->present = true;
    const int method =
        REQUIRE_ONE_OF(&stated, "quant_method", "compressed-tensors", "fp8", "modelopt", "mxfp4");
    if (method == 0) {
        read_compressed_tensors(&stated, quantisation);
    } else if (method == 1) {
        REQUIRE_ONE_OF(&stated, "fmt", "e4m3");
        read_block(&stated, "weight_block_size", quantisation);
    } else if (method == 2) {
        lt_read_modelopt(&stated, quantisation);
    } else if (method == 3) {
        quantisation->stated = LT_MXFP4;
    } else { // Early ones of bitsandbytes name no method.
        lt_config_refuse(config, "quantization_config");
    }
}
