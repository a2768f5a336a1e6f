// A config is refused with a message, or gives an architecture that the loader can rely on.
#include "files/json.h"
#include "model/families/describe.h"

#include <stdlib.h>

static void check_block(const lt_block_spec *block) {
    LT_EACH_MODULE(module) {
        const lt_module_facts facts = lt_module_facts_of(block, module);
        const bool is_vector = facts.kind == LT_PARAMETER && facts.in == LT_NO_AXIS;
        const int64_t in = is_vector ? 1 : lt_axis_size(block, facts.in);
        const int64_t out = lt_axis_size(block, facts.out);
        if (lt_has_module(block, module) &&
            (in < 1 || out < 1 || in > INT32_MAX || out > INT32_MAX))
            abort();
    }
    const lt_mlp_spec mlp = block->mlp;
    if (mlp.experts > LT_MAX_EXPERTS ||
        (mlp.experts > 0 && (mlp.top_k < 1 || mlp.top_k > mlp.experts)))
        abort();
    if (lt_has_module(block, LT_ATTENTION) && block->heads % block->kv_heads != 0)
        abort();
    float frequencies[256];
    if (block->rope && block->key_dim <= 2 * 256)
        lt_rope_frequencies(block->rope, block->key_dim, frequencies);
}

static void check(const lt_architecture *a) {
    if (a->blocks < 1 || a->blocks > LT_MAX_BLOCKS || a->epsilon <= 0 || a->epsilon > 1 ||
        a->max_tokens < 1)
        abort();
    for (int i = 0; i < a->eos_count; i++)
        if (a->eos_tokens[i] < 0 || a->eos_tokens[i] >= a->vocab)
            abort();
    for (int index = 0; index < a->blocks && index < 8; index++) {
        const lt_block_spec block = lt_describe_block(a, index);
        check_block(&block);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    lt_error err = {0};
    json_t *config;
    if (lt_json_parse("config.json", (const char *)data, bytes, &config, &err) != LT_OK)
        return 0;
    lt_description description;
    if (lt_description_read(config, json_object_get(config, "generation"), &description, &err) ==
        LT_OK)
        check(&description.architecture);
    else if (err.message[0] == '\0')
        abort();
    json_decref(config);
    return 0;
}
