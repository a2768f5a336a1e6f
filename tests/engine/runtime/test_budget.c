// The one budget that the default limits on memory come from, and the limits that hold it up.
#include "runtime/core/budget.h"
#include "runtime/core/engine_state.h"

#include "harness.h"

#include <poll.h>

TestSuite(budget, .fini = close_all);

static int64_t total_of(lt_budget parts) {
    return LT_COPIES_OF_ADMITTED * parts.admitted + parts.cache + parts.operands +
           parts.total_held + parts.held + parts.expression + parts.step;
}

Test(budget, the_parts_use_most_of_it_and_never_more) {
    uint64_t state = 1;
    for (int round = 0; round < 200; round++) {
        const int64_t bytes = (1 + (int64_t)random_below(&state, 1000)) << (20 + round % 12);
        const lt_budget given = {.cache = round % 2 ? bytes / 2 : 0,
                                 .operands = round % 3 ? 0 : -1};
        const lt_budget most = {.cache = 1 + random_below(&state, 1 << 30),
                                .held = 1 + random_below(&state, 1 << 30),
                                .step = 1 + random_below(&state, 1 << 20)};
        const lt_budget parts = lt_budget_divide(bytes, given, most);
        cr_assert(total_of(parts) <= bytes && total_of(parts) > bytes / 10 * 9);
        cr_assert(given.cache ? parts.cache == given.cache : parts.cache <= most.cache);
        cr_assert(parts.held <= most.held && parts.step <= most.step);
        cr_assert_eq(parts.operands == 0, given.operands < 0);
    }
}

Test(budget, a_limit_out_of_reach_does_not_starve_the_others) {
    const lt_budget usual = lt_budget_divide(1 << 30, (lt_budget){0}, (lt_budget){0});
    const lt_budget parts =
        lt_budget_divide(1 << 30, (lt_budget){.held = 1LL << 50}, (lt_budget){0});
    cr_assert(parts.held == 1LL << 50 && parts.cache >= usual.cache / 4);
}

Test(budget, a_step_takes_no_more_rows_than_its_job_may_hold) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_held_memory = 20 * 331 * 4;
    const lt_request request = {RUNS({RANDOM_PROMPT(100, 1)}), CAPTURES(TAP("logits"))};
    assert_same_run(trace(open_engine("llama", (lt_engine_options){.limits = &limits}), &request),
                    0, trace(open_engine("llama", (lt_engine_options){0}), &request), 0);
}

Test(budget, the_unread_results_of_all_jobs_are_bounded_and_none_is_lost) {
    enum { JOBS = 12, ROWS = 200, ROW_BYTES = 331 * 4, MOST = 256 << 10, STEP_ROWS = 8 };
    lt_engine *engine = open_engine(
        "llama", (lt_engine_options){.max_admitted_memory = MOST, .max_step_rows = STEP_ROWS});
    const lt_request request = {RUNS({RANDOM_PROMPT(ROWS, 1)}), CAPTURES(TAP("logits"))};
    outcome *jobs[JOBS];
    for (int i = 0; i < JOBS; i++)
        jobs[i] = start(engine, &request);
    while (engine->unsent_bytes < MOST / 2)
        poll(NULL, 0, 1);
    const outcome *alone = trace(open_engine("llama", (lt_engine_options){0}), &request);
    for (int i = 0; i < JOBS; i++) {
        while (take_event(jobs[i]))
            cr_assert_leq(engine->unsent_bytes, MOST + 4 * STEP_ROWS * ROW_BYTES);
        assert_same_run(jobs[i], 0, alone, 0);
    }
    cr_assert_eq(engine->unsent_bytes, 0);
}
