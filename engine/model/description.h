// What a checkpoint's config says: the architecture, and the names of its modules. Plain data.
#ifndef LT_MODEL_DESCRIPTION_H
#define LT_MODEL_DESCRIPTION_H

#include "model/modules.h"
#include "model/quantisation.h"

// transformers' paths. What a family leaves NULL is as Llama has it.
typedef struct {
    const char *base; // the module that holds all but the head
    // From the base or, for a block's modules, from the block. LT_BLOCK is the list of blocks. A
    // family that names a fused projection stores that, and not its parts.
    const char *modules[LT_MODULE_COUNT];
    const char *stored_head;           // what checkpoints call the head, if not its path
    const char *stored_mlp;            // likewise, a mixture of experts
    const char *expert_projections[3]; // gate, up and down, where experts are stored one by one
    // transformers' module adds the stream to its result, so its output is layer_mid or
    // layer_output.
    bool attention_adds, mlp_adds;
    bool conv1d;             // the blocks' projections are stored [in, out]
    bool transposed_experts; // the experts' are [experts, in, out], unless they are quantised
} lt_native_names;

// What a checkpoint's config says.
typedef struct {
    const char *model_type; // these strings are static
    lt_native_names names;  // with nothing left to Llama
    lt_architecture architecture;
    lt_quantisation quantisation;
    char weights_file[256]; // from the folder; empty for the usual names
} lt_description;

// transformers' path of a module, without the base: "h.3.attn.c_attn". Empty if it has none.
typedef struct {
    char text[128];
} lt_module_path;
lt_module_path lt_native_path(const lt_native_names *names, int block, lt_module module);

#endif
