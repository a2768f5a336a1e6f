// What the kernels of a recurrent mixer are given. The gated delta net and Mamba 2 are both a short
// causal convolution and then a scan, in which each head keeps a [key_dim, value_dim] matrix S:
//
//     S = exp(decay) * S
//     S = S + outer(key, beta * (value - key @ S))     with the delta rule
//     S = S + outer(key, beta * value)                 without it
//     output = query @ S
//
// A sequence's past reaches these ops in two forms. A *state* sums up every position before some
// point. A *record* holds what one position put in, so that a sequence which branches off at any
// position can work its state out again without the projections. Both are float32, and each token
// takes the same arithmetic whether it is a row or a record. So on every back end a row's bits do
// not depend on how its sequence was cut into calls.
#ifndef LT_OPS_RECURRENCE_H
#define LT_OPS_RECURRENCE_H

#include <stdbool.h>
#include <stdint.h>

enum { LT_MAX_RECURRENT_KEY_DIM = 256, LT_MAX_CONVOLUTION_WIDTH = 8 };

// The attributes of convolve, scan and scan_backward.
typedef struct {
    int32_t heads, key_heads; // adjacent heads share a query and a key
    int32_t key_dim, value_dim;
    int32_t convolution_width;
    bool delta_rule;
} lt_recurrent_form;

// What is convolved: the queries, the keys and the values, in any order.
static inline int64_t lt_convolved_channels(const lt_recurrent_form *form) {
    return 2 * (int64_t)form->key_heads * form->key_dim + (int64_t)form->heads * form->value_dim;
}

// A state is the matrices, [heads, key_dim, value_dim], and then the convolution's last inputs,
// [convolution_width - 1, channels], oldest first. Each op reads and writes only its own part.
static inline int64_t lt_matrix_floats(const lt_recurrent_form *form) {
    return (int64_t)form->heads * form->key_dim * form->value_dim;
}

static inline int64_t lt_state_floats(const lt_recurrent_form *form) {
    return lt_matrix_floats(form) + (form->convolution_width - 1) * lt_convolved_channels(form);
}

// Where the parts of a record start, in floats. The convolution's input is at 0.
typedef struct {
    int64_t keys, values, decays, betas, end;
} lt_record_layout;

static inline lt_record_layout lt_record_layout_of(const lt_recurrent_form *form) {
    lt_record_layout at;
    at.keys = lt_convolved_channels(form);
    at.values = at.keys + (int64_t)form->key_heads * form->key_dim;
    at.decays = at.values + (int64_t)form->heads * form->value_dim;
    at.betas = at.decays + form->heads;
    at.end = at.betas + form->heads;
    return at;
}

// One row of a call. The rows of a sequence are adjacent and rise in position. Positions that its
// state does not cover and that are not among its rows are read from their records, which may be
// written by other rows of the same call. Pointers are to the back end's memory, and may be NULL.
typedef struct {
    const int32_t *slots; // by position: which of the call's records is that position's
    // On a sequence's first row: the state of the positions before `known`. With NULL, `known` is
    // 0. No other sequence of the call may write it.
    const float *from;
    // Gets the state after this row. On a sequence's last row it may be the sequence's `from`.
    float *to;
    // These get the matrices alone: as the position before left them, and as this row's query
    // reads them.
    float *before, *after;
    int32_t position; // -1 on a padding row, whose result is 0; it starts a sequence of one row
    int32_t known;
    bool starts;  // a sequence
    bool records; // the row writes its own record
} lt_recurrent_row;

// Each op's first input, `rows`, is a byte tensor of lt_recurrent_row. Or it is the rows' int32
// positions, and then every sequence is whole: it starts at a 0, and has no gaps and no padding.
// Only that form has a gradient. Launches depend on the shapes alone, so a graph can replay them.
//
// `records` is [slots, lt_record_layout.end], contiguous, and updated in place. It may be absent if
// no row needs it.
//
// convolve: rows, x [rows, channels], weight [convolution_width, channels], optional bias
// [channels] -> x's shape, optional records. The weight's last row multiplies the row's own input.
//
// scan: rows, queries and keys [rows, key_heads, key_dim], values [rows, heads, value_dim], decays
// (as logarithms) and betas [rows, heads] -> the values' shape, optional records.
//
// scan_backward: positions, the same five, the gradient at the result -> the gradients at the
// queries and at the keys, [rows, heads, key_dim] with each head's part; at the values; and at the
// decays and the betas, as [rows, 2, heads]. It works the states out again from checkpoints, and
// holds about twice the square root of the rows' count of them.
enum {
    LT_SCAN_ROWS,
    LT_SCAN_QUERIES,
    LT_SCAN_KEYS,
    LT_SCAN_VALUES,
    LT_SCAN_DECAYS,
    LT_SCAN_BETAS,
    LT_SCAN_GRADIENT,
};
enum { LT_SCAN_AT_QUERIES, LT_SCAN_AT_KEYS, LT_SCAN_AT_VALUES, LT_SCAN_AT_RATES };

#endif
