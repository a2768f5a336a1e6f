// Stacks a file's tensors that a pattern names, such as one direction for each block.
#ifndef LT_CLI_FORMATS_STACK_H
#define LT_CLI_FORMATS_STACK_H

#include "cli/formats/array.h"
#include "files/tensor_file.h"

// The pattern has a "*", or a list in braces. "v.*" stacks all that match, and their numbers must
// be 0 to n - 1, so that an index is a tensor's number. "v.{1-3,7}" stacks those, in that order.
// LT_NOT_FOUND if it is no pattern, or nothing matches.
lt_code cli_stack_matches(const lt_tensor_file *file, const char *pattern, cli_array *stacked,
                          lt_error *err);

#endif
