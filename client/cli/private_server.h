// A layertap-server for this command alone, on a Unix socket in a folder that only its user can
// enter. The server and the folder go when the command ends, however it ends.
#ifndef LT_CLI_PRIVATE_SERVER_H
#define LT_CLI_PRIVATE_SERVER_H

#include "cli/flags.h"

// Starts the server, and waits until it listens. This forks, so call it before any thread starts.
// If the server gives up, it has said why on standard error, and `exit_code` is its exit code.
lt_code cli_private_server_start(const char *model, const cli_args *args, const char **address,
                                 int *exit_code, lt_error *err);

#endif
