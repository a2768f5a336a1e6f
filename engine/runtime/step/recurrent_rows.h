// Tells a recurrent block's ops where each lane's state comes from and goes to. All of that is in
// the step's table, so a graph can replay the block.
#ifndef LT_RUNTIME_STEP_RECURRENT_ROWS_H
#define LT_RUNTIME_STEP_RECURRENT_ROWS_H

#include "runtime/step/step_state.h"

// Lists the rows of the block's LT_STAGE_KEYS, while each has its index in that stage. Gives the
// location of the list.
int64_t lt_list_recurrent_rows(lt_step *step, int block, int rows);
// Call it once the pass has been launched.
void lt_step_copy_states(lt_step *step);

#endif
