// The cross compiler has no utf8proc. The kernels decode only their own messages, which are ASCII.
#include "base/utf8.h"

size_t lt_utf8_decode(const char *text, size_t bytes, uint32_t *character) {
    if (bytes == 0 || *text & 0x80)
        return 0;
    *character = (unsigned char)*text;
    return 1;
}
