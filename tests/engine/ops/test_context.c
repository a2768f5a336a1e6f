// Scopes, the workspace, failures, and contexts without a back end.
#include "harness.h"

RIG_SUITE(context);

static lt_backend plain;
static int live, allocations, failing_allocation;

static void *counted_allocate(lt_backend *backend, int64_t bytes) {
    if (++allocations == failing_allocation)
        return NULL;
    live++;
    return plain.allocate(backend, bytes);
}

static void counted_free(lt_backend *backend, void *data, int64_t bytes) {
    live--;
    plain.free(backend, data, bytes);
}

static void count_allocations(void) {
    plain = *ctx->backend;
    ctx->backend->allocate = counted_allocate;
    ctx->backend->free = counted_free;
}

// Widens, unpacks, reshapes by copy and writes through a copy, among other things.
static lt_tensor formula(lt_context *in, lt_tensor x, lt_tensor weight) {
    lt_tensor y = lt_matmul(in, lt_transpose(lt_split_axis(x, 0, 2), 0, 1), weight), values,
              indices;
    y = lt_binary(in, LT_FN_ADD, y, lt_select(weight, 0, 1));
    lt_topk(in, lt_transpose(y, 0, 2), 2, &values, &indices);
    lt_tensor out = lt_transpose(lt_empty(in, LT_F32, LT_SHAPE(2, 3, 5)), 0, 2);
    lt_softmax(in, lt_binary(in, LT_FN_ADD, values, indices), (lt_softmax_attributes){0}, out);
    return lt_reduce(in, LT_MAX, lt_concat(in, (lt_tensor[]){out, indices}, 2, 1), 1 | 4);
}

Test(context, a_tensor_lives_until_its_scope_closes_unless_retained) {
    count_allocations();
    lt_scope scope = lt_scope_open(ctx);
    lt_tensor kept = lt_retain(lt_unary(ctx, LT_FN_NEGATE, FLOATS(1, 2)));
    cr_expect_eq(live, 2);
    lt_scope_close(ctx, scope);
    cr_expect_eq(live, 1);
    cr_expect_eq(element(kept, 1), -2);
    lt_release(&kept);
    cr_expect(live == 0 && !lt_present(&kept));
    lt_buffer borrowed = {(float[]){3}, 4};
    kept = lt_retain(lt_view(&borrowed, LT_F32, 0, NULL));
    lt_release(&kept);
    lt_release(&kept);
    cr_expect_eq(borrowed.references, 0);
}

Test(context, every_allocation_may_fail) {
    lt_tensor x = counting(LT_SHAPE(6, 4)), weight = packed_copy(counting(LT_SHAPE(4, 5)), LT_BF16);
    count_allocations();
    for (bool failed = true; failed;) {
        allocations = 0;
        failing_allocation++;
        lt_scope scope = lt_scope_open(ctx);
        lt_tensor result = formula(ctx, x, weight);
        lt_scope_close(ctx, scope);
        failed = allocations >= failing_allocation;
        cr_assert(live == 0 && lt_present(&result) != failed);
        if (failed)
            EXPECT_FAILS(0, LT_RESOURCE_EXHAUSTED, "out of memory");
    }
    cr_expect_gt(failing_allocation, 10);
}

Test(context, a_workspace_repeats_its_addresses_and_asks_for_nothing) {
    lt_tensor x = counting(LT_SHAPE(6, 4)), weight = packed_copy(counting(LT_SHAPE(4, 5)), LT_BF16);
    lt_tensor want = formula(ctx, x, weight);
    ctx->workspace = lt_slice(lt_empty(ctx, LT_BYTE, LT_SHAPE(4000)), 0, 3, 3997, 1);
    count_allocations();
    void *addresses[2];
    for (int i = 0; i < 2; i++) {
        lt_scope scope = lt_scope_open(ctx);
        lt_tensor got = formula(ctx, x, weight);
        EXPECT_SAME(got, want);
        addresses[i] = lt_data(&got);
        lt_scope_close(ctx, scope);
    }
    cr_expect(addresses[0] == addresses[1] && (uintptr_t)addresses[0] % 64 == 0);
    cr_expect(allocations == 0 && ctx->workspace_used == 0 && !ctx->workspace_overflowed);
    ctx->workspace.shape[0] = 300;
    EXPECT_SAME(formula(ctx, x, weight), want);
    cr_expect(allocations > 0 && ctx->workspace_overflowed);
}

