// transformers' tokenizer classes. A class gives the default names of the special tokens, the
// meaning of `add_prefix_space` and `legacy`, and the pipeline of a tokenizer that has no
// tokenizer.json.
#ifndef LT_TEXT_CLASSES_H
#define LT_TEXT_CLASSES_H

#include "base/status.h"

#include <jansson.h>
#include <stdbool.h>

typedef enum {
    LT_CLASS_PLAIN, // TokenizersBackend, which takes a tokenizer.json as it is
    LT_CLASS_GPT2,
    LT_CLASS_GPT_NEOX,
    LT_CLASS_QWEN2,
    LT_CLASS_LLAMA,
    LT_CLASS_GEMMA,
    LT_CLASS_UNKNOWN,
} lt_text_class;

// The class that tokenizer_config.json or config.json names, or else that of the model's type.
lt_text_class lt_text_class_named(const json_t *config, const json_t *model_config);
// The one that AutoTokenizer uses, which overrules some names.
lt_text_class lt_text_class_chosen(const json_t *config, const json_t *model_config);

bool lt_text_class_is_byte_level(lt_text_class class);

// Adds to `config` the special tokens that it does not name and the class does.
lt_code lt_text_class_name_tokens(lt_text_class class, json_t *config, lt_error *err);

// Puts the class's own normaliser, pre-tokeniser and decoder in `outline`, which is laid out as a
// tokenizer.json. `prefix` is for a config that does not state `add_prefix_space`.
lt_code lt_text_class_set_stages(lt_text_class class, const json_t *config, bool prefix,
                                 json_t *outline, lt_error *err);

// Changes the stages of a tokenizer.json where the config states that they are otherwise.
lt_code lt_text_class_adjust_stages(lt_text_class class, const json_t *config, json_t *outline,
                                    lt_error *err);

// Honours `fix_mistral_regex` in the same way.
lt_code lt_text_fix_mistral_split(const json_t *config, const json_t *model_config,
                                  size_t vocab_size, json_t *outline, lt_error *err);

#endif
