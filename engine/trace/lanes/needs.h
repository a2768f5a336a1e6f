// Works back from what is read to the stages that each row must run.
#ifndef LT_TRACE_LANES_NEEDS_H
#define LT_TRACE_LANES_NEEDS_H

#include "trace/lanes/lanes.h"

// Fills in the lanes that lt_share_rows made: where each row leaves, their stores and their pages.
lt_code lt_find_needs(lt_plan *plan, lt_error *err);

#endif
