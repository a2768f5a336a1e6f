#include "properties/properties.h"

#include "cpu/cpu.h"
#include "cpu/workers.h"
#include "ops/scaled.h"

#include <criterion/criterion.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static void hold_on_every_set(void (*property)(trial *), int rounds) {
    uint64_t best = 0;
    const char *set;
    for (int index = 0; (set = lt_cpu_instructions(index)); index++) {
        lt_error err;
        uint64_t digest;
        cr_assert_eq(run_property(property, rounds, set, &digest, &err), LT_OK, "%s", err.message);
        if (index == 0)
            best = digest;
        else if (strcmp(set, "portable") != 0)
            cr_assert_eq(digest, best, "%s gives other bits than the best set", set);
    }
}

#define PROPERTY_TEST(name, rounds)      \
    Test(kernels, name) {                \
        hold_on_every_set(name, rounds); \
    }
PROPERTIES(PROPERTY_TEST)

// Many threads cut even a few rows into blocks, and then take blocks from each other's shares, in
// another order each time.
Test(kernels, products_of_few_rows_ignore_many_threads) {
    enum { THREADS = 16, MOST_ROWS = 33, N = 128, K = 1024, REPEATS = 12 };
    static uint8_t codes[N * K / 2], scales[N * K / 32];
    for (size_t i = 0; i < sizeof codes; i++)
        codes[i] = (uint8_t)lt_mix(i);
    memset(scales, 120, sizeof scales);
    lt_backend *many, *one;
    lt_error err;
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){THREADS}, &many, &err), LT_OK);
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){1}, &one, &err), LT_OK);
    lt_context ctx = {many}, alone = {one};
    trial t = {&ctx, &alone, &alone};
    const lt_tensor matrices[] = {
        packed(&t, noise(&t, 1, LT_SHAPE(N, K)), LT_BF16, 0),
        lt_upload_scaled(&ctx,
                         &(lt_scaled_operand){LT_E2M1, N, K, codes, sizeof codes, LT_SCALE_E8M0, 1,
                                              32, false, scales, sizeof scales, 1})};
    for (int64_t rows = 1; rows <= MOST_ROWS && !lt_failed(&ctx); rows += 6) {
        const lt_tensor a = noise(&t, 1, LT_SHAPE(rows, K));
        for (int i = 0; i < LT_COUNT(matrices); i++) {
            const lt_tensor b = lt_transpose(matrices[i], 0, 1), expected = lt_matmul(&alone, a, b);
            for (int repeat = 0; repeat < REPEATS; repeat++)
                expect_same_bits(&t, "the product", lt_matmul(&ctx, a, b), expected);
        }
    }
    cr_expect(!lt_failed(&ctx), "%s", ctx.error.message);
    lt_context_free(&ctx);
    lt_context_free(&alone);
    many->close(many);
    one->close(one);
}

Test(backend, refuses_what_it_cannot_do) {
    lt_backend *backend;
    lt_error err;
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){1, "mmx"}, &backend, &err), LT_UNAVAILABLE);
    cr_assert(strstr(err.message, "mmx") && strstr(err.message, "portable"), "%s", err.message);
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){-1}, &backend, &err), LT_INVALID_ARGUMENT);
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){100000}, &backend, &err), LT_INVALID_ARGUMENT);
}

Test(backend, allocates_every_size_aligned) {
    lt_backend *backend;
    lt_error err;
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){1}, &backend, &err), LT_OK);
    cr_assert_gt(backend->free_bytes(backend), 0);
    for (int64_t bytes = 1; bytes < 200 << 20; bytes = 3 * bytes + 1) {
        char *plain = backend->allocate(backend, bytes);
        char *weights = backend->allocate_packed(backend, bytes);
        cr_assert(plain && weights && ((uintptr_t)plain | (uintptr_t)weights) % 64 == 0);
        plain[bytes - 1] = weights[bytes - 1] = 1;
        backend->free(backend, plain, bytes);
        backend->free(backend, weights, bytes);
    }
    cr_assert_null(backend->allocate(backend, INT64_C(1) << 60));
    backend->close(backend);
}

static int policy_of_weights(uint64_t nodes) {
    enum { BYTES = 4 << 20 };
    lt_backend *backend;
    lt_error err;
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){1}, &backend, &err), LT_OK);
    lt_cpu_of(backend)->nodes = nodes;
    void *weights = backend->allocate_packed(backend, BYTES);
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, NULL, 0UL, weights, (unsigned long)MPOL_F_ADDR);
    backend->free(backend, weights, BYTES);
    backend->close(backend);
    return policy;
}

// Linux leaves out the nodes that the machine lacks.
Test(backend, weights_are_interleaved_over_several_nodes) {
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT)
        cr_skip_test("this process cannot choose its memory nodes");
    cr_assert_eq(policy_of_weights(UINT64_MAX), MPOL_INTERLEAVE);
    cr_assert_eq(policy_of_weights(1), MPOL_DEFAULT);
    cr_assert_eq(syscall(SYS_set_mempolicy, MPOL_LOCAL, NULL, 0UL), 0);
    cr_assert_eq(policy_of_weights(UINT64_MAX), MPOL_DEFAULT, "the process's own policy stands");
}

Test(backend, a_cache_is_resident_only_where_written) {
    enum { BYTES = 64 << 20, STEP = 4 << 20 };
    lt_backend *backend;
    lt_error err;
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){1}, &backend, &err), LT_OK);
    char *cache = backend->allocate(backend, BYTES);
    cr_assert_not_null(cache);
    for (int at = 0; at < BYTES; at += STEP)
        cache[at] = 1;
    static unsigned char pages[BYTES / 4096];
    cr_assert_eq(mincore(cache, BYTES, pages), 0);
    int resident = 0;
    for (int page = 0; page < BYTES / sysconf(_SC_PAGESIZE); page++)
        resident += pages[page] & 1;
    cr_assert_eq(resident, BYTES / STEP);
    backend->free(backend, cache, BYTES);
    backend->close(backend);
}
