// Checkpoints that were published quantised: by compressed-tensors, by NVIDIA's Model Optimizer, or
// by the plain "fp8" method. Only their weights are taken as they are. Activations, keys and values
// are never quantised.
#ifndef LT_MODEL_LOAD_QUANTISED_H
#define LT_MODEL_LOAD_QUANTISED_H

#include "model/load/checkpoint.h"

// Gives each quantised matrix its format and scales, and lists it as "NAME.weight" with the shape
// of its elements, however it is stored. `stated` is chosen where the scales fit several formats.
lt_code lt_find_scales(lt_checkpoint *checkpoint, lt_format stated, lt_error *err);

#endif
