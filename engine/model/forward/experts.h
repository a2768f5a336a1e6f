// A mixture's routed experts.
#ifndef LT_MODEL_FORWARD_EXPERTS_H
#define LT_MODEL_FORWARD_EXPERTS_H

#include "model/forward/routing.h"

// Gives the weighted sum of each row's experts. If `onto` is present, the sum is added to it in
// place, and then nothing in the experts' output may be tapped.
lt_tensor lt_mix_experts(const lt_cursor *at, lt_tensor x, lt_routes routes, lt_tensor onto);

#endif
