// The mounted attention layers. Every row takes the fused kernel. A pattern that is read is worked
// out again beside it; one that is edited then replaces what that kernel gave for its rows.
#ifndef LT_RUNTIME_STEP_ATTENTION_H
#define LT_RUNTIME_STEP_ATTENTION_H

#include "runtime/step/step_state.h"

// The `store` and `attend` of a step's hooks.
void lt_attention_store(lt_forward_hooks *hooks, const lt_attention_layer *layer, lt_tensor queries,
                        lt_tensor keys, lt_tensor values);
lt_tensor lt_attention_attend(lt_forward_hooks *hooks, const lt_attention_layer *layer,
                              lt_tensor queries);

#endif