Test(context, the_first_failure_stays) {
    lt_tensor x = counting(LT_SHAPE(6, 4)), weight = counting(LT_SHAPE(4, 5));
    lt_context_fail(ctx, LT_CANCELLED, "first %d", 1);
    lt_context_fail(ctx, LT_INTERNAL, "second");
    lt_tensor results[] = {formula(ctx, x, weight), formula(ctx, LT_NO_TENSOR, LT_NO_TENSOR),
                           lt_contiguous(ctx, x, LT_F32), lt_with_number(ctx, LT_FN_ADD, x, 1, x)};
    for (int i = 0; i < LT_COUNT(results); i++)
        cr_expect(!lt_present(&results[i]));
    EXPECT_FAILS(0, LT_CANCELLED, "first 1");
    cr_expect_eq(element(x, 3), 3);
}

Test(context, a_dry_run_counts_what_a_real_one_does_and_touches_nothing) {
    lt_tensor x = counting(LT_SHAPE(6, 4)), weight = packed_copy(counting(LT_SHAPE(4, 5)), LT_BF16);
    ctx->work = ctx->allocated = 0;
    lt_tensor real = formula(ctx, x, weight);
    lt_buffer unreadable = *weight.buffer;
    unreadable.data = NULL;
    weight.buffer = &unreadable;
    lt_context dry = {0};
    lt_tensor planned = formula(&dry, SHAPED(6, 4), weight);
    lt_download(&dry, NULL, lt_upload(&dry, NULL, LT_F32, LT_SHAPE(0)));
    cr_assert(!lt_failed(&dry) && !lt_failed(ctx), "%s", dry.error.message);
    cr_expect(lt_same_shape(&planned, &real) && !planned.buffer && !dry.made);
    cr_expect(dry.work == ctx->work && dry.allocated == ctx->allocated);
    cr_expect_eq(unreadable.references, 1);
}

Test(context, a_dry_run_counts_in_the_units_stated) {
    lt_context dry = {0};
    lt_matmul(&dry, SHAPED(100000, 4096), SHAPED(4096, 1000000));
    cr_expect_float_eq(dry.work / (2 * 4096 * 1e11), 1, 1e-3);
    cr_expect_eq(dry.allocated, 4e11);
    dry = (lt_context){0};
    lt_index_select(&dry, SHAPED(50000, 768), 0, lt_view(NULL, LT_I32, LT_SHAPE(2)));
    cr_expect_eq(dry.work, 2 * 768);
}

Test(context, absurd_shapes_are_refused_without_overflow) {
    const int64_t big = (int64_t)1 << 40;
    lt_backend *backend = ctx->backend;
    ctx->backend = NULL;
    lt_tensor row = SHAPED(big), column = SHAPED(big, 1), vast = SHAPED(INT64_MAX, 3, INT64_MAX);
    lt_tensor values, indices, stack = SHAPED(big, 1, 1, 1);
#define TOO_LARGE(call) EXPECT_FAILS(call, LT_RESOURCE_EXHAUSTED, "past any limit")
    TOO_LARGE(lt_binary(ctx, LT_FN_ADD, row, column));
    TOO_LARGE(lt_matmul(ctx, column, lt_transpose(column, 0, 1)));
    TOO_LARGE(lt_matmul(ctx, stack, SHAPED(big, 1, 1)));
    TOO_LARGE(lt_matmul(ctx, SHAPED(big, 0), SHAPED(0, big)));
    TOO_LARGE(lt_reshape(ctx, SHAPED(0), LT_SHAPE(0, big, big)));
    TOO_LARGE(lt_concat(ctx, (lt_tensor[]){vast, vast}, 2, 0));
    TOO_LARGE(lt_reduce(ctx, LT_SUM, lt_slice(vast, 0, big, big, big), 5));
    TOO_LARGE(lt_softmax(ctx, vast, (lt_softmax_attributes){0}, LT_NO_TENSOR));
    TOO_LARGE(lt_gather(ctx, row, lt_view(NULL, LT_I32, LT_SHAPE(big, 1))));
    TOO_LARGE(lt_full(ctx, 0, LT_SHAPE(big, big)));
    EXPECT_REFUSED(lt_topk(ctx, row, 1, &values, &indices), "int32");
    EXPECT_REFUSED(lt_reduce(ctx, LT_ARGMAX, row, 1), "int32");
    EXPECT_SHAPE(lt_matmul(ctx, stack, SHAPED(1, 7)), "[1099511627776, 1, 1, 7]");
    cr_expect_eq(lt_bytes(&vast), INT64_MAX);
    ctx->backend = backend;
}
