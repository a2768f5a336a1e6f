// A request from a JSON file: TraceRequest as protobuf's JSON mapping writes it, with the shorter
// forms of docs/cli.md.
#ifndef LT_CLI_REQUEST_FILE_H
#define LT_CLI_REQUEST_FILE_H

#include "cli/flags.h"
#include "layertap.h"

#include <jansson.h>

// Adds the file's contents to `request`, and each run's name, maybe empty, to `run_names`.
lt_code cli_request_read(const char *path, layertap_request *request, cli_strings *run_names,
                         lt_error *err);

// The same for parsed JSON. Operands' files are relative to `folder`.
lt_code cli_request_from_json(json_t *json, const char *folder, layertap_request *request,
                              cli_strings *run_names, lt_error *err);

#endif
