// Carries out gradients' plans, a batch at a time and a little at a time. Like an evaluation, that
// is done twice: on a back end that only counts while the request is checked, and then for real.
//
//     lt_gradient_pass *pass = lt_gradient_pass_new(plan);
//     ... pass->stored[i] = lt_retain(rows), for each input that is stored ...
//     lt_gradient_batch *batch = lt_gradient_batch_new(model, &pass, 1, operands);
//     while (!lt_gradient_batch_is_done(batch) && !lt_failed(ctx))
//         lt_gradient_batch_advance(batch, ctx);
//     lt_gradient_batch_free(batch);
//     ... lt_gradient_read(pass, ...) ...
//
// All of it belongs to the thread that uses the back end. Between calls it leaves nothing in the
// context, where the failures of a whole batch go.
#ifndef LT_TRACE_GRADIENT_BATCH_H
#define LT_TRACE_GRADIENT_BATCH_H

#include "trace/gradient/pass.h"

typedef struct lt_gradient_batch lt_gradient_batch;

// Makes a batch of one pass, or of several whose plans have one `batch_key`. It borrows the passes
// and `operands`, whose host supplies the request's operands. NULL if memory runs out.
lt_gradient_batch *lt_gradient_batch_new(const lt_model *model, lt_gradient_pass *const *passes,
                                         int count, lt_evaluation *operands);
// Any ops that the batch has left in a queue must have been run or dropped.
void lt_gradient_batch_free(lt_gradient_batch *batch);
// Replays one part, or goes back over one op. The context may have a queue, if that is empty.
void lt_gradient_batch_advance(lt_gradient_batch *batch, lt_context *ctx);
bool lt_gradient_batch_is_done(const lt_gradient_batch *batch);
// The most ops that one of its tapes has had.
int64_t lt_gradient_batch_tape_ops(const lt_gradient_batch *batch);

#endif
