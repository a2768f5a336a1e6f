// Every fixture, against what the `tokenizers` library made of it.
#include "harness.h"

#include <glob.h>

typedef void family_check(const char *name, const lt_tokenizer *tokenizer, const json_t *expected);

static void check_each(family_check *check) {
    glob_t found;
    cr_assert_eq(glob(FIXTURES "/*/expected.json", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *name = found.gl_pathv[i] + sizeof FIXTURES;
        json_t *expected = fixture_json(name);
        *strchr(name, '/') = '\0';
        lt_tokenizer *tokenizer = open_fixture(name);
        check(name, tokenizer, expected);
        lt_tokenizer_close(tokenizer);
        json_decref(expected);
    }
    globfree(&found);
}

static void check_encoding(const char *name, const lt_tokenizer *tokenizer,
                           const json_t *expected) {
    assert_encodes_like(tokenizer, name);
    json_t *texts = fixture_json("texts.json");
    assert_ids(tokenizer, lt_text_string(json_array_get(texts, 2)), LT_TEXT_WHOLE,
               json_object_get(expected, "with_special_tokens"), name);
    json_decref(texts);
}

Test(families, encode) {
    check_each(check_encoding);
}

static void check_lists(const char *name, const lt_tokenizer *tokenizer, const json_t *lists,
                        const json_t *texts) {
    cr_assert_gt(json_array_size(lists), 0);
    for (size_t i = 0; i < json_array_size(lists); i++) {
        const json_t *list = json_array_get(lists, i);
        int32_t ids[256];
        cr_assert_leq(json_array_size(list), (size_t)LT_COUNT(ids));
        for (size_t j = 0; j < json_array_size(list); j++)
            ids[j] = (int32_t)json_integer_value(json_array_get(list, j));
        lt_text text;
        ASSERT_OK(lt_tokenizer_decode(tokenizer, ids, json_array_size(list), &text, &err));
        assert_text(text, lt_text_string(json_array_get(texts, i)), name);
    }
}

static void check_decoding(const char *name, const lt_tokenizer *tokenizer,
                           const json_t *expected) {
    check_lists(name, tokenizer, json_object_get(expected, "ids"),
                json_object_get(expected, "decoded"));
    check_lists(name, tokenizer, json_object_get(expected, "jumbled_ids"),
                json_object_get(expected, "jumbled_decoded"));
}

Test(families, decode) {
    check_each(check_decoding);
}

static void check_pieces(const char *name, const lt_tokenizer *tokenizer, const json_t *expected) {
    const json_t *pieces = json_object_get(expected, "pieces");
    cr_assert_gt(json_array_size(pieces), 0);
    for (int32_t id = 0; id < (int32_t)json_array_size(pieces); id++) {
        lt_text piece;
        lt_error err;
        if (lt_tokenizer_piece(tokenizer, id, &piece, &err))
            cr_assert_fail("%s", err.message);
        assert_text(piece, lt_text_string(json_array_get(pieces, (size_t)id)), name);
    }
}

Test(families, show_each_token_as_it_reads_after_another) {
    check_each(check_pieces);
}

// A byte-level decoder repairs a text just as a stream does, so the parts add up to the whole.
static void check_stream(const lt_tokenizer *tokenizer, const json_t *ids, lt_chars expected) {
    lt_text_stream stream = {0};
    lt_text_buffer all = {0};
    for (size_t i = 0; i < json_array_size(ids); i++) {
        lt_text part;
        ASSERT_OK(lt_text_stream_push(&stream, tokenizer,
                                      (int32_t)json_integer_value(json_array_get(ids, i)),
                                      i + 1 == json_array_size(ids), &part, &err));
        lt_text_buffer_add(&all, part.text, part.bytes);
        free(part.text);
    }
    lt_text_buffer_add(&all, "", 1);
    assert_text((lt_text){all.data, all.bytes - 1}, expected, "stream");
}

Test(families, streams_add_up_to_the_decoded_text) {
    static const char *const keys[][2] = {{"ids", "decoded"}, {"jumbled_ids", "jumbled_decoded"}};
    lt_tokenizer *tokenizer = open_fixture("gpt2");
    json_t *expected = fixture_json("gpt2/expected.json");
    for (int k = 0; k < LT_COUNT(keys); k++) {
        const json_t *lists = json_object_get(expected, keys[k][0]);
        for (size_t i = 0; i < json_array_size(lists); i++) {
            const lt_chars text =
                lt_text_string(json_array_get(json_object_get(expected, keys[k][1]), i));
            if (strlen(text.at) == text.bytes) // A stream shows a NUL otherwise.
                check_stream(tokenizer, json_array_get(lists, i), text);
        }
    }
    json_decref(expected);
    lt_tokenizer_close(tokenizer);
}
