// The checkpoints in tests/fixtures, and what transformers computes with them. The README there
// says what each part means.
//
//     lt_fixture *fixture = lt_fixture_open("gpt2");
//     lt_expected want = lt_fixture_value(fixture, "layers.1.layer_output");
//     cr_assert(lt_expected_error(&want, got) < LT_FIXTURE_TOLERANCE);
//     lt_fixture_close(fixture);
//
// Asking for what a fixture lacks ends the process, with a message.
#ifndef LT_TESTS_SUPPORT_FIXTURE_H
#define LT_TESTS_SUPPORT_FIXTURE_H

#include "files/safetensors.h"

#include <jansson.h>

// Another order of summing costs about 2e-6, and the wrong kind of GELU 3e-4.
#define LT_FIXTURE_TOLERANCE 5e-5

enum {
    LT_FIXTURE_NEW_TOKENS = 10,
    LT_FIXTURE_EDIT_FIRST = 3, // the edits are of the rows from this one
    LT_FIXTURE_EDIT_END = 6,   // to just before this one
};

typedef struct {
    const char *folder; // a checkpoint
    const char *text;   // NULL without a tokenizer
    int32_t prompt[16];
    int prompt_length;
    int32_t greedy[LT_FIXTURE_NEW_TOKENS], steered[LT_FIXTURE_NEW_TOKENS];
    json_t *index; // expected.json
    lt_tensor_file file;
} lt_fixture;

// It lives as long as its fixture. Token ids come as floats too.
typedef struct {
    const float *data;
    int rank;
    int64_t shape[3], count;
} lt_expected;

lt_fixture *lt_fixture_open(const char *name);
void lt_fixture_close(lt_fixture *fixture);

// The value on every row of the prompt.
lt_expected lt_fixture_value(lt_fixture *fixture, const char *path);
// [2, vocab]: the logits of the last edited row and of the prompt's last, after
// PATH[3:6] = x * 0.5 + v.
lt_expected lt_fixture_edited(lt_fixture *fixture, const char *path);
// [LT_FIXTURE_NEW_TOKENS, vocab], by "greedy.logits" or "steered.logits". The steered run has the
// edit layers.1.layer_output[-1:] = x + v.
lt_expected lt_fixture_generated(lt_fixture *fixture, const char *name);

// An element of `v`, which has the shape of one row of the value.
float lt_fixture_operand(int64_t index);

// Rows of the first axis.
lt_expected lt_expected_rows(lt_expected expected, int64_t first, int64_t count);
// The largest difference over the largest finite magnitude expected. Infinite if `got` has a NaN,
// or an infinity where none is expected.
double lt_expected_error(const lt_expected *expected, const float *got);

#endif
