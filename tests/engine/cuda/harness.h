// The back end under test. Each test runs in a process of its own.
#ifndef LT_TESTS_CUDA_HARNESS_H
#define LT_TESTS_CUDA_HARNESS_H

#include "base/util.h"
#include "cuda/loader.h"
#include "ops/functions.h"

#include <criterion/criterion.h>

extern lt_backend *card;
extern lt_context on_card;
extern lt_error err;

// Skips the test where there is no card.
void open_card(lt_dtype dtype);
void open_card_with(lt_cuda_options options);
void close_card(void);
// Skips the test on a real card, which cannot be made to behave so. Call it before open_card.
void set_emulator(const char *variable, const char *value);

#define assert_ok(call) cr_assert_eq(call, LT_OK, "%s", err.message)
#define assert_no_failure(ctx) cr_assert_not(lt_failed(ctx), "%s", (ctx)->error.message)

// Waits for all the work so far.
void finish(void);

#endif
