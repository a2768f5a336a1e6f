// What transformers' AutoTokenizer takes from tokenizer_config.json and the files beside it.
#include "text/parts.h"

#include "base/util.h"
#include "text/fields.h"

// The names that every tokenizer may have, in the order that decides the ids of new tokens.
static const char *const usual_names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                          "pad_token", "cls_token", "mask_token"};

// Once the config is read, these keys hold the special tokens with other names, and those with no
// name.
#define NAMED "model_specific_special_tokens"
#define UNNAMED "extra_special_tokens"

// transformers would build the tokenizer from these, in place of its files.
static const char *const refused_keys[] = {
    "fast_tokenizer_files", "gguf_file",        "init_inputs", "merges",
    "post_processor",       "tokenizer_object", "vocab"};

#define CLEAN_UP "clean_up_tokenization_spaces"
#define FORCED_CLEAN_UP CLEAN_UP "_for_bpe_even_though_it_will_corrupt_output"

static lt_code check_keys(const json_t *config, lt_error *err) {
    for (int i = 0; i < LT_COUNT(refused_keys); i++) {
        const json_t *value = lt_text_field(config, refused_keys[i]);
        if (value && !(json_is_array(value) && json_array_size(value) == 0))
            return lt_fail(err, LT_UNIMPLEMENTED, "`%s` is not supported", refused_keys[i]);
    }
    if (json_is_true(json_object_get(config, CLEAN_UP)) &&
        json_is_true(json_object_get(config, FORCED_CLEAN_UP)))
        return lt_fail(err, LT_UNIMPLEMENTED, "`" FORCED_CLEAN_UP "` is not supported");
    return LT_OK;
}

static bool is_other_name(const char *key) {
    for (int i = 0; i < LT_COUNT(usual_names); i++)
        if (strcmp(key, usual_names[i]) == 0)
            return false;
    return lt_chars_end_with(lt_chars_of(key), lt_chars_of("_token"));
}

// The steps of merging give false when memory runs out.

static bool rename_older_list(json_t *config) {
    json_t *older = json_object_get(config, "additional_special_tokens");
    if (older && !json_object_get(config, UNNAMED) && json_object_set(config, UNNAMED, older) != 0)
        return false;
    json_object_del(config, "additional_special_tokens");
    return true;
}

// UNNAMED may also be an object of named tokens.
static bool move_named_extras(json_t *config, json_t *named) {
    json_t *extra = json_object_get(config, UNNAMED);
    return !json_is_object(extra) ||
           (json_object_update(named, extra) == 0 && json_object_del(config, UNNAMED) == 0);
}

// special_tokens_map.json overrides the config, except for the names in `named`.
static bool merge_token_map(json_t *config, json_t *map, json_t *named) {
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *key = json_object_iter_key(at);
        json_t *value = json_object_iter_value(at), *listed = json_object_get(config, key);
        const bool extends = !strcmp(key, UNNAMED) && json_is_array(value) && json_is_array(listed);
        if (extends ? json_array_extend(listed, value) : json_object_set(config, key, value))
            return false;
        if (json_object_get(value, "content") && json_object_set(value, "special", json_true()))
            return false;
    }
    return move_named_extras(config, named) && rename_older_list(config);
}

static bool merge(json_t *config, json_t *map) {
    json_t *named = json_object();
    bool merged = named;
    for (void *at = json_object_iter(config), *next; at && merged; at = next) {
        const char *key = json_object_iter_key(at);
        next = json_object_iter_next(config, at);
        if (is_other_name(key) && json_is_string(json_object_iter_value(at)))
            merged = json_object_set(named, key, json_object_iter_value(at)) == 0 &&
                     json_object_del(config, key) == 0;
        else if (is_other_name(key) && json_is_null(json_object_iter_value(at)))
            json_object_del(config, key);
    }
    merged = merged && rename_older_list(config) && move_named_extras(config, named);
    json_t *stated = json_object_get(config, NAMED);
    if (merged && json_object_size(named) == 0 && json_is_object(stated))
        merged = json_object_update(named, stated) == 0;
    merged =
        merged && merge_token_map(config, map, named) && !json_object_set(config, NAMED, named);
    json_decref(named);
    return merged;
}

// `added_tokens_decoder` replaced special_tokens_map.json and added_tokens.json.
static bool has_older_files(const json_t *config) {
    return !lt_text_field(config, "added_tokens_decoder");
}

lt_code lt_text_read_config(lt_tokenizer *tokenizer, const char *folder, json_t **config,
                            lt_error *err) {
    LT_TRY(lt_text_file_object(tokenizer, folder, "tokenizer_config.json", config, err));
    json_t *map = NULL;
    lt_code code = LT_OK;
    if (has_older_files(*config))
        code = lt_text_file_object(tokenizer, folder, "special_tokens_map.json", &map, err);
    if (code == LT_OK && !merge(*config, map))
        code = lt_fail_memory(err);
    json_decref(map);
    if (code == LT_OK && check_keys(*config, err))
        return lt_error_context(err, "%s/tokenizer_config.json", folder);
    return code;
}

static lt_chars content_of(const json_t *entry) {
    return lt_text_string(json_is_string(entry) ? entry : json_object_get(entry, "content"));
}

typedef struct {
    const json_t *token;
    double id;
} numbered_token;

static int by_id(const void *left, const void *right) {
    const double a = ((const numbered_token *)left)->id, b = ((const numbered_token *)right)->id;
    return (a > b) - (a < b);
}

