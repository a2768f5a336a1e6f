// What `grad` asks for, and the plan for working it out.
//
// To a capture, a gradient is one more thing to read. Behind that is a *pass* for each scalar that
// a run differentiates: once the steps have run, it replays the model on a tape, from rows that the
// steps stored, and goes back over that. It takes the model in *parts*. Part b is block b, the
// first with the embeddings before it, and the last part is the final norm and the head. A block's
// output, as edited, is what the next part starts with, so it counts as that part's.
//
// A gradient through another run is a constant, to a scalar as to an edit. The run that needs it
// has a pass for it, whose results are among the inputs of the passes that read them.
#ifndef LT_TRACE_GRADIENT_H
#define LT_TRACE_GRADIENT_H

#include "trace/plan.h"

// Equal scalars of a request are one.
typedef struct {
    lt_formula formula;
    int run; // that it is differentiated through, or LT_OWN_RUN
} lt_scalar;

typedef struct lt_gradient {
    const lt_scalar *scalar;
    lt_term target; // a read, an operand or a weight
} lt_gradient;

// Rows that a pass works from.
typedef struct {
    const lt_read *asked; // by a scalar or an edit; NULL for the replay's own
    lt_read read;         // as the run that has the pass would read it
    int part;
    bool varies; // it is of the replayed run and parts, so the gradient goes on through it
    bool stored; // it comes from the steps, and not from the replay
    // It varies, and an edit of generated rows reads it from the prompt, though it does not come
    // earlier in the forward pass.
    bool late;
    bool recalled; // a projection's output, kept so that the replay need not multiply again
} lt_pass_input;

typedef struct lt_gradient_plan {
    const lt_run_plan *replayed;
    LT_LIST(const lt_scalar *) scalars; // each after those that it reads; the last is the pass's
    LT_LIST(const lt_gradient *) gradients;
    // The tokens, then the stream that each replayed tape starts with, then each mixture's choice
    // of experts, then the rest.
    LT_LIST(lt_pass_input) inputs;
    int first_part, end_part;
    int last_stage;   // that a scalar reads, or a late input
    bool has_late;    // inputs
    bool before_rows; // its run's edits wait for it
    int64_t bytes;    // the most that it holds at once
} lt_gradient_plan;

static inline const lt_scalar *lt_pass_scalar(const lt_gradient_plan *pass) {
    return pass->scalars.items[pass->scalars.count - 1];
}

// A first-order pass has one part on its tape at a time, the last first. A nested one has them all.
static inline bool lt_pass_is_nested(const lt_gradient_plan *pass) {
    return pass->scalars.count > 1;
}

static inline int lt_part_of(const lt_read *read) {
    return read->block + (read->point >= LT_AT_LAYER_OUTPUT);
}

// A flag for each term of a scalar or an edit: whether the result has it other than through what is
// read from a run that is not `run`. NULL if memory runs out.
bool *lt_find_varying_terms(const lt_formula *formula, int run, lt_arena *arena);

// Gives each run its passes, once all are compiled, and holds their cost against the limits.
lt_code lt_plan_gradients(lt_plan *plan, lt_arena *scratch, lt_error *err);

#endif
