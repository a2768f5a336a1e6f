// The engine's side of operands.h. For the engine's thread, or the one that opens or closes it.
#ifndef LT_RUNTIME_OPERAND_STORE_H
#define LT_RUNTIME_OPERAND_STORE_H

#include "runtime/core/state.h"
#include "runtime/operands/operands.h"

// Needs the model. Loads the options' file of operands.
lt_code lt_operand_store_open(lt_engine *engine, lt_error *err);
void lt_operand_store_close(lt_engine *engine);
// Frees what was forgotten, moves some of what is new to the device, and tells each job whether it
// must wait. Returns whether there is more to move.
bool lt_operand_store_work(lt_engine *engine);
// What the cache holds. For any thread.
int64_t lt_operand_store_bytes(lt_engine *engine);
// Of an operand that a job no longer waits for. Floats are float32, and may be packed.
lt_tensor lt_operand_tensor(const lt_kept_operand *kept);

// Puts an operand on the device at once, for as long as the engine is open. Takes `data` as
// lt_operand_keep does, and binds `spec`.
lt_code lt_operand_store_preload(lt_engine *engine, lt_operand_spec *spec, void *data,
                                 lt_error *err);

// preload.c: does that for each tensor of a safetensors file, and names them in the engine.
lt_code lt_preload_operands(lt_engine *engine, const char *path, lt_error *err);

#endif
