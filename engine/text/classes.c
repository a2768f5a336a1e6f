#include "text/classes.h"

#include "base/util.h"
#include "text/fields.h"

#include <stdlib.h>

#define END_OF_TEXT "<|endoftext|>"
#define MARK "\xe2\x96\x81" // SentencePiece's space
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static const char QWEN2_WORDS[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|" LEAD "\\p{L}+|\\p{N}|" SYMBOLS "[\\r\\n]*|" SPACES;
static const char MISTRAL_WORDS[] =
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}|" SYMBOLS "[\\r\\n/]*|" SPACES;

static const char *const token_names[] = {"bos_token", "eos_token", "unk_token", "pad_token",
                                          "mask_token"};

static const struct {
    const char *names[4];        // without "Fast"
    const char *model_types[24]; // that have it unless a file names another
    const char *tokens[LT_COUNT(token_names)];
} classes[LT_CLASS_UNKNOWN + 1] = {
    [LT_CLASS_PLAIN] = {{"TokenizersBackend", "PreTrainedTokenizer", "PythonBackend",
                         "BloomTokenizer"},
                        {"deepseek_v2", "deepseek_v3", "ernie4_5", "flex_olmo", "glm", "glm4",
                         "glm4_moe", "glm4_moe_lite", "gpt_bigcode", "granite", "mistral",
                         "ministral", "ministral3", "mixtral", "olmo2", "olmo3", "phi3",
                         "stablelm"}},
    [LT_CLASS_GPT2] = {{"GPT2Tokenizer"},
                       {"gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"},
                       {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}},
    [LT_CLASS_GPT_NEOX] = {{"GPTNeoXTokenizer"},
                           {"gpt_neox", "mamba2", "mpt", "olmo", "olmoe"},
                           {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "<|padding|>"}},
    [LT_CLASS_QWEN2] = {{"Qwen2Tokenizer"},
                        {"qwen2", "qwen2_5_vl", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next",
                         "qwen3_vl"},
                        {NULL, END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}},
    [LT_CLASS_LLAMA] = {{"LlamaTokenizer"}, {NULL}, {"<s>", "</s>", "<unk>"}},
    [LT_CLASS_GEMMA] = {{"GemmaTokenizer"},
                        {"gemma", "gemma2", "gemma3", "gemma3_text"},
                        {"<bos>", "<eos>", "<unk>", "<pad>", "<mask>"}},
};

static bool is_among(lt_chars name, const char *const *names, int most) {
    for (int i = 0; i < most && names[i]; i++)
        if (lt_chars_equal(name, lt_chars_of(names[i])))
            return true;
    return false;
}

// LT_CLASS_UNKNOWN for a type that has none of its own.
static lt_text_class class_of_type(const json_t *model_config) {
    const lt_chars type = lt_text_string(json_object_get(model_config, "model_type"));
    lt_text_class class = 0;
    while (class < LT_CLASS_UNKNOWN &&
           !is_among(type, classes[class].model_types, LT_COUNT(classes[class].model_types)))
        class += 1;
    return class;
}

lt_text_class lt_text_class_named(const json_t *config, const json_t *model_config) {
    lt_chars name = lt_text_string(json_object_get(config, "tokenizer_class"));
    if (name.bytes == 0)
        name = lt_text_string(json_object_get(model_config, "tokenizer_class"));
    if (name.bytes == 0) {
        const lt_text_class usual = class_of_type(model_config);
        return usual == LT_CLASS_UNKNOWN ? LT_CLASS_PLAIN : usual;
    }
    if (lt_chars_end_with(name, lt_chars_of("Fast")))
        name.bytes -= strlen("Fast");
    lt_text_class class = 0;
    while (class < LT_CLASS_UNKNOWN &&
           !is_among(name, classes[class].names, LT_COUNT(classes[class].names)))
        class += 1;
    return class;
}

