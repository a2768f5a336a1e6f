// Reads tokenizer.json.
#include "text/parts.h"

#include "files/json.h"
#include "text/fields.h"
#include "text/tables.h"

// The oldest files give no type. Of the models, only BPE has merges.
static lt_code check_model(const json_t *model, lt_error *err) {
    if (lt_text_field(model, "type") ? !lt_text_field_is(model, "type", "BPE")
                                     : !json_object_get(model, "merges"))
        return lt_text_refuse_type(model, err);
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return lt_fail(err, LT_UNIMPLEMENTED, "`dropout` makes ids random; set it to null");
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (int i = 0; i < 2; i++)
        if (!lt_text_field_is(model, affixes[i], ""))
            return lt_fail(err, LT_UNIMPLEMENTED, "`%s` is not supported", affixes[i]);
    return LT_OK;
}

static lt_code read_model(lt_tokenizer *tokenizer, const json_t *model, lt_error *err) {
    lt_bpe *bpe = &tokenizer->bpe;
    lt_arena *arena = &tokenizer->arena;
    LT_TRY(check_model(model, err));
    if (lt_text_field(model, "unk_token"))
        LT_TRY(lt_text_field_string(model, "unk_token", arena, &bpe->unknown, err));
    LT_TRY(lt_text_field_flag(model, "fuse_unk", &bpe->fuse_unknown, err));
    LT_TRY(lt_text_field_flag(model, "byte_fallback", &bpe->byte_fallback, err));
    LT_TRY(lt_text_field_flag(model, "ignore_merges", &bpe->ignore_merges, err));
    LT_TRY(lt_text_read_vocab(json_object_get(model, "vocab"), bpe, arena, err));
    LT_TRY(lt_text_read_merges(json_object_get(model, "merges"), bpe, arena, err));
    return lt_bpe_finish(bpe, arena, err);
}

lt_code lt_text_read_added(lt_tokenizer *tokenizer, const json_t *entry, bool special,
                           lt_error *err) {
    const json_t *content = json_is_string(entry) ? entry : json_object_get(entry, "content");
    if (!json_is_string(content))
        return lt_fail(err, LT_INVALID_ARGUMENT, "each token should have a string `content`");
    LT_TRY(lt_text_field_flag(entry, "special", &special, err));
    lt_added_token token = {
        .content = lt_text_string(content), .normalized = !special, .special = special};
    LT_TRY(lt_text_field_flag(entry, "normalized", &token.normalized, err));
    LT_TRY(lt_text_field_flag(entry, "single_word", &token.single_word, err));
    LT_TRY(lt_text_field_flag(entry, "lstrip", &token.lstrip, err));
    LT_TRY(lt_text_field_flag(entry, "rstrip", &token.rstrip, err));
    return lt_added_put(&tokenizer->added, token, &tokenizer->bpe, &tokenizer->arena, err);
}

static lt_code read_added_list(lt_tokenizer *tokenizer, const json_t *list, lt_error *err) {
    if (list && !json_is_array(list))
        return lt_fail(err, LT_INVALID_ARGUMENT, "it should be a list");
    for (size_t i = 0; i < json_array_size(list); i++)
        LT_TRY(lt_text_read_added(tokenizer, json_array_get(list, i), false, err));
    return LT_OK;
}

lt_code lt_id_list_add(lt_id_list *list, int32_t id, lt_arena *arena, lt_error *err) {
    int32_t *added = LT_PUSH(arena, list);
    if (!added)
        return lt_fail_memory(err);
    *added = id;
    return LT_OK;
}

