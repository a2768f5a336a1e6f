// What a tokenizer is made of, for the files that open and run one.
#ifndef LT_TEXT_PARTS_H
#define LT_TEXT_PARTS_H

#include "text/added.h"
#include "text/classes.h"
#include "text/tokenizer.h"

typedef LT_LIST(int32_t) lt_id_list;

struct lt_tokenizer {
    lt_arena arena; // holds all but the compiled patterns
    lt_text_steps stages[LT_TEXT_STAGES];
    lt_bpe bpe;
    lt_added_tokens added;
    lt_id_list before, after; // the special tokens around a text
    LT_LIST(lt_named_token) named;
    LT_LIST(lt_chat_template) templates;
};

lt_code lt_id_list_add(lt_id_list *list, int32_t id, lt_arena *arena, lt_error *err);

// Leaves the ids' text in `flow->pieces.text`.
lt_code lt_text_decode_ids(const lt_tokenizer *tokenizer, const int32_t *ids, size_t count,
                           lt_text_flow *flow, lt_error *err);

// A file of the checkpoint's folder, as UTF-8. `text.at` is NULL if there is no such file.
typedef struct {
    const char *path;
    lt_chars text;
    char *read;
} lt_text_file;

// Close it even after a failure.
lt_code lt_text_file_open(lt_tokenizer *tokenizer, const char *folder, const char *name,
                          lt_text_file *file, lt_error *err);
void lt_text_file_close(lt_text_file *file);

// A JSON object of the folder, which is empty if there is no such file. Release it even after a
// failure.
lt_code lt_text_file_object(lt_tokenizer *tokenizer, const char *folder, const char *name,
                            json_t **object, lt_error *err);

// These read a vocabulary with its added tokens, and leave the normaliser, the pre-tokeniser and
// the decoder in `outline`, as tokenizer.json spells them.
lt_code lt_text_read_tokenizer(lt_tokenizer *tokenizer, const char *path, json_t *outline,
                               lt_error *err);
// May name special tokens in `config`.
lt_code lt_text_read_sentencepiece(lt_tokenizer *tokenizer, lt_chars file, lt_text_class class,
                                   json_t *config, json_t *outline, lt_error *err);

// Adds a token that is given as its text, or as an object with `content` and flags.
lt_code lt_text_read_added(lt_tokenizer *tokenizer, const json_t *entry, bool special,
                           lt_error *err);

// tokenizer_config.json, with special_tokens_map.json merged in as transformers does. Refuses keys
// that are not supported. Release it even after a failure.
lt_code lt_text_read_config(lt_tokenizer *tokenizer, const char *folder, json_t **config,
                            lt_error *err);
// Takes the further added tokens and the tokens' names from the config and added_tokens.json.
lt_code lt_text_add_config_tokens(lt_tokenizer *tokenizer, const char *folder, lt_text_class class,
                                  json_t *config, lt_error *err);
lt_code lt_text_read_chat_templates(lt_tokenizer *tokenizer, const char *folder,
                                    const json_t *config, lt_error *err);

#endif
