#include "text/tables.h"

#include "text/fields.h"

#include <stdlib.h>

lt_code lt_text_read_vocab(json_t *vocab, lt_bpe *bpe, lt_arena *arena, lt_error *err) {
    if (!json_is_object(vocab))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the vocabulary should be a JSON object, of tokens and their ids");
    const char *spelling;
    json_t *id;
    size_t bytes = 0;
    json_object_foreach(vocab, spelling, id) {
        bytes += strlen(spelling);
    }
    LT_TRY(lt_bpe_reserve_tokens(bpe, json_object_size(vocab), bytes, arena, err));
    json_object_foreach(vocab, spelling, id) {
        if (!lt_text_is_id(id))
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "the id of `%.80s` should be an integer from 0 to %d", spelling,
                           LT_TOKEN_ID_LIMIT - 1);
        lt_bpe_add_token(bpe, lt_chars_of(spelling), (int32_t)json_number_value(id));
    }
    return LT_OK;
}

static lt_code fail_merge(lt_error *err) {
    return lt_fail(err, LT_INVALID_ARGUMENT, "a merge should be two tokens");
}

// `joined` is scratch memory, which one merge after another uses.
static lt_code add_pair(lt_chars left, lt_chars right, lt_text_buffer *joined, lt_bpe *bpe,
                        lt_error *err) {
    joined->bytes = 0;
    lt_text_buffer_add_chars(joined, left);
    lt_text_buffer_add_chars(joined, right);
    if (joined->failed)
        return lt_fail_memory(err);
    return lt_bpe_add_merge(bpe, lt_text_buffer_chars(joined), left.bytes, err);
}

static lt_code add_spaced(lt_chars text, lt_text_buffer *joined, lt_bpe *bpe, lt_error *err) {
    if (lt_chars_start_with(text, lt_chars_of("#version")))
        return LT_OK;
    const char *space = memchr(text.at, ' ', text.bytes);
    if (!space || space != memrchr(text.at, ' ', text.bytes))
        return fail_merge(err);
    const size_t left = (size_t)(space - text.at);
    return add_pair(lt_chars_slice(text, 0, left), lt_chars_slice(text, left + 1, text.bytes),
                    joined, bpe, err);
}

static lt_code add_listed(const json_t *merge, lt_text_buffer *joined, lt_bpe *bpe, lt_error *err) {
    if (json_is_string(merge))
        return add_spaced(lt_text_string(merge), joined, bpe, err);
    const json_t *left = json_array_get(merge, 0), *right = json_array_get(merge, 1);
    if (json_array_size(merge) != 2 || !json_is_string(left) || !json_is_string(right))
        return fail_merge(err);
    return add_pair(lt_text_string(left), lt_text_string(right), joined, bpe, err);
}

lt_code lt_text_read_merges(const json_t *merges, lt_bpe *bpe, lt_arena *arena, lt_error *err) {
    if (!json_is_array(merges))
        return lt_fail(err, LT_INVALID_ARGUMENT, "`merges` should be a list");
    lt_code code = lt_bpe_reserve_merges(bpe, json_array_size(merges), arena, err);
    lt_text_buffer joined = {0};
    for (size_t i = 0; code == LT_OK && i < json_array_size(merges); i++)
        if (add_listed(json_array_get(merges, i), &joined, bpe, err))
            code = lt_error_context(err, "merges[%zu]", i);
    free(joined.data);
    return code;
}

static bool is_blank(char character) {
    return character == ' ' || character == '\t';
}

// Takes the first line off `rest`, and returns it without the blanks at its ends.
static lt_chars take_line(lt_chars *rest) {
    size_t start = 0, end = 0;
    while (end < rest->bytes && rest->at[end] != '\n' && rest->at[end] != '\r')
        end++;
    const lt_chars line = lt_chars_slice(*rest, 0, end);
    *rest = lt_chars_slice(*rest, end, rest->bytes);
    const size_t ending = lt_chars_start_with(*rest, lt_chars_of("\r\n")) ? 2 : rest->bytes > 0;
    *rest = lt_chars_slice(*rest, ending, rest->bytes);
    while (start < end && is_blank(line.at[start]))
        start++;
    while (end > start && is_blank(line.at[end - 1]))
        end--;
    return lt_chars_slice(line, start, end);
}

lt_code lt_text_read_merge_lines(lt_chars file, lt_bpe *bpe, lt_arena *arena, lt_error *err) {
    size_t spaces = 0; // Every merge has one.
    for (size_t i = 0; i < file.bytes; i++)
        spaces += file.at[i] == ' ';
    if (spaces == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "it holds no merges; copy or download it again");
    lt_code code = lt_bpe_reserve_merges(bpe, spaces, arena, err);
    lt_text_buffer joined = {0};
    for (size_t number = 1; code == LT_OK && file.bytes > 0; number++) {
        const lt_chars line = take_line(&file);
        if (line.bytes > 0 && add_spaced(line, &joined, bpe, err))
            code = lt_error_context(err, "line %zu", number);
    }
    free(joined.data);
    return code;
}
