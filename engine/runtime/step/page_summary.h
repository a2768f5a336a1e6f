// What the prefix cache needs to know of LT_PAGE_SLOTS of a lane's positions.
#ifndef LT_RUNTIME_STEP_PAGE_SUMMARY_H
#define LT_RUNTIME_STEP_PAGE_SUMMARY_H

#include "trace/lanes/lanes.h"

typedef struct {
    bool plain; // the lane has all the rows from the embedding on, and no edit reaches any
    bool read;  // some row is needed for more than what it leaves in the cache
    int lowest_leave, highest_leave;
} lt_page_summary;

// INT_MAX for a run without edits.
int lt_first_edited_position(const lt_run_plan *run);
// A page that goes past the position `end` is not plain.
lt_page_summary lt_summarise_page(const lt_lane *lane, int page, int end, int first_edited);

#endif
