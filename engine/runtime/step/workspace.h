// The memory for a step's tensors, which is there before it starts, so that one request's taps
// cannot fail another's rows halfway.
//
// Logits, and values that each head has a copy of, are far wider than the rest. On a card, room for
// them in every row would take gigabytes from the cache. So it is kept for the rows that a graph
// can have, and a step that needs more gets temporary memory, or else fewer rows.
#ifndef LT_RUNTIME_STEP_WORKSPACE_H
#define LT_RUNTIME_STEP_WORKSPACE_H

#include "runtime/step/step_state.h"

lt_code lt_step_open_workspace(lt_step *step, lt_error *err);
// Finds room for the tensors of a step that has been surveyed. Returns false if there is none.
bool lt_step_find_workspace(lt_step *step);
// Goes back to the usual workspace, once the step has been launched.
void lt_step_restore_workspace(lt_step *step);

#endif
