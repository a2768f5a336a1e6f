// The runtime's own state. It is the engine thread's, except where a comment says otherwise.
#ifndef LT_RUNTIME_STATE_H
#define LT_RUNTIME_STATE_H

#include "runtime/core/pages.h"
#include "runtime/engine.h"
#include "trace/eval/evaluate.h"
#include "trace/lanes/lanes.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

// Consecutive positions of a store.
typedef struct {
    lt_tensor rows;
    int first, count;
    int64_t uses_left;
} lt_chunk;

// What a store holds now.
typedef struct lt_store_state {
    lt_chunk *chunks; // by position
    int count, capacity;
    int readers_gone;
    bool untidy; // it has chunks to free, and is in its job's list of such
    struct lt_store_state *next_untidy;
} lt_store_state;

typedef enum { LT_LANE_WAITING, LT_LANE_RUNNING, LT_LANE_FINISHED, LT_LANE_FAILED } lt_lane_status;

typedef struct lt_lane_state {
    const lt_lane *plan;
    lt_job *job;
    lt_lane_status status;
    int next;    // the first position that has not run
    int planned; // likewise, once the step at hand has
    int borrowers_left;
    char *failure;
    bool stops; // when the step at hand is over, since nothing wants its rows any more

    lt_page_of_keys *pages; // from its first position's; `stage` is 0 until they are written
    lt_tensor tables;       // int32 [tables, positions]: each position's slot
    int *table_of_block;
    struct lt_edit_state **edits; // for each of its run's; made when first applied
    struct lt_lane_state *next_running, *next_released;
} lt_lane_state;

typedef struct lt_run_state {
    const lt_run_plan *plan;
    int32_t *tokens;
    int known; // the positions that have a token, and are to have a row
    bool finished;
    lt_finish_reason reason;
    char *error;
    bool faulted; // a kernel found fault with one of its results, so no more may leave

    uint64_t seed;
    lt_text_stream decoder;
    char *text; // the end of what it has generated, to look for a stop string in

    struct lt_capture_state *captures; // while it is open
    struct lt_pass_state *passes;      // likewise, if it has any
    int passes_started;                // at least: all before this one have
    struct lt_run_state *next_open;
} lt_run_state;

typedef struct {
    lt_event *first, **end;
} lt_event_list;

// It lives while it has a job.
typedef struct lt_caller {
    TAILQ_ENTRY(lt_caller) link;
    TAILQ_HEAD(, lt_job) jobs; // the next to have a turn first
    lt_job *waiting;           // its oldest that is not admitted
    uint64_t waits_since;      // a moment, as the engine counts them
    double effort_left;        // for its edits in the step at hand
    char name[];               // empty: like no other
} lt_caller;

struct lt_job {
    lt_engine *engine;
    lt_caller *caller; // its own until it starts, and NULL once it has ended
    TAILQ_ENTRY(lt_job) in_caller;
    const lt_request *request;
    lt_plan plan;
    lt_arena arena;
    lt_run_state *runs;
    lt_lane_state *lanes;
    lt_store_state *stores, *untidy;
    lt_tensor *operands; // uploaded when first read
    lt_buffer *borrowed; // by operand, where the back end can read the request's own bytes
    int operands_ready;  // it waits until all the plan's are on the device
    lt_constant *constants;
    struct lt_reduction_state *reductions;
    int reductions_sent;

    uint64_t admitted_as; // the moment at which it got in line; 0 until it is admitted
    bool ending;
    bool wants_rows, got_rows;
    bool backlog; // its captures have more to do with the rows there are
    bool stepped; // it had rows in the step that was just committed
    enum {
        LT_SERVE_AFTER_COMMIT,
        LT_SERVE_AFTER_LAUNCH,
        LT_SERVED_THIS_TURN
    } serving; // see loop.c
    int lanes_started, runs_open, runs_finished;
    lt_lane_state *running, **running_end;
    lt_run_state *open, **open_end;
    struct lt_batch_state *batch; // of gradient passes, that is under way
    bool batch_waits;             // for the lanes of the next step, so the job needs another turn
    int lanes_at_last_batch;      // that had started when it last looked for one
    int64_t pages_held;
    lt_ledger memory;
    int64_t bytes_planned; // that the step at hand will add
    lt_error failure;      // of the whole request
    double started_at, slice_ends;
    lt_end_event end;
    lt_event *end_event;  // made beforehand, so that a job can always end
    lt_event_list outbox; // waiting for their data to leave the device
    lt_job *next;

