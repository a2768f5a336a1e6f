// Binds span(), role(), first() and last(), which give positions that are known before the run.
//
// Their results are plain numbers and lists, marked `is_position`. They are those of the frame's
// `indexed_run`, so an index into another run's value is found in that run's prompt.
#ifndef LT_TRACE_COMPILE_TEXT_POSITIONS_H
#define LT_TRACE_COMPILE_TEXT_POSITIONS_H

#include "trace/compile/binder.h"

// Whether a function is one of the four.
bool lt_finds_positions(const char *function);
lt_code lt_bind_positions(lt_binder *b, const lt_syntax *call, lt_bound *value);

lt_code lt_bind_text_operand(lt_binder *b, const lt_name *name, int at, lt_bound *value);
// Refuses a text operand beside any operator but == and !=. A "5" that was meant as a number would
// otherwise count as that token's id.
lt_code lt_check_arithmetic(lt_binder *b, lt_function function, const lt_bound *value);

// Whether an operation adds an integer to positions or takes one away, which gives positions.
bool lt_shifts_positions(const lt_binder *b, lt_function function, const lt_bound *left,
                         const lt_bound *right);
// Replaces `left` with the result.
lt_code lt_shift_positions(lt_binder *b, lt_function function, lt_bound *left,
                           const lt_bound *right);

#endif
