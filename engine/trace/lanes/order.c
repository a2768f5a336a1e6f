#include "trace/lanes/order.h"

#include "trace/plan/gradient.h"

typedef struct {
    LT_LIST(int) reads; // runs: first those that its edits read, then its captures'
    int edit_reads;
    int next_read, came_from;
    int last_reader; // 1 + the last run that listed this one
    enum { UNSEEN, OPEN, ORDERED } state;
} visit;

static lt_code list_read(lt_plan *plan, visit *visits, int run, const lt_read *read,
                         lt_arena *scratch, lt_error *err) {
    if (read->run == LT_OWN_RUN || visits[read->run].last_reader == 1 + run)
        return LT_OK;
    int *listed = LT_PUSH(scratch, &visits[run].reads);
    if (!listed)
        return lt_fail_memory(err);
    *listed = read->run;
    visits[read->run].last_reader = 1 + run;
    plan->runs[read->run].is_read = true;
    return LT_OK;
}

static lt_code list_reads(lt_plan *plan, visit *visits, int run, const lt_formula *formula,
                          lt_arena *scratch, lt_error *err) {
    for (int i = 0; i < formula->terms.count; i++)
        if (formula->terms.items[i]->kind == LT_TERM_READ)
            LT_TRY(list_read(plan, visits, run, &formula->terms.items[i]->read, scratch, err));
    return LT_OK;
}

static lt_code list_pass_reads(lt_plan *plan, visit *visits, int run, bool before_rows,
                               lt_arena *scratch, lt_error *err) {
    for (int i = 0; i < plan->runs[run].passes.count; i++) {
        const lt_gradient_plan *pass = &plan->runs[run].passes.items[i];
        for (int j = 0; pass->before_rows == before_rows && j < pass->inputs.count; j++)
            LT_TRY(list_read(plan, visits, run, &pass->inputs.items[j].read, scratch, err));
    }
    return LT_OK;
}

// Refuses to wait for a follower to finish, since that takes as long as its leader does.
static lt_code check_awaited(const lt_plan *plan, const visit *visits, int run, bool leader_may,
                             lt_error *err) {
    for (int i = 0; i < visits[run].reads.count; i++) {
        const int read = visits[run].reads.items[i];
        const lt_run_plan *leader = plan->runs[read].leader;
        if (leader && !(leader_may && leader == &plan->runs[run]))
            return lt_fail(
                err, LT_INVALID_ARGUMENT,
                "%s: %s is a follower, so only its leader's edits and stop_when can read "
                "it, and not through a gradient",
                lt_label_run(plan, run).text, lt_label_run(plan, read).text);
    }
    return LT_OK;
}

// Lists the runs whose rows a run needs before it can make its own.
static lt_code list_awaited(lt_plan *plan, visit *visits, int index, lt_arena *scratch,
                            lt_error *err) {
    const lt_run_plan *run = &plan->runs[index];
    LT_TRY(list_pass_reads(plan, visits, index, true, scratch, err));
    LT_TRY(check_awaited(plan, visits, index, false, err));
    for (int i = 0; i < run->edits.count; i++)
        LT_TRY(list_reads(plan, visits, index, run->edits.items[i].formula, scratch, err));
    if (run->stop_when)
        LT_TRY(list_reads(plan, visits, index, run->stop_when, scratch, err));
    visits[index].edit_reads = visits[index].reads.count;
    return check_awaited(plan, visits, index, true, err);
}

// Places a run after the runs that its edits read, depth first and without recursion.
static lt_code append(lt_plan *plan, visit *visits, int run, int *ordered, lt_error *err) {
    if (visits[run].state == ORDERED)
        return LT_OK;
    visits[run].came_from = -1;
    while (run >= 0) {
        visit *at = &visits[run];
        at->state = OPEN;
        if (at->next_read == at->edit_reads) {
            at->state = ORDERED;
            plan->order[(*ordered)++] = run;
            run = at->came_from;
            continue;
        }
        int source = at->reads.items[at->next_read++];
        if (visits[source].state == OPEN)
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "the edits of %s and %s wait for each other, in a cycle",
                           lt_label_run(plan, source).text, lt_label_run(plan, run).text);
        if (visits[source].state == UNSEEN) {
            visits[source].came_from = run;
            run = source;
        }
    }
    return LT_OK;
}

// The same, but also after the runs that its captures read, and after its followers.
static lt_code append_with_sources(lt_plan *plan, visit *visits, int run, int *ordered,
                                   lt_error *err) {
    for (int i = visits[run].edit_reads; i < visits[run].reads.count; i++)
        LT_TRY(append(plan, visits, visits[run].reads.items[i], ordered, err));
    for (int i = 0; i < plan->runs[run].followers.count; i++)
        LT_TRY(append(plan, visits, plan->runs[run].followers.items[i], ordered, err));
    return append(plan, visits, run, ordered, err);
}

lt_code lt_order_runs(lt_plan *plan, lt_arena *scratch, lt_error *err) {
    visit *visits = LT_NEW(scratch, visit, plan->run_count);
    plan->order = LT_NEW(&plan->arena, int, plan->run_count);
    if (!visits || !plan->order)
        return lt_fail_memory(err);
    for (int i = 0; i < plan->run_count; i++) {
        LT_TRY(lt_plan_may_go_on(plan, err));
        const lt_run_plan *run = &plan->runs[i];
        LT_TRY(list_awaited(plan, visits, i, scratch, err));
        for (int j = 0; j < run->captures.count; j++)
            LT_TRY(list_reads(plan, visits, i, run->captures.items[j].formula, scratch, err));
        LT_TRY(list_pass_reads(plan, visits, i, false, scratch, err));
    }
    // A source waits for its first reader, so that its values are held briefly wherever it is
    // listed. Runs that generate keep their places, where they can share their many steps.
    int ordered = 0;
    for (int i = 0; i < plan->run_count; i++)
        if (!plan->runs[i].leader && (!plan->runs[i].is_read || plan->runs[i].new_tokens > 1))
            LT_TRY(append_with_sources(plan, visits, i, &ordered, err));
    for (int i = 0; i < plan->run_count; i++)
        LT_TRY(append_with_sources(plan, visits, i, &ordered, err));
    return LT_OK;
}
