#include "trace/plan/plan.h"

#include <stdio.h>

void lt_plan_free(lt_plan *plan) {
    lt_arena_free(&plan->arena);
    lt_arena_free(&plan->lane_arena);
}

lt_run_label lt_label_run(const lt_plan *plan, int run) {
    const char *name = plan->runs[run].spec->name;
    lt_run_label label;
    snprintf(label.text, sizeof label.text, name[0] ? "run %d (\"%.80s\")" : "run %d", run, name);
    return label;
}

bool lt_run_edits_site(const lt_run_plan *run, int site) {
    int low = 0, high = run->edits.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (run->edits.items[middle].site < site)
            low = middle + 1;
        else
            high = middle;
    }
    return low < run->edits.count && run->edits.items[low].site == site;
}

lt_code lt_check_head_inputs(const lt_run_plan *run, int block, lt_point point, lt_error *err) {
    for (int i = 0; lt_point_is_head_input(point) && i < run->edits.count; i++) {
        const lt_node *node = run->edits.items[i].formula->target.node;
        if (node->block == block && lt_point_is_common_input(node->point))
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "the heads' own inputs in block %d would go round the edit of %s; edit "
                           "those inputs or the projections' outputs instead",
                           block, node->path);
    }
    return LT_OK;
}
