// Where each byte of a text came from, as normalisers and pre-tokenisers change it.
//
// Origins are a buffer with one lt_text_range for each byte of a text.
#ifndef LT_TEXT_ORIGINS_H
#define LT_TEXT_ORIGINS_H

#include "text/range.h"
#include "text/unicode.h"

// Valid UTF-8, with the origin of each of its bytes. `origins` is NULL if nobody wants them.
typedef struct {
    lt_chars chars;
    const lt_text_range *origins;
} lt_tracked_chars;

// `part` lies within the whole.
static inline lt_tracked_chars lt_tracked_part(lt_tracked_chars whole, lt_chars part) {
    return (lt_tracked_chars){part,
                              whole.origins ? whole.origins + (part.at - whole.chars.at) : NULL};
}

// The origin of some of its bytes, which are at least one.
static inline lt_text_range lt_origin_of(lt_tracked_chars text, size_t start, size_t end) {
    return (lt_text_range){text.origins[start].start, text.origins[end - 1].end};
}

// Each of these adds to `origins`.

// For a text as it was given, where each byte comes from its own character.
void lt_origins_start(lt_chars text, lt_text_buffer *origins);
// For `bytes` bytes that have one origin.
void lt_origins_repeat(lt_text_range origin, size_t bytes, lt_text_buffer *origins);
// For what lt_unicode_lowercase and lt_unicode_normalize made of `text`. As in Hugging Face's
// tokenizers, a composed character comes from the first of its parts.
void lt_origins_of_lowercase(lt_tracked_chars text, lt_chars lowercase, lt_text_buffer *origins);
void lt_origins_of_normalized(lt_normal_form form, lt_tracked_chars text, lt_chars normalized,
                              lt_text_buffer *origins);

#endif
