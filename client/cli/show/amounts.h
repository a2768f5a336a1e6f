// Sizes and counts in words. The text lasts until the command ends.
#ifndef LT_CLI_SHOW_AMOUNTS_H
#define LT_CLI_SHOW_AMOUNTS_H

#include <stdint.h>

// "1.5 MiB"
const char *cli_size_text(double bytes);
// "1 run", "2 runs"
const char *cli_counted(int64_t count, const char *noun);

#endif
