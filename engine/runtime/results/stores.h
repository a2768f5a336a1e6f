// The rows that expressions read, from the step that makes them to their last use. For the engine's
// thread.
#ifndef LT_RUNTIME_RESULTS_STORES_H
#define LT_RUNTIME_RESULTS_STORES_H

#include "runtime/core/job_state.h"

// For the thread that prepares the job.
lt_code lt_stores_prepare(lt_job *job, lt_error *err);

// Whether a position's row is to be saved in the store.
bool lt_store_wants(const lt_job *job, const lt_store *store, int position);
// Makes room for consecutive positions, after all that the store has. If it gives LT_NO_TENSOR, the
// job has failed.
lt_tensor lt_store_reserve(lt_job *job, const lt_store *store, int first, int count);

// Uses up to `most` consecutive positions, as many as were reserved together. The rows last until
// the stores are next tidied. A failure is left in the engine's context.
lt_tensor lt_store_take_rows(lt_job *job, const lt_store *store, int position, int64_t most);
// Likewise uses one position, and gives its row's address. If it gives NULL, the job has failed.
float *lt_store_take_row(lt_job *job, const lt_store *store, int position);
// The holder of these claims will read no more.
void lt_stores_unclaim(lt_job *job, const lt_store_list *claims);

// Frees the rows that have had their last use.
void lt_stores_tidy(lt_job *job);
// Frees every row.
void lt_stores_close(lt_job *job);

#endif
