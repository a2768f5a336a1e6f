// Chooses a step's rows. It touches no tensor.
//
// Callers get equal shares of a step, and a caller's jobs equal shares of that. What one cannot use
// goes to the others. A job's lanes start in their order and take all their pages then, so the
// oldest can always finish, and nothing is ever preempted. For the engine's thread.
#ifndef LT_RUNTIME_SCHEDULE_SCHEDULER_H
#define LT_RUNTIME_SCHEDULE_SCHEDULER_H

#include "runtime/core/engine_state.h"

// A step stops taking a job's rows once they would have it hold this much.
int64_t lt_step_bytes(const lt_engine *engine);
// Starts lanes, and plans the positions of the next step. Returns whether any lane started or
// ended.
bool lt_schedule(lt_engine *engine);

#endif
