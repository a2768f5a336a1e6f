#include "check/self_test.h"
#include "check/trial.h"

// Small whole numbers, so that every sum is exact in any order.
static void probe_with(lt_trial *trial, lt_dtype dtype) {
    enum { SIDE = 16, COUNT = 2 * SIDE * SIDE };
    lt_context *ctx = &trial->ctx;
    double *values = LT_TRIAL_NEW(trial, double, COUNT);
    for (int i = 0; i < COUNT; i++)
        values[i] = (double)lt_trial_pick(trial, 101) - 50;
    const int64_t shape[] = {2, SIDE, SIDE};
    const lt_tensor operands = lt_trial_tensor(trial, values, dtype, LT_DENSE, 3, shape);
    const lt_tensor products = lt_trial_blank(trial, LT_F32, LT_DENSE, 3, shape);
    if (ctx->backend == trial->subject) {
        ctx->backend->probe_tensor_cores(ctx->backend, &operands, &products, &ctx->error);
    } else {
        const lt_tensor wide = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 3, shape);
        const lt_tensor product = lt_matmul(ctx, lt_select(wide, 0, 0), lt_select(wide, 0, 1));
        lt_copy(ctx, lt_select(products, 0, 0), product);
        lt_copy(ctx, lt_select(products, 0, 1), product);
    }
    lt_trial_expect(trial, "the product by wmma", lt_select(products, 0, 1), LT_EXACT);
    lt_trial_expect(trial, "the product by mma.sync", lt_select(products, 0, 0), LT_EXACT);
}

static void probe(lt_trial *trial, const void *setup) {
    (void)setup;
    probe_with(trial, LT_BF16);
    probe_with(trial, LT_F16);
}

const lt_op_case lt_tensor_core_case = {"tensor cores/mma.sync beside wmma", true, probe, NULL};
