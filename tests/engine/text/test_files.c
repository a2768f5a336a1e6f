// Folders as people save them, and the ones that are refused.
#include "harness.h"

#include "text/pattern.h"

#include <iconv.h>
#include <unistd.h>

TestSuite(files, .init = make_scratch, .fini = remove_scratch);

static void assert_scratch_encodes_like(const char *fixture) {
    lt_tokenizer *tokenizer = open_scratch();
    assert_encodes_like(tokenizer, fixture);
    lt_tokenizer_close(tokenizer);
}

Test(files, the_layout_of_the_json_changes_nothing) {
    // Sorting puts the merges before the vocabulary, and the model among the other parts.
    static const size_t layouts[] = {JSON_INDENT(2), JSON_SORT_KEYS,
                                     JSON_ENSURE_ASCII | JSON_ESCAPE_SLASH};
    static const char *const fixtures[][2] = {{"qwen2", "qwen2/tokenizer.json"},
                                              {"llama2", "llama2/tokenizer.json"}};
    for (int f = 0; f < LT_COUNT(fixtures); f++) {
        json_t *json = fixture_json(fixtures[f][1]);
        for (int i = 0; i < LT_COUNT(layouts); i++) {
            write_json("tokenizer.json", json, layouts[i]);
            assert_scratch_encodes_like(fixtures[f][0]);
        }
        json_decref(json);
    }
}

// Saves a fixture's file with a byte-order mark and CRLF.
static void write_as_on_windows(const char *source, const char *encoding) {
    const lt_text file = fixture_text(source);
    lt_text_buffer marked = {0};
    lt_text_buffer_add_chars(&marked, lt_chars_of("\xef\xbb\xbf"));
    for (size_t i = 0; i < file.bytes; i++) {
        lt_text_buffer_add(&marked, "\r", file.text[i] == '\n');
        lt_text_buffer_add(&marked, &file.text[i], 1);
    }
    static char saved[1 << 17];
    char *from = marked.data, *to = saved;
    size_t room = sizeof saved;
    iconv_t converter = iconv_open(encoding, "UTF-8");
    cr_assert_eq(iconv(converter, &from, &marked.bytes, &to, &room), 0);
    iconv_close(converter);
    write_scratch(strchr(source, '/') + 1, (lt_chars){saved, (size_t)(to - saved)});
    free(marked.data);
    free(file.text);
}

Test(files, a_byte_order_mark_and_crlf_change_nothing) {
    static const char *const encodings[] = {"UTF-8", "UTF-16LE", "UTF-16BE"};
    for (int i = 0; i < LT_COUNT(encodings); i++) {
        reset_scratch(NULL);
        write_scratch("config.json", lt_chars_of("{\"model_type\": \"gpt2\"}"));
        write_as_on_windows("tables/vocab.json", encodings[i]);
        write_as_on_windows("tables/merges.txt", encodings[i]);
        assert_scratch_encodes_like("gpt2");
        write_scratch("config.json", lt_chars_of("{}"));
        write_as_on_windows("gemma/tokenizer.json", encodings[i]);
        assert_scratch_encodes_like("gemma");
    }
}

// Writes a fixture's tokenizer.json with another's fields merged in, and ' for each ".
static void write_patched(const char *source, const char *patch) {
    char text[400];
    snprintf(text, sizeof text, "%s", patch);
    for (char *at = text; (at = strchr(at, '\''));)
        *at = '"';
    json_t *json = fixture_json(source), *changes = json_loads(text, 0, NULL);
    cr_assert(changes && json_object_update_recursive(json, changes) == 0, "%s", patch);
    write_json("tokenizer.json", json, 0);
    json_decref(changes);
    json_decref(json);
}

Test(files, older_spellings_and_batch_settings_change_nothing) {
    write_patched("gpt2/tokenizer.json",
                  "{'model': {'type': null, 'continuing_subword_prefix': '', 'dropout': 0.0},"
                  " 'pre_tokenizer': {'use_regex': null}, 'truncation': {'max_length': 2},"
                  " 'padding': {'strategy': {'Fixed': 99}}}");
    assert_scratch_encodes_like("gpt2");
    write_patched(
        "unknowns/tokenizer.json",
        "{'pre_tokenizer': {'prepend_scheme': null, 'split': null, 'add_prefix_space': true}}");
    assert_scratch_encodes_like("unknowns");
    write_patched("gpt2/tokenizer.json", "{'model': {'vocab': {'a': 64.0}}}");
    write_scratch("tokenizer_config.json",
                  lt_chars_of("{\"model_max_length\": 1000000000000000019884624838656}"));
    assert_scratch_encodes_like("gpt2");
}

#define SPLIT(regex)                                                                           \
    "{'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex \
    "'}}}"

