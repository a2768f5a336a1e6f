// Finds the rows that runs have in common. At first, runs share the positions of their common
// prefixes. Then, stage by stage, the runs that edit a shared row part from those that edit it
// otherwise or not at all, at that position and every later one.
#ifndef LT_TRACE_LANES_SHARE_H
#define LT_TRACE_LANES_SHARE_H

#include "trace/lanes/lanes.h"

// Makes the plan's lanes, in its lane arena, with every row's `join`.
lt_code lt_share_rows(lt_plan *plan, bool share, lt_error *err);

#endif