// Adds the tokens of an object whose keys are ids, in the order of those.
static lt_code add_numbered(lt_tokenizer *tokenizer, json_t *object, lt_error *err) {
    numbered_token *tokens = calloc(json_object_size(object) + 1, sizeof *tokens);
    if (!tokens)
        return lt_fail_memory(err);
    size_t count = 0;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        tokens[count++] = (numbered_token){json_object_iter_value(at),
                                           (double)strtol(json_object_iter_key(at), NULL, 10)};
    qsort(tokens, count, sizeof *tokens, by_id);
    lt_code code = LT_OK;
    for (size_t i = 0; i < count && code == LT_OK; i++)
        code = lt_text_read_added(tokenizer, tokens[i].token, false, err);
    free(tokens);
    return code;
}

static bool is_listed_special(const json_t *config, lt_chars content) {
    bool found = false;
    for (int i = 0; i < LT_COUNT(usual_names); i++)
        found |= lt_chars_equal(content_of(json_object_get(config, usual_names[i])), content);
    const json_t *unnamed = json_object_get(config, UNNAMED);
    for (size_t i = 0; i < json_array_size(unnamed) && !found; i++)
        found = lt_chars_equal(content_of(json_array_get(unnamed, i)), content);
    return found;
}

// added_tokens.json maps tokens to ids and has no flags. Where tokenizer.json has the same token,
// that one wins.
static lt_code add_plain(lt_tokenizer *tokenizer, const json_t *config, json_t *ids,
                         lt_error *err) {
    json_t *numbered = json_object();
    bool failed = !numbered;
    for (void *at = json_object_iter(ids); at && !failed; at = json_object_iter_next(ids, at)) {
        const lt_chars content = lt_chars_of(json_object_iter_key(at));
        char id[32];
        snprintf(id, sizeof id, "%.0f", json_number_value(json_object_iter_value(at)));
        if (!lt_added_find(&tokenizer->added, content))
            failed = json_object_set_new(numbered, id,
                                         json_pack("{ss sb}", "content", content.at, "special",
                                                   is_listed_special(config, content))) != 0;
    }
    const lt_code code = failed ? lt_fail_memory(err) : add_numbered(tokenizer, numbered, err);
    json_decref(numbered);
    return code;
}

// Makes sure that a special token is an added one. `*token` is NULL if `entry` gives no text.
static lt_code add_special(lt_tokenizer *tokenizer, const json_t *entry,
                           const lt_added_token **token, lt_error *err) {
    const lt_chars content = content_of(entry);
    if (content.bytes > 0 && !lt_added_find(&tokenizer->added, content))
        LT_TRY(lt_text_read_added(tokenizer, entry, true, err));
    *token = lt_added_find(&tokenizer->added, content);
    return LT_OK;
}

static lt_code add_named(lt_tokenizer *tokenizer, const char *name, const json_t *entry,
                         lt_error *err) {
    for (int i = 0; i < tokenizer->named.count; i++)
        if (strcmp(tokenizer->named.items[i].name, name) == 0)
            return LT_OK;
    const lt_added_token *token;
    LT_TRY(add_special(tokenizer, entry, &token, err));
    if (!token)
        return LT_OK;
    const char *copy = lt_arena_copy(&tokenizer->arena, name, strlen(name));
    lt_named_token *named = copy ? LT_PUSH(&tokenizer->arena, &tokenizer->named) : NULL;
    if (!named)
        return lt_fail_memory(err);
    *named = (lt_named_token){copy, token->content.at, token->id};
    return LT_OK;
}

// In transformers' order, which decides the ids of any that are new.
static lt_code read_special_tokens(lt_tokenizer *tokenizer, json_t *config, lt_error *err) {
    json_t *named = json_object_get(config, NAMED);
    if (json_object_update_existing(config, named) != 0)
        return lt_fail_memory(err);
    for (int i = 0; i < LT_COUNT(usual_names); i++)
        LT_TRY(add_named(tokenizer, usual_names[i], json_object_get(config, usual_names[i]), err));
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at))
        if (is_other_name(json_object_iter_key(at)))
            LT_TRY(add_named(tokenizer, json_object_iter_key(at), json_object_iter_value(at), err));
    for (void *at = json_object_iter(named); at; at = json_object_iter_next(named, at))
        LT_TRY(add_named(tokenizer, json_object_iter_key(at), json_object_iter_value(at), err));
    const json_t *unnamed = json_object_get(config, UNNAMED);
    const lt_added_token *token;
    for (size_t i = 0; i < json_array_size(unnamed); i++)
        LT_TRY(add_special(tokenizer, json_array_get(unnamed, i), &token, err));
    return LT_OK;
}

// Marks as special those of the added tokens, from `first` on, that have a name.
static void make_named_special(lt_tokenizer *tokenizer, int first) {
    for (int i = first; i < tokenizer->added.all.count; i++) {
        lt_added_token *token = tokenizer->added.all.items[i];
        for (int j = 0; j < tokenizer->named.count; j++)
            token->special |= token->id == tokenizer->named.items[j].id;
    }
}

lt_code lt_text_add_config_tokens(lt_tokenizer *tokenizer, const char *folder, lt_text_class class,
                                  json_t *config, lt_error *err) {
    // A class with a pipeline of its own adds even tokenizer.json's tokens anew.
    const int first_new = class == LT_CLASS_PLAIN ? tokenizer->added.all.count : 0;
    if (has_older_files(config)) {
        json_t *ids;
        lt_code code = lt_text_file_object(tokenizer, folder, "added_tokens.json", &ids, err);
        if (code == LT_OK)
            code = add_plain(tokenizer, config, ids, err);
        json_decref(ids);
        LT_TRY(code);
    }
    LT_TRY(lt_text_class_name_tokens(class, config, err));
    if (add_numbered(tokenizer, json_object_get(config, "added_tokens_decoder"), err) ||
        read_special_tokens(tokenizer, config, err))
        return lt_error_context(err, "%s/tokenizer_config.json", folder);
    make_named_special(tokenizer, first_new);
    return LT_OK;
}
