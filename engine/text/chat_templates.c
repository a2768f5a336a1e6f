// Finds a checkpoint's chat templates where transformers does.
#include "text/parts.h"

#include "base/utf8.h"
#include "files/file.h"
#include "text/fields.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

#define EXTENSION ".jinja"

static bool is_text(lt_chars text) {
    return lt_utf8_valid(text.at, text.bytes) && !memchr(text.at, '\0', text.bytes);
}

// A later template replaces an earlier one of the same name.
static lt_code keep(lt_tokenizer *tokenizer, lt_chars name, lt_chars source, lt_error *err) {
    if (!is_text(name) || !is_text(source))
        return lt_fail(err, LT_INVALID_ARGUMENT, "it is not UTF-8 text; save it as UTF-8");
    LT_TRY(lt_text_keep(&tokenizer->arena, &name, err));
    LT_TRY(lt_text_keep(&tokenizer->arena, &source, err));
    lt_chat_template *kept = NULL;
    for (int i = 0; i < tokenizer->templates.count; i++)
        if (strcmp(tokenizer->templates.items[i].name, name.at) == 0)
            kept = &tokenizer->templates.items[i];
    if (!kept && !(kept = LT_PUSH(&tokenizer->arena, &tokenizer->templates)))
        return lt_fail_memory(err);
    *kept = (lt_chat_template){name.at, source.at};
    return LT_OK;
}

// Every kind of line ending becomes \n, as when Python reads the file.
static lt_code keep_file(lt_tokenizer *tokenizer, lt_chars name, lt_chars text, lt_error *err) {
    lt_text_buffer source = {0};
    for (size_t i = 0; i < text.bytes; i++)
        if (text.at[i] != '\n' || i == 0 || text.at[i - 1] != '\r')
            lt_text_buffer_add(&source, text.at[i] == '\r' ? "\n" : &text.at[i], 1);
    const lt_code code = source.failed ? lt_fail_memory(err)
                                       : keep(tokenizer, name, lt_text_buffer_chars(&source), err);
    free(source.data);
    return code;
}

static lt_code read_file(lt_tokenizer *tokenizer, const char *folder, const char *file_name,
                         lt_chars name, lt_error *err) {
    lt_text_file file;
    lt_code code = lt_text_file_open(tokenizer, folder, file_name, &file, err);
    if (code == LT_OK && file.text.at && keep_file(tokenizer, name, file.text, err))
        code = lt_error_context(err, "%s", file.path);
    lt_text_file_close(&file);
    return code;
}

static int is_template(const struct dirent *entry) {
    return lt_chars_end_with(lt_chars_of(entry->d_name), lt_chars_of(EXTENSION)) &&
           strncmp(entry->d_name, "._", 2) != 0; // macOS leaves those beside the files it copies.
}

static lt_code read_folder(lt_tokenizer *tokenizer, const char *checkpoint, lt_error *err) {
    const char *folder =
        lt_arena_printf(&tokenizer->arena, "%s/additional_chat_templates", checkpoint);
    if (!folder)
        return lt_fail_memory(err);
    struct dirent **entries;
    const int count = scandir(folder, &entries, is_template, alphasort);
    if (count < 0)
        return errno == ENOENT || errno == ENOTDIR ? LT_OK : lt_file_failure(folder, err);
    lt_code code = LT_OK;
    for (int i = 0; i < count; i++) {
        const char *file_name = entries[i]->d_name;
        const lt_chars name = {file_name, strlen(file_name) - strlen(EXTENSION)};
        if (code == LT_OK)
            code = read_file(tokenizer, folder, file_name, name, err);
        free(entries[i]);
    }
    free(entries);
    return code;
}

static lt_code keep_entry(lt_tokenizer *tokenizer, lt_chars name, const json_t *source,
                          lt_error *err) {
    if (name.bytes == 0 || !json_is_string(source))
        return lt_fail(
            err, LT_INVALID_ARGUMENT,
            "it should be a string, or a list of objects with a `name` and a `template`");
    return keep(tokenizer, name, lt_text_string(source), err);
}

// The templates may be a string, a list of names with templates, or an object that maps names to
// templates.
static lt_code keep_given(lt_tokenizer *tokenizer, json_t *given, lt_error *err) {
    if (given && !json_is_array(given) && !json_is_object(given))
        return keep_entry(tokenizer, lt_chars_of(LT_DEFAULT_TEMPLATE), given, err);
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *entry = json_array_get(given, i);
        LT_TRY(keep_entry(tokenizer, lt_text_string(json_object_get(entry, "name")),
                          json_object_get(entry, "template"), err));
    }
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at))
        LT_TRY(keep_entry(tokenizer, lt_chars_of(json_object_iter_key(at)),
                          json_object_iter_value(at), err));
    return LT_OK;
}

lt_code lt_text_read_chat_templates(lt_tokenizer *tokenizer, const char *folder,
                                    const json_t *config, lt_error *err) {
    LT_TRY(read_file(tokenizer, folder, "chat_template" EXTENSION, lt_chars_of(LT_DEFAULT_TEMPLATE),
                     err));
    LT_TRY(read_folder(tokenizer, folder, err));
    if (tokenizer->templates.count > 0) // Any file hides all of the config's.
        return LT_OK;
    if (keep_given(tokenizer, lt_text_field(config, "chat_template"), err))
        return lt_error_context(err, "%s/tokenizer_config.json: chat_template", folder);
    if (tokenizer->templates.count > 0)
        return LT_OK;
    json_t *processor; // Where a multimodal checkpoint's processor keeps it.
    lt_code code = lt_text_file_object(tokenizer, folder, "chat_template.json", &processor, err);
    if (code == LT_OK && keep_given(tokenizer, lt_text_field(processor, "chat_template"), err))
        code = lt_error_context(err, "%s/chat_template.json: chat_template", folder);
    json_decref(processor);
    return code;
}

const lt_chat_template *lt_tokenizer_chat_templates(const lt_tokenizer *tokenizer, int *count) {
    *count = tokenizer->templates.count;
    return tokenizer->templates.items;
}
