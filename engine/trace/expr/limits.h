// What one request may ask for. Each limit is a flag of the server, and is listed by Describe.
#ifndef LT_TRACE_EXPR_LIMITS_H
#define LT_TRACE_EXPR_LIMITS_H

#include <stdint.h>

// X(name, default, what it bounds). The engine chooses one that is 0.
#define LT_LIMITS(X)                                                                           \
    X(max_runs, 65536, "runs in a request")                                                    \
    X(max_request_tokens, 1 << 22, "tokens in a request, prompts and generated together")      \
    X(max_run_taps, 4096, "edits and captures of one run, counting each block of a wildcard")  \
    X(max_read_rows, 1 << 28, "rows that a request reads, summed over its edits and captures") \
    X(max_stop_strings, 64, "stop strings of one run")                                         \
    X(max_name_bytes, 1024, "bytes of a name or a stop string")                                \
    X(max_expression_bytes, 1 << 16, "bytes of a path or an expression")                       \
    X(max_expression_depth, 200, "levels of nesting in an expression")                         \
    X(max_expression_nodes, 4096, "operations in an expression")                               \
    X(max_expression_memory, 0, "bytes that one expression holds at once")                     \
    X(max_expression_work, (int64_t)1 << 42, "floating-point operations of one expression")    \
    X(max_burst_work, 0, "operations that a request does while others wait; auto is a step's") \
    X(max_gradient_ops, 1 << 22, "operations in the distinct gradient passes of a request")    \
    X(max_plan_memory, (int64_t)1 << 30, "bytes of a request's plan")                          \
    X(max_held_memory, 0, "bytes of values that a request holds between steps")

#define LT_LIMIT_FIELD(name, value, what) int64_t name;
typedef struct {
    LT_LIMITS(LT_LIMIT_FIELD)
} lt_limits;

#define LT_LIMIT_DEFAULT(name, value, what) .name = (value),
#define LT_DEFAULT_LIMITS ((lt_limits){LT_LIMITS(LT_LIMIT_DEFAULT)})

#endif
