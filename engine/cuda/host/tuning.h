// The kernel choices and cut-offs that only a card can settle. LAYERTAP_CUDA_TUNING overrides them,
// as in "scaled_rows=32,widened_mib=16", and gpu-check's tuning stage reads this table, times each
// candidate on the named workload and prints the best.
#ifndef LT_CUDA_HOST_TUNING_H
#define LT_CUDA_HOST_TUNING_H

#include "base/status.h"

// X(name, default, workload, candidates...). The workloads are "decode", "long decode", "prefill",
// "gradients", "mixture", "quantised decode", "quantised prefill", "biased prefill" and
// "invariant". A value outside the range of the candidates is refused.
// clang-format off
#define LT_CUDA_TUNABLES(X) \
    /* Up to this many rows for each matrix, narrow weights are multiplied where they lie. */ \
    X(scaled_rows, 64, "quantised decode", 0, 16, 32, 64, 128) \
    /* Above that, this much of them is widened at a time. */ \
    X(widened_mib, 32, "quantised prefill", 1, 8, 16, 32, 56) \
    /* A row's keys are shared out among blocks in chunks of this many. */ \
    X(attention_chunk_keys, 256, "long decode", 64, 128, 256, 512, 1024) \
    /* This many blocks for each multiprocessor take a replayed step's chunks in turn. */ \
    X(attention_blocks, 16, "long decode", 4, 8, 16, 32, 64) \
    /* Scratch for the chunks' results. Rows that find no room there are not shared out. */ \
    X(attention_partial_mib, 56, "long decode", 1, 16, 56) \
    /* Up to this many rows in all, each row of a grouped product streams its own matrix. */ \
    X(streamed_rows, 32, "mixture", 0, 8, 32, 128, 512) \
    /* Up to this many rows for each matrix, CUTLASS takes its small tiles. */ \
    X(small_tile_rows, 128, "invariant", 0, 64, 128, 256, 512) \
    /* Whether an epilogue stages its inputs in shared memory, where their transports leave it open. */ \
    X(staged_epilogues, 0, "biased prefill", 0, 1)
// clang-format on

#define LT_CUDA_TUNABLE_FIELD(name, ...) int name;
typedef struct {
    LT_CUDA_TUNABLES(LT_CUDA_TUNABLE_FIELD)
} lt_cuda_tuning;

// The defaults, with the environment's changes.
lt_code lt_cuda_read_tuning(lt_cuda_tuning *tuning, lt_error *err);

#endif
