// Opens the tuned back end, with the kernels of the best instruction set that the processor has.
#include "base/machine.h"
#include "base/util.h"
#include "cpu/cpu.h"
#include "cpu/instruction_set.h"
#include "cpu/memory.h"
#include "cpu/workers.h"

#include <stdio.h>
#include <stdlib.h>

#if defined(__x86_64__)
static bool has_avx2(void) { // every processor that has these has F16C
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

typedef struct {
    const char *name, *title;
    lt_install_kernels *install;
    bool (*is_present)(void); // NULL: always
} instruction_set;

// The instruction sets, with the best first.
static const instruction_set SETS[] = {
#if defined(__x86_64__)
    {"avx512", "AVX-512", lt_avx512_install, has_avx512},
    {"avx2", "AVX2", lt_avx2_install, has_avx2},
#elif defined(__aarch64__)
    {"neon", "NEON", lt_neon_install},
#endif
    {"portable", "portable", lt_portable_install},
};

static const instruction_set *present_set(int index) {
    for (const instruction_set *set = SETS; set < SETS + LT_COUNT(SETS); set++)
        if ((!set->is_present || set->is_present()) && index-- == 0)
            return set;
    return NULL;
}

const char *lt_cpu_instructions(int index) {
    const instruction_set *set = present_set(index);
    return set ? set->name : NULL;
}

static lt_code choose_set(const char *name, const instruction_set **set, lt_error *err) {
    char present[64] = "";
    for (int index = 0; (*set = present_set(index)); index++) {
        if (!name || strcmp(name, (*set)->name) == 0)
            return LT_OK;
        size_t used = strlen(present);
        snprintf(present + used, sizeof present - used, "%s%s", used ? ", " : "", (*set)->name);
    }
    return lt_fail(err, LT_UNAVAILABLE, "this processor lacks the instructions \"%s\"; it has %s",
                   name, present);
}

static int64_t free_bytes(lt_backend *backend) {
    (void)backend;
    return lt_usable_memory();
}

static lt_code fence(lt_backend *backend, uint64_t *mark, lt_error *err) {
    (void)err;
    *mark = ++lt_cpu_of(backend)->fences;
    return LT_OK;
}

static void close_backend(lt_backend *backend) {
    lt_cpu *cpu = lt_cpu_of(backend);
    lt_threads_close(cpu->pool);
    free(cpu->scratch);
    free(cpu);
}

// Uploads and downloads remain the reference's functions, which keep no state.
static lt_code fill_in(lt_cpu *cpu, const instruction_set *set, lt_error *err) {
    lt_backend *reference, *backend = &cpu->backend;
    LT_TRY(lt_reference_open(&reference, err));
    *backend = *reference;
    reference->close(reference);
    snprintf(cpu->detail, sizeof cpu->detail, "%s, %d thread%s", set->title, cpu->threads,
             cpu->threads == 1 ? "" : "s");
    backend->detail = cpu->detail;
    backend->allocate = lt_cpu_allocate;
    backend->allocate_packed = lt_cpu_allocate_packed;
    backend->free = lt_cpu_free;
    backend->free_bytes = free_bytes;
    backend->fence = fence;
    backend->close = close_backend;
    set->install(backend);
    return lt_threads_open(cpu->threads, &cpu->pool, err);
}

lt_code lt_cpu_open(const lt_cpu_options *options, lt_backend **backend, lt_error *err) {
    lt_cpu_options asked = options ? *options : (lt_cpu_options){0};
    const instruction_set *set;
    LT_TRY(choose_set(asked.instructions, &set, err));
    lt_cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return lt_fail_memory(err);
    cpu->threads = asked.threads ? asked.threads : (int)lt_min(lt_usable_cpus(), LT_MAX_THREADS);
    // A few threads fit on one node, and Linux moves their pages to it.
    const uint64_t nodes = lt_usable_nodes("/sys/devices/system/node");
    if ((int64_t)cpu->threads * __builtin_popcountll(nodes) > lt_usable_cpus())
        cpu->nodes = nodes;
    lt_code code = fill_in(cpu, set, err);
    if (code == LT_OK)
        *backend = &cpu->backend;
    else
        close_backend(&cpu->backend);
    return code;
}
