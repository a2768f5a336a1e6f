#include "text/steps.h"

#include "base/utf8.h"

#include <ctype.h>

// Byte-level tokenizers spell the printable bytes of Latin-1 as themselves, and number the others
// from U+0100: 0x00 to 0x20, then 0x7f to 0xa0, then 0xad.
static uint32_t byte_to_character(unsigned byte) {
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + byte - 0x7f;
    return byte == 0xad ? 0x143 : byte;
}

// The byte that a character spells, or -1.
static int character_to_byte(uint32_t character) {
    const uint32_t byte = character < 0x100    ? character
                          : character <= 0x120 ? character - 0x100
                          : character <= 0x142 ? character - 0x121 + 0x7f
                                               : 0xad;
    return byte_to_character(byte) == character ? (int)byte : -1;
}

static void bytes_to_chars(lt_chars piece, lt_text_buffer *out) {
    char *const room = lt_text_buffer_room(out, 2 * piece.bytes), *to = room;
    if (!room)
        return;
    for (size_t i = 0; i < piece.bytes; i++)
        to += lt_utf8_encode(byte_to_character((unsigned char)piece.at[i]), to);
    out->bytes += (size_t)(to - room);
}

// A piece with any character that spells no byte, as added tokens may have, stays as it is.
static void chars_to_bytes(lt_chars piece, lt_text_buffer *out) {
    char *const room = lt_text_buffer_room(out, piece.bytes), *to = room;
    if (!room)
        return;
    for (size_t at = 0, length; at < piece.bytes; at += length) {
        uint32_t character;
        length = lt_utf8_decode(piece.at + at, piece.bytes - at, &character);
        const int byte = length ? character_to_byte(character) : -1;
        if (byte < 0) {
            lt_text_buffer_add_chars(out, piece);
            return;
        }
        *to++ = (char)byte;
    }
    out->bytes += (size_t)(to - room);
}

// Those of some of the pieces' text, or NULL if they are not tracked.
static const lt_text_range *origins_of(lt_chars part, const lt_text_flow *flow) {
    return lt_tracked_part(lt_text_flow_chars(flow), part).origins;
}

// Passes some of the pieces' text on unchanged.
static void keep(lt_chars part, lt_text_flow *flow) {
    const lt_text_range *origins = origins_of(part, flow);
    lt_text_buffer_add_chars(&flow->next.text, part);
    if (origins)
        lt_text_buffer_add(&flow->next_origins, origins, part.bytes * sizeof *origins);
}

// Adds new text, which comes from where that byte of the piece does.
static void insert(lt_chars text, lt_chars piece, size_t byte, lt_text_flow *flow) {
    const lt_text_range *origins = origins_of(piece, flow);
    lt_text_buffer_add_chars(&flow->next.text, text);
    if (origins)
        lt_origins_repeat(origins[byte], text.bytes, &flow->next_origins);
}

// For a step that has rewritten a whole piece, into the next text from byte `start` on.
static void track_rewrite(const lt_text_step *step, lt_chars piece, size_t start,
                          lt_text_flow *flow) {
    const lt_tracked_chars from = {piece, origins_of(piece, flow)};
    if (!from.origins)
        return;
    const lt_chars all = lt_text_buffer_chars(&flow->next.text);
    const lt_chars made = lt_chars_slice(all, start, all.bytes);
    if (step->action == LT_TEXT_NORMALIZE)
        lt_origins_of_normalized(step->form, from, made, &flow->next_origins);
    else if (step->action == LT_TEXT_LOWERCASE)
        lt_origins_of_lowercase(from, made, &flow->next_origins);
    else if (step->action == LT_TEXT_BYTES_TO_CHARS)
        for (size_t i = 0; i < piece.bytes; i++)
            lt_origins_repeat(from.origins[i],
                              byte_to_character((unsigned char)piece.at[i]) < 0x80 ? 1 : 2,
                              &flow->next_origins);
}

