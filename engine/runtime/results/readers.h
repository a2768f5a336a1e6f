// How an evaluation finds what its formula reads: stored rows, tokens, gradients and operands. For
// the engine's thread.
#ifndef LT_RUNTIME_RESULTS_READERS_H
#define LT_RUNTIME_RESULTS_READERS_H

#include "runtime/core/job_state.h"

typedef struct {
    lt_evaluation evaluation;
    lt_job *job;
    const lt_lane *lane; // through which its own run's rows are found
    bool in_step; // it is an edit's, and may read rows of the step at hand, which can still fail
    int site;     // that edit's
} lt_reader;

// As lt_evaluation_open, once the reader's other fields are set.
bool lt_reader_open(lt_reader *reader, const lt_formula *formula, const lt_evaluation_host *host);

// Methods for an lt_evaluation_host, whose evaluations must each be an lt_reader's.
lt_rows_ready lt_reader_ready(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                              int64_t begin, int64_t end);
lt_tensor lt_reader_read(lt_evaluation *evaluation, lt_context *ctx, const lt_read *read,
                         int64_t begin, int64_t end);
lt_tensor lt_reader_operand(lt_evaluation *evaluation, lt_context *ctx, int operand);

// Of a read's stored rows before `end`: where the last stretch that one lane has computed begins.
int64_t lt_reader_last_stretch(const lt_reader *reader, const lt_read *read, int64_t end);

#endif
