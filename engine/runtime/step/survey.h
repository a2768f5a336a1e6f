// Finds which sites the rows of a step tap, and whether the step can be a graph.
#ifndef LT_RUNTIME_STEP_SURVEY_H
#define LT_RUNTIME_STEP_SURVEY_H

#include "runtime/step/step_state.h"

// Sets the step's `tapped`, `entry_tapped`, `replayable` and `shape`, afresh each time.
void lt_step_survey(lt_step *step);

// Whether a site is one of a pattern or a recurrent state. Those values exist only inside a mixer,
// a segment at a time, so their taps are tasks. `site` may be LT_STAGE_ENTRY.
bool lt_site_is_inside_mixer(const lt_step *step, int site);

// Whether an edit of the segment's run changes one of the segment's rows, or any of them.
bool lt_segment_edits_row(const lt_segment *segment, const lt_edit *edit, const lt_step_row *row);
bool lt_segment_edits_any(const lt_step *step, const lt_segment *segment, const lt_edit *edit);

#endif
