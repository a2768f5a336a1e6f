// The rows of a recurrent op. Only the card knows where their sequences start, so a launch has some
// number of `turns`, and the warps of turn t take sequences t, t + turns and so on.
#ifndef LT_CUDA_KERNELS_SEQUENCES_CUH
#define LT_CUDA_KERNELS_SEQUENCES_CUH

#include "cuda/kernels/block.cuh"

struct recurrent_rows {
    const lt_recurrent_row *table; // or else
    const int32_t *positions;
    int64_t count;
    rows_of<float> records;
};

static inline recurrent_rows recurrent_rows_of(const lt_call *call) {
    const void *rows = address(&call->inputs[0]);
    const bool is_table = call->inputs[0].dtype == LT_BYTE;
    return {is_table ? (const lt_recurrent_row *)rows : NULL,
            is_table ? NULL : (const int32_t *)rows, call->inputs[1].shape[0],
            is_table ? as_rows<float>(&call->outputs[1]) : rows_of<float>{}};
}

DEVICE lt_recurrent_row recurrent_row(const recurrent_rows &rows, int64_t index) {
    if (rows.table)
        return rows.table[index];
    lt_recurrent_row row = {};
    row.position = rows.positions[index];
    row.starts = row.position == 0;
    return row;
}

DEVICE float *record_of(const recurrent_rows &rows, const lt_recurrent_row &row, int32_t position) {
    return row_at(rows.records, row.slots[position]);
}

// The first row of the sequence that comes after `skipped` others from row `from` on, or the count
// of rows. A whole warp calls it.
DEVICE int64_t find_start(const recurrent_rows &rows, int64_t from, int64_t skipped) {
    for (; from < rows.count; from += WARP) {
        const int64_t index = from + threadIdx.x % WARP;
        unsigned starts = __ballot_sync(
            ALL_LANES, index < rows.count && (index == 0 || recurrent_row(rows, index).starts));
        if (skipped < __popc(starts)) {
            for (; skipped > 0; skipped--)
                starts &= starts - 1;
            return from + __popc(~starts & (starts - 1));
        }
        skipped -= __popc(starts);
    }
    return rows.count;
}

#define FOR_EACH_SEQUENCE(first, rows, turn, turns)                         \
    for (int64_t first = find_start(rows, 0, turn); (first) < (rows).count; \
         (first) = find_start(rows, first, turns))

// Enough to fill the card with `warps_per_multiprocessor`, if there are that many sequences.
static inline int64_t turns_for(const lt_cuda_device *device, int64_t rows, int64_t warps_per_turn,
                                int warps_per_multiprocessor) {
    return lt_min(rows, lt_div_up((int64_t)device->multiprocessors * warps_per_multiprocessor,
                                  warps_per_turn));
}

#endif
