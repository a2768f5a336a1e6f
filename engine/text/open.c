// Finds a checkpoint's tokenizer among its files.
#include "text/parts.h"

#include "base/util.h"
#include "files/file.h"
#include "files/json.h"
#include "text/fields.h"
#include "text/tables.h"

#include <sys/stat.h>

// Any of these files means that the checkpoint has a tokenizer. The first one that exists is read.
static const char *const tokenizer_files[] = {"tokenizer.json", "tokenizer.model", "vocab.json",
                                              "merges.txt",     "tekken.json",     "tiktoken.model",
                                              "spiece.model",   "vocab.txt"};

// What is known while a tokenizer is opened.
typedef struct {
    const char *folder;
    const char *first; // of `tokenizer_files`
    json_t *config, *model_config;
    json_t *outline; // the stages, as tokenizer.json spells them
    lt_text_class class;
} opening;

lt_code lt_text_file_open(lt_tokenizer *tokenizer, const char *folder, const char *name,
                          lt_text_file *file, lt_error *err) {
    *file = (lt_text_file){lt_arena_printf(&tokenizer->arena, "%s/%s", folder, name)};
    if (!file->path)
        return lt_fail_memory(err);
    const lt_code code =
        lt_file_read_text(file->path, LT_JSON_FILE_LIMIT, &file->read, &file->text.bytes, err);
    file->text.at = file->read;
    return code == LT_NOT_FOUND ? LT_OK : code;
}

void lt_text_file_close(lt_text_file *file) {
    free(file->read);
}

lt_code lt_text_file_object(lt_tokenizer *tokenizer, const char *folder, const char *name,
                            json_t **object, lt_error *err) {
    *object = NULL;
    const char *path = lt_arena_printf(&tokenizer->arena, "%s/%s", folder, name);
    const lt_code code = path ? lt_json_read(path, object, err) : lt_fail_memory(err);
    if (code == LT_NOT_FOUND) {
        *object = json_object();
        return *object ? LT_OK : lt_fail_memory(err);
    }
    if (code == LT_OK && !json_is_object(*object))
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: it should hold a JSON object", path);
    return code;
}

static lt_code read_tables(lt_tokenizer *tokenizer, const lt_text_file *vocab,
                           const lt_text_file *merges, lt_error *err) {
    lt_bpe *bpe = &tokenizer->bpe;
    if (!vocab->text.at || !merges->text.at)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s: there is no such file, nor a tokenizer.json; copy either from the "
                       "original checkpoint",
                       vocab->text.at ? merges->path : vocab->path);
    json_t *ids;
    LT_TRY(lt_json_parse(vocab->path, vocab->text.at, vocab->text.bytes, &ids, err));
    const lt_code code = lt_text_read_vocab(ids, bpe, &tokenizer->arena, err);
    json_decref(ids);
    if (code != LT_OK)
        return lt_error_context(err, "%s", vocab->path);
    if (lt_text_read_merge_lines(merges->text, bpe, &tokenizer->arena, err))
        return lt_error_context(err, "%s", merges->path);
    return lt_bpe_finish(bpe, &tokenizer->arena, err);
}

static lt_code read_vocab_and_merges(lt_tokenizer *tokenizer, opening *in, lt_error *err) {
    lt_text_file vocab, merges = {0};
    lt_code code = lt_text_file_open(tokenizer, in->folder, "vocab.json", &vocab, err);
    if (code == LT_OK)
        code = lt_text_file_open(tokenizer, in->folder, "merges.txt", &merges, err);
    if (code == LT_OK)
        code = read_tables(tokenizer, &vocab, &merges, err);
    lt_text_file_close(&vocab);
    lt_text_file_close(&merges);
    if (code == LT_OK && lt_text_class_set_stages(in->class, in->config, false, in->outline, err))
        return lt_error_context(err, "%s/tokenizer_config.json", in->folder);
    return code;
}

// If neither the config nor the class names a pad_token, it is the token that tokenizer.json pads
// with.
static lt_code name_padding(const opening *in, lt_error *err) {
    json_t *token = lt_text_field(json_object_get(in->outline, "padding"), "pad_token");
    const bool names = token && !json_object_get(in->config, "pad_token") &&
                       (in->class == LT_CLASS_PLAIN || in->class == LT_CLASS_LLAMA);
    return names && json_object_set(in->config, "pad_token", token) ? lt_fail_memory(err) : LT_OK;
}

static lt_code read_json_file(lt_tokenizer *tokenizer, opening *in, lt_error *err) {
    const char *path = lt_arena_printf(&tokenizer->arena, "%s/%s", in->folder, in->first);
    LT_TRY(path ? lt_text_read_tokenizer(tokenizer, path, in->outline, err) : lt_fail_memory(err));
    if (lt_text_class_adjust_stages(in->class, in->config, in->outline, err) ||
        lt_text_fix_mistral_split(in->config, in->model_config, tokenizer->bpe.token_count,
                                  in->outline, err))
        return lt_error_context(err, "%s/tokenizer_config.json", in->folder);
    return name_padding(in, err);
}

static lt_code read_model_file(lt_tokenizer *tokenizer, opening *in, lt_error *err) {
    // For a Mistral, transformers ignores the named class in favour of tokenizer.json, and without
    // that file it loses the space before a text. So we use the named class.
    in->class = lt_text_class_named(in->config, in->model_config);
    const char *path = lt_arena_printf(&tokenizer->arena, "%s/%s", in->folder, in->first);
    if (!path)
        return lt_fail_memory(err);
    char *data;
    size_t bytes;
    LT_TRY(lt_file_read(path, LT_JSON_FILE_LIMIT, &data, &bytes, err));
    lt_code code = lt_file_check_real(path, data, bytes, err);
    if (code == LT_OK && lt_text_read_sentencepiece(tokenizer, (lt_chars){data, bytes}, in->class,
                                                    in->config, in->outline, err))
        code = lt_error_context(err, "%s", path);
    free(data);
    return code;
}

