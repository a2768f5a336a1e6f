// The one table of op cases. Each runs on a back end and on the reference, and compares the two.
//
//     for (int i = 0; i < lt_op_case_count(); i++)
//         LT_TRY(lt_op_case_run(lt_op_case_at(i), backend, NULL, err));
//
// A case reaches the back end's memory only by upload, pack and download, so any back end will do.
// Call it on the thread that is using that back end.
#ifndef LT_CHECK_OP_CASES_H
#define LT_CHECK_OP_CASES_H

#include "ops/backend.h"

struct lt_trial;

typedef struct {
    const char *name; // "gemm/ragged": the op or family, then what is special
    bool quick;       // one of the few small ones that together run every kernel
    void (*run)(struct lt_trial *trial, const void *setup);
    const void *setup;
} lt_op_case;

int lt_op_case_count(void);
const lt_op_case *lt_op_case_at(int index);

// LT_DATA_LOSS, with the first wrong element in the message, if a result is wrong, a byte outside
// the outputs has changed, or the faults are not those expected. `worst`, which may be NULL, gets
// the largest error as a share of its tolerance.
lt_code lt_op_case_run(const lt_op_case *op_case, lt_backend *backend, double *worst,
                       lt_error *err);

// The same, but compared with another back end, whose results it must give exactly.
lt_code lt_op_case_match(const lt_op_case *op_case, lt_backend *backend, lt_backend *other,
                         lt_error *err);

#endif
