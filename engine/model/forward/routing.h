// A mixture's router: which experts each row takes, and how much of each.
#ifndef LT_MODEL_FORWARD_ROUTING_H
#define LT_MODEL_FORWARD_ROUTING_H

#include "model/forward/cursor.h"

// Both are [rows, top_k], with the best expert first.
typedef struct {
    lt_tensor chosen; // int32
    lt_tensor weights;
} lt_routes;

lt_routes lt_route(const lt_cursor *at, lt_tensor x);

#endif
