// The tables that tell kernels in which slot of the cache a lane finds each position. Neighbouring
// blocks share a table unless a row joins between them. For the engine's thread.
#ifndef LT_RUNTIME_STEP_SLOTS_H
#define LT_RUNTIME_STEP_SLOTS_H

#include "runtime/core/job_state.h"

// The slot of a position in the lane that computes it. Any slot will do for one that no row reads.
typedef int32_t lt_slot_finder(const lt_lane_state *owner, int position);

// Makes tables of the first `length` positions. Returns false if memory runs out. Free them either
// way.
bool lt_slot_tables_make(lt_slot_tables *tables, const lt_lane_state *lane, int length,
                         lt_slot_finder *find);
// A block's slots, by position, in the back end's memory; or NULL if no tables were made.
const int32_t *lt_slots_of_block(const lt_slot_tables *tables, int block);
void lt_slot_tables_free(lt_slot_tables *tables);

#endif
