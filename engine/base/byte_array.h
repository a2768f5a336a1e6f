// A growing array of bytes. It starts zeroed, and its owner frees `data`.
#ifndef LT_BASE_BYTE_ARRAY_H
#define LT_BASE_BYTE_ARRAY_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char *data;
    size_t bytes, capacity;
    bool failed; // it could not grow, and never will again
} lt_byte_array;

// Makes room for `more` bytes and a NUL after them. Fails if memory runs out, or if the array would
// reach `limit` bytes.
bool lt_byte_array_grow(lt_byte_array *array, size_t more, size_t limit);

// Room for `more` bytes and a NUL at the end, or NULL. The caller adds to `bytes` what it uses.
static inline void *lt_byte_array_room(lt_byte_array *array, size_t more, size_t limit) {
    if (more >= array->capacity - array->bytes && !lt_byte_array_grow(array, more, limit))
        return NULL;
    return array->data + array->bytes;
}

#endif
