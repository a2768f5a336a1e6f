// Some checkpoints store a fused projection's rows head by head. The engine has them part by part.
#ifndef LT_MODEL_LOAD_ORDER_H
#define LT_MODEL_LOAD_ORDER_H

#include "model/modules.h"

bool lt_is_reordered(const lt_block_spec *block, lt_module module);
// The engine's row for a stored one, of any module.
int64_t lt_engine_row(const lt_block_spec *block, lt_module module, int64_t stored_row);

#endif
