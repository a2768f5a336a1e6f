// Fails each of the engine's allocations in turn. The linker sends them here.
#include "harness.h"

static _Thread_local long allocations_left = -1; // before one fails

static bool should_fail(void) {
    return allocations_left >= 0 && allocations_left-- == 0;
}

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *memory, size_t bytes);

void *__wrap_malloc(size_t bytes) {
    return should_fail() ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return should_fail() ? NULL : __real_calloc(count, bytes);
}

void *__wrap_realloc(void *memory, size_t bytes) {
    return should_fail() ? NULL : __real_realloc(memory, bytes);
}

static lt_code round_trip(const char *folder, lt_chars text, lt_text *decoded, lt_error *err) {
    lt_tokenizer *tokenizer;
    LT_TRY(lt_tokenizer_open(folder, &tokenizer, err));
    lt_token_ids ids;
    int32_t id;
    lt_text piece = {0};
    lt_code code = lt_tokenizer_encode(tokenizer, text.at, text.bytes, LT_TEXT_BARE, &ids, err);
    if (code == LT_OK)
        code = lt_tokenizer_single(tokenizer, " th", 3, &id, err);
    if (code == LT_OK)
        code = lt_tokenizer_piece(tokenizer, id, &piece, err);
    if (code == LT_OK) {
        cr_assert_str_eq(piece.text, " th");
        code = lt_tokenizer_decode(tokenizer, ids.ids, ids.count, decoded, err);
    }
    free(piece.text);
    free(ids.ids);
    lt_tokenizer_close(tokenizer);
    return code;
}

Test(memory, running_out_gives_an_error_or_the_right_text) {
    static const char *const cases[][2] = {{FIXTURES "/gpt_neox", "gpt_neox/expected.json"},
                                           {FIXTURES "/llama2", "llama2/expected.json"}};
    enum { TEXT_WITH_MARKS = 9 };
    json_t *texts = fixture_json("texts.json");
    const lt_chars text = lt_text_string(json_array_get(texts, TEXT_WITH_MARKS));
    for (int i = 0; i < LT_COUNT(cases); i++) {
        json_t *expected = fixture_json(cases[i][1]);
        const json_t *right = json_array_get(json_object_get(expected, "decoded"), TEXT_WITH_MARKS);
        int errors = 0;
        for (long allowed = 0, more = true; more; allowed++) {
            lt_text decoded;
            lt_error err;
            allocations_left = allowed;
            const lt_code code = round_trip(cases[i][0], text, &decoded, &err);
            more = allocations_left < 0;
            allocations_left = -1;
            if (code == LT_OK)
                assert_text(decoded, lt_text_string(right), cases[i][1]);
            else
                cr_assert(more && code == LT_RESOURCE_EXHAUSTED, "%s", err.message);
            errors += code != LT_OK;
        }
        cr_assert_gt(errors, 10);
        json_decref(expected);
    }
    json_decref(texts);
}
