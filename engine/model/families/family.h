// A family is data over the one block: where transformers keeps its modules, its config's
// defaults, and a function that reads the options that it has. See docs/adding-a-family.md.
#ifndef LT_MODEL_FAMILIES_FAMILY_H
#define LT_MODEL_FAMILIES_FAMILY_H

#include "base/narrow.h"
#include "model/architecture.h"

// Each is families/NAME.c, and NAME is its config's model_type.
#define LT_FAMILIES(X) \
    X(gemma2)          \
    X(gemma3_text)     \
    X(gpt2)            \
    X(gpt_bigcode)     \
    X(gpt_neox)        \
    X(llama)           \
    X(ministral)       \
    X(mistral)         \
    X(mixtral)         \
    X(olmo)            \
    X(olmo2)           \
    X(olmo3)           \
    X(olmoe)           \
    X(qwen2)           \
    X(qwen3)           \
    X(qwen3_moe)       \
    X(smollm3)         \
    X(starcoder2)      \
    X(vaultgemma)

// transformers' paths. What a family leaves NULL is as Llama has it.
typedef struct {
    const char *base; // the module that holds all but the head
    // From the base or, for a block's modules, from the block. LT_BLOCK is the list of blocks. A
    // family that names a fused projection stores that, and not its parts.
    const char *modules[LT_MODULE_COUNT];
    const char *stored_head;           // what checkpoints call the head, if not its path
    const char *stored_mlp;            // likewise, a mixture of experts
    const char *expert_projections[3]; // gate, up and down, where experts are stored one by one
    bool conv1d;                       // the blocks' projections are stored [in, out]
} lt_names;

typedef struct {
    lt_names names;
    lt_architecture defaults;
    void (*configure)(const lt_config *config, lt_architecture *model);
} lt_family;

#define LT_DECLARE_FAMILY(name) extern const lt_family lt_family_##name;
LT_FAMILIES(LT_DECLARE_FAMILY)

// What a quantization_config says; see quantised.h.
typedef struct {
    bool present;
    lt_format stated; // LT_FP8_BLOCK if it speaks of blocks
} lt_quantisation;

// What a checkpoint's config says.
typedef struct {
    const char *model_type; // these strings are static
    lt_names names;         // with nothing left to Llama
    lt_architecture architecture;
    lt_quantisation quantisation;
    char weights_file[256]; // from the folder; empty for the usual names
} lt_description;

// `generation` is generation_config.json, or NULL. Messages start with the option at fault.
lt_code lt_description_read(const json_t *config, const json_t *generation,
                            lt_description *description, lt_error *err);

// transformers' path of a module, without the base: "h.3.attn.c_attn". Empty if it has none.
typedef struct {
    char text[128];
} lt_module_path;
lt_module_path lt_native_path(const lt_names *names, int block, lt_module module);

// Options that several families share, for their `configure`. The sizes come first.

void lt_read_sizes(const lt_config *config, lt_architecture *model);
// n_embd and its like, the epsilon, the activation and the scale of GPT-2 and its descendants.
void lt_read_gpt2_options(const lt_config *config, lt_architecture *model);
// All that the three Gemma families share. Their sliding blocks come `period` - 1 in a row.
void lt_read_gemma_options(const lt_config *config, lt_architecture *model, int period);
// Qwen's sliding blocks, which are the upper ones.
void lt_read_qwen_windows(const lt_config *config, lt_architecture *model);
// Their number, how many a token takes, and their width, which is under `width_key`.
void lt_read_experts(const lt_config *config, const char *width_key, lt_architecture *model);

void lt_read_epsilon(const lt_config *config, const char *key, lt_architecture *model);
void lt_read_activation(const lt_config *config, const char *key, lt_architecture *model);
// Of all four of attention's projections.
void lt_read_attention_bias(const lt_config *config, const char *key, lt_architecture *model);

// Makes each block slide but the last of every `period`; with a period of 0, all of them.
void lt_slide_blocks(lt_architecture *model, int period);
// `layer_types`, over what `sliding` holds.
void lt_read_layer_types(const lt_config *config, lt_architecture *model);
// For a family whose blocks never slide. transformers' cache follows a window all the same, and its
// masks do not, so one that a run could reach is refused.
void lt_refuse_windows(const lt_config *config, lt_architecture *model);
// Makes every block slide if `window` is set, and refuses `layer_types` that say otherwise.
void lt_read_one_window(const lt_config *config, lt_architecture *model);

// One rotary for all blocks, in either spelling. `theta_key` is the older one's.
void lt_read_rope(const lt_config *config, const char *theta_key, lt_architecture *model);
// One for the sliding blocks and one for the others, which alone `rope_scaling` scales.
void lt_read_rope_by_layer_type(const lt_config *config, lt_architecture *model);

#endif
