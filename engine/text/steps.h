// Normalisers, pre-tokenisers and decoders. Each becomes a few plain steps, and every step turns a
// list of pieces into another.
#ifndef LT_TEXT_STEPS_H
#define LT_TEXT_STEPS_H

#include "base/arena.h"
#include "text/origins.h"
#include "text/pattern.h"

#include <jansson.h>

typedef enum {
    LT_TEXT_NORMALIZE, // to `form`
    LT_TEXT_LOWERCASE,
    LT_TEXT_REPLACE,        // `pattern` with `text`
    LT_TEXT_PREPEND,        // `text`
    LT_TEXT_SPLIT,          // at `pattern`, by `behavior`
    LT_TEXT_BYTES_TO_CHARS, // spells each byte as a printable character
    LT_TEXT_CHARS_TO_BYTES,
    LT_TEXT_BYTE_TOKENS, // reads pieces such as <0x0A>
    LT_TEXT_JOIN,        // into one piece, with `text` between
    LT_TEXT_STRIP,       // `text`, up to `left` and `right` times
    LT_TEXT_REPAIR,      // what is not UTF-8
} lt_text_action;

// What becomes of a match, with its name in tokenizer.json.
#define LT_SPLIT_BEHAVIORS(X)                       \
    X(LT_SPLIT_ISOLATED, "Isolated")                \
    X(LT_SPLIT_REMOVED, "Removed")                  \
    X(LT_SPLIT_CONTIGUOUS, "Contiguous")            \
    X(LT_SPLIT_WITH_PREVIOUS, "MergedWithPrevious") \
    X(LT_SPLIT_WITH_NEXT, "MergedWithNext")

#define LT_SPLIT_CONSTANT(constant, name) constant,
typedef enum { LT_SPLIT_BEHAVIORS(LT_SPLIT_CONSTANT) } lt_split_behavior;

typedef struct {
    lt_text_action action;
    lt_text_pattern pattern;
    lt_chars text;
    lt_normal_form form;
    lt_split_behavior behavior;
    size_t left, right;
    bool invert;         // what lies between the matches counts as the matches
    bool unless_present; // a piece that starts with `text` gets no other
    bool first_only;     // only a piece that starts the whole text is changed
    bool whole_only;     // the step is left out for an excerpt
} lt_text_step;

typedef LT_LIST(lt_text_step) lt_text_steps;

typedef enum { LT_NORMALIZER, LT_PRE_TOKENIZER, LT_DECODER, LT_TEXT_STAGES } lt_text_stage;

// Reads a stage from the top object of a tokenizer.json. Free the steps even after a failure.
lt_code lt_text_steps_read(const json_t *file, lt_text_stage stage, lt_arena *arena,
                           lt_text_steps *steps, lt_error *err);
void lt_text_steps_free(lt_text_steps *steps);

// Pieces on their way through steps. It starts zeroed, and belongs to one thread.
typedef struct {
    lt_pieces pieces;
    bool at_start;  // the first piece starts the whole text
    bool continues; // the first piece goes on from other text, so nothing is put before it
    bool excerpt; // they come from the middle of a text, and decode to bytes that may not be UTF-8
    bool tracked; // `origins` is kept up, which a decoder's steps cannot do
    lt_text_buffer origins; // of the pieces' text; see origins.h

    lt_pieces next;
    lt_text_buffer next_origins;
    lt_text_search search;
} lt_text_flow;

// The text of all the pieces.
static inline lt_tracked_chars lt_text_flow_chars(const lt_text_flow *flow) {
    return (lt_tracked_chars){lt_text_buffer_chars(&flow->pieces.text),
                              flow->tracked ? (const lt_text_range *)flow->origins.data : NULL};
}

lt_code lt_text_flow_run(lt_text_flow *flow, const lt_text_steps *steps, lt_error *err);
void lt_text_flow_free(lt_text_flow *flow);

#endif
