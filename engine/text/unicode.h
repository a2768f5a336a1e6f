// Unicode as the `tokenizers` library sees it, whichever version PCRE2 and utf8proc were built
// with. Its patterns know Unicode 16, and its normalisers Unicode 9.
#ifndef LT_TEXT_UNICODE_H
#define LT_TEXT_UNICODE_H

#include "text/buffer.h"

#define LT_REPLACEMENT_CHARACTER "\xef\xbf\xbd"

// A character of the same length that PCRE2 classes as the library classes this one: mostly itself.
uint32_t lt_unicode_stand_in(uint32_t character);

// \s and \w, as added tokens' flags mean them.
bool lt_unicode_is_space(uint32_t character);
bool lt_unicode_is_word(uint32_t character);

// As the pre-tokeniser Punctuation means it.
bool lt_unicode_is_punctuation(uint32_t character);

// Adds valid UTF-8 to `out` in lower case, a character at a time.
void lt_unicode_lowercase(lt_chars text, lt_text_buffer *out);
// How many characters that makes of one.
size_t lt_unicode_lowercase_length(uint32_t character);

typedef struct {
    bool compatible; // the K of NFKC and NFKD
    bool composed;
} lt_normal_form;

// Adds valid UTF-8 to `out` in a normal form, in linear time.
void lt_unicode_normalize(lt_normal_form form, lt_chars text, lt_text_buffer *out);
// How many characters one becomes, before the form composes any.
size_t lt_unicode_decomposed_length(lt_normal_form form, uint32_t character);

// Adds any bytes to `out`, with U+FFFD for each longest stretch that starts a character and does
// not finish it. With `more_to_come`, leaves such a stretch at the end alone, and returns its
// length.
size_t lt_unicode_repair(lt_chars bytes, bool more_to_come, lt_text_buffer *out);

#endif
