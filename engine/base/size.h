// Sizes as people type them: "4096", "512MiB", "1.5 GB", "2G".
#ifndef LT_BASE_SIZE_H
#define LT_BASE_SIZE_H

#include <stdbool.h>
#include <stdint.h>

// Whether the text is a size, or a plain whole number. K, KiB and the like count in 1024s. People
// disagree on KB, MB and GB, so the caller gives `bytes_in_kb`, which is 1000 or 1024.
bool lt_parse_size(const char *text, int bytes_in_kb, int64_t *number);

#endif
