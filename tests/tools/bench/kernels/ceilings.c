#include "ceilings.h"

#include "base/util.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { CHAINS = 12, STEPS = 1 << 21, ROUNDS = 5, LINE = 64 };

typedef float four_floats __attribute__((vector_size(16)));

// Independent chains of multiply-adds. `seed` keeps the compiler from knowing their values.
#define DEFINE_CHAINS(name, type, multiply_add)                                                \
    static void name(void *seed, int64_t index, int worker) {                                  \
        (void)index, (void)worker;                                                             \
        type factor = *(float *)seed - (type){0}, sums[CHAINS];                                \
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i; \
        for (int step = 0; step < STEPS; step++)                                               \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] =                \
                multiply_add(sums[i], factor, factor);                                         \
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) factor += sums[i];           \
        volatile type kept = factor;                                                           \
        (void)kept;                                                                            \
    }

#if defined(__aarch64__)
#define PLAIN_MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#else
#define PLAIN_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif
DEFINE_CHAINS(chains_of_4, four_floats, PLAIN_MULTIPLY_ADD)
#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) DEFINE_CHAINS(chains_of_8, __m256, _mm256_fmadd_ps)
    __attribute__((target("avx512f"))) DEFINE_CHAINS(chains_of_16, __m512, _mm512_fmadd_ps)
#endif

        static double least_seconds(lt_threads *pool, int64_t count, lt_thread_task *task,
                                    void *argument) {
    double least = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double start = lt_now();
        lt_threads_run(pool, count, 0, task, argument);
        least = fmin(least, lt_now() - start);
    }
    return least;
}

double arithmetic_ceiling(lt_threads *pool, int threads, const char *instructions) {
    lt_thread_task *chains = chains_of_4;
    double lanes = 4;
#if defined(__x86_64__)
    if (strcmp(instructions, "avx2") == 0)
        chains = chains_of_8, lanes = 8;
    if (strcmp(instructions, "avx512") == 0)
        chains = chains_of_16, lanes = 16;
#endif
    (void)instructions;
    float seed = 0.5F;
    return 2 * lanes * CHAINS * STEPS * threads / least_seconds(pool, threads, chains, &seed);
}

typedef struct {
    const char *memory;
    int64_t share, streams; // the bytes of one thread, and in how many places it reads at once
    int64_t ahead;          // how far it prefetches; some processors do best on their own
} reading;

// A word of each line brings all of it from memory.
static void read_share(void *argument, int64_t index, int worker) {
    (void)worker;
    const reading *plan = argument;
    const char *start = plan->memory + index * plan->share;
    int64_t length = plan->share / plan->streams;
    char sum = 0;
    for (int64_t at = 0; at < length; at += LINE) {
        for (const char *line = start + at; line < start + plan->share; line += length) {
            __builtin_prefetch(line + plan->ahead, 0, 2);
            sum ^= *line;
        }
    }
    volatile char kept = sum;
    (void)kept;
}

double memory_ceiling(lt_threads *pool, int threads) {
    // The odd lines keep the streams on different cache sets.
    int64_t share = lt_round_up((INT64_C(512) << 20) / threads, 1 << 16) + 8 * 17 * LINE;
    size_t bytes = (size_t)(share * threads) + 4096;
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return 0;
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);
    double least = INFINITY;
    for (int64_t ahead = 0; ahead <= 2048; ahead += 2048)
        for (reading plan = {memory, share, 1, ahead}; plan.streams <= 8; plan.streams *= 2)
            least = fmin(least, least_seconds(pool, threads, read_share, &plan));
    munmap(memory, bytes);
    return (double)(share * threads) / least;
}
