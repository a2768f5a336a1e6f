// Growing bytes, and lists of strings made of them.
//
// Both start zeroed. Once an allocation fails they ignore what is added and say so in `failed`, so
// that a caller checks once, at the end.
#ifndef LT_TEXT_BUFFER_H
#define LT_TEXT_BUFFER_H

#include "base/byte_array.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

// Borrowed bytes.
typedef struct {
    const char *at;
    size_t bytes;
} lt_chars;

static inline lt_chars lt_chars_of(const char *string) {
    return (lt_chars){string, strlen(string)};
}

static inline lt_chars lt_chars_slice(lt_chars text, size_t start, size_t end) {
    return (lt_chars){text.at + start, end - start};
}

static inline bool lt_chars_equal(lt_chars a, lt_chars b) {
    return a.bytes == b.bytes && memcmp(a.at, b.at, a.bytes) == 0;
}

static inline bool lt_chars_start_with(lt_chars text, lt_chars start) {
    return text.bytes >= start.bytes && memcmp(text.at, start.at, start.bytes) == 0;
}

static inline bool lt_chars_end_with(lt_chars text, lt_chars end) {
    return text.bytes >= end.bytes &&
           memcmp(text.at + text.bytes - end.bytes, end.at, end.bytes) == 0;
}

// For "%.*s" in a message.
#define LT_CHARS_SHOWN(text) (int)((text).bytes < 80 ? (text).bytes : 80), (text).at

// A buffer stays under 1 GiB, so that any offset in it fits 32 bits. The owner frees `data`.
typedef lt_byte_array lt_text_buffer;

static inline void *lt_text_buffer_room(lt_text_buffer *buffer, size_t more) {
    return lt_byte_array_room(buffer, more, 1 << 30);
}

static inline void lt_text_buffer_add(lt_text_buffer *buffer, const void *data, size_t bytes) {
    void *room = lt_text_buffer_room(buffer, bytes);
    if (room) {
        memcpy(room, data, bytes);
        buffer->bytes += bytes;
    }
}

static inline void lt_text_buffer_add_chars(lt_text_buffer *buffer, lt_chars text) {
    lt_text_buffer_add(buffer, text.at, text.bytes);
}

static inline void lt_text_buffer_add_character(lt_text_buffer *buffer, uint32_t character) {
    char *room = lt_text_buffer_room(buffer, 4);
    if (room)
        buffer->bytes += lt_utf8_encode(character, room);
}

static inline lt_chars lt_text_buffer_chars(const lt_text_buffer *buffer) {
    return (lt_chars){buffer->data ? buffer->data : "", buffer->bytes};
}

// Strings laid end to end, none of them empty. Add to `text`, then cut.
typedef struct {
    lt_text_buffer text, ends;
} lt_pieces;

static inline size_t lt_pieces_count(const lt_pieces *pieces) {
    return pieces->ends.bytes / sizeof(uint32_t);
}

static inline size_t lt_pieces_start(const lt_pieces *pieces, size_t index) {
    return index ? ((const uint32_t *)pieces->ends.data)[index - 1] : 0;
}

static inline lt_chars lt_pieces_at(const lt_pieces *pieces, size_t index) {
    return lt_chars_slice(lt_text_buffer_chars(&pieces->text), lt_pieces_start(pieces, index),
                          lt_pieces_start(pieces, index + 1));
}

// Makes a piece of the text since the last cut, if there is any.
static inline void lt_pieces_cut(lt_pieces *pieces) {
    const uint32_t end = (uint32_t)pieces->text.bytes;
    if (end > lt_pieces_start(pieces, lt_pieces_count(pieces)))
        lt_text_buffer_add(&pieces->ends, &end, sizeof end);
}

static inline void lt_pieces_add(lt_pieces *pieces, lt_chars piece) {
    lt_text_buffer_add_chars(&pieces->text, piece);
    lt_pieces_cut(pieces);
}

static inline void lt_pieces_clear(lt_pieces *pieces) {
    pieces->text.bytes = pieces->ends.bytes = 0;
}

static inline bool lt_pieces_failed(const lt_pieces *pieces) {
    return pieces->text.failed || pieces->ends.failed;
}

static inline void lt_pieces_free(lt_pieces *pieces) {
    free(pieces->text.data);
    free(pieces->ends.data);
}

#endif
