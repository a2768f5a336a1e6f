// What goes into a model's fingerprint: each weight as the back end is given it, so after any
// merging or quantising, and the small files beside the weights. The folder's path, the weights'
// sharding and the number of loading threads do not.
#ifndef LT_MODEL_LOAD_IDENTITY_H
#define LT_MODEL_LOAD_IDENTITY_H

#include "base/scaled.h"
#include "model/load/packing.h"

// The loader calls one of these for every value that it loads, on any thread.
void lt_identify_vector(lt_source *source, const float *values);
void lt_identify_rows(const lt_stored_rows *chunk, const void *rows, lt_dtype dtype);
// `host` starts `skipped` rows before the chunk.
void lt_identify_scaled_rows(const lt_stored_rows *chunk, const lt_scaled_matrix *host,
                             int64_t skipped);

// After loading: adds what those saw. Fails if a file was written to meanwhile.
lt_code lt_identify_weights(const lt_checkpoint *checkpoint, lt_fingerprint *whole, lt_error *err);

// Of a checkpoint's configs, tokenizer and chat templates. A file that cannot be read counts as
// absent: if it is needed, its own reader says what is wrong.
lt_fingerprint lt_identify_small_files(const char *folder);

#endif
