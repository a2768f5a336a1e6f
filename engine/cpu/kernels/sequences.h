// What the kernels of a recurrent mixer share: their rows' sequences, and records.
#ifndef LT_CPU_KERNELS_SEQUENCES_H
#define LT_CPU_KERNELS_SEQUENCES_H

#include "cpu/kernels/kernels.h"

#include <assert.h>

typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    const lt_recurrent_form *form;
    const int64_t *starts; // the first row of each sequence, and then the count of rows
    int64_t sequences;
} recurrent_job;

// Takes the shared scratch, and readies each worker's.
static inline lt_code find_sequences(lt_backend *backend, const lt_call *call, int64_t worker_bytes,
                                     recurrent_job *job, lt_error *err) {
    lt_cpu *cpu = lt_cpu_of(backend);
    const int64_t rows = call->inputs[1].shape[0];
    LT_TRY(lt_cpu_reserve(cpu, (rows + 1) * (int64_t)sizeof(int64_t), worker_bytes, err));
    int64_t *starts = lt_shared_scratch(cpu), count = 0;
    for (int64_t row = 0; row < rows; row++)
        if (row == 0 || lt_recurrent_row_at(call, row).starts)
            starts[count++] = row;
    starts[count] = rows;
    *job = (recurrent_job){cpu, call, call->attributes, starts, count};
    return LT_OK;
}

static inline float *record_of(const lt_call *call, const lt_recurrent_row *row, int32_t position) {
    assert(row->slots);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): rows without slots skip no position.
    return row_of(&call->outputs[1], row->slots[position]);
}

// NULL unless the row writes one.
static inline float *own_record(const lt_call *call, int64_t index) {
    const lt_recurrent_row row = lt_recurrent_row_at(call, index);
    return row.records && row.position >= 0 ? record_of(call, &row, row.position) : NULL;
}

static inline void copy_floats(float *to, const float *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *to);
}

#endif
