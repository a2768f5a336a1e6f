// Attention's options. This is their only declaration: a block's description and the attributes of
// every attention op embed it. Copy it whole, so that a new option reaches all of them.
#ifndef LT_OPS_ATTENTION_FORM_H
#define LT_OPS_ATTENTION_FORM_H

#include "ops/tensor.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    float scale;    // of a query's product with a key
    float soft_cap; // 0: none
    int32_t window; // how many positions a row sees, its own included; 0: all
    // Falcon's ALiBi: both positions, and then their products with the slope, are rounded to
    // bfloat16, and the difference is multiplied by `scale`.
    bool coarse_alibi;
} lt_attention_form;

// What each query head adds to its softmax. Each is float32 [heads], or absent.
typedef struct {
    lt_tensor slopes; // ALiBi: a score gains slope * (the key's position - the query's)
    lt_tensor sinks;  // one more logit, whose share of the softmax goes to no value
} lt_head_terms;

#endif
