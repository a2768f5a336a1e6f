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
// Any thread may call these. The engine's own moves the data, a little between each two steps, and
// a job that needs it waits meanwhile.
#ifndef LT_RUNTIME_OPERANDS_H
#define LT_RUNTIME_OPERANDS_H

#include "runtime/engine.h"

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

#endif
