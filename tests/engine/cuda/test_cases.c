// The table of op cases and the self-test, and sizes that only this back end treats specially.
#include "check/self_test.h"
#include "harness.h"

#include <stdlib.h>

TestSuite(cases, .fini = close_card);

static void check_all(lt_dtype dtype) {
    open_card(dtype);
    assert_ok(lt_full_test(card, NULL, &err));
}

Test(cases, with_a_float32_cache) {
    check_all(LT_F32);
}

Test(cases, with_a_bfloat16_cache) {
    check_all(LT_BF16);
}

Test(cases, with_a_float16_cache_and_without_cublas) {
    if (lt_cuda_is_emulated())
        set_emulator("LAYERTAP_EMULATOR_BLAS", "0");
    check_all(LT_F16);
}

static lt_code skip_kernel(lt_backend *backend, const lt_call *call, lt_error *failure) {
    (void)backend, (void)call, (void)failure;
    return LT_OK;
}

Test(cases, the_self_test_notices_each_kernel_that_does_nothing) {
    open_card(LT_BF16);
    assert_ok(lt_self_test(card, NULL, &err));
    for (int op = 0; op < LT_KERNEL_COUNT; op++) {
        lt_kernel *true_kernel = card->kernels[op];
        card->kernels[op] = skip_kernel;
        cr_expect_eq(lt_self_test(card, NULL, &err), LT_DATA_LOSS, "%s", lt_op_schema(op)->name);
        card->kernels[op] = true_kernel;
    }
}

static lt_code skip_probe(lt_backend *backend, const lt_tensor *operands, const lt_tensor *products,
                          lt_error *failure) {
    (void)backend, (void)operands, (void)products, (void)failure;
    return LT_OK;
}

Test(cases, the_self_test_notices_tensor_cores_that_do_nothing) {
    open_card(LT_F32);
    cr_assert(card->probe_tensor_cores);
    card->probe_tensor_cores = skip_probe;
    cr_expect_eq(lt_self_test(card, NULL, &err), LT_DATA_LOSS);
    cr_expect(strstr(err.message, "tensor cores"), "%s", err.message);
}

static lt_code skip_launch(lt_backend *backend, void *graph, lt_error *failure) {
    (void)backend, (void)graph, (void)failure;
    return LT_OK;
}

Test(cases, the_self_test_notices_a_graph_that_does_nothing) {
    open_card(LT_BF16);
    lt_graph_methods broken = *card->graphs;
    broken.launch = skip_launch;
    card->graphs = &broken;
    char *text = NULL;
    size_t length;
    FILE *table = open_memstream(&text, &length);
    cr_assert_not_null(table);
    cr_expect_eq(lt_self_test(card, table, &err), LT_DATA_LOSS);
    fclose(table);
    cr_expect(strstr(err.message, "graph/replay"), "%s", err.message);
    cr_expect(strstr(text, "gemm/weight") && strstr(text, "WRONG graph/replay"), "%s", text);
    free(text);
}

// a is broadcast, so cuBLAS gets a copy of it, which the standing scratch cannot hold.
static float sum_of_large_product(int64_t m, int64_t k) {
    lt_scope scope = lt_scope_open(&on_card);
    lt_tensor a = lt_full(&on_card, 0.5F, LT_SHAPE(1, 1)), b = lt_full(&on_card, 2, LT_SHAPE(k, 1));
    lt_try_broadcast(&a, LT_SHAPE(m, k));
    float sum = 0;
    lt_tensor product = lt_gemm(&on_card, &(lt_gemm_arguments){a, b});
    lt_download(&on_card, &sum, lt_reduce(&on_card, LT_SUM, product, 3));
    lt_scope_close(&on_card, scope);
    return sum;
}

Test(cases, an_op_that_needs_more_scratch_gets_it_or_fails_alone) {
    open_card(LT_F32);
    sum_of_large_product(1 << 20, 1 << 20);
    cr_expect_eq(on_card.error.code, LT_RESOURCE_EXHAUSTED);
    on_card.error = (lt_error){0};
    cr_expect_eq(sum_of_large_product(4100, 4096), 4100 * 4096);
    assert_no_failure(&on_card);
}
