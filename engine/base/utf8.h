// UTF-8 as RFC 3629 has it: no overlong forms, no surrogates.
#ifndef LT_BASE_UTF8_H
#define LT_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The length of the character that starts `text`, or 0 if no whole, valid one does.
size_t lt_utf8_decode(const char *text, size_t bytes, uint32_t *character);

// Writes up to four bytes, and returns how many.
size_t lt_utf8_encode(uint32_t character, char *out);

// The length of the longest start of `text` that is valid.
size_t lt_utf8_valid_bytes(const char *text, size_t bytes);

static inline bool lt_utf8_valid(const char *text, size_t bytes) {
    return lt_utf8_valid_bytes(text, bytes) == bytes;
}

// Whether a terminal would obey the character instead of showing it.
static inline bool lt_is_control(uint32_t character) {
    return character < 0x20 || (character >= 0x7f && character < 0xa0);
}

#endif
