// The model being served: its engine, and what the server works out about it once. It never changes
// after loading, so any thread may read it.
#ifndef LT_SERVER_SERVED_H
#define LT_SERVER_SERVED_H

#include "hub/hub.h"
#include "server/options.h"

#include <grpc/byte_buffer.h>

typedef struct {
    lt_engine *engine;
    const lt_engine_info *info;
    lt_options options; // settled
    const char *name;
    char fingerprint[LT_FINGERPRINT_TEXT_BYTES];
    lt_checkpoint_location location;
    char **pieces;                 // of each id in the vocabulary; NULL without a tokenizer
    grpc_byte_buffer *description; // a DescribeResponse
    lt_arena arena;
} lt_served;

// Finds, downloads and loads the model, which takes a while. Gives the exit status of a failure.
// `served` starts zeroed, and is closed in any case.
lt_exit lt_served_open(const lt_options *options, void (*on_fatal)(void *, const lt_error *),
                       void *user, lt_served *served, lt_error *err);
void lt_served_close(lt_served *served);

// Checks a request's `model` and `fingerprint`, either of which may be empty. The name may be the
// served one, that without its @revision, or that with the hub's commit as its revision.
lt_code lt_served_check(const lt_served *served, const char *name, const char *fingerprint,
                        lt_error *err);

#endif
