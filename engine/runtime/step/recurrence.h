// The mounted recurrent layers. One scan serves all of a step's rows, but for the segments whose
// state is tapped. Each of those is scanned apart, and cut at every row whose state is edited.
#ifndef LT_RUNTIME_STEP_RECURRENCE_H
#define LT_RUNTIME_STEP_RECURRENCE_H

#include "runtime/step/step_state.h"

// The `convolve` and `scan` of a step's hooks.
lt_tensor lt_recurrence_convolve(lt_forward_hooks *hooks, const lt_recurrent_layer *layer,
                                 lt_tensor x, lt_tensor weight, lt_tensor bias);
void lt_recurrence_scan(lt_forward_hooks *hooks, const lt_recurrent_layer *layer,
                        const lt_scan_inputs *inputs, lt_tensor out);

#endif
