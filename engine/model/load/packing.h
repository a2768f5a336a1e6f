// Moves matrices from files into a back end's packed buffers, a chunk at a time on several threads,
// so that no second copy of them is ever in memory.
#ifndef LT_MODEL_LOAD_PACKING_H
#define LT_MODEL_LOAD_PACKING_H

#include "model/load/checkpoint.h"
#include "ops/backend.h"

// Some rows of a stored matrix, and where they go.
typedef struct {
    lt_source *source;
    int64_t first, rows;
    const lt_tensor *matrix; // the whole view of a packed buffer
    int64_t to_row;
    // The rows become the matrix's columns. But a scaled matrix is written a whole
    // row at a time, so its chunks' `first` and `rows` count the stored columns.
    bool transposed;
    int64_t origin; // if transposed, the stored row that becomes the matrix's first column
} lt_stored_rows;

typedef LT_LIST(lt_stored_rows) lt_chunks;

// Appends the rows, cut into chunks. False when memory runs out.
bool lt_add_chunks(lt_chunks *chunks, lt_arena *arena, lt_stored_rows rows);

// `threads` may be 0, for as many as help.
lt_code lt_pack_chunks(const lt_chunks *chunks, lt_backend *backend, int threads, lt_error *err);

#endif
