// The table of cases, on each build of the tuned kernels.
#include "check/op_cases.h"
#include "cpu/cpu.h"

#include <criterion/criterion.h>

// Against the reference, or with `twin` against that one's bits.
static void run_cases(lt_backend *backend, lt_backend *twin) {
    for (int i = 0; i < lt_op_case_count(); i++) {
        lt_error err = {0};
        lt_code code = twin ? lt_op_case_match(lt_op_case_at(i), backend, twin, &err)
                            : lt_op_case_run(lt_op_case_at(i), backend, NULL, &err);
        cr_expect_eq(code, LT_OK, "%s", err.message);
    }
}

static void run_tuned(const char *instructions) {
    lt_backend *one, *several;
    lt_error err = {0};
    lt_code code = lt_cpu_open(&(lt_cpu_options){1, instructions}, &one, &err);
    if (code == LT_UNAVAILABLE)
        cr_skip_test("%s", err.message);
    cr_assert_eq(code, LT_OK, "%s", err.message);
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){3, instructions}, &several, &err), LT_OK);
    run_cases(one, NULL);
    run_cases(several, one);
    several->close(several);
    one->close(one);
}

Test(cases, portable) {
    run_tuned("portable");
}

Test(cases, avx2) {
    run_tuned("avx2");
}

Test(cases, avx512) {
    run_tuned("avx512");
}

Test(cases, neon) {
    run_tuned("neon");
}
