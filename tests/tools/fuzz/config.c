// A config is refused with a message, or gives an architecture that the loader can rely on.
#include "files/json.h"
#include "model/families/family.h"

#include <stdlib.h>

static void check(const lt_architecture *a) {
    if (a->blocks < 1 || a->blocks > LT_MAX_BLOCKS || a->heads % a->kv_heads != 0 ||
        a->epsilon <= 0 || a->epsilon > 1 || a->max_tokens < 1)
        abort();
    for (lt_axis axis = LT_AXIS_VOCAB; axis <= LT_AXIS_GATE_UP; axis++)
        if (lt_axis_size(a, axis) < 1 || lt_axis_size(a, axis) > INT32_MAX)
            abort();
    if (a->experts > LT_MAX_EXPERTS ||
        (a->experts > 0 && (a->top_k < 1 || a->top_k > a->experts || a->expert_intermediate < 1)))
        abort();
    for (int i = 0; i < a->eos_count; i++)
        if (a->eos_tokens[i] < 0 || a->eos_tokens[i] >= a->vocab)
            abort();
    float frequencies[256];
    for (int block = 0; block < a->blocks && block < 8 && a->head_dim <= 2 * 256; block++)
        if (lt_block_rope(a, block))
            lt_rope_frequencies(lt_block_rope(a, block), a->head_dim, frequencies);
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