Test(files, what_is_not_implemented_is_refused_by_name) {
    static const char *const cases[][2] = {
        {"{'model': {'type': 'Unigram', 'vocab': [['a', -1.5]]}}", "model: the type `Unigram`"},
        {"{'model': {'dropout': 0.1}}", "`dropout`"},
        {"{'model': {'end_of_word_suffix': '</w>'}}", "`end_of_word_suffix`"},
        {"{'model': {'continuing_subword_prefix': '##'}}", "`continuing_subword_prefix`"},
        {"{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'Precompiled'}]}}",
         "normalizer: the type `Precompiled`"},
        {"{'pre_tokenizer': {'type': 'NFC'}}", "pre_tokenizer: the type `NFC`"},
        {"{'decoder': {'type': 'WordPiece'}}", "decoder: the type `WordPiece`"},
        {"{'decoder': {'type': 'Replace', 'pattern': {'Regex': 'a'}, 'content': ''}}", "`Regex`"},
        {"{'post_processor': {'type': 'BertProcessing'}}", "`BertProcessing`"},
        {"{'pre_tokenizer': {'type': 'Split', 'behavior': 'Odd'}}", "`Odd`"},
        {"{'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'Digits'},"
         " {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'first'}]}}",
         "`first`"},
        {SPLIT("a|\\\\w+"), "`\\w+`"},
        {SPLIT("\\\\h"), "`\\h`"},
        {SPLIT("\\\\p{Han}"), "`\\p{Han}`"},
        {SPLIT("\\\\p{N}{1,3}+"), "`}+`"},
        {SPLIT("[a[^bc]]"), "`[^bc]]`"},
        {SPLIT("[[:alpha:]]"), "`[:alpha:]]`"},
        {SPLIT("[[a]-z]"), "`]-z]`"},
        {SPLIT("[a[b[c]]]"), "`[c]]]`"},
        {SPLIT("[a-z&&b]"), "`&&b]`"},
        {SPLIT("(?m:.)"), "`(?m:.)`"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        write_patched("gpt2/tokenizer.json", cases[i][0]);
        assert_refused(LT_UNIMPLEMENTED, cases[i][1]);
    }
}

// BLOOM's pattern, and what `tokenizers` finds with it.
Test(files, a_class_inside_another_adds_its_characters) {
    static const char *const matches[] = {"a[b]", "c", "d", " e", "f", "g", " h"};
    const lt_chars text = lt_chars_of("a[b] (c|d), e…f。g!\n h");
    lt_text_pattern pattern = {0};
    ASSERT_OK(lt_text_pattern_compile(lt_chars_of(" ?[^(\\s|[.,!?…。，、।۔،])]+"), &pattern, &err));
    lt_text_search search = {0};
    lt_text_search_start(&search, &pattern, text);
    for (int i = 0; i < LT_COUNT(matches); i++) {
        cr_assert(lt_text_search_next(&search));
        cr_expect(
            lt_chars_equal(lt_chars_slice(text, search.start, search.end), lt_chars_of(matches[i])),
            "match %d", i);
    }
    cr_expect_not(lt_text_search_next(&search));
    lt_text_search_free(&search);
    lt_text_pattern_free(&pattern);
}

Test(files, a_faulty_part_is_named) {
    static const char *const cases[][2] = {
        {"{'model': {'vocab': []}}", "vocabulary should be"},
        {"{'model': {'vocab': {'new': -1}}}", "the id of `new`"},
        {"{'model': {'vocab': {'new': 99999999999}}}", "the id of `new`"},
        {"{'model': {'vocab': {'new': 1.5}}}", "the id of `new`"},
        {"{'model': {'merges': null}}", "`merges` should be a list"},
        {"{'model': {'merges': ['a b c']}}", "merges[0]: a merge should be two tokens"},
        {"{'model': {'merges': [['a']]}}", "a merge should be two tokens"},
        {"{'model': {'merges': [['~', '~']]}}", "the token `~~`"},
        {"{'model': {'byte_fallback': 'yes'}}", "`byte_fallback` should be true or false"},
        {"{'added_tokens': [{'id': 3}]}", "added_tokens: each token"},
        {"{'post_processor': {'type': 'TemplateProcessing', 'single': []}}", "the text once"},
        {"{'post_processor': {'type': 'TemplateProcessing', 'single': [{'SpecialToken': {'id': "
         "'x'}}]}}",
         "no ids for `x`"},
        {"{'post_processor': {'type': 'RobertaProcessing', 'cls': ['a']}}", "`cls` should be"},
        {"{'normalizer': 3}", "normalizer: it should be an object"},
        {SPLIT("(a"), "not valid"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        write_patched("gpt2/tokenizer.json", cases[i][0]);
        assert_refused(LT_INVALID_ARGUMENT, cases[i][1]);
    }
}

Test(files, a_pattern_that_backtracks_badly_ends_in_an_error) {
    write_patched("gpt2/tokenizer.json", SPLIT("(?:a|aa)+[bc]"));
    lt_tokenizer *tokenizer = open_scratch();
    char text[100];
    lt_token_ids ids;
    ASSERT_FAILS(lt_tokenizer_encode(tokenizer, memset(text, 'a', sizeof text), sizeof text,
                                     LT_TEXT_WHOLE, &ids, &err),
                 LT_RESOURCE_EXHAUSTED, "send token ids");
    lt_tokenizer_close(tokenizer);
}

Test(files, a_pattern_that_outgrows_the_jit_stack_still_matches) {
    write_patched("gpt2/tokenizer.json", SPLIT("(~|\\\\d\\\\d)+"));
    lt_tokenizer *tokenizer = open_scratch();
    static char text[20000];
    lt_token_ids ids;
    ASSERT_OK(lt_tokenizer_encode(tokenizer, memset(text, '~', sizeof text), sizeof text,
                                  LT_TEXT_WHOLE, &ids, &err));
    cr_assert_eq(ids.count, sizeof text);
    free(ids.ids);
    lt_tokenizer_close(tokenizer);
}

Test(files, a_truncated_file_is_refused) {
    const lt_text file = fixture_text("llama2/tokenizer.json");
    for (size_t bytes = 0; bytes < file.bytes - 1; bytes += bytes + 99 < file.bytes ? 97 : 1) {
        write_scratch("tokenizer.json", (lt_chars){file.text, bytes});
        assert_refused(LT_INVALID_ARGUMENT, bytes ? "tokenizer.json: not valid JSON" : "empty");
    }
    free(file.text);
}

Test(files, only_a_folder_without_any_tokenizer_file_has_none) {
    lt_tokenizer *tokenizer;
    ASSERT_OK(lt_tokenizer_open(scratch, &tokenizer, &err));
    cr_assert_null(tokenizer);

    write_scratch("tekken.json", lt_chars_of("{}"));
    assert_refused(LT_FAILED_PRECONDITION, "has tekken.json but no tokenizer.json");
    reset_scratch("tables");
    write_scratch("config.json", lt_chars_of("{\"model_type\": \"llama\"}"));
    assert_refused(LT_FAILED_PRECONDITION, "save both into a new folder");
    write_scratch("tokenizer_config.json", lt_chars_of("{\"tokenizer_class\": \"GPT2Tokenizer\"}"));
    write_scratch("merges.txt", lt_chars_of(""));
    assert_refused(LT_INVALID_ARGUMENT, "merges.txt: it holds no merges");
    cr_assert(chdir(scratch) == 0 && unlink("merges.txt") == 0);
    assert_refused(LT_FAILED_PRECONDITION, "merges.txt: there is no such file");

    cr_assert_eq(symlink("gone", "tokenizer.json"), 0);
    assert_refused(LT_FAILED_PRECONDITION, "links to a file that is gone");
    reset_scratch(NULL);
    write_scratch("tokenizer.json", lt_chars_of("version https://git-lfs.github.com/spec/v1\n"));
    assert_refused(LT_FAILED_PRECONDITION, "git lfs pull");
}

Test(files, a_sentencepiece_model_that_cannot_be_followed_is_refused) {
    reset_scratch("unigram");
    assert_refused(LT_UNIMPLEMENTED, "tokenizer.model: its `model_type` is Unigram");
    write_scratch("tokenizer.model", lt_chars_of("IQ== 0\nIg== 1\n"));
    assert_refused(LT_INVALID_ARGUMENT, "tiktoken");
    write_scratch("tokenizer.model", lt_chars_of("version https://git-lfs.github.com/spec/v1\n"));
    assert_refused(LT_FAILED_PRECONDITION, "git lfs pull");
    const lt_text file = fixture_text("sentencepiece/tokenizer.model");
    for (size_t bytes = 0; bytes < file.bytes; bytes += bytes + 300 < file.bytes ? 97 : 1) {
        write_scratch("tokenizer.model", (lt_chars){file.text, bytes});
        assert_refused(LT_INVALID_ARGUMENT, "cut short");
    }
    free(file.text);
}

Test(files, a_broken_config_is_not_passed_over) {
    reset_scratch("gpt2");
    write_scratch("tokenizer_config.json", lt_chars_of("{\"eos_token\": "));
    assert_refused(LT_INVALID_ARGUMENT, "tokenizer_config.json: not valid JSON");
    reset_scratch("gpt2");
    write_scratch("chat_template.jinja", lt_chars_of("caf\xe9"));
    assert_refused(LT_INVALID_ARGUMENT, "chat_template.jinja: it is not UTF-8");
}
