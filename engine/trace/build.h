// Checks a request and turns it into a plan. Any thread may do that.
//
//     lt_plan plan;
//     LT_TRY(lt_plan_build(&plan, &request, &setting, err));
//     ...
//     lt_plan_free(&plan);
#ifndef LT_TRACE_BUILD_H
#define LT_TRACE_BUILD_H

#include "trace/plan/plan.h"

// On failure there is nothing to free.
lt_code lt_plan_build(lt_plan *plan, const lt_request *request, const lt_plan_setting *setting,
                      lt_error *err);

#endif
