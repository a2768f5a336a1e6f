// A record of the ops that a context runs, and backward passes over it.
//
//     ctx->tape = lt_tape_new(ctx);
//     lt_mark *mark = lt_tape_watch(ctx, x);
//     lt_tensor y = lt_unary(ctx, LT_FN_TANH, x);
//     lt_backward_begin(ctx, false);
//     lt_backward_seed(ctx, y, ones);
//     while (lt_backward_step(ctx)) {}
//     ... lt_mark_gradient(mark) ...
//     lt_tape_free(ctx->tape);
//
// The tape follows memory, not tensors: a buffer's gradient is a second buffer, and a view's is the
// same view of that. So views need no record, and ops may write in place; a buffer that a gradient
// formula will need is copied just before it is overwritten. Only what depends on something watched
// is recorded. A context with a tape has a back end and no workspace.
#ifndef LT_OPS_TAPE_H
#define LT_OPS_TAPE_H

#include "ops/op.h"

// Past this many ops, recording fails with LT_RESOURCE_EXHAUSTED.
enum { LT_TAPE_OPS = 1 << 17 };

typedef struct lt_tape lt_tape;
typedef struct lt_tape_entry lt_mark; // belongs to its tape

// NULL fails the context. The tape keeps alive every buffer that it has seen.
lt_tape *lt_tape_new(lt_context *ctx);
// For passes that are not themselves recorded. It goes back over norms, gates and attention with
// their fused backward ops, and so keeps less. `rules` is a set of those in rules.h.
lt_tape *lt_tape_new_first_order(lt_context *ctx, unsigned rules);
void lt_tape_free(lt_tape *tape);
// The rules of the context's tape; none without one.
unsigned lt_backward_rules(const lt_context *ctx);

// Asks for the gradient at what a view holds now. NULL after a failure.
lt_mark *lt_tape_watch(lt_context *ctx, lt_tensor view);
// Writes a result that is known already to `out`, or else to a new tensor, and gives that.
typedef struct lt_recaller {
    lt_tensor (*recall)(struct lt_recaller *self, lt_context *ctx, lt_tensor out);
} lt_recaller;
// The next op is a product whose result `known` has. It is recorded, and need not be run.
void lt_tape_foretell(lt_tape *tape, lt_recaller *known);
// The same numbers, as a constant. Without a tape, the tensor itself.
lt_tensor lt_detach(lt_context *ctx, lt_tensor tensor);
// The same numbers, which pass back half of their gradient.
lt_tensor lt_halve_gradient(lt_context *ctx, lt_tensor tensor);

// Starts a pass over all that is recorded so far, and forgets the last one's gradients. If it is
// `recorded` too, a later pass can differentiate its results.
void lt_backward_begin(lt_context *ctx, bool recorded);
// Before the first step: adds to the gradient at what a view holds now.
void lt_backward_seed(lt_context *ctx, lt_tensor view, lt_tensor gradient);
// Starts a pass, which is not recorded, that carries several seeds' gradients together. Every
// gradient of it has a leading axis for them.
void lt_backward_begin_seeds(lt_context *ctx, int64_t seeds);
// For such a pass: adds to the gradients of as many seeds as `gradients` has, from `first` on.
void lt_backward_seed_some(lt_context *ctx, lt_tensor view, int64_t first, lt_tensor gradients);
// Goes back over one op. False once there is none left, or after a failure.
bool lt_backward_step(lt_context *ctx);
// Contiguous, read-only and good until the next pass begins. LT_NO_TENSOR stands for zeros.
lt_tensor lt_mark_gradient(const lt_mark *mark);

#endif
