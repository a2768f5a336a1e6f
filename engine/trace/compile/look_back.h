// A computed index on a path's tokens axis, as in input_ids[positions - 1]. Each of the tap's rows
// may take any row of the prompt, an earlier generated row, or its own. Private to compiling.
#ifndef LT_TRACE_COMPILE_LOOK_BACK_H
#define LT_TRACE_COMPILE_LOOK_BACK_H

#include "trace/compile/builder.h"

// For a read of `run` by a tap whose own rows are `positions`. Sets the read's rows to all that the
// tap may take.
lt_look_back lt_plan_look_back(const lt_binder *b, int run, const lt_pick *positions,
                               lt_read *read);
// The rows of that read at `indices`. `positions` is the term of the tap's rows. An index that
// looks ahead is a fault.
lt_term *lt_build_look_back(lt_builder *c, const lt_look_back *how, int run, lt_term *source,
                            lt_term *positions, lt_term *indices);

#endif
