#include "harness.h"

#include <criterion/redirect.h>
#include <dlfcn.h>
#include <stdlib.h>

TestSuite(opening, .fini = close_card);

static void expect_unavailable(const char *reason) {
    cr_assert_eq(lt_cuda_open(&(lt_cuda_options){LT_F32}, &card, &err), LT_UNAVAILABLE);
    cr_expect_eq(err.code, LT_UNAVAILABLE);
    cr_expect(strstr(err.message, reason), "%s", err.message);
}

Test(opening, says_why_there_is_no_card) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    bool has_driver = lt_cuda_is_emulated() || dlopen("libcuda.so.1", RTLD_LAZY);
    expect_unavailable(!has_driver ? "no NVIDIA driver" : lt_cuda_is_emulated() ? "no card" : "");
}

Test(opening, refuses_a_card_without_bfloat16) {
    set_emulator("LAYERTAP_EMULATOR_MAJOR", "7");
    expect_unavailable("compute capability 7.0");
}

Test(opening, refuses_a_full_card) {
    set_emulator("LAYERTAP_EMULATOR_MEMORY_MIB", "100");
    expect_unavailable("out of memory");
}

Test(opening, the_cache_has_the_type_of_the_matrices) {
    const lt_dtype types[][2] = {{LT_NO_DTYPE, LT_F32}, {LT_F16, LT_F16}, {LT_BF16, LT_BF16}};
    for (int i = 0; i < LT_COUNT(types); i++) {
        open_card(types[i][0]);
        cr_expect_eq(card->cache_dtype, types[i][1]);
        cr_expect_str_eq(card->device, "cuda");
        close_card();
    }
}

Test(opening, a_lost_card_stays_lost, .init = cr_redirect_stderr) {
    set_emulator("LAYERTAP_EMULATOR_FAULT_FILE", "");
    open_card(LT_F32);
    lt_tensor ones = lt_full(&on_card, 1, LT_SHAPE(4));
    finish();
    setenv("LAYERTAP_EMULATOR_FAULT_FILE", "/", 1);
    float got[4] = {0};
    lt_download(&on_card, got, ones);
    cr_expect_eq(on_card.error.code, LT_INTERNAL);
    cr_expect_eq(got[0], 0);

    unsetenv("LAYERTAP_EMULATOR_FAULT_FILE");
    uint64_t fence;
    cr_expect_eq(card->fence(card, &fence, &err), LT_INTERNAL);
    cr_expect_str_eq(err.message, on_card.error.message);
    cr_expect_eq(card->upload(card, lt_data(&ones), got, sizeof got, &err), LT_INTERNAL);
    cr_expect_null(card->allocate(card, 4));
}
