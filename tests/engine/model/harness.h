// The least that can run a forward pass: one sequence, a cache, and taps that keep what they see.
// Any failure fails the test.
#ifndef LT_TESTS_MODEL_HARNESS_H
#define LT_TESTS_MODEL_HARNESS_H

#include "model/forward/footprint.h"
#include "model/forward/forward.h"
#include "model/forward/head.h"
#include "model/load/open.h"
#include "support/fixture.h"

#include <criterion/criterion.h>

enum { RIG_POSITIONS = 2 * LT_PAGE_SLOTS };

// On the rows at positions `first` to `end` - 1: x = x * scale + v, with the fixtures' v.
typedef struct {
    const lt_node *node;
    int first, end;
    float scale;
} rig_edit;

typedef struct {
    lt_forward_hooks pass;
    lt_backend *backend;
    lt_model *model;
    const lt_model_facts *facts;
    lt_context ctx;
    lt_arena arena;

    // Settings, which last until they are changed.
    uint8_t *tapped; // by site
    int sites;
    rig_edit edit;
    // The rows leave before `leave_stage`, with their stream kept, and join with it at
    // `join_stage`.
    int join_stage, leave_stage;
    bool claims_lenders;

    // Of the last run.
    float **seen; // by site, as [rows, width]
    int64_t workspace_peak;
    int stages_entered;

    int first, rows;
    lt_key_row key_rows[RIG_POSITIONS];
    lt_tensor *caches, slots, row_table;
    lt_tensor *states, recurrent_rows;
    float *kept_stream;
} rig;

// NULL if the model is refused.
rig *rig_try_open(const char *folder, lt_dtype dtype, lt_error *err);
rig *rig_open(const char *folder);
void rig_close(rig *r);

const lt_node *rig_node(const rig *r, const char *path);
void rig_tap_all(rig *r, uint8_t flags);
// Also makes it the only tap.
void rig_set_edit(rig *r, rig_edit edit);

// Runs the tokens from position `first` on. The logits, or NULL, last until the rig is closed.
float *rig_run(rig *r, const int32_t *tokens, int first, int count);
// A copy of a tensor, or of what the last run saw at a value, in the node's own order.
float *rig_floats(rig *r, lt_tensor tensor);
float *rig_read(rig *r, const lt_node *node);

#endif