    // Shared with the job's user.
    atomic_llong unsent_bytes;
    atomic_bool cancelled;
    atomic_bool in_the_way; // see lt_job_holds_up_others
    lt_event_list ready;    // under the engine's lock
    void (*wake)(void *user);
    void *user;
};

struct lt_engine {
    lt_engine_options options;
    lt_engine_info info;
    lt_error device_note;
    lt_tokenizer *tokenizer;
    lt_backend *backend;
    lt_model *model;

    lt_context ctx;   // for what outlives a step
    lt_tensor caches; // one for each block's attention layer
    lt_pages pages;
    int64_t pages_reserved; // to each job, the most of what it holds and what it must be able to
    bool pages_wanted;      // by a job that waits, so none are lent
    int64_t bytes_to_lend;  // in the step at hand
    lt_job *overdrawn;      // see reservations.c
    uint64_t moment;        // goes up whenever something needs its place in an order
    struct lt_operand_store *operands;
    lt_preloaded preloaded;
    lt_arena preloaded_arena;
    struct lt_step *step;
    lt_job *jobs;                    // the oldest first
    TAILQ_HEAD(, lt_caller) callers; // the next to go first is first
    lt_error fatal;
    pthread_t thread;
    bool has_thread;

    atomic_llong unsent_bytes; // of all jobs, until they are freed; for any thread

    // Under `lock`.
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool signalled, closing;
    lt_job *incoming;
    lt_engine_stats stats;
};

static inline lt_lane_state *lt_state_of(const lt_job *job, const lt_lane *lane) {
    return &job->lanes[lane->index];
}

// loop.c

void *lt_engine_loop(void *engine);
// Any thread: there may be something new to do.
void lt_engine_signal(lt_engine *engine);

// callers.c

// Any thread. NULL if memory runs out.
lt_caller *lt_caller_new(const char *name);
// Puts a new job with its caller's others.
void lt_caller_join(lt_job *job);
void lt_caller_leave(lt_job *job);
// Lets the caller's other jobs go before it.
void lt_job_go_last(lt_job *job);

// reservations.c

// Before each step.
void lt_admit_jobs(lt_engine *engine);
bool lt_job_has_pages_for(const lt_job *job, int pages);
// What the step at hand may still have the job hold; and a part of that being taken.
int64_t lt_job_memory_left(const lt_job *job);
void lt_job_plan_to_hold(lt_job *job, int64_t bytes);
// For a job that is ending, and holds nothing.
void lt_job_give_up_reservation(lt_job *job);

// job.c

// Ends the whole request with the first such failure; and the engine, if the back end is lost.
void lt_job_fail(lt_job *job, const lt_error *failure);
void lt_job_fail_memory(lt_job *job);
// Moves a failure out of the engine's context and into the job. Returns whether there was none.
bool lt_job_check(lt_job *job);
bool lt_job_is_paused(const lt_job *job);
// Any thread: the job's undropped events cost so much more, or less.
void lt_job_count_unsent(lt_job *job, int64_t change);
// A copy of a run's or a lane's failure, or NULL if it is one that ends the whole request.
char *lt_job_keep_failure(lt_job *job, const lt_error *failure);

// outbox.c

// An event in the outbox, with room after it for `bytes`. NULL fails the job.
lt_event *lt_outbox_add(lt_job *job, lt_event_kind kind, const lt_run_state *run, size_t bytes,
                        void **room);
// Withholds a value if `faults` turns out to be set.
void lt_outbox_guard(lt_job *job, lt_event *value, const lt_tensor *faults);
// Fails the run if `faults` turns out to be set, for a result that it does not send.
void lt_outbox_watch(lt_job *job, const lt_run_state *run, const char *name,
                     const lt_tensor *faults);
