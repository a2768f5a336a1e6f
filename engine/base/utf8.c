#include "base/utf8.h"

#include <utf8proc.h>

size_t lt_utf8_decode(const char *text, size_t bytes, uint32_t *character) {
    utf8proc_int32_t decoded;
    const utf8proc_ssize_t length =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)bytes, &decoded);
    if (length <= 0)
        return 0;
    *character = (uint32_t)decoded;
    return (size_t)length;
}

size_t lt_utf8_encode(uint32_t character, char *out) {
    return (size_t)utf8proc_encode_char((utf8proc_int32_t)character, (utf8proc_uint8_t *)out);
}

size_t lt_utf8_valid_bytes(const char *text, size_t bytes) {
    uint32_t character;
    size_t valid = 0;
    for (size_t length = 1; valid < bytes && length > 0; valid += length)
        length = text[valid] & 0x80 ? lt_utf8_decode(text + valid, bytes - valid, &character) : 1;
    return valid;
}
