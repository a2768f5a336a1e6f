// How the rows that a finished formula reads stand to the rows that it makes, while a run
// generates. A leader and its followers move together, so rows are compared by the generated token
// that they predict. Private to compiling.
#ifndef LT_TRACE_COMPILE_CAUSALITY_H
#define LT_TRACE_COMPILE_CAUSALITY_H

#include "trace/compile/binder.h"

// The most that any row needs of a read.
typedef enum {
    LT_NEEDS_PROMPT,       // the prompt, or forced tokens
    LT_NEEDS_EARLIER_ROWS, // generated rows before its own
    LT_NEEDS_OWN_ROW,
    LT_NEEDS_LATER_ROWS,
} lt_rows_needed;

// Whether the read is of the binder's run, or of a run that follows it.
bool lt_moves_with_reader(const lt_binder *b, const lt_read *read);
// For such a read, and the rows of the edit that is being bound.
lt_rows_needed lt_rows_needed_by_edit(const lt_binder *b, const lt_term *read);
// Sets the `positions` of each result of a capture that has its rows as the run comes to them.
lt_code lt_find_streaming_results(lt_binder *b);

#endif
