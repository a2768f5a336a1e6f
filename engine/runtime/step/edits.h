// Applies edits to a step's rows: as row ops where it can, and otherwise op by op, as tasks.
#ifndef LT_RUNTIME_STEP_EDITS_H
#define LT_RUNTIME_STEP_EDITS_H

#include "runtime/step/step_state.h"

// The state of one edit of the lane's run, which the lane owns. If it gives NULL, the job has
// failed.
struct lt_edit_state *lt_edit_state_of(lt_lane_state *lane, int index);
// Adds row ops that do what the tasks would. No two of the tasks may have one edit's state.
void lt_edits_add_ops(lt_step *step, const lt_task *tasks, int count);
// Runs tasks of one round on `value`, whose row 0 is the stage's row `first_index`.
void lt_tasks_run(lt_step *step, const lt_task *tasks, int count, lt_tensor value, int first_index);
// After the pass is launched: starts to download the faults that kernels found in a lane's edits.
void lt_edits_fetch_faults(lt_lane_state *lane);
// After the pass has ended: fails the lane if there were any.
void lt_edits_check_faults(lt_lane_state *lane);
void lt_edits_close(lt_lane_state *lane);

#endif
