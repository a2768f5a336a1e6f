// One sequence's attention in its parts, made of ops that can be differentiated again and again.
// The queries are those of the last positions that there are keys for, as in sequence_attention.
#ifndef LT_OPS_PATTERNS_H
#define LT_OPS_PATTERNS_H

#include "ops/functions.h"

typedef struct {
    lt_tensor values; // [rows, heads, length]: scores, or probabilities
    lt_tensor seen;   // [rows, 1, length]: whether a row sees a key
    float fill;       // what it holds at the others
} lt_pattern;

// Masked scores. `length` is at least the count of keys. The slopes may be absent.
lt_pattern lt_pattern_scores(lt_context *ctx, lt_attention_form form, lt_tensor slopes,
                             lt_tensor queries, lt_tensor keys, int64_t length);
// Puts the fill back, which also stops the gradient there.
void lt_pattern_mask(lt_context *ctx, const lt_pattern *pattern);
// Turns scores into probabilities. The sinks may be absent.
void lt_pattern_normalise(lt_context *ctx, lt_pattern *pattern, lt_tensor sinks);
// [rows, heads, value_dim]
lt_tensor lt_pattern_mix(lt_context *ctx, const lt_pattern *pattern, lt_tensor values);

#endif
