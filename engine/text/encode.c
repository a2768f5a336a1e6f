// Text to ids: added tokens, the normaliser, more added tokens, the pre-tokeniser, then merges.
#include "text/parts.h"

#include "base/utf8.h"

enum { PIECES_NAMED = 8 };

typedef struct {
    const lt_tokenizer *tokenizer;
    lt_text_flow normalized, words;
    lt_bpe_scratch scratch;
    lt_text_buffer ids;
} encoder;

static void free_encoder(encoder *work) {
    lt_text_flow_free(&work->normalized);
    lt_text_flow_free(&work->words);
    lt_bpe_scratch_free(&work->scratch);
    free(work->ids.data);
}

// What comes before a stretch of text.
typedef enum { AFTER_NOTHING, AFTER_TEXT, AFTER_ADDED_TOKEN } text_place;

static lt_code run_stage(const encoder *work, lt_text_stage stage, lt_text_flow *flow,
                         lt_chars text, text_place place, lt_error *err) {
    lt_pieces_clear(&flow->pieces);
    lt_pieces_add(&flow->pieces, text);
    flow->at_start = place == AFTER_NOTHING;
    flow->continues = place == AFTER_TEXT;
    return lt_text_flow_run(flow, &work->tokenizer->stages[stage], err);
}

typedef lt_code plain_encoder(encoder *work, lt_chars text, text_place place, lt_error *err);

static lt_code encode_around(encoder *work, const lt_added_set *set, plain_encoder *encode_plain,
                             lt_chars text, text_place place, lt_error *err) {
    lt_added_search search = {set, text};
    lt_chars plain;
    for (int32_t id; lt_added_next(&search, &plain, &id);) {
        if (plain.bytes > 0)
            LT_TRY(encode_plain(work, plain, plain.at == text.at ? place : AFTER_ADDED_TOKEN, err));
        if (id != LT_NO_TOKEN)
            lt_text_buffer_add(&work->ids, &id, sizeof id);
    }
    return LT_OK;
}

static lt_code encode_words(encoder *work, lt_chars text, text_place place, lt_error *err) {
    LT_TRY(run_stage(work, LT_PRE_TOKENIZER, &work->words, text, place, err));
    const lt_pieces *words = &work->words.pieces;
    for (size_t i = 0; i < lt_pieces_count(words); i++)
        LT_TRY(lt_bpe_encode(&work->tokenizer->bpe, lt_pieces_at(words, i), &work->scratch,
                             &work->ids, err));
    return LT_OK;
}

static lt_code encode_normalized(encoder *work, lt_chars text, text_place place, lt_error *err) {
    lt_text_flow *flow = &work->normalized;
    LT_TRY(run_stage(work, LT_NORMALIZER, flow, text, place, err));
    if (place == AFTER_NOTHING && !flow->at_start) // The normaliser took its first character.
        place = AFTER_ADDED_TOKEN;
    return encode_around(work, &work->tokenizer->added.normalized, encode_words,
                         lt_text_buffer_chars(&flow->pieces.text), place, err);
}

static lt_code encode(encoder *work, lt_chars text, text_place place, lt_error *err) {
    if (text.bytes > LT_TEXT_LIMIT)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "the text has %zu bytes, and the limit is %d; send less at a time",
                       text.bytes, LT_TEXT_LIMIT);
    if (!lt_utf8_valid(text.at, text.bytes))
        return lt_fail(err, LT_INVALID_ARGUMENT, "the text is not valid UTF-8; convert it first");
    const lt_added_tokens *added = &work->tokenizer->added;
    // A normalised token may be looked for with the space that a continuation does not get.
    const lt_added_token *whole = place == AFTER_TEXT ? lt_added_find(added, text) : NULL;
    if (whole && !(whole->special && added->raw.split_special))
        lt_text_buffer_add(&work->ids, &whole->id, sizeof whole->id);
    else
        LT_TRY(encode_around(work, &added->raw, encode_normalized, text, place, err));
    return work->ids.failed ? lt_fail_memory(err) : LT_OK;
}

static lt_chars bytes_of(const lt_id_list *ids) {
    return (lt_chars){ids->count ? (const char *)ids->items : "", ids->count * sizeof(int32_t)};
}

