// Carries out a gradient's plan, a little at a time. Like an evaluation, it is done twice: on a
// back end that only counts while the request is checked, and then for real. Between calls it
// leaves nothing in the context, where failures go.
#ifndef LT_TRACE_GRADIENT_PASS_H
#define LT_TRACE_GRADIENT_PASS_H

#include "base/map.h"
#include "ops/tape.h"
#include "trace/evaluate.h"
#include "trace/gradient.h"

typedef struct {
    lt_tensor stored; // [rows, width]; the pass's user retains these before the first advance
    lt_tensor taped;  // the same, as the tape at hand has it
    lt_tensor seed;   // the gradient at it, from the later tape that read it
    lt_mark *mark;
} lt_input_state;

typedef struct {
    lt_tensor total; // LT_NO_TENSOR stands for zeros
    lt_mark *mark;
    lt_mark *first_mark; // from the first of a nested pass's two sweeps
    lt_tensor operand;   // a copy of one that is the target, since equal operands may share memory
} lt_gradient_state;

typedef struct {
    const lt_model *model;
    const lt_gradient_plan *plan;
    lt_evaluation *operands; // its host gives them
    lt_input_state *inputs;
    lt_gradient_state *gradients;
    bool done;

    int64_t rows; // that the replayed run came to have
    lt_tape *tape;
    int part, end_part; // that are still to be replayed on it
    int start_part;     // with which it starts; the plan's `end_part` for a scalar on its own
    int scalar;         // the next to evaluate
    bool going_back;
    bool second_sweep; // of the two that late inputs call for
    lt_tensor faults;  // of its formulas, once one can have any
    lt_tensor stream, stream_seed;
    lt_mark *stream_mark;
} lt_gradient_pass;

// Returns false if memory runs out. Close it either way.
bool lt_gradient_pass_open(lt_gradient_pass *pass, const lt_model *model,
                           const lt_gradient_plan *plan, lt_evaluation *operands);
void lt_gradient_pass_close(lt_gradient_pass *pass);
// Replays one part, or goes back over one op. The context may have a queue, if that is empty.
void lt_gradient_pass_advance(lt_gradient_pass *pass, lt_context *ctx);

// An evaluation's host's methods, for a read of a gradient that the pass has finished.
lt_rows_ready lt_gradient_ready(const lt_gradient_pass *pass, const lt_read *read, int64_t end);
lt_tensor lt_gradient_read(const lt_gradient_pass *pass, lt_context *ctx, const lt_read *read,
                           int64_t begin, int64_t end);

// Whether the sweep at hand is the one that computes the late inputs, and reads them as constants.
static inline bool lt_pass_makes_late(const lt_gradient_pass *pass) {
    return pass->plan->has_late && pass->second_sweep != lt_pass_is_nested(pass->plan);
}

// Whether an input is rows, and not the gradient at an operand or a weight, which comes whole.
static inline bool lt_input_is_rows(const lt_pass_input *input) {
    return !input->read.gradient || input->read.gradient->target.kind == LT_TERM_READ;
}

// The input that a formula's read is, or -1.
int lt_find_pass_input(const lt_gradient_plan *plan, const lt_read *asked);

// gradient_reach.c

// It starts with a plan and an arena, and serves all of that plan's passes.
typedef struct {
    const lt_plan *plan;
    lt_arena *scratch;
    lt_map searched; // by operand and run: how many of its edits are known not to lead to it
} lt_reach_checker;

// Refuses a gradient at an operand that reaches the scalar only through other runs. It would be
// zeros, which nobody who asks for it wants. `run` has the pass.
lt_code lt_check_operands_reach(lt_reach_checker *checker, const lt_gradient_plan *pass, int run,
                                lt_error *err);

// gradient_cost.c

// Sets the pass's `bytes`, and adds to `ops`, which is the request's count.
lt_code lt_gradient_pass_measure(const lt_plan *plan, lt_gradient_plan *pass, int64_t *ops,
                                 lt_error *err);

// gradient_replay.c, for gradient_pass.c

// An operand, as the pass's tapes have it.
lt_tensor lt_replay_operand(lt_gradient_pass *pass, lt_context *ctx, int operand);
// Takes `stream` through the pass's next part.
void lt_replay_part(lt_gradient_pass *pass, lt_context *ctx);
// Evaluates a scalar, or an edit of `selected`, into a new tensor.
lt_tensor lt_replay_formula(lt_gradient_pass *pass, lt_context *ctx, const lt_formula *formula,
                            lt_tensor selected);

#endif
