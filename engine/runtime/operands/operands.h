// Operands that outlive a request, in the back end's memory. A cache of bounded size has them by a
// key, and forgets the one that has gone unused longest.
//
//     lt_kept_operand *kept = lt_operand_find(engine, key);
//     if (!kept)
//         LT_TRY(lt_operand_keep(engine, key, &spec, data, &kept, err));
//     LT_TRY(lt_operand_bind(kept, &spec, err)); // a request may now have `spec`
//     ...
//     lt_operand_unpin(engine, kept); // after lt_job_free
//
// Any thread may call those. The engine's own moves the data, a little between each two steps, and
// a job that needs it waits meanwhile.
#ifndef LT_RUNTIME_OPERANDS_H
#define LT_RUNTIME_OPERANDS_H

#include "runtime/core/engine_types.h"

enum { LT_OPERAND_KEY_BYTES = 32 };

typedef struct lt_kept_operand lt_kept_operand;

// Checks an operand's dtype and shape, and gives the bytes that its data must have.
lt_code lt_operand_measure(const lt_operand_spec *spec, int64_t *bytes, lt_error *err);

// Both give it pinned, so that it stays. The first gives NULL if there is none.
lt_kept_operand *lt_operand_find(lt_engine *engine, const uint8_t *key);
// Takes `data`, which came from malloc and stands in for the spec's, whatever happens. Where the
// cache has no room even without all that is not pinned, the operand lasts only while it is pinned.
lt_code lt_operand_keep(lt_engine *engine, const uint8_t *key, const lt_operand_spec *spec,
                        void *data, lt_kept_operand **kept, lt_error *err);
void lt_operand_unpin(lt_engine *engine, lt_kept_operand *kept);

// Makes `spec` stand for the kept operand, if it states the same dtype and shape.
lt_code lt_operand_bind(const lt_kept_operand *kept, lt_operand_spec *spec, lt_error *err);
// The memory that it takes outside the cache's bound: none, if it found room there.
int64_t lt_operand_uncached_bytes(const lt_kept_operand *kept);

// The rest is the runtime's own: for the engine's thread, or the one that opens or closes it.

// Needs the model.
lt_code lt_operand_store_open(lt_engine *engine, lt_error *err);
void lt_operand_store_close(lt_engine *engine);
// Frees the operands that were forgotten, and moves some of the new ones to the device. Returns
// whether there is more to move.
bool lt_operand_store_work(lt_engine *engine);
// The bytes that the cache holds. For any thread.
int64_t lt_operand_store_bytes(lt_engine *engine);

// Puts an operand on the device at once, for as long as the engine is open. Takes `data` as
// lt_operand_keep does, and binds `spec`.
lt_code lt_operand_store_preload(lt_engine *engine, lt_operand_spec *spec, void *data,
                                 lt_error *err);

#endif
