// Who multiplies, and how operands travel: what the table of cases cannot see.
#include "check/op_cases.h"
#include "check/self_test.h"
#include "harness.h"

#include <stdlib.h>

TestSuite(products, .fini = close_card);

static lt_code run_cases_named(const char *prefix) {
    lt_code code = LT_NOT_FOUND;
    for (int i = 0; i < lt_op_case_count(); i++)
        if (strncmp(lt_op_case_at(i)->name, prefix, strlen(prefix)) == 0 &&
            (code = lt_op_case_run(lt_op_case_at(i), card, NULL, &err)) != LT_OK)
            break;
    return code;
}

Test(products, an_invariant_card_passes_every_case) {
    open_card_with((lt_cuda_options){.dtype = LT_BF16, .invariant = true});
    assert_ok(lt_full_test(card, NULL, &err));
}

Test(products, an_invariant_card_passes_the_self_test_in_each_type) {
    for (lt_dtype dtype = LT_F32; dtype <= LT_F16; dtype++) {
        open_card_with((lt_cuda_options){.dtype = dtype, .invariant = true});
        assert_ok(lt_self_test(card, NULL, &err));
        close_card();
    }
}

static lt_kernel *real_gemm;

// The card's kernels read `invariant` too, so the claim is withdrawn while one runs.
static lt_code gemm_that_is_not_invariant(lt_backend *backend, const lt_call *call,
                                          lt_error *error) {
    backend->invariant = false;
    lt_code code = real_gemm(backend, call, error);
    backend->invariant = true;
    return code;
}

Test(products, the_self_test_notices_a_card_that_only_claims_to_be_invariant) {
    set_emulator("LAYERTAP_EMULATOR_SEED", "1");
    open_card(LT_BF16);
    card->invariant = true;
    real_gemm = card->kernels[LT_OP_GEMM];
    card->kernels[LT_OP_GEMM] = gemm_that_is_not_invariant;
    cr_expect_eq(run_cases_named("gemm/bits in any batch"), LT_DATA_LOSS);
}

Test(products, the_other_side_of_each_cut_off_is_right_too) {
    setenv("LAYERTAP_CUDA_TUNING",
           "scaled_rows=0,streamed_rows=0,small_tile_rows=0,staged_epilogues=1", 1);
    open_card(LT_BF16);
    assert_ok(run_cases_named("scaled/"));
    assert_ok(run_cases_named("gemm/"));
}

Test(products, a_tuning_that_is_not_in_the_table_is_refused) {
    static const char *const settings[] = {"scaled_row=1", "scaled_rows", "scaled_rows=1x",
                                           "widened_mib=0"};
    set_emulator("LAYERTAP_EMULATOR_SEED", "1");
    for (int i = 0; i < LT_COUNT(settings); i++) {
        setenv("LAYERTAP_CUDA_TUNING", settings[i], 1);
        cr_expect_eq(lt_cuda_open(&(lt_cuda_options){0}, &card, &err), LT_INVALID_ARGUMENT);
        cr_expect(strstr(err.message, "LAYERTAP_CUDA_TUNING"), "%s", err.message);
    }
}

Test(products, a_refusal_by_cublas_is_counted) {
    set_emulator("LAYERTAP_EMULATOR_BLAS", "1");
    open_card(LT_BF16);
    assert_ok(run_cases_named("gemm/one row"));
    cr_expect_eq(card->slow_paths[LT_SLOW_BLAS_REFUSED], 0);
    setenv("LAYERTAP_EMULATOR_BLAS", "0", 1);
    assert_ok(run_cases_named("gemm/one row"));
    cr_expect_eq(card->slow_paths[LT_SLOW_BLAS_REFUSED], 3, "one for each type");
}

// Small whole numbers, so that every sum is exact. b is stepped, and so has to be staged.
static void check_pieces(lt_grouping along, int64_t groups, int64_t n) {
    enum { M = 3, K = 1024 };
    float *b = calloc((size_t)(groups * K * n * 2), sizeof *b), *got = calloc(M * n, sizeof *got);
    for (int64_t group = 0; group < groups; group++)
        for (int64_t i = 0; i < K * n; i++)
            b[2 * (group * K * n + i)] = (float)(i % n % 5 + group);
    const lt_tensor stored = lt_upload(&on_card, b, LT_F32, LT_SHAPE(groups, K, 2 * n));
    lt_gemm_arguments gemm = {lt_full(&on_card, 2, LT_SHAPE(M, K)), lt_slice(stored, 2, 0, n, 2),
                              .along = along};
    if (along == LT_ALONG_M)
        gemm.offsets = lt_upload(&on_card, (const int32_t[]){1, 2, 3}, LT_I32, LT_SHAPE(groups));
    else
        gemm.b = lt_select(gemm.b, 0, 0);
    lt_download(&on_card, got, lt_gemm(&on_card, &gemm));
    assert_no_failure(&on_card);
    for (int64_t i = 0; i < M * n; i++)
        cr_assert_eq(got[i], 2 * K * (i % n % 5 + (along == LT_ALONG_M ? i / n : 0)), "%d", (int)i);
    free(b);
    free(got);
}

Test(products, a_large_b_is_staged_piece_by_piece) {
    setenv("LAYERTAP_CUDA_TUNING", "widened_mib=1", 1);
    open_card(LT_F32);
    check_pieces(LT_UNGROUPED, 1, 701);
    check_pieces(LT_ALONG_M, 3, 101);
    check_pieces(LT_ALONG_M, 3, 301);
}

static bool epilogue_is_right(lt_transport load) {
    const lt_tensor ones = lt_full(&on_card, 1, LT_SHAPE(8, 8));
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 1}, .loads = {[1] = load}};
    epilogue.program.results[0] = (uint8_t)lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
    lt_gemm_arguments gemm = {ones, ones, .epilogue = &epilogue, .inputs = {ones}};
    float sum = 0;
    lt_download(&on_card, &sum, lt_reduce(&on_card, LT_SUM, lt_gemm(&on_card, &gemm), 3));
    assert_no_failure(&on_card);
    return sum == 64 * 9;
}

// The emulator loses the asynchronous copies of one width, which shows the loads that use them.
Test(products, an_epilogue_stages_just_what_it_is_asked_to_and_at_that_width) {
    set_emulator("LAYERTAP_EMULATOR_LOST_COPIES", "0");
    open_card(LT_F32);
    for (int lost = 32; lost <= 128; lost *= 2) {
        setenv("LAYERTAP_EMULATOR_LOST_COPIES", lost == 32 ? "4" : lost == 64 ? "8" : "16", 1);
        for (int bits = 32; bits <= 128; bits *= 2) {
            cr_expect(epilogue_is_right((lt_transport){LT_TRANSPORT_DIRECT, bits}));
            cr_expect_eq(epilogue_is_right((lt_transport){LT_TRANSPORT_STAGED, bits}),
                         bits != lost);
        }
    }
}
