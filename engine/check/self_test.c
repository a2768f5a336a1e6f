#include "check/self_test.h"

#include "base/util.h"
#include "check/op_cases.h"

typedef struct {
    FILE *table;
    int cases, failures;
    lt_error first;
} tally;

static void note(tally *so_far, const char *name, lt_code code, double worst, const lt_error *err) {
    so_far->cases++;
    if (code != LT_OK && so_far->failures++ == 0)
        so_far->first = *err;
    if (!so_far->table)
        return;
    if (code == LT_OK)
        fprintf(so_far->table, "%-52s ok    %3.0f%%\n", name, 100 * worst);
    else
        fprintf(so_far->table, "%-52s WRONG %s\n", name, err->message);
    fflush(so_far->table);
}

static bool goes_on(const tally *so_far) {
    return so_far->table || so_far->failures == 0;
}

static lt_code run_cases(lt_backend *backend, bool all, FILE *table, lt_error *err) {
    tally so_far = {table};
    double start = lt_now(), worst = 0;
    if (table)
        fprintf(table, "%s, with a %s cache%s\n%-52s       of its tolerance\n", backend->detail,
                lt_dtype_name(backend->cache_dtype), backend->invariant ? ", batch-invariant" : "",
                "case");
    if (backend->probe_tensor_cores) {
        lt_code code = lt_op_case_run(&lt_tensor_core_case, backend, &worst, err);
        note(&so_far, lt_tensor_core_case.name, code, worst, err);
    }
    for (int i = 0; i < lt_op_case_count() && goes_on(&so_far); i++) {
        const lt_op_case *op_case = lt_op_case_at(i);
        if (!all && !op_case->quick)
            continue;
        lt_code code = lt_op_case_run(op_case, backend, &worst, err);
        note(&so_far, op_case->name, code, worst, err);
    }
    if (backend->graphs && goes_on(&so_far)) {
        lt_code code = lt_check_replay(backend, &worst, err);
        if (code != LT_OK)
            lt_error_context(err, "graph/replay");
        note(&so_far, "graph/replay", code, worst, err);
    }
    if (table)
        fprintf(table, "%d of %d cases passed, in %.2f s\n\n", so_far.cases - so_far.failures,
                so_far.cases, lt_now() - start);
    if (so_far.failures == 0)
        return LT_OK;
    *err = so_far.first;
    return lt_error_context(err, "%s failed the self-test", backend->detail);
}

lt_code lt_self_test(lt_backend *backend, FILE *table, lt_error *err) {
    return run_cases(backend, false, table, err);
}

lt_code lt_full_test(lt_backend *backend, FILE *table, lt_error *err) {
    return run_cases(backend, true, table, err);
}
