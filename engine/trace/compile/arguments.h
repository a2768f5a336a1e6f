// What a function of the language is, and how it reads its arguments. These fail in the builder, as
// builder.h's functions do, and then give 0 or the placeholder. `argument` is a parameter's number.
#ifndef LT_TRACE_COMPILE_ARGUMENTS_H
#define LT_TRACE_COMPILE_ARGUMENTS_H

#include "trace/compile/builder.h"

// A row of a table of functions. The last row has no name.
typedef struct {
    const char *name;
    lt_term *(*build)(lt_builder *c);
    int required;
    const char *parameters[LT_PARAMETERS];
    int variant;    // an lt_function, an lt_reduction or a flag, for a `build` that serves several
    int positional; // if not 0, the parameters after this many are given only by keyword
    bool first_is_no_tensor; // so the builder has no `first`
    bool second_is_variadic; // Further arguments join it in a list, as in x.reshape(-1, 4).
    bool method_of_second;   // a.f(b) means f(b, a)
} lt_builtin;

static inline bool lt_is_given(const lt_builder *c, int argument) {
    return c->arguments[argument].kind != LT_BOUND_NONE;
}

// An argument, or an item of one, as a tensor.
lt_term *lt_tensor_of(lt_builder *c, const lt_bound *value);
lt_term *lt_tensor_argument(lt_builder *c, int argument);
lt_term *lt_tensor_argument_or(lt_builder *c, int argument, double otherwise);
lt_term *lt_indices_argument(lt_builder *c, int argument);

// These must be known before the run.
double lt_number_argument(lt_builder *c, int argument, double otherwise);
int64_t lt_integer_argument(lt_builder *c, int argument, int64_t otherwise);
// An integer, or a list of them. Gives their count.
int lt_integers_argument(lt_builder *c, int argument, int64_t list[LT_MAX_RANK]);
// One of `rank` axes, counted from 0.
int lt_axis_argument(lt_builder *c, int argument, int otherwise, int rank);
// Distinct axes of the first argument, in the order given, and a bit for each.
unsigned lt_axis_list_argument(lt_builder *c, int argument, int axes[LT_MAX_RANK]);
// A bit for each axis of the first argument that is to be reduced: all, if it is left out.
unsigned lt_reduced_axes_argument(lt_builder *c, int argument);
// Drops a reduction's axes, unless that argument, `keepdim`, is true.
lt_term *lt_keepdim_argument(lt_builder *c, int argument, lt_term *reduced, unsigned axes);
// Which of two or three words a string is; the first if it is left out.
int lt_choice_argument(lt_builder *c, int argument, const char *const words[3]);

#endif