static void replace(const lt_text_step *step, lt_chars piece, bool first, lt_text_flow *flow) {
    lt_text_search *search = &flow->search;
    size_t done = 0;
    for (lt_text_search_start(search, &step->pattern, piece); lt_text_search_next(search);) {
        // The library places a replacement at the last character that it replaces.
        uint32_t character;
        if (first && search->start == 0 && search->end > 0)
            flow->at_start &= step->text.bytes > 0 &&
                              lt_utf8_decode(piece.at, piece.bytes, &character) == search->end;
        keep(lt_chars_slice(piece, done, search->start), flow);
        insert(step->text, piece, search->end ? search->end - 1 : 0, flow);
        done = search->end;
    }
    keep(lt_chars_slice(piece, done, piece.bytes), flow);
}

// Adds the next stretch of a piece that is being split. `previous` is whether the last one matched.
static void add_stretch(const lt_text_step *step, lt_chars stretch, bool found, bool *previous,
                        lt_text_flow *flow) {
    const bool match = found != step->invert;
    const bool joined = (step->behavior == LT_SPLIT_CONTIGUOUS && match == *previous) ||
                        (step->behavior == LT_SPLIT_WITH_PREVIOUS && match && !*previous) ||
                        (step->behavior == LT_SPLIT_WITH_NEXT && !match && *previous);
    if (!joined)
        lt_pieces_cut(&flow->next);
    if (!match || step->behavior != LT_SPLIT_REMOVED)
        keep(stretch, flow);
    *previous = match;
}

static void split(const lt_text_step *step, lt_chars piece, lt_text_flow *flow) {
    lt_text_search *search = &flow->search;
    bool previous = false;
    size_t done = 0;
    for (lt_text_search_start(search, &step->pattern, piece); lt_text_search_next(search);) {
        if (search->start > done)
            add_stretch(step, lt_chars_slice(piece, done, search->start), false, &previous, flow);
        add_stretch(step, lt_chars_slice(piece, search->start, search->end), true, &previous, flow);
        done = search->end;
    }
    if (piece.bytes > done)
        add_stretch(step, lt_chars_slice(piece, done, piece.bytes), false, &previous, flow);
}

static lt_chars strip(const lt_text_step *step, lt_chars piece) {
    for (size_t i = 0; i < step->left && lt_chars_start_with(piece, step->text); i++)
        piece = lt_chars_slice(piece, step->text.bytes, piece.bytes);
    for (size_t i = 0; i < step->right && lt_chars_end_with(piece, step->text); i++)
        piece.bytes -= step->text.bytes;
    return piece;
}

static void change_piece(const lt_text_step *step, lt_chars piece, bool first, lt_text_flow *flow) {
    lt_text_buffer *out = &flow->next.text;
    const size_t start = out->bytes;
    switch (step->action) {
    case LT_TEXT_NORMALIZE:
        lt_unicode_normalize(step->form, piece, out);
        break;
    case LT_TEXT_LOWERCASE:
        lt_unicode_lowercase(piece, out);
        break;
    case LT_TEXT_REPLACE:
        replace(step, piece, first, flow);
        break;
    case LT_TEXT_PREPEND:
        if (!step->unless_present || !lt_chars_start_with(piece, step->text))
            insert(step->text, piece, 0, flow);
        keep(piece, flow);
        break;
    case LT_TEXT_SPLIT:
        split(step, piece, flow);
        break;
    case LT_TEXT_BYTES_TO_CHARS:
        bytes_to_chars(piece, out);
        break;
    case LT_TEXT_CHARS_TO_BYTES:
        chars_to_bytes(piece, out);
        break;
    case LT_TEXT_STRIP:
        keep(strip(step, piece), flow);
        break;
    case LT_TEXT_REPAIR:
        lt_unicode_repair(piece, false, out);
        break;
    case LT_TEXT_BYTE_TOKENS:
    case LT_TEXT_JOIN:
        break; // These take all the pieces at once.
    }
    track_rewrite(step, piece, start, flow);
}