lt_text_class lt_text_class_chosen(const json_t *config, const json_t *model_config) {
    const json_t *code = json_object_get(config, "auto_map");
    const bool has_own_code = json_is_array(code) || lt_text_field(code, "AutoTokenizer");
    const lt_text_class usual = class_of_type(model_config);
    const bool overruled =
        usual == LT_CLASS_PLAIN || lt_text_field_is(model_config, "model_type", "qwen2");
    return overruled && !has_own_code ? usual : lt_text_class_named(config, model_config);
}

bool lt_text_class_is_byte_level(lt_text_class class) {
    return class == LT_CLASS_GPT2 || class == LT_CLASS_GPT_NEOX || class == LT_CLASS_QWEN2;
}

lt_code lt_text_class_name_tokens(lt_text_class class, json_t *config, lt_error *err) {
    for (int i = 0; i < LT_COUNT(token_names); i++)
        if (classes[class].tokens[i] && !json_object_get(config, token_names[i]) &&
            json_object_set_new(config, token_names[i], json_string(classes[class].tokens[i])) != 0)
            return lt_fail_memory(err);
    return LT_OK;
}

// These make parts of a tokenizer.json, and give NULL when memory runs out.

static json_t *plain_part(const char *type) {
    return json_pack("{ss}", "type", type);
}

static json_t *replace_part(const char *from, const char *to) {
    return json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", from, "content", to);
}

static json_t *split_part(const char *regex) {
    return json_pack("{ss ss s{ss}}", "type", "Split", "behavior", "Isolated", "pattern", "Regex",
                     regex);
}

static json_t *byte_level_part(bool prefix, bool use_regex) {
    return json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space", prefix, "use_regex",
                     use_regex);
}

static json_t *pair_part(const char *list_key, json_t *first, json_t *second) {
    return json_pack("{ss s[oo]}", "type", "Sequence", list_key, first, second);
}

static json_t *marks_decoder(bool prefix) {
    return json_pack("{ss s[ooo{ss ss si si}]}", "type", "Sequence", "decoders",
                     replace_part(MARK, " "), plain_part("ByteFallback"), plain_part("Fuse"),
                     "type", "Strip", "content", " ", "start", (int)prefix, "stop", 0);
}

static json_t *stages_of(json_t *normalizer, json_t *pre_tokenizer, json_t *decoder) {
    return json_pack("{so so so}", "normalizer", normalizer, "pre_tokenizer", pre_tokenizer,
                     "decoder", decoder);
}

static json_t *class_stages(lt_text_class class, bool prefix, bool legacy) {
    switch (class) {
    case LT_CLASS_GPT2:
    case LT_CLASS_GPT_NEOX:
        return stages_of(class == LT_CLASS_GPT2 ? json_null() : plain_part("NFC"),
                         byte_level_part(prefix, true), plain_part("ByteLevel"));
    case LT_CLASS_QWEN2:
        return stages_of(
            plain_part("NFC"),
            pair_part("pretokenizers", split_part(QWEN2_WORDS), byte_level_part(prefix, false)),
            plain_part("ByteLevel"));
    case LT_CLASS_LLAMA:
        return stages_of(json_null(),
                         json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", MARK,
                                   "prepend_scheme",
                                   !prefix  ? "never"
                                   : legacy ? "always"
                                            : "first",
                                   "split", false),
                         marks_decoder(prefix));
    case LT_CLASS_GEMMA:
        return stages_of(replace_part(" ", MARK), json_null(), marks_decoder(false));
    case LT_CLASS_PLAIN:
    case LT_CLASS_UNKNOWN:
        break;
    }
    // What SentencePiece itself does.
    json_t *prepend = json_pack("{ss ss}", "type", "Prepend", "prepend", prefix ? MARK : "");
    return stages_of(pair_part("normalizers", prepend, replace_part(" ", MARK)), json_null(),
                     marks_decoder(prefix));
}

