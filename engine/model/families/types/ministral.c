// Ministral: what transformers calls a Mistral whose config has `layer_types`.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    *model = lt_family_mistral.defaults;
    lt_family_mistral.configure(config, model);
}

const lt_family lt_family_ministral = {.configure = configure};
