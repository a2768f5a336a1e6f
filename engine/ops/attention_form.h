// Attention's options. This is their only declaration: a block's description and the attributes of
// every attention op embed it. Copy it whole, so that a new option reaches all of them.
#ifndef LT_OPS_ATTENTION_FORM_H
#define LT_OPS_ATTENTION_FORM_H

#include <stdint.h>

typedef struct {
    float scale;    // of a query's product with a key
    float soft_cap; // 0: none
    int32_t window; // how many positions a row sees, its own included; 0: all
} lt_attention_form;

#endif
