// Text to ids: added tokens, the normaliser, more added tokens, the pre-tokeniser, then merges.
#include "text/parts.h"

#include "base/utf8.h"

enum { PIECES_NAMED = 8 };

typedef struct {
    const lt_tokenizer *tokenizer;
    lt_text_flow normalized, words;
    lt_bpe_scratch scratch;
    bool wants_offsets;
    lt_text_buffer origins; // of the whole text, if offsets are wanted
    lt_token_buffers tokens;
} encoder;

static void free_tokens(lt_token_buffers *tokens) {
    free(tokens->ids.data);
    free(tokens->offsets.data);
    *tokens = (lt_token_buffers){0};
}

static void free_encoder(encoder *work) {
    lt_text_flow_free(&work->normalized);
    lt_text_flow_free(&work->words);
    lt_bpe_scratch_free(&work->scratch);
    free(work->origins.data);
    free_tokens(&work->tokens);
}

// What comes before a stretch of text.
typedef enum { AFTER_NOTHING, AFTER_TEXT, AFTER_ADDED_TOKEN } text_place;

static lt_code run_stage(const encoder *work, lt_text_stage stage, lt_text_flow *flow,
                         lt_tracked_chars text, text_place place, lt_error *err) {
    lt_pieces_clear(&flow->pieces);
    lt_pieces_add(&flow->pieces, text.chars);
    flow->tracked = text.origins != NULL;
    flow->origins.bytes = 0;
    if (flow->tracked)
        lt_text_buffer_add(&flow->origins, text.origins, text.chars.bytes * sizeof *text.origins);
    flow->at_start = place == AFTER_NOTHING;
    flow->continues = place == AFTER_TEXT;
    return lt_text_flow_run(flow, &work->tokenizer->stages[stage], err);
}

typedef lt_code plain_encoder(encoder *work, lt_tracked_chars text, text_place place,
                              lt_error *err);

static lt_code encode_around(encoder *work, const lt_added_set *set, plain_encoder *encode_plain,
                             lt_tracked_chars text, text_place place, lt_error *err) {
    lt_added_search search = {set, text.chars};
    lt_chars plain;
    for (int32_t id; lt_added_next(&search, &plain, &id);) {
        if (plain.bytes > 0)
            LT_TRY(encode_plain(work, lt_tracked_part(text, plain),
                                plain.at == text.chars.at ? place : AFTER_ADDED_TOKEN, err));
        if (id != LT_NO_TOKEN)
            lt_token_buffers_add(&work->tokens, id, text, search.token_start, search.taken);
    }
    return LT_OK;
}

static lt_code encode_words(encoder *work, lt_tracked_chars text, text_place place, lt_error *err) {
    LT_TRY(run_stage(work, LT_PRE_TOKENIZER, &work->words, text, place, err));
    const lt_pieces *words = &work->words.pieces;
    const lt_tracked_chars all = lt_text_flow_chars(&work->words);
    for (size_t i = 0; i < lt_pieces_count(words); i++)
        LT_TRY(lt_bpe_encode(&work->tokenizer->bpe, lt_tracked_part(all, lt_pieces_at(words, i)),
                             &work->scratch, &work->tokens, err));
    return LT_OK;
}

static lt_code encode_normalized(encoder *work, lt_tracked_chars text, text_place place,
                                 lt_error *err) {
    lt_text_flow *flow = &work->normalized;
    LT_TRY(run_stage(work, LT_NORMALIZER, flow, text, place, err));
    if (place == AFTER_NOTHING && !flow->at_start) // The normaliser took its first character.
        place = AFTER_ADDED_TOKEN;
    return encode_around(work, &work->tokenizer->added.normalized, encode_words,
                         lt_text_flow_chars(flow), place, err);
}