static lt_code surround(const lt_tokenizer *tokenizer, lt_chars body, lt_text_role role,
                        lt_token_ids *ids, lt_error *err) {
    const lt_chars before = bytes_of(&tokenizer->before), after = bytes_of(&tokenizer->after);
    const bool has_before = lt_chars_start_with(body, before);
    // If the opening and the closing token are the same, a text of that token alone counts as
    // opened.
    const lt_chars rest = lt_chars_slice(body, has_before ? before.bytes : 0, body.bytes);
    lt_text_buffer all = {0};
    if ((role == LT_TEXT_WHOLE || role == LT_TEXT_OPENING) && !has_before)
        lt_text_buffer_add_chars(&all, before);
    lt_text_buffer_add_chars(&all, body);
    if (role == LT_TEXT_WHOLE && !lt_chars_end_with(rest, after))
        lt_text_buffer_add_chars(&all, after);
    if (all.failed) {
        free(all.data);
        return lt_fail_memory(err);
    }
    *ids = (lt_token_ids){(int32_t *)all.data, all.bytes / sizeof(int32_t)};
    return LT_OK;
}

lt_code lt_tokenizer_encode(const lt_tokenizer *tokenizer, const char *text, size_t bytes,
                            lt_text_role role, lt_token_ids *ids, lt_error *err) {
    *ids = (lt_token_ids){0};
    encoder work = {tokenizer};
    const text_place place = role == LT_TEXT_CONTINUATION ? AFTER_TEXT : AFTER_NOTHING;
    lt_code code = encode(&work, (lt_chars){bytes ? text : "", bytes}, place, err);
    if (code == LT_OK)
        code = surround(tokenizer, lt_text_buffer_chars(&work.ids), role, ids, err);
    free_encoder(&work);
    return code;
}

// Sets `*id` to the candidate if it reads as `text`. A NUL reads as itself here.
static lt_code try_candidate(const lt_tokenizer *tokenizer, int32_t candidate, lt_chars text,
                             int32_t *id, lt_error *err) {
    lt_text_flow flow = {.excerpt = true};
    const lt_code code = lt_text_decode_ids(tokenizer, &candidate, 1, &flow, err);
    if (code == LT_OK && lt_chars_equal(lt_text_buffer_chars(&flow.pieces.text), text))
        *id = candidate;
    lt_text_flow_free(&flow);
    return code;
}

static lt_code fail_not_single(const encoder *work, lt_chars text, lt_error *err) {
    const int32_t *ids = (const int32_t *)work->ids.data;
    const size_t count = work->ids.bytes / sizeof *ids;
    char list[LT_MESSAGE_BYTES / 2] = "";
    for (size_t i = 0; i < count && i < PIECES_NAMED; i++) {
        lt_text piece;
        LT_TRY(lt_tokenizer_piece(work->tokenizer, ids[i], &piece, err));
        const size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s\"%.30s\" (%d)", i ? ", " : ": ", piece.text,
                 ids[i]);
        free(piece.text);
    }
    if (count < 2)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "no token reads \"%.*s\"; give a token's id instead", LT_CHARS_SHOWN(text));
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "\"%.*s\" is %zu tokens, not one%s%s; choose one of them", LT_CHARS_SHOWN(text),
                   count, list, count > PIECES_NAMED ? ", ..." : "");
}

static lt_code find_single(encoder *work, lt_chars text, int32_t *id, lt_error *err) {
    const lt_tokenizer *tokenizer = work->tokenizer;
    LT_TRY(encode(work, text, AFTER_TEXT, err));
    if (work->ids.bytes == sizeof *id)
        LT_TRY(try_candidate(tokenizer, *(const int32_t *)work->ids.data, text, id, err));
    if (*id == LT_NO_TOKEN) { // A vocabulary may have tokens that no text encodes to.
        LT_TRY(run_stage(work, LT_NORMALIZER, &work->normalized, text, AFTER_TEXT, err));
        const lt_chars normalized = lt_text_buffer_chars(&work->normalized.pieces.text);
        LT_TRY(run_stage(work, LT_PRE_TOKENIZER, &work->words, normalized, AFTER_TEXT, err));
        const lt_chars spelling = lt_text_buffer_chars(&work->words.pieces.text);
        LT_TRY(try_candidate(tokenizer, lt_bpe_id(&tokenizer->bpe, spelling), text, id, err));
    }
    return *id == LT_NO_TOKEN ? fail_not_single(work, text, err) : LT_OK;
}

lt_code lt_tokenizer_single(const lt_tokenizer *tokenizer, const char *text, size_t bytes,
                            int32_t *id, lt_error *err) {
    const lt_chars wanted = {bytes ? text : "", bytes};
    const lt_added_token *added = lt_added_find(&tokenizer->added, wanted);
    *id = added ? added->id : LT_NO_TOKEN;
    if (added)
        return LT_OK;
    encoder work = {tokenizer, .normalized.excerpt = true, .words.excerpt = true};
    const lt_code code = find_single(&work, wanted, id, err);
    free_encoder(&work);
    return code;
}
