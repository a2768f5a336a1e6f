// Multi-head latent attention, up to the rotary. The cache holds each head's expanded keys and
// values, so from there on it is plain attention, and an edit of a head means what it does there.
#ifndef LT_MODEL_FORWARD_LATENT_H
#define LT_MODEL_FORWARD_LATENT_H

#include "model/forward/cursor.h"

// x is [rows, hidden]. The results are new tensors, [rows, heads * width].
lt_tensor lt_latent_queries(const lt_cursor *at, lt_tensor x);
void lt_latent_keys_and_values(const lt_cursor *at, lt_tensor x, lt_tensor *keys,
                               lt_tensor *values);

// DeepSeek-V3's rotary turns neighbours, and leaves the first of each pair in one half and the
// second in the other. That is this, in place on [rows, heads, key_dim], and then Llama's rotary.
void lt_sort_rotary_pairs(const lt_cursor *at, lt_tensor heads);

#endif
