// A family is data over the one block: where transformers keeps its modules, its config's
// defaults, and a function that reads the options that it has. See docs/adding-a-family.md.
#ifndef LT_MODEL_FAMILIES_FAMILY_H
#define LT_MODEL_FAMILIES_FAMILY_H

#include "model/description.h"
#include "model/families/hybrids.h"
#include "model/families/latents.h"
#include "model/families/mixtures.h"
#include "model/families/options.h"

typedef struct {
    lt_native_names names;
    lt_architecture defaults;
    void (*configure)(const lt_config *config, lt_architecture *model);
    // Optional: changes the names that depend on the config's options.
    void (*rename)(const lt_architecture *model, lt_native_names *names);
    // Keys that `configure` honours and that are refused on other families. NULL ends the list.
    const char *const *own_keys;
} lt_family;

// The build lists the files of types/ in family_list.h. types/NAME.c defines lt_family_NAME, where
// NAME is its config's model_type.
#define LT_FAMILY(name) extern const lt_family lt_family_##name;
#include "family_list.h"
#undef LT_FAMILY

#endif
