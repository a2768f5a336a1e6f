#include "properties.h"

#include "cpu/cpu.h"

#include <stdlib.h>

int64_t pick(trial *t, int64_t low, int64_t high) {
    return low + (int64_t)(lt_mix(++t->random) % (uint64_t)(high - low + 1));
}

lt_dtype pick_float_type(trial *t) {
    return (lt_dtype[]){LT_F32, LT_F16, LT_BF16}[pick(t, 0, 2)];
}

lt_tensor noise(trial *t, float size, int rank, const int64_t *shape) {
    lt_tensor tensor = lt_empty(t->ctx, LT_F32, rank, shape);
    if (lt_failed(t->ctx))
        abort();
    float *data = lt_data(&tensor);
    for (int64_t i = 0, count = lt_elements(&tensor); i < count; i++)
        data[i] = (float)(int32_t)lt_mix(++t->random) * 0x1p-31F * size;
    return tensor;
}

lt_tensor packed(trial *t, lt_tensor matrix, lt_dtype dtype, int64_t first_row) {
    lt_backend *backend = t->ctx->backend;
    int64_t rows = matrix.shape[0], columns = matrix.shape[1];
    lt_tensor whole = lt_empty_packed(t->ctx, dtype, first_row + rows, columns);
    if (lt_failed(t->ctx))
        return whole;
    float filler = NAN;
    lt_host_matrix before = {&filler, LT_F32, first_row, columns};
    lt_host_matrix part = {lt_data(&matrix),  matrix.dtype,      rows,     columns,
                           matrix.strides[0], matrix.strides[1], first_row};
    backend->pack(backend, &whole, &before, &t->ctx->error);
    backend->pack(backend, &whole, &part, &t->ctx->error);
    return lt_slice(whole, 0, first_row, rows, 1);
}

static void compare(trial *t, const char *what, lt_tensor got, lt_tensor expected,
                    float tolerance) {
    got = lt_contiguous(t->ctx, got, LT_F32);
    expected = lt_contiguous(t->ctx, expected, LT_F32);
    if (!lt_failed(t->ctx) && (lt_failed(t->alone) || lt_failed(t->reference)))
        t->ctx->error = (lt_failed(t->alone) ? t->alone : t->reference)->error;
    if (!lt_failed(t->ctx) && lt_elements(&got) != lt_elements(&expected))
        lt_context_fail(t->ctx, LT_INTERNAL, "%s: the sizes differ", what);
    if (lt_failed(t->ctx))
        return;
    const float *have = lt_data(&got), *want = lt_data(&expected);
    for (int64_t i = 0, count = lt_elements(&got); i < count; i++) {
        uint32_t bits = isnan(have[i]) ? 0 : lt_float_bits(have[i]);
        t->digest = lt_mix(t->digest + bits);
        if (isnan(want[i]) ? isnan(have[i]) : lt_float_bits(have[i]) == lt_float_bits(want[i]))
            continue;
        if (fabsf(have[i] - want[i]) < tolerance * (1 + fabsf(want[i])))
            continue;
        lt_context_fail(t->ctx, LT_INTERNAL, "%s: element %lld of %s is %.9g, not %.9g", what,
                        (long long)i, lt_shape_text(&got).text, have[i], want[i]);
        return;
    }
}

void expect_same_bits(trial *t, const char *what, lt_tensor got, lt_tensor expected) {
    compare(t, what, got, expected, 0);
}

void expect_close(trial *t, const char *what, lt_tensor got, lt_tensor expected, float tolerance) {
    compare(t, what, got, expected, tolerance);
}

lt_code run_property(void (*property)(trial *), int rounds, const char *instructions,
                     uint64_t *digest, lt_error *err) {
    const char *more = getenv("LAYERTAP_TEST_ROUNDS"); // a multiple, for a longer search
    rounds *= more ? (int)strtol(more, NULL, 10) : 1;
    lt_backend *backends[3] = {0};
    *err = (lt_error){0};
    if (!lt_cpu_open(&(lt_cpu_options){3, instructions}, &backends[0], err) &&
        !lt_cpu_open(&(lt_cpu_options){1, instructions}, &backends[1], err))
        lt_reference_open(&backends[2], err);
    *digest = 0;
    for (int round = 0; round < rounds && !err->code; round++) {
        lt_context contexts[] = {{backends[0]}, {backends[1]}, {backends[2]}};
        trial t = {&contexts[0], &contexts[1],  &contexts[2], strcmp(instructions, "portable") != 0,
                   round,        lt_mix(round), *digest};
        property(&t);
        *digest = t.digest;
        *err = t.ctx->error;
        if (err->code)
            lt_error_context(err, "%s, round %d", instructions, round);
        for (int i = 0; i < LT_COUNT(contexts); i++)
            lt_context_free(&contexts[i]);
    }
    for (int i = 0; i < LT_COUNT(backends); i++)
        if (backends[i])
            backends[i]->close(backends[i]);
    return err->code;
}
