// What tokenizer.h promises beyond the library's results.
#include "harness.h"

#include <pthread.h>

#define FFFD "\xef\xbf\xbd"

// A quadratic step would take hours over a long text.
TestSuite(calls, .timeout = 300);

// The id of a token of a fixture's vocabulary, by its spelling there.
static int32_t id_of(const char *file, const char *spelling) {
    json_t *json = fixture_json(file);
    const json_t *id =
        json_object_get(json_object_get(json_object_get(json, "model"), "vocab"), spelling);
    cr_assert(id, "%s lacks %s", file, spelling);
    const int32_t value = (int32_t)json_integer_value(id);
    json_decref(json);
    return value;
}

static void assert_round_trip(const lt_tokenizer *tokenizer, lt_chars text, lt_text_role role,
                              lt_chars expected) {
    lt_token_ids ids;
    lt_text decoded;
    ASSERT_OK(lt_tokenizer_encode(tokenizer, text.at, text.bytes, role, &ids, &err));
    ASSERT_OK(lt_tokenizer_decode(tokenizer, ids.ids, ids.count, &decoded, &err));
    assert_text(decoded, expected, "round trip");
    free(ids.ids);
}

Test(calls, special_tokens_are_never_doubled) {
    static const char *const cases[][3] = {
        {"llama3", "", "<|begin_of_text|>"},
        {"llama3", "<|begin_of_text|>Hi", "<|begin_of_text|>Hi"},
        {"llama3", "Hi<|begin_of_text|>", "<|begin_of_text|>Hi<|begin_of_text|>"},
        {"gemma", "<bos>the", "<bos>the"},
        {"llama2_normalized_tokens", "<s> the", "<s> the"},
        {"flags", "<s> Hi", "<s> Hi</s>"},
        {"flags", " Hi</s>", "<s> Hi</s>"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_tokenizer *tokenizer = open_fixture(cases[i][0]);
        assert_round_trip(tokenizer, lt_chars_of(cases[i][1]), LT_TEXT_WHOLE,
                          lt_chars_of(cases[i][2]));
        lt_tokenizer_close(tokenizer);
    }
}

Test(calls, a_text_that_goes_on_gets_no_closing_tokens) {
    lt_tokenizer *tokenizer = open_fixture("flags");
    assert_round_trip(tokenizer, lt_chars_of(" Hi"), LT_TEXT_OPENING, lt_chars_of("<s> Hi"));
    assert_round_trip(tokenizer, lt_chars_of("Hi"), LT_TEXT_CONTINUATION, lt_chars_of("Hi"));
    lt_tokenizer_close(tokenizer);
}

// Cuts the library's ids of a text before each token. The rest spells a continuation.
static void check_continuations(const char *fixture, size_t text_index) {
    char name[100];
    snprintf(name, sizeof name, "%s/expected.json", fixture);
    json_t *expected = fixture_json(name);
    json_t *ids = json_array_get(json_object_get(expected, "ids"), text_index);
    lt_tokenizer *tokenizer = open_fixture(fixture);
    while (json_array_remove(ids, 0) == 0) {
        lt_text_buffer rest = {0};
        for (size_t i = 0; i < json_array_size(ids); i++) {
            const size_t id = (size_t)json_integer_value(json_array_get(ids, i));
            lt_text_buffer_add_chars(
                &rest, lt_text_string(json_array_get(json_object_get(expected, "pieces"), id)));
        }
        lt_text_buffer_add(&rest, "", 1);
        assert_ids(tokenizer, lt_chars_of(rest.data), LT_TEXT_CONTINUATION, ids, fixture);
        free(rest.data);
    }
    lt_tokenizer_close(tokenizer);
    json_decref(expected);
}

Test(calls, a_continuation_gets_the_ids_that_it_has_in_the_whole_text) {
    enum { SENTENCE = 2, WITH_SPECIAL_TOKENS = 18 };
    static const char *const fixtures[] = {"llama2", "mistral", "gemma", "unknowns", "flags"};
    for (int i = 0; i < LT_COUNT(fixtures); i++)
        check_continuations(fixtures[i], SENTENCE);
    check_continuations("mistral", WITH_SPECIAL_TOKENS);
}

Test(calls, a_continuation_may_be_a_normalised_token) {
    lt_tokenizer *tokenizer = open_fixture("llama2_normalized_tokens");
    json_t *ids = json_pack("[i]", id_of("llama2_normalized_tokens/tokenizer.json", "</s>"));
    assert_ids(tokenizer, lt_chars_of("</s>"), LT_TEXT_CONTINUATION, ids, "</s>");
    json_decref(ids);
    lt_tokenizer_close(tokenizer);
}

Test(calls, a_single_token_is_read_as_in_the_middle_of_a_text) {
    static const char *const cases[][3] = {
        {"gpt2", " th", "Ġth"},    {"gpt2", "e ", "eĠ"}, // No text encodes to it.

        {"flags", "a", "a"},       {"llama3", " zebra", "Ġzebra"},
        {"llama2", " th", "▁th"},  {"llama2", "a", "a"},
        {"llama2", "~", "<0x7E>"}, {"mistral", "a", "a"},
        {"mistral", " ", "▁"},     {"llama2_normalized_tokens", "<s>", "<s>"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        char file[100];
        snprintf(file, sizeof file, "%s/tokenizer.json", cases[i][0]);
        lt_tokenizer *tokenizer = open_fixture(cases[i][0]);
        int32_t id;
        ASSERT_OK(lt_tokenizer_single(tokenizer, cases[i][1], strlen(cases[i][1]), &id, &err));
        cr_assert_eq(id, id_of(file, cases[i][2]), "%s: `%s`", cases[i][0], cases[i][1]);
        lt_tokenizer_close(tokenizer);
    }
}

Test(calls, what_is_not_one_token_is_refused) {
    lt_tokenizer *tokenizer = open_fixture("gpt2"), *lossy = open_fixture("unknowns");
    int32_t id;
    ASSERT_FAILS(lt_tokenizer_single(tokenizer, "a~", 2, &id, &err), LT_INVALID_ARGUMENT,
                 "2 tokens, not one: \"a\" (64), \"~\" (93)");
    ASSERT_FAILS(lt_tokenizer_single(tokenizer, NULL, 0, &id, &err), LT_INVALID_ARGUMENT,
                 "no token reads");
    ASSERT_FAILS(lt_tokenizer_single(lossy, "~", 1, &id, &err), LT_INVALID_ARGUMENT,
                 "no token reads \"~\"");
    lt_tokenizer_close(tokenizer);
    lt_tokenizer_close(lossy);
}

Test(calls, a_stream_holds_back_only_what_may_become_a_character) {
    static const struct {
        const char *spelling, *text;
        bool last;
    } pushes[] = {
        {"▁th", " th"},         {"<0xF0>", ""},     {"<0x9F>", ""},
        {"<0x99>", ""},         {"<0x82>", "🙂"}, {"<0xE6>", ""},
        {"a", FFFD "a"},        {"<0x80>", FFFD},   {"<0xED>", ""},
        {"<0xA0>", FFFD FFFD},  {"<0x00>", FFFD},   {"<0xE0>", ""},
        {"<0xA4>", FFFD, true}, {"a", "a"},
    };
    lt_tokenizer *tokenizer = open_fixture("llama2");
    lt_text_stream stream = {0};
    for (int i = 0; i < LT_COUNT(pushes); i++) {
        lt_text text;
        const int32_t id = id_of("llama2/tokenizer.json", pushes[i].spelling);
        ASSERT_OK(lt_text_stream_push(&stream, tokenizer, id, pushes[i].last, &text, &err));
        assert_text(text, lt_chars_of(pushes[i].text), pushes[i].spelling);
    }
    lt_tokenizer_close(tokenizer);
}

Test(calls, an_id_without_a_token_has_no_text) {
    static const int32_t ids[] = {-1, INT32_MIN, 100000, INT32_MAX};
    lt_tokenizer *tokenizer = open_fixture("llama2");
    lt_text text;
    ASSERT_OK(lt_tokenizer_decode(tokenizer, ids, LT_COUNT(ids), &text, &err));
    assert_text(text, lt_chars_of(""), "decode");
    ASSERT_OK(lt_tokenizer_piece(tokenizer, -1, &text, &err));
    assert_text(text, lt_chars_of(""), "piece");
    lt_tokenizer_close(tokenizer);
}

Test(calls, bad_text_is_refused) {
    static const char *const bad[] = {"a\xff", "\xe6\x9d", "\xed\xa0\x80", "\xc0\x80"};
    lt_tokenizer *tokenizer = open_fixture("qwen2");
    lt_token_ids ids;
    for (int i = 0; i < LT_COUNT(bad); i++)
        ASSERT_FAILS(
            lt_tokenizer_encode(tokenizer, bad[i], strlen(bad[i]), LT_TEXT_WHOLE, &ids, &err),
            LT_INVALID_ARGUMENT, "UTF-8");
    char *huge = calloc(LT_TEXT_LIMIT + 1, 1);
    ASSERT_FAILS(lt_tokenizer_encode(tokenizer, huge, LT_TEXT_LIMIT + 1, LT_TEXT_WHOLE, &ids, &err),
                 LT_RESOURCE_EXHAUSTED, "limit");
    free(huge);
    lt_tokenizer_close(tokenizer);
}

static void repeat(lt_text_buffer *buffer, const char *unit, size_t times) {
    for (size_t i = 0; i < times; i++)
        lt_text_buffer_add_chars(buffer, lt_chars_of(unit));
}

Test(calls, a_megabyte_in_one_word_is_encoded) {
    static const char *const cases[][2] = {
        {"gpt2", "the"},         {"llama3", " "},  {"olmo2", "\t\xe3\x80\x80"},
        {"mistral_tekken", "A"}, {"gemma", "the"}, {"gpt2", "\xf0\xae\xaf\xb0"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_text_buffer text = {0};
        repeat(&text, cases[i][1], (1 << 20) / strlen(cases[i][1]));
        repeat(&text, "!", 1);
        lt_tokenizer *tokenizer = open_fixture(cases[i][0]);
        assert_round_trip(tokenizer, lt_text_buffer_chars(&text), LT_TEXT_BARE,
                          lt_text_buffer_chars(&text));
        lt_tokenizer_close(tokenizer);
        free(text.data);
    }
}

// NFC puts the dot below, of class 220, before the dot above, of class 230. Neither joins a q.
Test(calls, a_megabyte_of_combining_marks_is_put_in_order) {
    enum { PAIRS = 1 << 18 };
    lt_text_buffer text = {0}, ordered = {0};
    repeat(&text, "q", 1);
    repeat(&text, "\u0307\u0323", PAIRS);
    repeat(&ordered, "q", 1);
    repeat(&ordered, "\u0323", PAIRS);
    repeat(&ordered, "\u0307", PAIRS);
    lt_tokenizer *tokenizer = open_fixture("qwen2");
    assert_round_trip(tokenizer, lt_text_buffer_chars(&text), LT_TEXT_BARE,
                      lt_text_buffer_chars(&ordered));
    lt_tokenizer_close(tokenizer);
    free(text.data);
    free(ordered.data);
}

typedef struct {
    const lt_tokenizer *tokenizer;
    lt_chars text;
    lt_token_ids ids;
    lt_error err;
} encoding;

static void *encode_on_thread(void *argument) {
    encoding *job = argument;
    lt_tokenizer_encode(job->tokenizer, job->text.at, job->text.bytes, LT_TEXT_WHOLE, &job->ids,
                        &job->err);
    return NULL;
}

Test(calls, threads_share_a_tokenizer) {
    lt_tokenizer *tokenizer = open_fixture("qwen2");
    lt_text_buffer text = {0};
    repeat(&text, "It's 12 nai\u0308ve <|endoftext|>\n", 2000);
    encoding alone = {tokenizer, lt_text_buffer_chars(&text)}, jobs[] = {alone, alone, alone};
    pthread_t threads[LT_COUNT(jobs)];
    encode_on_thread(&alone);
    cr_assert_gt(alone.ids.count, 0);
    for (int i = 0; i < LT_COUNT(jobs); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, encode_on_thread, &jobs[i]), 0);
    for (int i = 0; i < LT_COUNT(jobs); i++) {
        pthread_join(threads[i], NULL);
        cr_assert_eq(jobs[i].ids.count, alone.ids.count);
        cr_assert_arr_eq(jobs[i].ids.ids, alone.ids.ids, alone.ids.count * sizeof(int32_t));
        free(jobs[i].ids.ids);
    }
    free(alone.ids.ids);
    free(text.data);
    lt_tokenizer_close(tokenizer);
}
