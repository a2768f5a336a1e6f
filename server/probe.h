// --health-check: asks the server that the same flags would start whether it is serving.
#ifndef LT_SERVER_PROBE_H
#define LT_SERVER_PROBE_H

#include "server/options.h"

// Returns LT_OK only if the server is serving. It blocks for a few seconds at most, and needs
// grpc_init.
lt_code lt_probe(const lt_options *options, lt_error *err);

#endif
