// Added tokens, which are picked out of a text before the rest of it is split and merged.
//
// They start zeroed and live in an arena: add each, then finish. From then on any number of threads
// may read them.
#ifndef LT_TEXT_ADDED_H
#define LT_TEXT_ADDED_H

#include "base/map.h"
#include "text/bpe.h"
#include "text/steps.h"

typedef struct {
    lt_chars content;
    bool normalized;     // it is looked for after the normaliser, not before
    bool single_word;    // not where a word character touches it
    bool lstrip, rstrip; // it takes in the spaces on that side
    bool special;

    int32_t id;
    lt_chars spelling; // what is looked for and decoded: `content`, normalised if need be
} lt_added_token;

typedef struct {
    const lt_added_token **sorted; // by spelling
    size_t count;
    bool first_bytes[256];
    bool split_special; // a special token that is found stays plain text
} lt_added_set;

typedef struct {
    LT_LIST(lt_added_token *) all;
    lt_map by_content, by_id;
    int32_t next_id;
    lt_added_set raw, normalized;
} lt_added_tokens;

// Copies a token, or changes the flags of the one with its content. As in the library, its id is
// the vocabulary's or else the next free one, whatever a file says.
lt_code lt_added_put(lt_added_tokens *added, lt_added_token token, const lt_bpe *bpe,
                     lt_arena *arena, lt_error *err);
lt_code lt_added_finish(lt_added_tokens *added, const lt_text_steps *normalizer, bool split_special,
                        lt_arena *arena, lt_error *err);

static inline const lt_added_token *lt_added_find(const lt_added_tokens *added, lt_chars content) {
    return lt_map_get(&added->by_content, content.at, content.bytes);
}

static inline const lt_added_token *lt_added_with_id(const lt_added_tokens *added, int32_t id) {
    return lt_map_get(&added->by_id, &id, sizeof id);
}

// Goes through valid UTF-8. Set the first two fields, and zero the others.
typedef struct {
    const lt_added_set *set;
    lt_chars text;
    size_t token_start,
        taken; // the last token lies between these, with the spaces that it takes in
    size_t searched, spaces_end;
} lt_added_search;

// Gives the next stretch of plain text, which may be empty, and the id of the token after it, which
// may be LT_NO_TOKEN. False when nothing is left.
bool lt_added_next(lt_added_search *search, lt_chars *plain, int32_t *id);

#endif
