// Attention, in two halves. Rows that only lend their keys leave the pass between them.
#ifndef LT_MODEL_FORWARD_ATTENTION_H
#define LT_MODEL_FORWARD_ATTENTION_H

#include "model/forward/cursor.h"

// What crosses from the first half into the second.
typedef struct {
    lt_tensor rows; // the queries and then any gates, or if `deferred`, their input
    bool deferred;
    lt_tensor normed; // the norm's output, with its edits. The second half does not need it.
} lt_carried;

// LT_STAGE_KEYS: from the stream to the cache.
lt_carried lt_store_keys(const lt_cursor *at);
// LT_STAGE_ATTEND. It ends as lt_end_sublayer does.
lt_tensor lt_attend(const lt_cursor *at, lt_carried carried, const lt_finish *sum);

#endif