static lt_code read_vocabulary(lt_tokenizer *tokenizer, opening *in, lt_error *err) {
    if (strcmp(in->first, "tokenizer.json") == 0)
        return read_json_file(tokenizer, in, err);
    if (strcmp(in->first, "tokenizer.model") == 0)
        return read_model_file(tokenizer, in, err);
    in->class =
        in->class == LT_CLASS_PLAIN ? lt_text_class_named(in->config, in->model_config) : in->class;
    if (lt_text_class_is_byte_level(in->class) &&
        (strcmp(in->first, "vocab.json") == 0 || strcmp(in->first, "merges.txt") == 0))
        return read_vocab_and_merges(tokenizer, in, err);
    // The folder may be the hub's cache, whose files others share: nothing is to be saved in it.
    return lt_fail(err, LT_FAILED_PRECONDITION,
                   "%s has %s but no tokenizer.json; load the model and its tokenizer in "
                   "transformers, save both into a new folder, and serve that",
                   in->folder, in->first);
}

static lt_code read_stages(lt_tokenizer *tokenizer, const opening *in, lt_error *err) {
    for (int stage = 0; stage < LT_TEXT_STAGES; stage++)
        if (lt_text_steps_read(in->outline, stage, &tokenizer->arena, &tokenizer->stages[stage],
                               err))
            return lt_error_context(err, "%s/%s", in->folder, in->first);
    return LT_OK;
}

static lt_code add_if_asked(lt_tokenizer *tokenizer, const json_t *asked, const char *name,
                            lt_id_list *side, lt_error *err) {
    for (int i = 0; json_is_true(asked) && i < tokenizer->named.count; i++)
        if (strcmp(tokenizer->named.items[i].name, name) == 0)
            return lt_id_list_add(side, tokenizer->named.items[i].id, &tokenizer->arena, err);
    return LT_OK;
}

static lt_code read_files(lt_tokenizer *tokenizer, opening *in, lt_error *err) {
    LT_TRY(lt_text_read_config(tokenizer, in->folder, &in->config, err));
    LT_TRY(lt_text_file_object(tokenizer, in->folder, "config.json", &in->model_config, err));
    in->class = lt_text_class_chosen(in->config, in->model_config);
    if (!(in->outline = json_object()))
        return lt_fail_memory(err);
    LT_TRY(read_vocabulary(tokenizer, in, err));
    LT_TRY(read_stages(tokenizer, in, err));
    LT_TRY(lt_text_add_config_tokens(tokenizer, in->folder, in->class, in->config, err));
    LT_TRY(lt_text_read_chat_templates(tokenizer, in->folder, in->config, err));
    // A tokenizer.json's own template decides what is added, as in transformers.
    if (strcmp(in->first, "tokenizer.json") != 0) {
        LT_TRY(add_if_asked(tokenizer, json_object_get(in->config, "add_bos_token"), "bos_token",
                            &tokenizer->before, err));
        LT_TRY(add_if_asked(tokenizer, json_object_get(in->config, "add_eos_token"), "eos_token",
                            &tokenizer->after, err));
    }
    bool split_special = false;
    if (lt_text_field_flag(in->config, "split_special_tokens", &split_special, err))
        return lt_error_context(err, "%s/tokenizer_config.json", in->folder);
    return lt_added_finish(&tokenizer->added, &tokenizer->stages[LT_NORMALIZER], split_special,
                           &tokenizer->arena, err);
}

// A dangling link counts as a file, so that it is reported.
static lt_code find_first_file(const char *folder, const char **first, lt_error *err) {
    *first = NULL;
    for (int i = 0; i < LT_COUNT(tokenizer_files) && !*first; i++) {
        char *path;
        struct stat facts;
        if (asprintf(&path, "%s/%s", folder, tokenizer_files[i]) < 0)
            return lt_fail_memory(err);
        const lt_code code = lstat(path, &facts) == 0 ? LT_OK : lt_file_failure(path, err);
        free(path);
        if (code == LT_OK)
            *first = tokenizer_files[i];
        else if (code != LT_NOT_FOUND)
            return code;
    }
    return LT_OK;
}

lt_code lt_tokenizer_open(const char *folder, lt_tokenizer **tokenizer, lt_error *err) {
    *tokenizer = NULL;
    opening in = {folder};
    LT_TRY(find_first_file(folder, &in.first, err));
    if (!in.first)
        return LT_OK;
    lt_tokenizer *opened = calloc(1, sizeof *opened);
    if (!opened)
        return lt_fail_memory(err);
    const lt_code code = read_files(opened, &in, err);
    json_decref(in.config);
    json_decref(in.model_config);
    json_decref(in.outline);
    if (code == LT_OK)
        *tokenizer = opened;
    else
        lt_tokenizer_close(opened);
    if (code == LT_UNIMPLEMENTED) {
        const lt_error cause = *err;
        return lt_fail(err, code,
                       "%s; a copy of the folder without tokenizer files is served for token ids",
                       cause.message);
    }
    return code;
}

void lt_tokenizer_close(lt_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    for (int stage = 0; stage < LT_TEXT_STAGES; stage++)
        lt_text_steps_free(&tokenizer->stages[stage]);
    lt_arena_free(&tokenizer->arena);
    free(tokenizer);
}

const lt_named_token *lt_tokenizer_named_tokens(const lt_tokenizer *tokenizer, int *count) {
    *count = tokenizer->named.count;
    return tokenizer->named.items;
}
