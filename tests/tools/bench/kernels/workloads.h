// What the benchmark times: the kernels of a forward pass at GPT-2's shape, and some beside it.
#ifndef LT_BENCH_WORKLOADS_H
#define LT_BENCH_WORKLOADS_H

#include "ops/functions.h"

enum { BLOCKS = 12, BLOCK_MATRICES = 4 };

typedef struct workload workload;

// A workload's tensors on one back end.
typedef struct {
    lt_context *ctx;
    const workload *load;
    int blocks; // fewer on the reference, which only checks the first
    lt_tensor weights[BLOCKS][BLOCK_MATRICES], inputs[BLOCK_MATRICES], outputs[BLOCK_MATRICES];
    lt_tensor bias;
    lt_attending attending;
    double operations, bytes; // of one block; 0 where they do not bound it
} bench;

struct workload {
    const char *name;
    void (*prepare)(bench *state);
    // Leaves its result in outputs[0].
    void (*run)(bench *state, int block);
    int64_t rows;
    lt_dtype dtype;
    int64_t size;     // positions seen, or columns
    lt_format format; // of the weights, if they are scaled
};

extern const workload WORKLOADS[];
extern const int WORKLOAD_COUNT;

#endif
