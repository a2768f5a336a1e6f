// Builds a model's tree from the standard values and its modules, once its weights are loaded.
#ifndef LT_MODEL_LOAD_BUILD_TREE_H
#define LT_MODEL_LOAD_BUILD_TREE_H

#include "model/model.h"

lt_code lt_build_tree(lt_model *model, lt_error *err);

#endif
