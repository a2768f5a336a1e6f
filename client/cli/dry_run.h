// --dry-run: the server checks a request and states what it would return, without running it.
#ifndef LT_CLI_DRY_RUN_H
#define LT_CLI_DRY_RUN_H

#include "cli/session.h"

// Prints each value's type, shape and bytes, and the totals.
lt_code cli_dry_run(const cli_args *args, const cli_session *session, layertap_request *request,
                    lt_error *err);
// The same for a job of one or more requests.
lt_code cli_dry_run_all(const cli_args *args, const cli_session *session,
                        layertap_request *const *requests, int count, lt_error *err);

#endif
