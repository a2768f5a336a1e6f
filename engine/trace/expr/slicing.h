// Cuts a long operation into *time slices* along one axis of its result, so that other requests can
// have their turns in between.
#ifndef LT_TRACE_EXPR_SLICING_H
#define LT_TRACE_EXPR_SLICING_H

#include "trace/expr/term.h"

// Sets the term's `time_slice_axis` and `time_slice_length`, if `effort` is much more than `wanted`
// and the term can be cut. Gives the effort of one slice.
double lt_plan_time_slices(lt_term *term, double effort, double wanted);

// The length that these inputs give the result along the term's `time_slice_axis`.
int64_t lt_time_sliced_length(const lt_term *term, const lt_tensor *inputs);
// Narrows the inputs to those of the slice that has `count` indices from `first`.
void lt_narrow_to_time_slice(const lt_term *term, int64_t first, int64_t count, lt_tensor *inputs);

#endif
