// Joins a stream's events into a layertap_result, which layertap_result_free frees at any stage.
#ifndef LT_CLIENT_RESULT_H
#define LT_CLIENT_RESULT_H

#include "base/status.h"
#include "layertap.h"

// NULL when memory runs out.
layertap_result *client_result_new(size_t run_count);

// Copies what the event holds. Its run must be one of the result's.
lt_code client_result_add(layertap_result *result, const layertap_event *event, lt_error *err);

// Makes the result readable, and checks that each value of a run that succeeded is whole.
lt_code client_result_seal(layertap_result *result, bool dry_run, const char *fingerprint,
                           lt_error *err);

#endif
