#include "text/origins.h"

void lt_origins_repeat(lt_text_range origin, size_t bytes, lt_text_buffer *origins) {
    for (size_t i = 0; i < bytes; i++)
        lt_text_buffer_add(origins, &origin, sizeof origin);
}

void lt_origins_start(lt_chars text, lt_text_buffer *origins) {
    uint32_t characters = 0;
    for (size_t at = 0; at < text.bytes; at++) {
        characters += (text.at[at] & 0xc0) != 0x80;
        lt_origins_repeat((lt_text_range){characters - 1, characters}, 1, origins);
    }
}

// How many parts a character has in a normal form, or in lower case if `form` is NULL.
static size_t parts_of(const lt_normal_form *form, uint32_t character) {
    return form ? lt_unicode_decomposed_length(*form, character)
                : lt_unicode_lowercase_length(character);
}

// Both texts break down into equally many parts. Each character of `changed` comes from the
// character of `text` that has a part in the place of its own first.
static void align(const lt_normal_form *form, lt_tracked_chars text, lt_chars changed,
                  lt_text_buffer *origins) {
    size_t source = 0, next_source = 0, source_parts = 0, parts = 0;
    for (size_t at = 0, length; at < changed.bytes; at += length) {
        uint32_t character = 0;
        while (source_parts <= parts && next_source < text.chars.bytes) {
            source = next_source;
            next_source +=
                lt_utf8_decode(text.chars.at + source, text.chars.bytes - source, &character);
            source_parts += parts_of(form, character);
        }
        length = lt_utf8_decode(changed.at + at, changed.bytes - at, &character);
        parts += parts_of(form, character);
        lt_origins_repeat(text.origins[source], length, origins);
    }
}

void lt_origins_of_lowercase(lt_tracked_chars text, lt_chars lowercase, lt_text_buffer *origins) {
    align(NULL, text, lowercase, origins);
}

void lt_origins_of_normalized(lt_normal_form form, lt_tracked_chars text, lt_chars normalized,
                              lt_text_buffer *origins) {
    align(&form, text, normalized, origins);
}