// Hands the outbox to the job's user. Its downloads must have arrived.
void lt_outbox_deliver(lt_job *job);
// Then gives the last event, after which the job is no longer the engine's.
void lt_outbox_end(lt_job *job);
void lt_event_list_free(lt_event_list *list);

// stores.c

// Whether a position's row is to be saved in the store.
bool lt_store_wants(const lt_job *job, const lt_store *store, int position);
// Room for consecutive positions, after all that the store has. LT_NO_TENSOR fails the job.
lt_tensor lt_store_reserve(lt_job *job, const lt_store *store, int first, int count);
// Uses a position's row, and gives its address, which is good until the job is tidied.
float *lt_store_take_row(lt_job *job, const lt_store *store, int position);
void lt_stores_unclaim(lt_job *job, const lt_store_list *claims);
// Frees the rows that have had their last use. With `all`, frees every row and operand.
void lt_job_tidy(lt_job *job, bool all);

// What an evaluation reads from, and its host's methods for reading.
typedef struct {
    lt_evaluation evaluation;
    lt_job *job;
    const lt_lane *lane; // through which its own run's rows are found
    int edit;            // as in lt_capture
    bool in_step; // it is an edit's, and may read rows of the step at hand, which can still fail
} lt_reader;

// As lt_evaluation_open, once the reader's other fields are set.
bool lt_reader_open(lt_reader *reader, const lt_formula *formula, const lt_evaluation_host *host);
lt_rows_ready lt_reader_ready(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                              int64_t begin, int64_t end);
lt_tensor lt_reader_read(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                         int64_t begin, int64_t end);
lt_tensor lt_reader_operand(lt_evaluation *evaluation, lt_context *ctx, int operand);

// lane.c

// The job must have reserved the lane's pages.
void lt_lane_start(lt_lane_state *lane);
// Whether the prefix cache has spared the lane this row, or nothing needs it.
bool lt_lane_skips(const lt_lane_state *lane, int position);
// A block's slots, by position, in the back end's memory.
const int32_t *lt_lane_slots(const lt_lane_state *lane, int block);
// Marks a lane to fail when the step at hand is over.
void lt_lane_note_failure(lt_lane_state *lane, const lt_error *failure);
// Ends a running lane, as failed if it has a failure, and releases what nothing else needs.
void lt_lane_end(lt_lane_state *lane);
void lt_lane_ask_to_stop(lt_lane_state *lane, char *failure);
void lt_lanes_end_stopped(lt_job *job);
// For a job that is ending.
void lt_lane_abandon(lt_lane_state *lane);

// generation.c

lt_sampling lt_run_sampling(const lt_run_state *run, int position);
// Takes the token that follows a position. Returns whether the run goes on.
bool lt_run_take_token(lt_lane_state *lane, int position, int32_t token, float logprob);

// gradients.c

// Returns false if memory runs out. Close them either way.
bool lt_run_open_passes(lt_job *job, lt_run_state *run);
void lt_run_close_passes(lt_run_state *run);
// Whether its edits read gradients that are not there: not yet, or no longer.
bool lt_run_awaits_gradients(const lt_run_state *run);
// Spends what is left of the job's slice on its passes, unless its captures have a backlog.
void lt_job_differentiate(lt_job *job);
// lt_reader_ready and lt_reader_read, for a gradient.
lt_rows_ready lt_reader_gradient_ready(const lt_reader *reader, const lt_read *read, int64_t begin,
                                       int64_t end);
lt_tensor lt_reader_gradient(const lt_reader *reader, lt_context *ctx, const lt_read *read,
                             int64_t begin, int64_t end);

// captures.c

// A caller's captures and gradients give way to the next step after this long.
#define LT_SLICE_SECONDS 0.05

// Opens a run whose own lane is starting.
void lt_run_open(lt_job *job, lt_run_state *run);
// Sends what the open runs' rows now allow, and finishes those that are done. Returns whether it
// finished any, or needs another turn.
bool lt_job_serve(lt_job *job);
void lt_job_close_runs(lt_job *job);
// A dry run's events, as far as the job's user has room for them.
void lt_job_describe(lt_job *job);

#endif
