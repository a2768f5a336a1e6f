// Which part of a harvest this process is, from --part or from its scheduler's variables.
#ifndef LT_CLI_HARVEST_PART_H
#define LT_CLI_HARVEST_PART_H

#include "base/status.h"

enum { CLI_MOST_PARTS = 100000 }; // so that a part's index has five digits, and its folder sorts

typedef struct {
    int index; // from 0
    int count; // 0 for a harvest that is not in parts
} cli_part;

// Takes "I/N", "auto/N" or "auto".
lt_code cli_part_parse(const char *text, cli_part *part, lt_error *err);

#endif
