// The modules that a model can have, and which of them a given block has. For a module outside the
// blocks, any block will do.
#ifndef LT_MODEL_MODULES_H
#define LT_MODEL_MODULES_H

#include "model/block.h"
#include "model/sites.h"

// Their order is only that of loading and of Describe. A fused projection comes before its parts.
typedef enum {
    LT_NO_MODULE,
    LT_EMBED_TOKENS,
    LT_EMBED_POSITIONS,
    LT_EMBED_NORM,
    LT_EMBED_PER_LAYER,
    LT_PER_LAYER_MODEL_PROJ,
    LT_PER_LAYER_NORM,

    LT_BLOCK,
    LT_ATTENTION_NORM,
    LT_ATTENTION,
    LT_QKV_PROJ,
    LT_Q_PROJ,
    LT_K_PROJ,
    LT_V_PROJ,
    LT_Q_A_PROJ,
    LT_Q_A_NORM,
    LT_Q_B_PROJ,
    LT_DIRECT_Q_PROJ, // of latent attention whose queries have no latent
    LT_KV_A_PROJ,
    LT_KV_A_NORM,
    LT_KV_B_PROJ,
    LT_Q_NORM,
    LT_K_NORM,
    LT_V_NORM,
    LT_SINKS,
    LT_O_PROJ,
    LT_RECURRENT,
    LT_IN_PROJ,
    LT_IN_PROJ_QKVZ,
    LT_IN_PROJ_QKV,
    LT_IN_PROJ_Z,
    LT_IN_PROJ_BA,
    LT_IN_PROJ_B,
    LT_IN_PROJ_A,
    LT_CONVOLUTION,
    LT_A_LOG,
    LT_DT_BIAS,
    LT_SKIP,
    LT_GATED_NORM,
    LT_OUT_PROJ,
    LT_ATTENTION_POST_NORM,

    LT_MLP_NORM,
    LT_MLP,
    LT_ROUTER_NORM,
    LT_ROUTER,
    LT_ROUTER_SCALE,
    LT_EXPERT_SCALES,
    LT_SELECTION_BIAS,
    LT_EXPERTS_NORM,
    LT_EXPERTS,
    LT_EXPERTS_GATE_UP,
    LT_EXPERTS_GATE_UP_BIAS,
    LT_EXPERTS_DOWN,
    LT_EXPERTS_DOWN_BIAS,
    LT_EXPERTS_POST_NORM,
    LT_SHARED_EXPERTS,
    LT_SHARED_GATE_UP_PROJ,
    LT_SHARED_GATE_PROJ,
    LT_SHARED_UP_PROJ,
    LT_SHARED_DOWN_PROJ,
    LT_SHARED_GATE,
    LT_GATE_UP_PROJ,
    LT_GATE_PROJ,
    LT_UP_PROJ,
    LT_DOWN_PROJ,
    LT_DENSE_POST_NORM,
    LT_MLP_POST_NORM,

    LT_PER_LAYER_GATE,
    LT_PER_LAYER_PROJ,
    LT_PER_LAYER_POST_NORM,
    LT_BLOCK_SCALE,

    LT_FINAL_NORM,
    LT_LM_HEAD,
    LT_MODULE_COUNT,
} lt_module;

// Visits every module, and LT_NO_MODULE, which no block has.
#define LT_EACH_MODULE(module) \
    for (lt_module module = LT_NO_MODULE; (module) != LT_MODULE_COUNT; (module)++)

enum { LT_MOST_PARTS = 4 };

// Says why a block lacks something, in words for a user, or gives NULL if it has it.
typedef const char *lt_absence(const lt_block_spec *block);

typedef struct {
    const char *name; // the standard one; of a block's module, what follows "layers.N"
    enum {
        LT_CONTAINER,
        LT_EMBEDDING,
        LT_PROJECTION,
        LT_NORM,
        LT_DEPTHWISE, // a convolution, whose float32 weight is [channels, 1, kernel]
        // These two have no values, and their name is their weight's.
        LT_STACK,     // a projection for each expert
        LT_PARAMETER, // a small float32 tensor, [out] or [in, out]
    } kind;
    lt_point input, output;
    lt_axis in, out; // an embedding's `in` is what it looks up
    lt_axis heads;   // of a norm that each head goes through alone, their axis
    bool bare;       // a norm that has no gain in any family
    bool by_block;   // each block runs its own part of it, so it has no values
    lt_module parent;
    lt_module parts[LT_MOST_PARTS]; // the projections that are fused in it, in order
    int part_count;                 // lt_module_facts_of counts those that the block has
    lt_absence *absence;            // NULL if it is wherever its parent is
    enum {
        LT_UNBIASED,
        LT_NORM_BIAS,
        LT_QKV_BIAS,
        LT_O_BIAS,
        LT_RECURRENT_BIAS,
        LT_CONVOLUTION_BIAS,
        LT_MLP_BIAS,
        LT_EXPERT_BIAS,
        LT_HEAD_BIAS
    } bias; // its option
} lt_module_facts;

// As this block has the module.
lt_module_facts lt_module_facts_of(const lt_block_spec *block, lt_module module);

lt_section lt_module_section(lt_module module);
static inline bool lt_in_block(lt_module module) {
    return lt_module_section(module) == LT_IN_BLOCKS;
}

static inline bool lt_is_weight_alone(const lt_module_facts *facts) {
    return facts->kind == LT_STACK || facts->kind == LT_PARAMETER;
}

// Whether `module` is `outer`, or inside it.
bool lt_is_within(lt_module module, lt_module outer);

// The projection that it is a part of, or LT_NO_MODULE.
lt_module lt_fused_in(lt_module part);

// NULL if the block has the module.
const char *lt_why_absent(const lt_block_spec *block, lt_module module);
static inline bool lt_has_module(const lt_block_spec *block, lt_module module) {
    return !lt_why_absent(block, module);
}
// NULL if an attention block has keys and values of its own.
const char *lt_why_no_keys(const lt_block_spec *block);
bool lt_has_weight(const lt_block_spec *block, lt_module module);
bool lt_has_bias(const lt_block_spec *block, lt_module module);

#endif
