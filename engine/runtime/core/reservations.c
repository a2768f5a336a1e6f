// Shares out the cache's pages and the memory for values that wait between steps.
//
// A job is admitted once it can reserve what its lanes need to run one after another. Beyond
// that it borrows what is free. Pages are known exactly, so a job can always finish within its
// reservation. Memory is not, so one job at a time may overdraw, up to max_held_memory, while the
// others that have used up their reservations wait.
//
// Callers take turns at admission. Smaller jobs may pass one that does not fit, until the jobs that
// were there before it have left it room: from then on what comes free is kept for it.
#include "runtime/core/state.h"

#include "base/util.h"

#include <math.h>

// Borrowing leaves this fraction to newcomers.
enum { LEFT_FOR_NEWCOMERS = 8 };

typedef struct {
    int64_t pages, bytes;
} room;

static room plus(room a, room b) {
    return (room){a.pages + b.pages, a.bytes + b.bytes};
}

static bool fits(const lt_engine *engine, room wanted) {
    return wanted.pages <= engine->pages.count &&
           wanted.bytes <= engine->info.max_total_held_memory;
}

static room reservation_for(const lt_job *job) {
    int64_t all = job->engine->info.max_total_held_memory;
    // The small part is for the rows that pass through on their way out.
    return (room){job->plan.least_pages, lt_min(job->plan.usual_held + all / 2048, all / 2) + 1};
}

static room claim_of(const lt_job *job) {
    room reservation = reservation_for(job);
    return (room){lt_max(reservation.pages, job->pages_held),
                  job == job->engine->overdrawn ? reservation.bytes
                                                : lt_max(reservation.bytes, job->memory.held)};
}

// Of the admitted jobs that were in line before that moment.
static room claimed_before(const lt_engine *engine, uint64_t moment) {
    room sum = {0};
    for (const lt_job *job = engine->jobs; job; job = job->next)
        if (job->admitted_as && job->admitted_as < moment)
            sum = plus(sum, claim_of(job));
    return sum;
}

static bool try_to_admit(lt_job *job, uint64_t moment, room *taken) {
    lt_engine *engine = job->engine;
    room with_it = plus(*taken, reservation_for(job));
    if (!fits(engine, with_it))
        return false;
    *taken = with_it;
    job->admitted_as = moment;
    engine->pages_reserved += job->plan.least_pages;
    return true;
}

// Gives its caller's place in the line to the oldest of its jobs that waits, from `job` on.
static void line_up(lt_engine *engine, lt_caller *caller, lt_job *job) {
    while (job && (job->caller != caller || job->admitted_as))
        job = job->next;
    caller->waiting = job;
    caller->waits_since = ++engine->moment;
}

static lt_caller *next_in_line(const lt_engine *engine, uint64_t after) {
    lt_caller *next = NULL;
    for (lt_caller *at = TAILQ_FIRST(&engine->callers); at; at = TAILQ_NEXT(at, link))
        if (at->waiting && at->waits_since > after &&
            (!next || at->waits_since < next->waits_since))
            next = at;
    return next;
}

static void admit_in_turn(lt_engine *engine) {
    room taken = claimed_before(engine, UINT64_MAX), kept = {0};
    uint64_t after = 0;
    for (lt_caller *caller; (caller = next_in_line(engine, after));) {
        room wanted = reservation_for(caller->waiting);
        after = caller->waits_since;
        if (try_to_admit(caller->waiting, after, &taken)) {
            line_up(engine, caller, caller->waiting);
        } else if (fits(engine, plus(plus(claimed_before(engine, after), kept), wanted))) {
            kept = plus(kept, wanted);
            taken = plus(taken, wanted);
        }
    }
    for (lt_job *job = engine->jobs; job; job = job->next)
        if (!job->admitted_as && job != job->caller->waiting)
            engine->pages_wanted |= !try_to_admit(job, ++engine->moment, &taken);
        else if (!job->admitted_as)
            engine->pages_wanted = true;
}

static bool is_past_its_reservation(const lt_job *job) {
    return job->admitted_as && job->memory.held >= reservation_for(job).bytes;
}

