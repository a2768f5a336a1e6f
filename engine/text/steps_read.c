// Turns tokenizer.json's normalisers, pre-tokenisers and decoders into steps.
#include "text/steps.h"

#include "base/utf8.h"
#include "base/util.h"
#include "text/fields.h"

enum { MOST_STEPS = 64 };

// What ByteLevel splits by.
static const char GPT2_WORDS[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
// In Hugging Face's tokenizers, Digits uses Rust's classes and not Oniguruma's, so it also knows
// the numbers of Unicode 17.
static const char DIGIT[] = "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]";

typedef struct {
    lt_text_stage stage;
    lt_text_steps *steps;
    lt_arena *arena;
    lt_error *err;
    bool joined; // a decoder has made one piece of the whole text
} reader;

static lt_code add(reader *in, lt_text_step step) {
    if (in->steps->count == MOST_STEPS)
        return lt_fail(in->err, LT_INVALID_ARGUMENT, "it has more than %d steps", MOST_STEPS);
    lt_text_step *added = LT_PUSH(in->arena, in->steps);
    if (!added)
        return lt_fail_memory(in->err);
    *added = step;
    return LT_OK;
}

static lt_code add_with_regex(reader *in, lt_text_step step, lt_chars regex) {
    LT_TRY(add(in, step));
    return lt_text_pattern_compile(regex, &in->steps->items[in->steps->count - 1].pattern, in->err);
}

static lt_code add_with_pattern(reader *in, lt_text_step step, const json_t *part) {
    const json_t *pattern = json_object_get(part, "pattern");
    const json_t *regex = json_object_get(pattern, "Regex");
    // A decoder's pieces may be parts of characters, which PCRE2 cannot search.
    if (regex && in->stage == LT_DECODER)
        return lt_fail(in->err, LT_UNIMPLEMENTED, "a `Regex` pattern is not supported here");
    if (json_is_string(regex))
        return add_with_regex(in, step, lt_text_string(regex));
    step.pattern.literal = lt_text_string(json_object_get(pattern, "String"));
    if (step.pattern.literal.bytes == 0)
        return lt_fail(in->err, LT_INVALID_ARGUMENT,
                       "`pattern` should hold a `Regex`, or a `String` that is not empty");
    LT_TRY(lt_text_keep(in->arena, &step.pattern.literal, in->err));
    return add(in, step);
}

static lt_code read_character(reader *in, const json_t *part, const char *key, lt_chars *text) {
    uint32_t character;
    LT_TRY(lt_text_field_string(part, key, in->arena, text, in->err));
    if (text->bytes == 0 || lt_utf8_decode(text->at, text->bytes, &character) != text->bytes)
        return lt_fail(in->err, LT_INVALID_ARGUMENT, "`%s` should be one character", key);
    return LT_OK;
}

static lt_code read_count(reader *in, const json_t *part, const char *key, size_t *count) {
    const json_t *value = json_object_get(part, key);
    if (!json_is_number(value) || json_number_value(value) < 0 || json_number_value(value) > 1e9)
        return lt_fail(in->err, LT_INVALID_ARGUMENT, "`%s` should be a count", key);
    *count = (size_t)json_number_value(value);
    return LT_OK;
}

static lt_code read_normal_form(reader *in, const json_t *part) {
    const char *name = lt_text_string(json_object_get(part, "type")).at;
    const lt_normal_form form = {.compatible = strchr(name, 'K'), .composed = strchr(name, 'C')};
    return add(in, (lt_text_step){LT_TEXT_NORMALIZE, .form = form});
}

static lt_code read_replace(reader *in, const json_t *part) {
    lt_text_step step = {LT_TEXT_REPLACE};
    LT_TRY(lt_text_field_string(part, "content", in->arena, &step.text, in->err));
    return add_with_pattern(in, step, part);
}

static lt_code read_prepend(reader *in, const json_t *part) {
    lt_text_step step = {LT_TEXT_PREPEND, .whole_only = true};
    LT_TRY(lt_text_field_string(part, "prepend", in->arena, &step.text, in->err));
    return add(in, step);
}

static lt_code read_lowercase(reader *in, const json_t *part) {
    (void)part;
    return add(in, (lt_text_step){LT_TEXT_LOWERCASE});
}

static lt_code read_behavior(reader *in, const json_t *part, lt_split_behavior *behavior) {
#define BEHAVIOR_NAME(constant, name) name,
    static const char *const behaviors[] = {LT_SPLIT_BEHAVIORS(BEHAVIOR_NAME)};
    for (int i = 0; i < LT_COUNT(behaviors); i++) {
        *behavior = i;
        if (lt_text_field_is(part, "behavior", behaviors[i]))
            return LT_OK;
    }
    return lt_fail(in->err, LT_UNIMPLEMENTED, "the behavior `%s` is not supported",
                   lt_text_string(json_object_get(part, "behavior")).at);
}

static lt_code read_split(reader *in, const json_t *part) {
    lt_text_step step = {LT_TEXT_SPLIT};
    LT_TRY(lt_text_field_flag(part, "invert", &step.invert, in->err));
    LT_TRY(read_behavior(in, part, &step.behavior));
    return add_with_pattern(in, step, part);
}

static lt_code read_punctuation(reader *in, const json_t *part) {
    lt_text_step step = {LT_TEXT_SPLIT, .pattern.character = lt_unicode_is_punctuation};
    if (lt_text_field(part, "behavior"))
        LT_TRY(read_behavior(in, part, &step.behavior));
    return add(in, step);
}

static lt_code read_digits(reader *in, const json_t *part) {
    bool individual = false;
    LT_TRY(lt_text_field_flag(part, "individual_digits", &individual, in->err));
    const lt_split_behavior behavior = individual ? LT_SPLIT_ISOLATED : LT_SPLIT_CONTIGUOUS;
    return add_with_regex(in, (lt_text_step){LT_TEXT_SPLIT, .behavior = behavior},
                          lt_chars_of(DIGIT));
}

static lt_text_step prefix_step(lt_chars text, bool first_only) {
    return (lt_text_step){LT_TEXT_PREPEND, .text = text, .unless_present = true,
                          .first_only = first_only, .whole_only = true};
}

static lt_code read_byte_level(reader *in, const json_t *part) {
    bool prefix = true, use_regex = true;
    LT_TRY(lt_text_field_flag(part, "add_prefix_space", &prefix, in->err));
    LT_TRY(lt_text_field_flag(part, "use_regex", &use_regex, in->err));
    if (prefix)
        LT_TRY(add(in, prefix_step(lt_chars_of(" "), false)));
    if (use_regex)
        LT_TRY(add_with_regex(in, (lt_text_step){LT_TEXT_SPLIT}, lt_chars_of(GPT2_WORDS)));
    return add(in, (lt_text_step){LT_TEXT_BYTES_TO_CHARS});
}

typedef struct {
    lt_chars mark;
    bool prefix, first_only, split;
} metaspace;

// Older files say `add_prefix_space` where newer ones have `prepend_scheme`.
static lt_code read_metaspace_fields(reader *in, const json_t *part, metaspace *fields) {
    *fields = (metaspace){.prefix = true, .split = true};
    LT_TRY(read_character(in, part, "replacement", &fields->mark));
    LT_TRY(lt_text_field_flag(part, "add_prefix_space", &fields->prefix, in->err));
    LT_TRY(lt_text_field_flag(part, "split", &fields->split, in->err));
    const json_t *scheme = lt_text_field(part, "prepend_scheme");
    if (lt_text_field_is(part, "prepend_scheme", "never"))
        fields->prefix = false;
    else if (lt_text_field_is(part, "prepend_scheme", "first"))
        fields->first_only = true;
    else if (scheme && !lt_text_field_is(part, "prepend_scheme", "always"))
        return lt_fail(in->err, LT_UNIMPLEMENTED, "the prepend_scheme `%s` is not supported",
                       lt_text_string(scheme).at);
    return LT_OK;
}

static lt_text_step replace_step(lt_chars from, lt_chars to) {
    return (lt_text_step){LT_TEXT_REPLACE, .pattern.literal = from, .text = to};
}

static lt_code read_metaspace(reader *in, const json_t *part) {
    metaspace fields;
    LT_TRY(read_metaspace_fields(in, part, &fields));
    // Hugging Face's tokenizers would here track which pieces came from the text's first character,
    // and we do not.
    if (fields.prefix && fields.first_only && in->steps->count > 0)
        return lt_fail(in->err, LT_UNIMPLEMENTED,
                       "the prepend_scheme `first` is not supported after another pre-tokenizer");
    LT_TRY(add(in, replace_step(lt_chars_of(" "), fields.mark)));
    if (fields.prefix)
        LT_TRY(add(in, prefix_step(fields.mark, fields.first_only)));
    if (!fields.split)
        return LT_OK;
    return add(in, (lt_text_step){LT_TEXT_SPLIT, .pattern.literal = fields.mark,
                                  .behavior = LT_SPLIT_WITH_NEXT});
}

static lt_code read_metaspace_decoder(reader *in, const json_t *part) {
    metaspace fields;
    LT_TRY(read_metaspace_fields(in, part, &fields));
    if (fields.prefix) { // The first token loses every mark, not only a leading one.
        lt_text_step drop = replace_step(fields.mark, lt_chars_of(""));
        drop.first_only = true;
        LT_TRY(add(in, drop));
    }
    return add(in, replace_step(fields.mark, lt_chars_of(" ")));
}

static lt_code read_fuse(reader *in, const json_t *part) {
    (void)part;
    in->joined = true;
    return add(in, (lt_text_step){LT_TEXT_JOIN, .text = lt_chars_of("")});
}

static lt_code read_byte_level_decoder(reader *in, const json_t *part) {
    LT_TRY(add(in, (lt_text_step){LT_TEXT_CHARS_TO_BYTES}));
    LT_TRY(read_fuse(in, part));
    return add(in, (lt_text_step){LT_TEXT_REPAIR, .whole_only = true});
}

static lt_code read_byte_fallback(reader *in, const json_t *part) {
    (void)part;
    return add(in, (lt_text_step){LT_TEXT_BYTE_TOKENS});
}

static lt_code read_strip(reader *in, const json_t *part) {
    lt_text_step step = {LT_TEXT_STRIP, .whole_only = in->joined};
    LT_TRY(read_character(in, part, "content", &step.text));
    LT_TRY(read_count(in, part, "start", &step.left));
    LT_TRY(read_count(in, part, "stop", &step.right));
    return add(in, step);
}

static const struct {
    lt_text_stage stage;
    const char *type;
    lt_code (*read)(reader *in, const json_t *part);
} kinds[] = {
    {LT_NORMALIZER, "Lowercase", read_lowercase},
    {LT_NORMALIZER, "NFC", read_normal_form},
    {LT_NORMALIZER, "NFD", read_normal_form},
    {LT_NORMALIZER, "NFKC", read_normal_form},
    {LT_NORMALIZER, "NFKD", read_normal_form},
    {LT_NORMALIZER, "Prepend", read_prepend},
    {LT_NORMALIZER, "Replace", read_replace},
    {LT_PRE_TOKENIZER, "ByteLevel", read_byte_level},
    {LT_PRE_TOKENIZER, "Digits", read_digits},
    {LT_PRE_TOKENIZER, "Metaspace", read_metaspace},
    {LT_PRE_TOKENIZER, "Punctuation", read_punctuation},
    {LT_PRE_TOKENIZER, "Split", read_split},
    {LT_DECODER, "ByteFallback", read_byte_fallback},
    {LT_DECODER, "ByteLevel", read_byte_level_decoder},
    {LT_DECODER, "Fuse", read_fuse},
    {LT_DECODER, "Metaspace", read_metaspace_decoder},
    {LT_DECODER, "Replace", read_replace},
    {LT_DECODER, "Strip", read_strip},
};

static const struct {
    const char *key, *list_key;
} stages[LT_TEXT_STAGES] = {
    [LT_NORMALIZER] = {"normalizer", "normalizers"},
    [LT_PRE_TOKENIZER] = {"pre_tokenizer", "pretokenizers"},
    [LT_DECODER] = {"decoder", "decoders"},
};

// jansson limits how deep sequences nest.
static lt_code read_part(reader *in, const json_t *part) {
    for (int i = 0; i < LT_COUNT(kinds); i++)
        if (kinds[i].stage == in->stage && lt_text_field_is(part, "type", kinds[i].type))
            return kinds[i].read(in, part) ? lt_error_context(in->err, "%s", kinds[i].type) : LT_OK;
    if (!lt_text_field_is(part, "type", "Sequence"))
        return lt_text_refuse_type(part, in->err);
    const char *key = stages[in->stage].list_key;
    const json_t *list = json_object_get(part, key);
    if (!json_is_array(list))
        return lt_fail(in->err, LT_INVALID_ARGUMENT, "a Sequence should have a list `%s`", key);
    for (size_t i = 0; i < json_array_size(list); i++)
        LT_TRY(read_part(in, json_array_get(list, i)));
    return LT_OK;
}

lt_code lt_text_steps_read(const json_t *file, lt_text_stage stage, lt_arena *arena,
                           lt_text_steps *steps, lt_error *err) {
    reader in = {stage, steps, arena, err};
    const json_t *part = lt_text_field(file, stages[stage].key);
    if (part)
        return read_part(&in, part) ? lt_error_context(err, "%s", stages[stage].key) : LT_OK;
    if (stage == LT_DECODER)
        return add(&in, (lt_text_step){LT_TEXT_JOIN, .text = lt_chars_of(" ")});
    return LT_OK;
}

void lt_text_steps_free(lt_text_steps *steps) {
    for (int i = 0; i < steps->count; i++)
        lt_text_pattern_free(&steps->items[i].pattern);
}
