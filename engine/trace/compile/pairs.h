// An index with several lists, which go together element by element, as in x[[0, 2], [5, 7]].
#ifndef LT_TRACE_COMPILE_PAIRS_H
#define LT_TRACE_COMPILE_PAIRS_H

#include "trace/compile/binder.h"

typedef struct lt_pairs {
    int count, at;
    int axes[LT_MAX_RANK];         // rising
    lt_term *indices[LT_MAX_RANK]; // int32; they broadcast against each other
} lt_pairs;

// Replaces `*term` with the elements that the indices pick. As in PyTorch, the indices' axes take
// the place of adjacent paired axes, and otherwise come first.
lt_code lt_pick_pairs(lt_binder *b, const lt_pairs *pairs, lt_term **term);

// For an edit. `*value` broadcasts to `picked`, which is what the pairs pick of `block`. It becomes
// all of `block`, with that value written in. The indices are lists of data, and none is negative.
lt_code lt_write_pairs(lt_binder *b, const lt_pairs *pairs, lt_term *block, lt_term *picked,
                       lt_term **value);

#endif
