// Runs the table of op cases and the properties on one instruction set, with no test framework.
#include "../../engine/cpu/properties/properties.h"

#include "check/op_cases.h"
#include "cpu/cpu.h"

#include <stdio.h>

static int failed(const lt_error *err) {
    printf("FAILED %s\n", err->message);
    return 1;
}

static int run_cases(const char *set) {
    lt_backend *backend;
    lt_error err;
    if (lt_cpu_open(&(lt_cpu_options){2, set}, &backend, &err))
        return failed(&err);
    int failures = 0;
    for (int i = 0; i < lt_op_case_count(); i++)
        if (lt_op_case_run(lt_op_case_at(i), backend, NULL, &err))
            failures += failed(&err);
    printf("%s: %d of %d op cases pass\n", backend->detail, lt_op_case_count() - failures,
           lt_op_case_count());
    backend->close(backend);
    return failures;
}

static int hold(const char *name, void (*property)(trial *), int rounds, const char *set) {
    lt_error err;
    uint64_t digest;
    if (run_property(property, rounds, set, &digest, &err)) {
        lt_error_context(&err, "%s", name);
        return failed(&err);
    }
    printf("%s holds\n", name);
    return 0;
}

int main(int count, char **arguments) {
    const char *set = count > 1 ? arguments[1] : "neon";
    int failures = run_cases(set);
#define HOLD(name, rounds) failures += hold(#name, name, rounds, set);
    PROPERTIES(HOLD)
    return failures != 0;
}
