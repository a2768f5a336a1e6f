// A mixture of experts: rows choose, are sorted by expert, go through two grouped products, and are
// merged. Only kernels see the choices, so a graph can record it.
#ifndef LT_MODEL_FORWARD_EXPERTS_H
#define LT_MODEL_FORWARD_EXPERTS_H

#include "model/forward/cursor.h"

// What the mixture makes of x, [rows, hidden], added onto `onto` if that is present.
lt_tensor lt_mix_experts(const lt_cursor *at, lt_tensor x, lt_tensor onto);

#endif
