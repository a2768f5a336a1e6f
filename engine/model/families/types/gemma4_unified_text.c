// The text half of Gemma 4's unified models: Gemma 4 with neither per-layer embeddings nor experts.
#include "model/families/family.h"
#include "model/families/gemma4.h"

const lt_family lt_family_gemma4_unified_text = {
    .names = {.modules = {LT_GEMMA4_NAMES}},
    .defaults = {LT_GEMMA4_DEFAULTS, .max_tokens = 262144, .window = 1024},
    .configure = lt_read_gemma4_options,
    .own_keys = lt_gemma4_keys,
};
