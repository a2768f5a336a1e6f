#include "model/description.h"

#include <stdio.h>

lt_module_path lt_native_path(const lt_native_names *names, int block, lt_module module) {
    lt_module_path path = {""};
    const char *name = names->modules[module];
    if (module == LT_BLOCK)
        snprintf(path.text, sizeof path.text, "%s.%d", name, block);
    else if (name && lt_in_block(module))
        snprintf(path.text, sizeof path.text, "%s.%d.%s", names->modules[LT_BLOCK], block, name);
    else if (name)
        snprintf(path.text, sizeof path.text, "%s", name);
    return path;
}
