// packing.c's chunks, where their matrix is scaled: read from a quantised checkpoint, or quantised
// on the way. Any number of threads may work on different chunks.
#ifndef LT_MODEL_LOAD_NARROWING_H
#define LT_MODEL_LOAD_NARROWING_H

#include "model/load/packing.h"

// NVFP4's outer scale depends on all of a stored tensor, so every chunk goes through this first. It
// does nothing for other chunks.
lt_code lt_measure_chunk(const lt_stored_rows *chunk, lt_error *err);

lt_code lt_pack_scaled_chunk(lt_backend *backend, const lt_stored_rows *chunk, lt_error *err);

#endif
