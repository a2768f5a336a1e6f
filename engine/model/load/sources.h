// Finds each module's parameters in a checkpoint, under whichever names it has, and checks them
// against the architecture. It reads no tensor's data. Results live in the checkpoint's arena.
#ifndef LT_MODEL_LOAD_SOURCES_H
#define LT_MODEL_LOAD_SOURCES_H

#include "model/load/checkpoint.h"
#include "ops/tensor.h"

typedef struct {
    const char *model_type;
    const lt_architecture *architecture;
    const lt_native_names *names;
    lt_checkpoint *checkpoint;
    lt_error *err;
} lt_finder;

// The stored tensors that one parameter is made of, first rows first.
typedef struct {
    lt_source **parts;
    int count;
    // Of a matrix that is stored [in, out], how many such are stacked; otherwise 0.
    int transposed;
} lt_sources;

// NULL if there is none.
lt_source *lt_find_source(const lt_finder *f, int block, lt_module module, const char *parameter);
// Also checks them, and marks them as used.
lt_code lt_find_sources(const lt_finder *f, int block, lt_module module, bool bias,
                        lt_sources *found);
// Once all have been found.
lt_code lt_check_leftovers(const lt_finder *f);

bool lt_is_stored_transposed(const lt_finder *f, lt_module module);
lt_tensor lt_stored_shape(const lt_finder *f, int block, lt_module module, bool bias);

#endif
