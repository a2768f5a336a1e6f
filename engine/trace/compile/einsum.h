// Writes einsum as matrix products and sums, of two factors at a time.
#ifndef LT_TRACE_COMPILE_EINSUM_H
#define LT_TRACE_COMPILE_EINSUM_H

#include "trace/compile/arguments.h"

// The arguments are the equation, and one tensor or a list of them.
lt_term *lt_build_einsum(lt_builder *c);

#endif
