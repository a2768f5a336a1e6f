// Reads tokenizer.model, a SentencePiece model, into what transformers converts it to.
#include "text/parts.h"

#include "base/utf8.h"
#include "base/util.h"
#include "sentencepiece.pb-c.h"
#include "text/fields.h"

enum { ALGORITHM_BPE = 2, PIECE_CONTROL = 3, PIECE_USER_DEFINED = 4 };
// Finding a piece's merges takes the square of its length.
enum { LONGEST_PIECE = 2048 };

static lt_chars text_of(const Spm__Piece *piece) {
    return (lt_chars){piece->text.len ? (const char *)piece->text.data : "", piece->text.len};
}

static lt_code read_pieces(const Spm__Model *model, lt_tokenizer *tokenizer, lt_error *err) {
    lt_bpe *bpe = &tokenizer->bpe;
    size_t bytes = 0;
    for (size_t i = 0; i < model->n_pieces; i++)
        bytes += model->pieces[i]->text.len;
    if (model->n_pieces > LT_TOKEN_ID_LIMIT)
        return lt_fail(err, LT_INVALID_ARGUMENT, "it has more than %d pieces", LT_TOKEN_ID_LIMIT);
    LT_TRY(lt_bpe_reserve_tokens(bpe, model->n_pieces, bytes, &tokenizer->arena, err));
    for (size_t i = 0; i < model->n_pieces; i++) {
        const lt_chars text = text_of(model->pieces[i]);
        if (text.bytes == 0 || text.bytes > LONGEST_PIECE || !lt_utf8_valid(text.at, text.bytes))
            return lt_fail(err, LT_INVALID_ARGUMENT, "piece %zu should be 1 to %d bytes of UTF-8",
                           i, LONGEST_PIECE);
        if (lt_bpe_id(bpe, text) != LT_NO_TOKEN)
            return lt_fail(err, LT_INVALID_ARGUMENT, "piece %zu repeats an earlier one", i);
        lt_bpe_add_token(bpe, text, (int32_t)i);
    }
    return LT_OK;
}

// The next place after `at` that splits a piece into two others, or its length.
static size_t next_split(const lt_bpe *bpe, lt_chars text, size_t at) {
    for (at++; at < text.bytes; at++)
        if (lt_bpe_id(bpe, lt_chars_slice(text, 0, at)) != LT_NO_TOKEN &&
            lt_bpe_id(bpe, lt_chars_slice(text, at, text.bytes)) != LT_NO_TOKEN)
            break;
    return at;
}

// The file lists no merges: any two pieces that spell a third merge, in the order of its id.
static lt_code derive_merges(lt_tokenizer *tokenizer, lt_error *err) {
    lt_bpe *bpe = &tokenizer->bpe;
    size_t count = 0;
    for (int32_t id = 0; id < (int32_t)bpe->token_count; id++) {
        const lt_chars text = lt_bpe_spelling(bpe, id);
        for (size_t at = 0; (at = next_split(bpe, text, at)) < text.bytes;)
            count++;
    }
    LT_TRY(lt_bpe_reserve_merges(bpe, count, &tokenizer->arena, err));
    for (int32_t id = 0; id < (int32_t)bpe->token_count; id++) {
        const lt_chars text = lt_bpe_spelling(bpe, id);
        for (size_t at = 0; (at = next_split(bpe, text, at)) < text.bytes;)
            LT_TRY(lt_bpe_add_merge(bpe, text, at, err));
    }
    return LT_OK;
}

// Control and user-defined pieces are picked out of a text whole.
static lt_code add_whole_pieces(const Spm__Model *model, lt_tokenizer *tokenizer, lt_error *err) {
    for (size_t i = 0; i < model->n_pieces; i++) {
        const Spm__Piece *piece = model->pieces[i];
        const lt_added_token token = {text_of(piece), .special = piece->kind == PIECE_CONTROL};
        if (piece->kind == PIECE_CONTROL || piece->kind == PIECE_USER_DEFINED)
            LT_TRY(lt_added_put(&tokenizer->added, token, &tokenizer->bpe, &tokenizer->arena, err));
    }
    return LT_OK;
}

static lt_code name_tokens(const Spm__Training *training, const lt_bpe *bpe, json_t *config,
                           lt_error *err) {
    static const char *const names[] = {"bos_token", "eos_token", "unk_token"};
    const int32_t ids[] = {training->bos_id, training->eos_id, training->unk_id};
    for (int i = 0; i < LT_COUNT(names); i++) {
        const lt_chars text = lt_bpe_spelling(bpe, ids[i]);
        if (text.bytes > 0 && !json_object_get(config, names[i]) &&
            json_object_set_new(config, names[i], json_stringn(text.at, text.bytes)) != 0)
            return lt_fail_memory(err);
    }
    return LT_OK;
}

static lt_code check_options(const Spm__Model *model, bool has_class, lt_error *err) {
    if (model->training->algorithm != ALGORITHM_BPE)
        return lt_fail(err, LT_UNIMPLEMENTED,
                       "its `model_type` is Unigram or another that is not supported; only BPE is");
    const char *option = NULL;
    if (model->training->treat_whitespace_as_suffix)
        option = "treat_whitespace_as_suffix";
    else if (!has_class && model->normalizer->precompiled_charsmap.len > 0)
        option = "precompiled_charsmap";
    else if (!has_class && model->normalizer->remove_extra_whitespaces)
        option = "remove_extra_whitespaces";
    return option ? lt_fail(err, LT_UNIMPLEMENTED, "`%s` is not supported", option) : LT_OK;
}

static lt_code read_model(const Spm__Model *model, lt_text_class class, json_t *config,
                          json_t *outline, lt_tokenizer *tokenizer, lt_error *err) {
    lt_bpe *bpe = &tokenizer->bpe;
    if (!model || model->n_pieces == 0 || !model->training || !model->normalizer)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "it is cut short, or is no SentencePiece model, as a tiktoken file is not; "
                       "copy tokenizer.json from the original checkpoint");
    const bool has_class = class == LT_CLASS_LLAMA || class == LT_CLASS_GEMMA;
    LT_TRY(check_options(model, has_class, err));
    LT_TRY(read_pieces(model, tokenizer, err));
    if ((size_t)model->training->unk_id < model->n_pieces) {
        bpe->unknown = text_of(model->pieces[model->training->unk_id]);
        LT_TRY(lt_text_keep(&tokenizer->arena, &bpe->unknown, err));
    }
    bpe->fuse_unknown = true;
    bpe->byte_fallback = model->training->byte_fallback;
    LT_TRY(lt_bpe_finish(bpe, &tokenizer->arena, err));
    LT_TRY(derive_merges(tokenizer, err));
    LT_TRY(add_whole_pieces(model, tokenizer, err));
    if (!has_class)
        LT_TRY(name_tokens(model->training, bpe, config, err));
    return lt_text_class_set_stages(has_class ? class : LT_CLASS_PLAIN, config,
                                    model->normalizer->add_dummy_prefix, outline, err);
}

lt_code lt_text_read_sentencepiece(lt_tokenizer *tokenizer, lt_chars file, lt_text_class class,
                                   json_t *config, json_t *outline, lt_error *err) {
    Spm__Model *model = spm__model__unpack(NULL, file.bytes, (const uint8_t *)file.at);
    const lt_code code = read_model(model, class, config, outline, tokenizer, err);
    spm__model__free_unpacked(model, NULL);
    return code;
}
