// Checks what a request brings, apart from its expressions. Private to the engine.
#ifndef LT_TRACE_PLAN_INPUTS_H
#define LT_TRACE_PLAN_INPUTS_H

#include "trace/plan/plan.h"

lt_code lt_check_operand(const lt_operand_spec *operand, const lt_limits *limits, lt_error *err);
// Parts of lt_check_operand, whose messages do not name the operand. The first checks its dtype and
// shape, and the second its data as well.
lt_code lt_check_operand_shape(const lt_operand_spec *operand, lt_tensor *shape, lt_error *err);
lt_code lt_check_operand_data(const lt_operand_spec *operand, lt_error *err);
// For an operand whose shape has been checked: how many bytes its data must have, and how they lie
// if it is scaled.
int64_t lt_operand_bytes(const lt_operand_spec *operand);
lt_encoding lt_operand_encoding(const lt_operand_spec *operand);
// "float16" or "mxfp8".
const char *lt_operand_type(const lt_operand_spec *operand);
// A checked operand itself, or a float32 copy if it is scaled and not kept. NULL if the arena
// fails.
const lt_operand_spec *lt_widen_operand(const lt_operand_spec *operand, lt_arena *arena);
lt_code lt_check_text_operand(const lt_text_operand_spec *operand, const lt_limits *limits,
                              lt_error *err);
// Decides which special tokens a run's text gets.
lt_text_role lt_text_role_of(const lt_run_plan *run);
// Sets the run's tokens and lengths from its `spec`, and from its leader, which has its own.
lt_code lt_take_tokens(lt_plan *plan, lt_run_plan *run, lt_error *err);

#endif
