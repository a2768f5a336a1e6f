#include "faults.h"

#include "runtime/engine.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static lt_rig *rig;
static lt_engine_options opened_with;

__attribute__((constructor)) static void map_controls(void) {
    const char *path = getenv("LAYERTAP_TEST_FAULTS");
    int fd = path ? open(path, O_RDWR) : -1;
    rig = mmap(NULL, sizeof *rig, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (rig == MAP_FAILED)
        abort();
    close(fd);
}

static bool must_fail(void) {
    int left = rig ? rig->fail_in : 0;
    while (left > 0 && !atomic_compare_exchange_weak(&rig->fail_in, &left, left - 1))
        ;
    if (left == 1)
        errno = ENOMEM;
    return left == 1;
}

#define FALLIBLE(name, parameters, arguments)                \
    void *__real_##name parameters;                          \
    void *__wrap_##name parameters {                         \
        return must_fail() ? NULL : __real_##name arguments; \
    }

FALLIBLE(malloc, (size_t bytes), (bytes))
FALLIBLE(calloc, (size_t count, size_t bytes), (count, bytes))
FALLIBLE(realloc, (void *memory, size_t bytes), (memory, bytes))
FALLIBLE(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))

static void wait_while(const atomic_int *control, int value) {
    if (*control != value)
        return;
    rig->held++;
    while (*control == value)
        poll(NULL, 0, 2);
    rig->held--;
}

lt_code __real_lt_engine_open(const lt_engine_options *options, lt_engine **engine, lt_error *err);
lt_code __wrap_lt_engine_open(const lt_engine_options *options, lt_engine **engine, lt_error *err) {
    opened_with = *options;
    wait_while(&rig->hold_loading, 1);
    return __real_lt_engine_open(options, engine, err);
}

lt_code __real_lt_identify_weights(const void *checkpoint, lt_fingerprint *whole, lt_error *err);
lt_code __wrap_lt_identify_weights(const void *checkpoint, lt_fingerprint *whole, lt_error *err) {
    wait_while(&rig->hold_weights, 1);
    return __real_lt_identify_weights(checkpoint, whole, err);
}

lt_code __real_lt_job_prepare(lt_engine *engine, const lt_request *request, lt_job **job,
                              lt_error *err);
lt_code __wrap_lt_job_prepare(lt_engine *engine, const lt_request *request, lt_job **job,
                              lt_error *err) {
    if (request->run_count > 0)
        wait_while(&rig->hold_runs, (int)request->run_count);
    if (atomic_exchange(&rig->lose_backend, 0))
        opened_with.on_fatal(opened_with.user,
                             &(lt_error){LT_INTERNAL, "the GPU fell off the bus"});
    const lt_code code = __real_lt_job_prepare(engine, request, job, err);
    if (code != LT_OK)
        rig->prepared_as = (int)code;
    return code;
}
