// tokenizer_config.json and the files beside it, against what transformers made of them.
#include "harness.h"

TestSuite(configs, .init = make_scratch, .fini = remove_scratch);

// As configs.py does.
static void change_base(const json_t *expected) {
    char name[100];
    snprintf(name, sizeof name, "%s/tokenizer.json",
             json_string_value(json_object_get(expected, "base")));
    json_t *file = fixture_json(name), *padding = json_object_get(expected, "padding");
    json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab");
    const json_int_t size = json_integer_value(json_object_get(expected, "vocab_size"));
    for (json_int_t id = (json_int_t)json_object_size(vocab); id < size; id++) {
        snprintf(name, sizeof name, "<%d>", (int)id);
        json_object_set_new(vocab, name, json_integer(id));
    }
    if (padding)
        json_object_set_new(file, "padding", json_pack("{sO}", "pad_token", padding));
    write_json("tokenizer.json", file, 0);
    json_decref(file);
}

static void assert_names(const lt_tokenizer *tokenizer, const char *label, const json_t *expected) {
    int count;
    const lt_chat_template *templates = lt_tokenizer_chat_templates(tokenizer, &count);
    const json_t *sources = json_object_get(expected, "chat_templates");
    cr_assert_eq((size_t)count, json_object_size(sources), "%s", label);
    for (int i = 0; i < count; i++)
        cr_assert(lt_text_field_is(sources, templates[i].name, templates[i].source), "%s: %s",
                  label, templates[i].name);
    const lt_named_token *named = lt_tokenizer_named_tokens(tokenizer, &count);
    const json_t *names = json_object_get(expected, "named_tokens");
    cr_assert_eq((size_t)count, json_object_size(names), "%s", label);
    for (int i = 0; i < count; i++) {
        cr_assert(lt_text_field_is(names, named[i].name, named[i].text), "%s: %s", label,
                  named[i].name);
        lt_text piece;
        ASSERT_OK(lt_tokenizer_piece(tokenizer, named[i].id, &piece, &err));
        assert_text(piece, lt_chars_of(named[i].text), label);
    }
}

static void assert_config(const char *label, const json_t *expected) {
    lt_tokenizer *tokenizer = open_scratch();
    const lt_chars text = lt_text_string(json_object_get(expected, "text"));
    assert_ids(tokenizer, text, LT_TEXT_WHOLE, json_object_get(expected, "ids"), label);
    lt_token_ids ids;
    lt_text decoded;
    ASSERT_OK(lt_tokenizer_encode(tokenizer, text.at, text.bytes, LT_TEXT_WHOLE, &ids, &err));
    ASSERT_OK(lt_tokenizer_decode(tokenizer, ids.ids, ids.count, &decoded, &err));
    assert_text(decoded, lt_text_string(json_object_get(expected, "decoded")), label);
    free(ids.ids);
    assert_names(tokenizer, label, expected);
    lt_tokenizer_close(tokenizer);
}

Test(configs, mean_what_they_do_to_transformers) {
    json_t *cases = fixture_json("configs.json"), *expected, *content;
    const char *label, *name;
    cr_assert_gt(json_object_size(cases), 0);
    json_object_foreach(cases, label, expected) {
        reset_scratch(json_string_value(json_object_get(expected, "base")));
        if (json_object_get(expected, "vocab_size") || json_object_get(expected, "padding"))
            change_base(expected);
        json_object_foreach(json_object_get(expected, "files"), name, content) {
            write_scratch(name, lt_text_string(content));
        }
        assert_config(label, expected);
    }
    json_decref(cases);
}

// The keys that change no id, text or name. docs/tokenizers.md lists them too.
static const char *const harmless[] = {
    // Padding and truncation, which no prompt gets.
    "max_len", "model_max_length", "padding_side", "truncation_side", "model_input_names",
    "tokenizer_padding", "tokenizer_truncation", "_json_padding", "_json_truncation",
    // transformers overwrites these with the folder's own files.
    "tokenizer_file", "vocab_file", "merges_file", "name_or_path", "_commit_hash",
    // It only stores these, or uses them for offsets, Unigram models or parsing replies.
    "backend", "errors", "files_loaded", "processor_class", "response_schema", "response_template",
    "_spm_precompiled_charsmap", "tokenizer", "trim_offsets", "unk_id", "use_default_system_prompt",
    "verbose",
    // It skips this for BPE, unless the key that forces it is set, which is refused.
    "clean_up_tokenization_spaces"};

