// Seeded properties of the tuned kernels: above all, what must not change a bit. They need no test
// framework, so that they also run cross-compiled.
#ifndef LT_TESTS_CPU_PROPERTIES_H
#define LT_TESTS_CPU_PROPERTIES_H

#include "base/util.h"
#include "ops/functions.h"

#include <math.h>

// One draw of a property. A failure is left in `ctx`.
typedef struct {
    lt_context *ctx;       // on several threads
    lt_context *alone;     // the same kernels on one thread
    lt_context *reference; // tensors that are not packed can pass between the three
    bool fused;            // the instruction set has a fused multiply-add
    int round;
    uint64_t random;
    uint64_t digest; // of every result compared so far
} trial;

// X(name, rounds)
#define PROPERTIES(X)                                 \
    X(products_ignore_layout_and_batch, 40)           \
    X(groups_are_separate_products, 24)               \
    X(experts_are_separate_products, 2)               \
    X(epilogues_are_maps_and_reductions, 16)          \
    X(chains_of_steps_are_maps, 24)                   \
    X(packing_keeps_every_element, 24)                \
    X(functions_are_accurate, LT_FUNCTION_COUNT)      \
    X(functions_ignore_their_path, LT_FUNCTION_COUNT) \
    X(folds_ignore_their_neighbours, 24)              \
    X(exponentials_ignore_their_neighbours, 6)        \
    X(fused_norms_are_their_steps, 24)                \
    X(choices_are_the_references, 12)                 \
    X(scans_ignore_their_neighbours, 16)              \
    X(attention_ignores_batch_and_pages, 30)          \
    X(long_attention_ignores_threads_and_batch, 8)

#define DECLARE_PROPERTY(name, rounds) void name(trial *t);
PROPERTIES(DECLARE_PROPERTY)

// Runs every round on one instruction set. Sets with a fused multiply-add give the same digest.
lt_code run_property(void (*property)(trial *), int rounds, const char *instructions,
                     uint64_t *digest, lt_error *err);

// From `low` to `high`, both included.
int64_t pick(trial *t, int64_t low, int64_t high);
lt_dtype pick_float_type(trial *t);
// Between -size and size.
lt_tensor noise(trial *t, float size, int rank, const int64_t *shape);
// The matrix, as rows of a larger packed one from `first_row` on.
lt_tensor packed(trial *t, lt_tensor matrix, lt_dtype dtype, int64_t first_row);

// Any NaN equals any other.
void expect_same_bits(trial *t, const char *what, lt_tensor got, lt_tensor expected);
// Within tolerance * (1 + |expected|).
void expect_close(trial *t, const char *what, lt_tensor got, lt_tensor expected, float tolerance);

#endif
