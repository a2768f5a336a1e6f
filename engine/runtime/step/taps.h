// Turns the saves and edits of a site into row ops and tasks.
#ifndef LT_RUNTIME_STEP_TAPS_H
#define LT_RUNTIME_STEP_TAPS_H

#include "runtime/step/step_state.h"

// Lays out a site of a stage that has so many rows, or with LT_STAGE_ENTRY, the stream as the stage
// finds it. Call it in forward order, while each row has its index in that stage.
lt_site_layout lt_taps_lay_out(lt_step *step, int stage, int site, int rows);

#endif
