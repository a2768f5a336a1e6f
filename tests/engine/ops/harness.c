#include "harness.h"

#include "cpu/cpu.h"
#include "cpu/reference/reference.h"

#include <stdio.h>

static lt_context context;
lt_context *const ctx = &context;
static char problem[2 * LT_MESSAGE_BYTES];

#define PROBLEM(...) (snprintf(problem, sizeof problem, __VA_ARGS__), problem)

void rig_open(void) {
    cr_assert_eq(lt_reference_open(&ctx->backend, &ctx->error), LT_OK);
}

void rig_close(void) {
    lt_context_free(ctx);
    ctx->backend->close(ctx->backend);
}

lt_tensor counting(int rank, const int64_t *shape) {
    lt_tensor tensor = lt_empty(ctx, LT_F32, rank, shape);
    cr_assert(!lt_failed(ctx), "%s", ctx->error.message);
    for (int64_t i = 0; i < lt_elements(&tensor); i++)
        lt_reference_set(&tensor, i, (double)i);
    return tensor;
}

lt_tensor packed_copy(lt_tensor matrix, lt_dtype dtype) {
    lt_tensor packed = lt_empty_packed(ctx, dtype, matrix.shape[0], matrix.shape[1]);
    cr_assert(!lt_failed(ctx), "%s", ctx->error.message);
    lt_host_matrix whole = {lt_data(&matrix), matrix.dtype,      matrix.shape[0],
                            matrix.shape[1],  matrix.strides[0], matrix.strides[1]};
    cr_assert_eq(ctx->backend->pack(ctx->backend, &packed, &whole, &ctx->error), LT_OK);
    return packed;
}

double element(lt_tensor tensor, int64_t index) {
    return lt_reference_get(&tensor, index);
}

int pick(int count) {
    static uint64_t draws;
    return (int)(lt_mix(++draws) % (uint64_t)count);
}

static const char *first_difference(lt_tensor got, lt_tensor want, double tolerance) {
    if (lt_failed(ctx))
        return PROBLEM("failed: %s", ctx->error.message);
    if (lt_elements(&got) != lt_elements(&want))
        return PROBLEM("%s, not %s", lt_shape_text(&got).text, lt_shape_text(&want).text);
    for (int64_t i = 0; i < lt_elements(&got); i++) {
        double a = element(got, i), b = element(want, i);
        if (a != b && !(isnan(a) && isnan(b)) && !(fabs(a - b) / (1 + fabs(b)) <= tolerance))
            return PROBLEM("element %d is %.9g, not %.9g", (int)i, a, b);
    }
    return NULL;
}

const char *difference(lt_tensor got, lt_tensor want, double tolerance) {
    if (!lt_failed(ctx) && (got.dtype != want.dtype || !lt_same_shape(&got, &want)))
        return PROBLEM("%s %s, not %s %s", lt_dtype_name(got.dtype), lt_shape_text(&got).text,
                       lt_dtype_name(want.dtype), lt_shape_text(&want).text);
    return first_difference(got, want, tolerance);
}

const char *difference_of_values(lt_tensor got, lt_tensor want) {
    return first_difference(got, want, 0);
}

const char *missing_refusal(lt_code code, const char *words) {
    lt_error error = ctx->error;
    ctx->error = (lt_error){0};
    if (error.code == code && strstr(error.message, words))
        return NULL;
    return PROBLEM("wanted \"%s\", and got code %d, \"%s\"", words, error.code, error.message);
}

const char *shape_of(lt_tensor tensor) {
    return PROBLEM("%s", lt_failed(ctx) ? ctx->error.message : lt_shape_text(&tensor).text);
}
