// Turns a step's rows into its table: which rows each stage has, and where they come from.
#ifndef LT_RUNTIME_STEP_LAYOUT_H
#define LT_RUNTIME_STEP_LAYOUT_H

#include "runtime/step/step_state.h"

// Fills the table and uploads it. The step must have been surveyed, and have its streams. A failure
// is left in the step's context, or in its `out_of_memory`.
void lt_step_lay_out(lt_step *step);

#endif