static lt_code encode(encoder *work, lt_chars text, text_place place, lt_error *err) {
    if (text.bytes > LT_TEXT_LIMIT)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "the text has %zu bytes, and the limit is %d; send less at a time",
                       text.bytes, LT_TEXT_LIMIT);
    if (!lt_utf8_valid(text.at, text.bytes))
        return lt_fail(err, LT_INVALID_ARGUMENT, "the text is not valid UTF-8; convert it first");
    if (work->wants_offsets)
        lt_origins_start(text, &work->origins);
    if (work->origins.failed)
        return lt_fail_memory(err);
    const lt_tracked_chars tracked = {text, (const lt_text_range *)work->origins.data};
    const lt_added_tokens *added = &work->tokenizer->added;
    // A normalised token may be looked for with the space that a continuation does not get.
    const lt_added_token *whole = place == AFTER_TEXT ? lt_added_find(added, text) : NULL;
    if (whole && !(whole->special && added->raw.split_special))
        lt_token_buffers_add(&work->tokens, whole->id, tracked, 0, text.bytes);
    else
        LT_TRY(encode_around(work, &added->raw, encode_normalized, tracked, place, err));
    return work->tokens.ids.failed || work->tokens.offsets.failed ? lt_fail_memory(err) : LT_OK;
}

static lt_chars bytes_of(const lt_id_list *ids) {
    return (lt_chars){ids->count ? (const char *)ids->items : "", ids->count * sizeof(int32_t)};
}

// They come from no character of the text.
static void add_special(const encoder *work, const lt_id_list *ids, lt_token_buffers *all) {
    lt_text_buffer_add_chars(&all->ids, bytes_of(ids));
    if (work->wants_offsets)
        lt_origins_repeat((lt_text_range){0}, (size_t)ids->count, &all->offsets);
}

static lt_code surround(const encoder *work, lt_text_role role, lt_token_buffers *all,
                        lt_error *err) {
    const lt_tokenizer *tokenizer = work->tokenizer;
    const lt_chars before = bytes_of(&tokenizer->before), after = bytes_of(&tokenizer->after);
    const lt_chars body = lt_text_buffer_chars(&work->tokens.ids);
    const bool has_before = lt_chars_start_with(body, before);
    // If the opening and the closing token are the same, a text of that token alone counts as
    // opened.
    const lt_chars rest = lt_chars_slice(body, has_before ? before.bytes : 0, body.bytes);
    if ((role == LT_TEXT_WHOLE || role == LT_TEXT_OPENING) && !has_before)
        add_special(work, &tokenizer->before, all);
    lt_text_buffer_add_chars(&all->ids, body);
    if (work->wants_offsets)
        lt_text_buffer_add_chars(&all->offsets, lt_text_buffer_chars(&work->tokens.offsets));
    if (role == LT_TEXT_WHOLE && !lt_chars_end_with(rest, after))
        add_special(work, &tokenizer->after, all);
    return all->ids.failed || all->offsets.failed ? lt_fail_memory(err) : LT_OK;
}

lt_code lt_tokenizer_encode_offsets(const lt_tokenizer *tokenizer, const char *text, size_t bytes,
                                    lt_text_role role, lt_token_ids *ids, lt_text_range **offsets,
                                    lt_error *err) {
    encoder work = {tokenizer, .wants_offsets = offsets != NULL};
    lt_token_buffers all = {0};
    const text_place place = role == LT_TEXT_CONTINUATION ? AFTER_TEXT : AFTER_NOTHING;
    lt_code code = encode(&work, (lt_chars){bytes ? text : "", bytes}, place, err);
    if (code == LT_OK)
        code = surround(&work, role, &all, err);
    free_encoder(&work);
    if (code != LT_OK)
        free_tokens(&all);
    *ids = (lt_token_ids){(int32_t *)all.ids.data, all.ids.bytes / sizeof(int32_t)};
    if (offsets)
        *offsets = (lt_text_range *)all.offsets.data;
    return code;
}

lt_code lt_tokenizer_encode(const lt_tokenizer *tokenizer, const char *text, size_t bytes,
                            lt_text_role role, lt_token_ids *ids, lt_error *err) {
    return lt_tokenizer_encode_offsets(tokenizer, text, bytes, role, ids, NULL, err);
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
    const int32_t *ids = (const int32_t *)work->tokens.ids.data;
    const size_t count = work->tokens.ids.bytes / sizeof *ids;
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
    if (work->tokens.ids.bytes == sizeof *id)
        LT_TRY(try_candidate(tokenizer, *(const int32_t *)work->tokens.ids.data, text, id, err));
    if (*id == LT_NO_TOKEN) { // A vocabulary may have tokens that no text encodes to.
        LT_TRY(run_stage(work, LT_NORMALIZER, &work->normalized, (lt_tracked_chars){text},
                         AFTER_TEXT, err));
        const lt_tracked_chars normalized = lt_text_flow_chars(&work->normalized);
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
