// In float16, an activation, a key or a value can be too large. Kernels flag its row in the step's
// table, so that the overflow fails that row's run and no other.
#ifndef LT_RUNTIME_STEP_OVERFLOWS_H
#define LT_RUNTIME_STEP_OVERFLOWS_H

#include "runtime/step/step_state.h"

// After the pass is launched: starts to download the flags.
void lt_step_fetch_overflows(lt_step *step);
// After the pass has ended: fails the lanes whose rows were flagged.
void lt_step_check_overflows(lt_step *step);

#endif
