// The table of cases is itself tested: it must notice each defect planted in a back end.
#include "check/op_cases.h"
#include "cpu/reference/reference.h"
#include "harness.h"

RIG_SUITE(defects);

typedef enum { IDLE, OFF_A_LITTLE, OVERRUN, SPOILT_INPUT, NO_FAULTS, OTHER_ROUNDING } defect;

static lt_kernel *sound;
static defect planted;

static lt_code defective(lt_backend *backend, const lt_call *call, lt_error *err) {
    lt_call changed = *call;
    lt_norm_attributes how;
    if (planted == IDLE)
        return LT_OK;
    if (planted == NO_FAULTS)
        changed.faults = NULL;
    if (planted == OTHER_ROUNDING && call->outputs[0].dtype != LT_F32) {
        how = *(const lt_norm_attributes *)call->attributes;
        how.half_precision = true;
        changed.attributes = &how;
    }
    LT_TRY(sound(backend, &changed, err));
    const lt_tensor *out = &call->outputs[0];
    int64_t last = lt_elements(out) - 1;
    if (planted == OFF_A_LITTLE)
        lt_reference_set(out, last, lt_reference_get(out, last) + 1e-3);
    if (planted == OVERRUN)
        ((float *)lt_reference_address(out, last))[1] = 0;
    if (planted == SPOILT_INPUT)
        lt_reference_set(&call->inputs[0], 0, 7);
    return LT_OK;
}

// Whether a case whose name starts so fails with these words.
static bool noticed(lt_op op, defect kind, const char *start, bool quick, const char *words) {
    sound = ctx->backend->kernels[op];
    planted = kind;
    ctx->backend->kernels[op] = defective;
    bool found = false;
    for (int i = 0; i < lt_op_case_count() && !found; i++) {
        const lt_op_case *op_case = lt_op_case_at(i);
        lt_error err = {0};
        found = strncmp(op_case->name, start, strlen(start)) == 0 && (op_case->quick || !quick) &&
                lt_op_case_run(op_case, ctx->backend, NULL, &err) == LT_DATA_LOSS &&
                strstr(err.message, words);
    }
    ctx->backend->kernels[op] = sound;
    return found;
}

Test(defects, the_quick_cases_notice_any_kernel_that_does_nothing) {
    for (lt_op op = 0; op < LT_KERNEL_COUNT; op++) {
        char family[8] = {0};
        strncpy(family, op == LT_OP_SCATTER ? "gather" : lt_op_schema(op)->name, sizeof family - 1);
        cr_expect(noticed(op, IDLE, family, true, ""), "%s", lt_op_schema(op)->name);
    }
}

Test(defects, small_errors_stray_writes_and_lost_faults_are_noticed) {
    cr_expect(noticed(LT_OP_GEMM, OFF_A_LITTLE, "gemm", true, "at [18, 79]"));
    cr_expect(noticed(LT_OP_SOFTMAX, SPOILT_INPUT, "softmax", true, "is in no output"));
    cr_expect(noticed(LT_OP_ATTENTION, OFF_A_LITTLE, "attention", true, "attention (float32"));
    cr_expect(noticed(LT_OP_GEMM, OVERRUN, "gemm", true, "is in no output"));
    cr_expect(noticed(LT_OP_INDEX_SELECT, NO_FAULTS, "index_select", false, "the faults are"));
    cr_expect(noticed(LT_OP_RMS_NORM, OTHER_ROUNDING, "rms_norm/llama", true, "rounded otherwise"));
}
