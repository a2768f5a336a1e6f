// A fixture's checkpoint in memory, to be changed and saved another way. JSON here is written with
// ' for ".
#ifndef LT_TESTS_MODEL_DRAFT_H
#define LT_TESTS_MODEL_DRAFT_H

#include "harness.h"

#include <limits.h>

typedef struct {
    const char *name, *type; // a tensor without a name is not saved
    int rank;
    int64_t shape[LT_STORED_RANK], bytes;
    void *data;
} draft_tensor;

typedef struct {
    lt_fixture *fixture;
    char folder[64]; // temporary, with a space in its name
    json_t *config;
    draft_tensor tensors[128];
    int count;
    lt_arena arena;
} draft;

draft *draft_open(const char *fixture);
// Of any checkpoint in one file. It has no fixture.
draft *draft_open_folder(const char *folder);
// Also removes the folder.
void draft_close(draft *d);

// Sets the object's keys in the config, and removes those whose value is 'absent'.
void draft_patch(draft *d, const char *json);
draft_tensor *draft_find(draft *d, const char *name);
// A copy of another tensor, data and all.
draft_tensor *draft_add(draft *d, const char *name, const char *like);
void draft_replace_prefix(draft *d, const char *old, const char *replacement);
void draft_widen(draft *d, draft_tensor *tensor);

// Writes config.json and the weights. More than one shard makes an index, and deals the tensors
// out.
void draft_save(draft *d, int shards);
// Of a file in the folder.
const char *draft_path(draft *d, const char *name);
void draft_write(draft *d, const char *name, const char *text);

// These open what was saved. The first asserts that the logits have the fixture's own bits.
void draft_expect_same(draft *d);
void draft_expect_refused(draft *d, lt_code code, const char *mentions);
// Saves it first.
void expect_refused_and_close(draft *d, lt_code code, const char *mentions);

#endif
