// The tensors that users give to expressions.
#ifndef LT_CLI_FORMATS_OPERAND_H
#define LT_CLI_FORMATS_OPERAND_H

#include "cli/formats/array.h"
#include "cli/formats/json.h"

// Adds what one --operand names: "NAME=SOURCE", or a file whose tensors keep their own names.
lt_code cli_operands_add(const char *spec, cli_arrays *operands, lt_error *err);

// `source` is JSON numbers, a .json file, or a file of tensors with an optional ":KEY". The key may
// be a pattern, as in stack.h.
lt_code cli_operand_load(const char *name, const char *source, cli_array *array, lt_error *err);

// A number, or nested lists of them. It is int32 if none has a point or an exponent.
lt_code cli_array_from_json(const json_t *json, cli_array *array, lt_error *err);

#endif
