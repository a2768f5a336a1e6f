// A stretch of a text.
#ifndef LT_TEXT_RANGE_H
#define LT_TEXT_RANGE_H

#include <stddef.h>
#include <stdint.h>

// It counts characters, which are Unicode's code points, and stops before `end`.
typedef struct {
    uint32_t start, end;
} lt_text_range;

// Of valid UTF-8.
static inline uint32_t lt_count_characters(const char *text, size_t bytes) {
    uint32_t characters = 0;
    for (size_t at = 0; at < bytes; at++)
        characters += (text[at] & 0xc0) != 0x80;
    return characters;
}

#endif