static void change_pieces(const lt_text_step *step, lt_text_flow *flow) {
    for (size_t i = 0; i < lt_pieces_count(&flow->pieces); i++) {
        const lt_chars piece = lt_pieces_at(&flow->pieces, i);
        const bool first = i == 0 && flow->at_start;
        const bool no_prefix = i == 0 && flow->continues && step->action == LT_TEXT_PREPEND;
        if ((first || !step->first_only) && !no_prefix)
            change_piece(step, piece, first, flow);
        else
            keep(piece, flow);
        lt_pieces_cut(&flow->next);
    }
}

static void join(const lt_text_step *step, lt_text_flow *flow) {
    for (size_t i = 0; i < lt_pieces_count(&flow->pieces); i++) {
        if (i > 0 || flow->excerpt)
            lt_text_buffer_add_chars(&flow->next.text, step->text);
        lt_text_buffer_add_chars(&flow->next.text, lt_pieces_at(&flow->pieces, i));
    }
    lt_pieces_cut(&flow->next);
}

static bool is_byte_token(lt_chars piece) {
    return piece.bytes == 6 && lt_chars_start_with(piece, lt_chars_of("<0x")) &&
           isxdigit((unsigned char)piece.at[3]) && isxdigit((unsigned char)piece.at[4]) &&
           piece.at[5] == '>';
}

// One bad byte spoils the whole run of byte tokens: each becomes U+FFFD.
static void end_byte_run(lt_text_flow *flow) {
    lt_pieces *out = &flow->next;
    const size_t start = lt_pieces_start(out, lt_pieces_count(out));
    const lt_chars run = lt_chars_slice(lt_text_buffer_chars(&out->text), start, out->text.bytes);
    if (!flow->excerpt && !lt_utf8_valid(run.at, run.bytes)) {
        out->text.bytes = start;
        for (size_t i = 0; i < run.bytes; i++)
            lt_pieces_add(out, lt_chars_of(LT_REPLACEMENT_CHARACTER));
    }
    lt_pieces_cut(out);
}

static void read_byte_tokens(lt_text_flow *flow) {
    for (size_t i = 0; i < lt_pieces_count(&flow->pieces); i++) {
        const lt_chars piece = lt_pieces_at(&flow->pieces, i);
        if (is_byte_token(piece)) {
            const unsigned char byte = (unsigned char)strtol(piece.at + 3, NULL, 16);
            lt_text_buffer_add(&flow->next.text, &byte, 1);
        } else {
            end_byte_run(flow);
            lt_pieces_add(&flow->next, piece);
        }
    }
    end_byte_run(flow);
}

static bool has_failed(const lt_text_flow *flow) {
    return lt_pieces_failed(&flow->pieces) || flow->origins.failed;
}

lt_code lt_text_flow_run(lt_text_flow *flow, const lt_text_steps *steps, lt_error *err) {
    for (int i = 0; i < steps->count && !has_failed(flow); i++) {
        const lt_text_step *step = &steps->items[i];
        if (step->whole_only && flow->excerpt)
            continue;
        lt_pieces_clear(&flow->next);
        flow->next_origins.bytes = 0;
        if (step->action == LT_TEXT_JOIN)
            join(step, flow);
        else if (step->action == LT_TEXT_BYTE_TOKENS)
            read_byte_tokens(flow);
        else
            change_pieces(step, flow);
        LT_TRY(lt_text_search_check(&flow->search, err));
        const lt_pieces spent = flow->pieces;
        flow->pieces = flow->next;
        flow->next = spent;
        const lt_text_buffer spent_origins = flow->origins;
        flow->origins = flow->next_origins;
        flow->next_origins = spent_origins;
    }
    return has_failed(flow) ? lt_fail_memory(err) : LT_OK;
}

void lt_text_flow_free(lt_text_flow *flow) {
    lt_pieces_free(&flow->pieces);
    lt_pieces_free(&flow->next);
    free(flow->origins.data);
    free(flow->next_origins.data);
    lt_text_search_free(&flow->search);
}
