// The state of one formula while it is evaluated; evaluate.h moves it on. It belongs to the thread
// that uses the back end. Its *host*, which supplies the rows and takes the results, embeds an
// lt_evaluation at the start of a struct of its own, and gets that back in each call.
#ifndef LT_TRACE_EVAL_EVALUATION_H
#define LT_TRACE_EVAL_EVALUATION_H

#include "base/ledger.h"
#include "trace/expr/formula.h"

typedef struct lt_evaluation lt_evaluation;

typedef struct {
    int64_t end; // the index of the first row that is not there
    bool never;  // that row will not come, since its run has stopped
} lt_rows_ready;

// Rows are counted within a read's own. A failure is left in the context.
typedef struct {
    lt_rows_ready (*ready)(lt_evaluation *, lt_context *, const lt_read *, int64_t begin,
                           int64_t end);
    // [rows, width]. Each row is asked for once.
    lt_tensor (*read)(lt_evaluation *, lt_context *, const lt_read *, int64_t begin, int64_t end);
    lt_tensor (*operand)(lt_evaluation *, lt_context *, int operand);
    // A whole result, or its rows from `begin` on.
    void (*result)(lt_evaluation *, lt_context *, int result, lt_tensor value, int64_t begin);
    // Optional. Takes the inputs of each term of an edit's recipe in turn, in place of its being
    // computed. Those that depend on x have no memory. `shape` is the term's for the rows at hand.
    void (*lend_inputs)(lt_evaluation *, lt_context *, const lt_term *, const lt_tensor *inputs,
                        lt_tensor shape, int64_t begin);
    // Optional. Whether to start nothing more for now. Without it, no term is time-sliced.
    bool (*should_pause)(lt_evaluation *);
} lt_evaluation_host;

// A constant's value, kept while any evaluation that has it is open. It starts zeroed.
typedef struct {
    lt_tensor value;
    int users;
    int64_t bytes;
    bool in_batch;       // one evaluation is about to compute it, and the others wait
    uint64_t planned_in; // the last step for which the scheduler counted its effort
} lt_constant;

struct lt_term_state {
    lt_tensor whole; // the term's value; until `done`, what has been gathered or folded so far
    lt_tensor rows;  // its value for the rows of the current sweep
    lt_tensor carry; // a running total's last row so far
    int uses_left;
    bool done;
};

struct lt_group_state {
    int64_t next; // the first row that no sweep has taken
    bool begun, done;
};

enum { LT_NOT_SWEEPING = LT_WHOLE - 1 };

struct lt_evaluation {
    const lt_formula *formula;
    const lt_evaluation_host *host;
    lt_constant *constants; // by `constant_id`; NULL if none is shared
    lt_error *failure;      // set if it failed
    bool done;
    lt_tensor faults; // an int32, made once something can set it

    // Optional, and set once it is open: where it counts what it keeps. It fails rather than pass
    // the limit. Evaluations that share constants have the same ledger.
    lt_ledger *ledger;

    // An edit's x: its rows from `selected_begin`. Set these before each advance.
    lt_tensor selected;
    int64_t selected_begin;

    struct lt_term_state *terms;
    struct lt_group_state *groups;
    int sweeping, next_term; // the group whose rows are on their way through its terms
    int64_t begin, end;
    int64_t rows_bytes;     // what the sweep's terms keep for later terms
    bool gave_way;          // it paused in the middle of a sweep
    lt_tensor partial;      // the result of the term at hand, while it is made in time slices
    int64_t partial_length; // how much of `partial` is made
    int64_t bytes;          // its own part of the ledger
};

// Returns false if memory runs out. Close it either way.
bool lt_evaluation_open(lt_evaluation *ev, const lt_formula *formula,
                        const lt_evaluation_host *host, lt_constant *constants);
void lt_evaluation_close(lt_evaluation *ev);

// How many of a group's rows have been through all of its terms.
static inline int64_t lt_rows_given(const lt_evaluation *ev, int group) {
    return ev->sweeping == group ? ev->begin : ev->groups[group].next;
}

// Makes kernels report faults to this evaluation, until its host's call returns.
void lt_evaluation_watch_faults(lt_evaluation *ev, lt_context *ctx);
const char *lt_fault_text(int32_t faults);

// The rest serves this folder alone.

// NULL for a term that is not a shared constant.
static inline lt_constant *lt_constant_of(const lt_evaluation *ev, const lt_term *term) {
    return term->constant && ev->constants ? &ev->constants[term->constant_id] : NULL;
}

static inline bool lt_is_known_constant(const lt_evaluation *ev, const lt_term *term) {
    const lt_constant *constant = lt_constant_of(ev, term);
    return constant && lt_present(&constant->value);
}

// Adds the term's `kept_bytes` to the ledger, or fails.
void lt_evaluation_hold(lt_evaluation *ev, lt_context *ctx, const lt_term *term);
void lt_evaluation_release_terms(lt_evaluation *ev);
// Hands the host every result that is this term.
void lt_evaluation_give_results(lt_evaluation *ev, lt_context *ctx, const lt_term *term,
                                lt_tensor value, int64_t begin);
void lt_evaluation_set_whole(lt_evaluation *ev, lt_context *ctx, const lt_term *term,
                             lt_tensor value);
// Moves a failure out of the context and into the evaluation.
void lt_evaluation_take_failure(lt_evaluation *ev, lt_context *ctx);
// Fails because a run stopped before it had the rows that the formula reads.
void lt_fail_short(lt_context *ctx);

#endif