// Whether paused jobs, which claim `idle` of all that is `claimed`, are why the job cannot go on.
static bool waits_for_paused_jobs(const lt_job *job, room claimed, room idle) {
    const lt_engine *engine = job->engine;
    if (job->admitted_as)
        return !lt_job_is_paused(job) && lt_job_memory_left(job) == 0 && engine->overdrawn &&
               lt_job_is_paused(engine->overdrawn);
    const room wanted = reservation_for(job);
    const room working = {claimed.pages - idle.pages, claimed.bytes - idle.bytes};
    return !fits(engine, plus(idle, wanted)) ||
           (!fits(engine, plus(claimed, wanted)) && fits(engine, plus(working, wanted)));
}

// The greater of its fractions of the pages and of the memory.
static double part_taken(const lt_engine *engine, room taken) {
    return fmax((double)taken.pages / engine->pages.count,
                (double)taken.bytes / (double)engine->info.max_total_held_memory);
}

// Of the paused jobs that another caller waits for, those that hold an equal part or more.
static void mark_jobs_in_the_way(lt_engine *engine) {
    room idle = {0};
    int paused = 0;
    for (const lt_job *job = engine->jobs; job; job = job->next)
        if (job->admitted_as && lt_job_is_paused(job)) {
            idle = plus(idle, claim_of(job));
            paused++;
        }
    const room claimed = paused ? claimed_before(engine, UINT64_MAX) : idle;
    const lt_caller *waiter = NULL;
    bool several_wait = false, for_overdraft = false;
    for (const lt_job *job = engine->jobs; paused && job; job = job->next)
        if (waits_for_paused_jobs(job, claimed, idle)) {
            several_wait |= waiter && waiter != job->caller;
            for_overdraft |= job->admitted_as != 0;
            waiter = job->caller;
        }
    const double equal_part = 0.99 * part_taken(engine, idle) / (double)lt_max(paused, 1);
    for (lt_job *job = engine->jobs; job; job = job->next)
        job->in_the_way = waiter && (several_wait || waiter != job->caller) && job->admitted_as &&
                          lt_job_is_paused(job) &&
                          (part_taken(engine, claim_of(job)) >= equal_part ||
                           (for_overdraft && job == engine->overdrawn));
}

bool lt_job_holds_up_others(const lt_job *job) {
    return job->in_the_way;
}

void lt_admit_jobs(lt_engine *engine) {
    if (engine->overdrawn && !is_past_its_reservation(engine->overdrawn))
        engine->overdrawn = NULL;
    bool any_waits = false;
    for (lt_job *job = engine->jobs; job; job = job->next) {
        if (!engine->overdrawn && is_past_its_reservation(job))
            engine->overdrawn = job;
        if (!job->admitted_as && !job->caller->waiting)
            line_up(engine, job->caller, job);
        any_waits |= !job->admitted_as;
    }
    engine->pages_wanted = false;
    if (any_waits)
        admit_in_turn(engine);
    int64_t all = engine->info.max_total_held_memory;
    engine->bytes_to_lend =
        lt_max(0, all - all / LEFT_FOR_NEWCOMERS - claimed_before(engine, UINT64_MAX).bytes);
    mark_jobs_in_the_way(engine);
}

void lt_job_give_up_reservation(lt_job *job) {
    lt_engine *engine = job->engine;
    if (job->admitted_as)
        engine->pages_reserved -= job->plan.least_pages;
    if (engine->overdrawn == job)
        engine->overdrawn = NULL;
    if (job->caller->waiting == job)
        job->caller->waiting = NULL;
}

bool lt_job_has_pages_for(const lt_job *job, int pages) {
    const lt_engine *engine = job->engine;
    int64_t beyond = job->pages_held + pages - claim_of(job).pages, all = engine->pages.count;
    return beyond <= 0 || (!engine->pages_wanted &&
                           engine->pages_reserved + beyond + all / LEFT_FOR_NEWCOMERS <= all);
}

static int64_t reservation_left(const lt_job *job) {
    return lt_max(0, reservation_for(job).bytes - job->memory.held - job->bytes_planned);
}

int64_t lt_job_memory_left(const lt_job *job) {
    return job == job->engine->overdrawn ? INT64_MAX
                                         : reservation_left(job) + job->engine->bytes_to_lend;
}

void lt_job_plan_to_hold(lt_job *job, int64_t bytes) {
    lt_engine *engine = job->engine;
    if (job != engine->overdrawn)
        engine->bytes_to_lend =
            lt_max(0, engine->bytes_to_lend - lt_max(0, bytes - reservation_left(job)));
    job->bytes_planned += bytes;
}
