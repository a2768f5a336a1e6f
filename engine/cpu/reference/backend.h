// The back end of plain loops, which define the ops. Close it with its `close`.
#ifndef LT_CPU_REFERENCE_BACKEND_H
#define LT_CPU_REFERENCE_BACKEND_H

#include "ops/backend.h"

lt_code lt_reference_open(lt_backend **backend, lt_error *err);

#endif
