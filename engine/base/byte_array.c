#include "base/byte_array.h"

#include <stdlib.h>

enum { SPARE_BYTES = 64 };

bool lt_byte_array_grow(lt_byte_array *array, size_t more, size_t limit) {
    const size_t roomy = array->bytes + array->bytes / 2 + more + SPARE_BYTES;
    const size_t capacity = roomy < limit ? roomy : limit;
    const bool fits = !array->failed && more < limit - array->bytes;
    char *larger = fits ? realloc(array->data, capacity) : NULL;
    if (!larger) {
        array->failed = true;
        return false;
    }
    array->data = larger;
    array->capacity = capacity;
    return true;
}
