// Whether --out may be written. It is asked before any work is done, and after the inputs are read.
#ifndef LT_CLI_DESTINATION_H
#define LT_CLI_DESTINATION_H

#include "cli/flags.h"

// Fails for a file that cannot be written, and for one that must not be lost: an input of the
// command, a part of a checkpoint, or a safetensors file that layertap did not write.
// `extensions` are those allowed, with spaces between them. Without --out, all is well.
lt_code cli_check_destination(const cli_args *args, const char *extensions, lt_error *err);

#endif
