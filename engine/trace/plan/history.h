// What a row needs of the positions before it.
//
// Attention reads their keys, in its own block or in the earlier one whose keys it shares. A
// recurrent mixer reads their records, already in LT_STAGE_KEYS. Either is written by the end of a
// block's LT_STAGE_KEYS, so an earlier row that gives nothing else can leave there.
#ifndef LT_TRACE_PLAN_HISTORY_H
#define LT_TRACE_PLAN_HISTORY_H

#include "model/model.h"

// For a row that runs the stages from `join` up to `leave`: the stage before which the earlier
// positions may not leave, or 0 if the row needs nothing of them.
int lt_history_stage(const lt_model *model, int join, int leave);

#endif
