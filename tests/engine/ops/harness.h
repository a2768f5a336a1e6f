// What the tests of this suite share: a context on the reference, made afresh for each test.
#ifndef LT_TESTS_OPS_HARNESS_H
#define LT_TESTS_OPS_HARNESS_H

#include "base/util.h"
#include "ops/functions.h"

#include <criterion/criterion.h>
#include <math.h>

extern lt_context *const ctx;
void rig_open(void);
void rig_close(void);
#define RIG_SUITE(name) TestSuite(name, .init = rig_open, .fini = rig_close)

// 0, 1, 2 and so on.
lt_tensor counting(int rank, const int64_t *shape);
lt_tensor packed_copy(lt_tensor matrix, lt_dtype dtype);
#define FLOATS(...) \
    lt_upload(ctx, (float[]){__VA_ARGS__}, LT_F32, LT_SHAPE(LT_COUNT(((float[]){__VA_ARGS__}))))
#define INTS(...) \
    lt_upload(ctx, (int32_t[]){__VA_ARGS__}, LT_I32, LT_SHAPE(LT_COUNT(((int32_t[]){__VA_ARGS__}))))
// A float32 tensor without a buffer.
#define SHAPED(...) lt_view(NULL, LT_F32, LT_SHAPE(__VA_ARGS__))

// By row-major index.
double element(lt_tensor tensor, int64_t index);
// In [0, count), from a fixed seed.
int pick(int count);

// These say what is wrong, or give NULL. Types and shapes must be the same, and NaN matches NaN.
const char *difference(lt_tensor got, lt_tensor want, double tolerance);
const char *difference_of_values(lt_tensor got, lt_tensor want);
// Clears the context's error.
const char *missing_refusal(lt_code code, const char *words);

#define EXPECT_NO_PROBLEM(check)            \
    do {                                    \
        const char *problem = (check);      \
        cr_expect(!problem, "%s", problem); \
    } while (0)
#define EXPECT_SAME(got, want) EXPECT_NO_PROBLEM(difference(got, want, 0))
// Of any shape and type, row-major.
#define EXPECT_VALUES(got, ...) EXPECT_NO_PROBLEM(difference_of_values(got, FLOATS(__VA_ARGS__)))
#define EXPECT_SHAPE(tensor, shape) cr_expect_str_eq(shape_of(tensor), shape)
#define EXPECT_FAILS(call, code, words) \
    EXPECT_NO_PROBLEM(((void)(call), missing_refusal(code, words)))
#define EXPECT_REFUSED(call, words) EXPECT_FAILS(call, LT_INVALID_ARGUMENT, words)

// "[2, 3]", until the next call.
const char *shape_of(lt_tensor tensor);

#endif
