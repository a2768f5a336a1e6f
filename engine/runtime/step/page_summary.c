#include "runtime/step/page_summary.h"

#include "base/util.h"

#include <limits.h>

int lt_first_edited_position(const lt_run_plan *run) {
    int64_t first = INT_MAX;
    for (int i = 0; i < run->edits.count; i++) {
        const lt_pick *rows = &run->edits.items[i].formula->target.rows;
        first = rows->count ? lt_min(first, lt_pick_at(rows, 0)) : first;
    }
    return (int)first;
}

lt_page_summary lt_summarise_page(const lt_lane *lane, int page, int end, int first_edited) {
    int first = page * LT_PAGE_SLOTS;
    lt_page_summary summary = {first >= lane->first && first + LT_PAGE_SLOTS <= end, false,
                               INT_MAX};
    for (int p = first; summary.plain && p < first + LT_PAGE_SLOTS; p++) {
        const lt_row *row = lt_lane_row(lane, p);
        summary.plain = row->join == 0 && (row->edited == 0 || p < first_edited);
        summary.read |= row->read;
        summary.lowest_leave = (int)lt_min(summary.lowest_leave, row->leave);
        summary.highest_leave = (int)lt_max(summary.highest_leave, row->leave);
    }
    return summary;
}