lt_code lt_text_class_set_stages(lt_text_class class, const json_t *config, bool prefix,
                                 json_t *outline, lt_error *err) {
    bool legacy = false;
    LT_TRY(lt_text_field_flag(config, "add_prefix_space", &prefix, err));
    LT_TRY(lt_text_field_flag(config, "legacy", &legacy, err));
    const bool set = json_object_update_new(outline, class_stages(class, prefix, legacy)) == 0;
    return set ? LT_OK : lt_fail_memory(err);
}

// The first step of this type in a normaliser or a pre-tokeniser, or NULL.
static const json_t *find_part(const json_t *part, const char *list_key, const char *type) {
    const json_t *found = lt_text_field_is(part, "type", type) ? part : NULL;
    const json_t *list = json_object_get(part, list_key);
    for (size_t i = 0; !found && i < json_array_size(list); i++)
        found = find_part(json_array_get(list, i), list_key, type);
    return found;
}

static bool adds_prefix(const json_t *part) {
    return part && !json_is_false(json_object_get(part, "add_prefix_space")) &&
           !lt_text_field_is(part, "prepend_scheme", "never");
}

lt_code lt_text_class_adjust_stages(lt_text_class class, const json_t *config, json_t *outline,
                                    lt_error *err) {
    if (class == LT_CLASS_PLAIN || class == LT_CLASS_GEMMA) // These read neither key.
        return LT_OK;
    const json_t *words = json_object_get(outline, "pre_tokenizer");
    const json_t *byte_level = find_part(words, "pretokenizers", "ByteLevel");
    const bool prepends =
        find_part(json_object_get(outline, "normalizer"), "normalizers", "Prepend");
    const bool has_prefix = prepends || adds_prefix(byte_level) ||
                            adds_prefix(find_part(words, "pretokenizers", "Metaspace"));
    bool prefix = has_prefix;
    LT_TRY(lt_text_field_flag(config, "add_prefix_space", &prefix, err));
    bool differs = prefix != has_prefix;
    if (class == LT_CLASS_LLAMA && !byte_level) {
        // `legacy: true` asks for what an older file's Prepend does already.
        const json_t *legacy = lt_text_field(config, "legacy");
        differs |= prefix && (legacy || lt_text_field(config, "add_prefix_space")) &&
                   !(prepends && json_is_true(legacy));
    } else if (differs && !(lt_text_class_is_byte_level(class) && byte_level)) {
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "`add_prefix_space` contradicts tokenizer.json, and is not supported for "
                       "this `tokenizer_class` with such a file");
    }
    return differs ? lt_text_class_set_stages(class, config, prefix, outline, err) : LT_OK;
}

// transformers looks for the faulty pattern only in large tokenizers, saved before version 5 by a
// Mistral model or by no known version.
lt_code lt_text_fix_mistral_split(const json_t *config, const json_t *model_config,
                                  size_t vocab_size, json_t *outline, lt_error *err) {
    enum { LARGE_VOCAB = 100000, MENDED_VERSION = 5 };
    static const char *const mistrals[] = {"mistral", "mistral3", "ministral"};
    const lt_chars version = lt_text_string(json_object_get(model_config, "transformers_version"));
    const lt_chars type = lt_text_string(json_object_get(model_config, "model_type"));
    const bool suspect = version.bytes == 0 || (strtol(version.at, NULL, 10) < MENDED_VERSION &&
                                                is_among(type, mistrals, LT_COUNT(mistrals)));
    json_t *words = lt_text_field(outline, "pre_tokenizer");
    if (!json_is_true(json_object_get(config, "fix_mistral_regex")) || !suspect || !words ||
        vocab_size <= LARGE_VOCAB)
        return LT_OK;
    json_t *list = json_object_get(words, "pretokenizers");
    if (json_array_size(list) == 0)
        return lt_fail(err, LT_UNIMPLEMENTED,
                       "`fix_mistral_regex` is supported only for a Sequence of pre-tokenizers");
    const bool set = json_array_set_new(list, 0, split_part(MISTRAL_WORDS)) == 0;
    return set ? LT_OK : lt_fail_memory(err);
}
