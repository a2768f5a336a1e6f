// The operands of one job, whether they came with its request or are kept ones. For the engine's
// thread.
#ifndef LT_RUNTIME_OPERANDS_JOB_OPERANDS_H
#define LT_RUNTIME_OPERANDS_JOB_OPERANDS_H

#include "runtime/core/job_state.h"

// For the thread that prepares the job.
lt_code lt_job_operands_prepare(lt_job *job, lt_error *err);
// Counts the kept operands that have reached the device, and fails the job if one cannot.
void lt_job_operands_review(lt_job *job);
// One of the plan's operands, which the job keeps. Floats are float32, and may be packed.
lt_tensor lt_job_operand(lt_job *job, lt_context *ctx, int operand);
void lt_job_operands_close(lt_job *job);

#endif
