// Turns a run's edits and captures into formulas. Private to planning.
#ifndef LT_TRACE_COMPILE_COMPILE_H
#define LT_TRACE_COMPILE_COMPILE_H

#include "trace/expr/syntax.h"
#include "trace/plan/names.h"
#include "trace/plan/plan.h"

// One request's. Formulas go in the plan's arena, and all else in `scratch`.
typedef struct {
    lt_plan *plan;
    const lt_model_facts *facts;
    lt_arena scratch;
    lt_names names;      // the request's
    lt_names *run_names; // each run's own
    lt_map scripts, paths, formulas, identities, scalars, constants;
    const char *unknown_name; // the one that the last failure was about, if any
    int64_t text_bytes;       // of the taps so far, counted for each run and block
    lt_error *err;
} lt_compiler;

// One value or weight that a tap's path stands for.
typedef struct {
    const lt_node *node;    // NULL for an empty path
    int block;              // -1 outside the blocks
    const lt_syntax *index; // may be NULL
    const char *source;     // of the path
} lt_path_ref;

typedef struct {
    LT_LIST(lt_path_ref) list;
    bool wildcard;
} lt_path_refs;

typedef enum {
    LT_AS_CAPTURE,
    LT_AS_EDIT,
    LT_AS_REPORT, // what an edit's expression returns beside the new value
} lt_tap_role;

lt_code lt_compile_path(lt_compiler *compiler, const char *path, const lt_path_refs **refs);
lt_code lt_compile_tap(lt_compiler *compiler, int run, const lt_tap_spec *tap,
                       const lt_path_ref *ref, lt_tap_role role, const lt_formula **formula);

// Sets each constant term's `constant_id`, in a formula that has been measured.
lt_code lt_number_constants(lt_compiler *compiler, const lt_formula *formula);

#endif