static lt_code read_template_token(lt_tokenizer *tokenizer, const json_t *processor,
                                   const json_t *item, lt_id_list *side, lt_error *err) {
    const char *name =
        lt_text_string(json_object_get(json_object_get(item, "SpecialToken"), "id")).at;
    const json_t *token = json_object_get(json_object_get(processor, "special_tokens"), name);
    const json_t *ids = json_object_get(token, "ids");
    if (!json_is_array(ids))
        return lt_fail(err, LT_INVALID_ARGUMENT, "`special_tokens` gives no ids for `%s`", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!lt_text_is_id(id))
            return lt_fail(err, LT_INVALID_ARGUMENT, "`%s` should have ids from 0 to %d", name,
                           LT_TOKEN_ID_LIMIT - 1);
        LT_TRY(lt_id_list_add(side, (int32_t)json_number_value(id), &tokenizer->arena, err));
    }
    return LT_OK;
}

static lt_code read_template(lt_tokenizer *tokenizer, const json_t *processor, lt_error *err) {
    const json_t *items = json_object_get(processor, "single");
    int texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_object_get(item, "Sequence"))
            texts++;
        else
            LT_TRY(read_template_token(tokenizer, processor, item,
                                       texts ? &tokenizer->after : &tokenizer->before, err));
    }
    if (texts != 1)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the template `single` should hold the text once");
    return LT_OK;
}

static lt_code read_roberta_token(lt_tokenizer *tokenizer, const json_t *processor, const char *key,
                                  lt_id_list *side, lt_error *err) {
    const json_t *id = json_array_get(json_object_get(processor, key), 1);
    if (!lt_text_is_id(id))
        return lt_fail(err, LT_INVALID_ARGUMENT, "`%s` should be a token and its id", key);
    return lt_id_list_add(side, (int32_t)json_number_value(id), &tokenizer->arena, err);
}

static lt_code read_processor(lt_tokenizer *tokenizer, const json_t *processor, lt_error *err) {
    if (!processor || lt_text_field_is(processor, "type", "ByteLevel")) // It only moves offsets.
        return LT_OK;
    const bool is_template = lt_text_field_is(processor, "type", "TemplateProcessing");
    const bool is_roberta = lt_text_field_is(processor, "type", "RobertaProcessing");
    if ((is_template || is_roberta) && tokenizer->before.count + tokenizer->after.count > 0)
        return lt_fail(err, LT_UNIMPLEMENTED, "a second step that adds tokens is not supported");
    if (is_template)
        return read_template(tokenizer, processor, err);
    if (is_roberta) {
        LT_TRY(read_roberta_token(tokenizer, processor, "cls", &tokenizer->before, err));
        return read_roberta_token(tokenizer, processor, "sep", &tokenizer->after, err);
    }
    if (!lt_text_field_is(processor, "type", "Sequence"))
        return lt_text_refuse_type(processor, err);
    const json_t *list = json_object_get(processor, "processors");
    if (!json_is_array(list))
        return lt_fail(err, LT_INVALID_ARGUMENT, "a Sequence should have a list `processors`");
    for (size_t i = 0; i < json_array_size(list); i++)
        LT_TRY(read_processor(tokenizer, json_array_get(list, i), err));
    return LT_OK;
}

// `truncation` and `padding` are left unread: a prompt is never cut short or filled out.
static lt_code read_parts(lt_tokenizer *tokenizer, const json_t *outline, lt_error *err) {
    if (read_model(tokenizer, json_object_get(outline, "model"), err))
        return lt_error_context(err, "model");
    if (read_added_list(tokenizer, lt_text_field(outline, "added_tokens"), err))
        return lt_error_context(err, "added_tokens");
    if (read_processor(tokenizer, lt_text_field(outline, "post_processor"), err))
        return lt_error_context(err, "post_processor");
    return LT_OK;
}

lt_code lt_text_read_tokenizer(lt_tokenizer *tokenizer, const char *path, json_t *outline,
                               lt_error *err) {
    json_t *read;
    LT_TRY(lt_json_read(path, &read, err));
    lt_code code = read_parts(tokenizer, read, err);
    json_object_del(read, "model"); // It is nearly all of the file, and is no longer needed.
    if (code == LT_OK && json_object_update(outline, read) != 0)
        code = lt_fail_memory(err);
    json_decref(read);
    return code ? lt_error_context(err, "%s", path) : LT_OK;
}