static bool is_harmless(const char *key) {
    for (int i = 0; i < LT_COUNT(harmless); i++)
        if (strcmp(key, harmless[i]) == 0)
            return true;
    return false;
}

// Whether one of the cases above gives something else without this key or file.
static bool is_honoured(json_t *cases, const json_t *name) {
    for (void *at = json_object_iter(cases); at; at = json_object_iter_next(cases, at)) {
        const json_t *shows = json_object_get(json_object_iter_value(at), "shows");
        for (size_t i = 0; i < json_array_size(shows); i++)
            if (json_equal(json_array_get(shows, i), name))
                return true;
    }
    return false;
}

static void write_config_with(const char *key) {
    json_t *config = json_pack("{sb sb}", "clean_up_tokenization_spaces", true, key, true);
    write_json("tokenizer_config.json", config, 0);
    json_decref(config);
}

Test(configs, all_that_transformers_reads_is_honoured_refused_or_harmless) {
    json_t *cases = fixture_json("configs.json"), *read = fixture_json("read_by_transformers.json");
    const json_t *keys = json_object_get(read, "keys"), *files = json_object_get(read, "files");
    cr_assert(json_array_size(keys) > 0 && json_array_size(files) > 0);
    reset_scratch("gpt2");
    for (size_t i = 0; i < json_array_size(keys); i++) {
        const char *key = json_string_value(json_array_get(keys, i));
        const bool honoured = is_honoured(cases, json_array_get(keys, i));
        cr_assert(!(honoured && is_harmless(key)), "%s changes a result", key);
        write_config_with(key);
        if (is_harmless(key)) {
            lt_tokenizer *tokenizer = open_scratch();
            assert_encodes_like(tokenizer, "gpt2");
            lt_tokenizer_close(tokenizer);
        } else if (!honoured) {
            assert_refused(LT_UNIMPLEMENTED, key);
        }
    }
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = json_string_value(json_array_get(files, i));
        if (is_honoured(cases, json_array_get(files, i)))
            continue;
        reset_scratch(NULL);
        write_scratch(name, lt_chars_of("{}"));
        assert_refused(LT_FAILED_PRECONDITION, name);
    }
    json_decref(cases);
    json_decref(read);
}

// transformers would replace these files' pipelines with Llama's.
Test(configs, a_file_stands_where_the_config_agrees_with_it_or_states_nothing) {
    static const char *const cases[][2] = {
        {"llama2", "{\"tokenizer_class\": \"LlamaTokenizer\"}"},
        {"llama2", "{\"tokenizer_class\": \"LlamaTokenizer\", \"legacy\": true}"},
        {"llama3", "{\"tokenizer_class\": \"LlamaTokenizerFast\", \"legacy\": false}"},
        {"smollm2", "{\"tokenizer_class\": \"GPT2Tokenizer\", \"add_prefix_space\": false}"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        reset_scratch(cases[i][0]);
        write_scratch("tokenizer_config.json", lt_chars_of(cases[i][1]));
        lt_tokenizer *tokenizer = open_scratch();
        char name[100];
        snprintf(name, sizeof name, "%s/expected.json", cases[i][0]);
        json_t *texts = fixture_json("texts.json"), *expected = fixture_json(name);
        for (size_t text = 2; text < 8; text++)
            assert_ids(tokenizer, lt_text_string(json_array_get(texts, text)), LT_TEXT_BARE,
                       json_array_get(json_object_get(expected, "ids"), text), cases[i][1]);
        json_decref(texts);
        json_decref(expected);
        lt_tokenizer_close(tokenizer);
    }
}

Test(configs, a_value_that_cannot_be_honoured_is_named) {
    static const char *const cases[][2] = {
        {"{\"tokenizer_class\": \"CohereTokenizer\", \"add_prefix_space\": true}",
         "`add_prefix_space` contradicts"},
        {"{\"split_special_tokens\": \"yes\"}", "`split_special_tokens` should be true or false"},
        {"{\"chat_template\": [{\"template\": \"a\"}]}", "chat_template: it should be"},
    };
    reset_scratch("gpt2");
    for (int i = 0; i < LT_COUNT(cases); i++) {
        write_scratch("tokenizer_config.json", lt_chars_of(cases[i][0]));
        assert_refused(LT_INVALID_ARGUMENT, cases[i][1]);
    }
}
