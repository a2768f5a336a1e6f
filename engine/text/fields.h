// Fields of a tokenizer's JSON objects. One that is null counts as absent.
#ifndef LT_TEXT_FIELDS_H
#define LT_TEXT_FIELDS_H

#include "text/bpe.h"

#include <jansson.h>

// NULL if the field is absent.
static inline json_t *lt_text_field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

// Empty for what is not a string.
static inline lt_chars lt_text_string(const json_t *value) {
    return json_is_string(value) ? (lt_chars){json_string_value(value), json_string_length(value)}
                                 : lt_chars_of("");
}

static inline bool lt_text_field_is(const json_t *object, const char *key, const char *string) {
    return lt_chars_equal(lt_text_string(json_object_get(object, key)), lt_chars_of(string));
}

// Some tools write the id 5 as 5.0.
static inline bool lt_text_is_id(const json_t *value) {
    const double id = json_number_value(value);
    return json_is_number(value) && id >= 0 && id < LT_TOKEN_ID_LIMIT && id == (int32_t)id;
}

// Leaves `*flag` alone if the field is absent.
static inline lt_code lt_text_field_flag(const json_t *object, const char *key, bool *flag,
                                         lt_error *err) {
    const json_t *value = lt_text_field(object, key);
    if (value && !json_is_boolean(value))
        return lt_fail(err, LT_INVALID_ARGUMENT, "`%s` should be true or false", key);
    *flag = value ? json_is_true(value) : *flag;
    return LT_OK;
}

// Points `*text` at a copy of itself, with a NUL after it.
static inline lt_code lt_text_keep(lt_arena *arena, lt_chars *text, lt_error *err) {
    const char *copy = lt_arena_copy(arena, text->at, text->bytes);
    if (!copy)
        return lt_fail_memory(err);
    text->at = copy;
    return LT_OK;
}

// A copy of a string that must be there.
static inline lt_code lt_text_field_string(const json_t *object, const char *key, lt_arena *arena,
                                           lt_chars *text, lt_error *err) {
    if (!json_is_string(json_object_get(object, key)))
        return lt_fail(err, LT_INVALID_ARGUMENT, "`%s` should be a string", key);
    *text = lt_text_string(json_object_get(object, key));
    return lt_text_keep(arena, text, err);
}

// Refuses a part of the pipeline by its type.
static inline lt_code lt_text_refuse_type(const json_t *part, lt_error *err) {
    const lt_chars type = lt_text_string(json_object_get(part, "type"));
    if (type.bytes == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "it should be an object with a `type`");
    return lt_fail(err, LT_UNIMPLEMENTED, "the type `%.*s` is not supported", LT_CHARS_SHOWN(type));
}

#endif
