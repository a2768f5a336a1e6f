#include "text/added.h"

#include "base/utf8.h"
#include "base/util.h"
#include "text/fields.h"

lt_code lt_added_put(lt_added_tokens *added, lt_added_token token, const lt_bpe *bpe,
                     lt_arena *arena, lt_error *err) {
    if (token.content.bytes == 0)
        return LT_OK;
    LT_TRY(lt_text_keep(arena, &token.content, err));
    void **slot = lt_map_slot(&added->by_content, arena, token.content.at, token.content.bytes);
    if (!slot)
        return lt_fail_memory(err);
    lt_added_token *kept = *slot;
    token.id = kept ? kept->id : lt_bpe_id(bpe, token.content);
    token.special |= kept && kept->special; // As in the library, nothing undoes that.
    if (token.id == LT_NO_TOKEN) {
        token.id = (int32_t)lt_max(added->next_id, bpe->token_count);
        added->next_id = token.id + 1;
    }
    if (!kept) {
        kept = LT_NEW(arena, lt_added_token, 1);
        lt_added_token **listed = kept ? LT_PUSH(arena, &added->all) : NULL;
        if (!listed)
            return lt_fail_memory(err);
        *slot = *listed = kept;
    }
    *kept = token;
    return LT_OK;
}

static lt_code spell(lt_added_token *token, const lt_text_steps *normalizer, lt_arena *arena,
                     lt_error *err) {
    token->spelling = token->content;
    if (!token->normalized)
        return LT_OK;
    lt_text_flow flow = {0};
    lt_pieces_add(&flow.pieces, token->content);
    lt_code code = lt_text_flow_run(&flow, normalizer, err);
    token->spelling = lt_text_buffer_chars(&flow.pieces.text);
    if (code == LT_OK)
        code = lt_text_keep(arena, &token->spelling, err);
    lt_text_flow_free(&flow);
    return code;
}

static int by_spelling(const void *left, const void *right) {
    const lt_added_token *a = *(const lt_added_token *const *)left;
    const lt_added_token *b = *(const lt_added_token *const *)right;
    const int64_t a_bytes = (int64_t)a->spelling.bytes, b_bytes = (int64_t)b->spelling.bytes;
    const int order = memcmp(a->spelling.at, b->spelling.at, (size_t)lt_min(a_bytes, b_bytes));
    return order ? order : a_bytes != b_bytes ? (int)(a_bytes - b_bytes) : a->id - b->id;
}

lt_code lt_added_finish(lt_added_tokens *added, const lt_text_steps *normalizer, bool split_special,
                        lt_arena *arena, lt_error *err) {
    lt_added_set *sets[] = {&added->raw, &added->normalized};
    for (int i = 0; i < LT_COUNT(sets); i++) {
        sets[i]->split_special = split_special;
        sets[i]->sorted = LT_NEW(arena, const lt_added_token *, added->all.count + 1);
        if (!sets[i]->sorted)
            return lt_fail_memory(err);
    }
    for (int i = 0; i < added->all.count; i++) {
        lt_added_token *token = added->all.items[i];
        LT_TRY(spell(token, normalizer, arena, err));
        void **slot = lt_map_slot(&added->by_id, arena, &token->id, sizeof token->id);
        if (!slot)
            return lt_fail_memory(err);
        *slot = token;
        lt_added_set *set = sets[token->normalized];
        if (token->spelling.bytes > 0) {
            set->sorted[set->count++] = token;
            set->first_bytes[(unsigned char)token->spelling.at[0]] = true;
        }
    }
    for (int i = 0; i < LT_COUNT(sets); i++)
        qsort(sets[i]->sorted, sets[i]->count, sizeof *sets[i]->sorted, by_spelling);
    return LT_OK;
}

// Among tokens that share `depth` bytes, the first whose next byte is at least `byte`.
static size_t first_from(const lt_added_set *set, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const lt_chars spelling = set->sorted[middle]->spelling;
        if (spelling.bytes == depth || (unsigned char)spelling.at[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const lt_added_token *longest_at(const lt_added_set *set, lt_chars text, size_t at) {
    const lt_added_token *longest = NULL;
    for (size_t depth = 0, low = 0, high = set->count; at + depth < text.bytes; depth++) {
        const int byte = (unsigned char)text.at[at + depth];
        low = first_from(set, low, high, depth, byte);
        high = first_from(set, low, high, depth, byte + 1);
        if (low == high)
            break;
        if (set->sorted[low]->spelling.bytes == depth + 1)
            longest = set->sorted[low];
    }
    return longest;
}

typedef bool character_test(uint32_t character);

// The length of the character after `at` if it passes the test, and otherwise 0.
static size_t after(lt_chars text, size_t at, character_test *test) {
    uint32_t character;
    const size_t length = lt_utf8_decode(text.at + at, text.bytes - at, &character);
    return length > 0 && test(character) ? length : 0;
}

static size_t before(lt_chars text, size_t at, character_test *test) {
    while (at > 0)
        if ((text.at[--at] & 0xc0) != 0x80)
            return after(text, at, test);
    return 0;
}

// Finds the next token that counts. It ends at `searched`.
static const lt_added_token *find_next(lt_added_search *search) {
    const lt_chars text = search->text;
    while (search->set->count > 0 && search->searched < text.bytes) {
        const size_t start = search->searched;
        const bool may_start = search->set->first_bytes[(unsigned char)text.at[start]];
        const lt_added_token *token = may_start ? longest_at(search->set, text, start) : NULL;
        search->searched += token ? token->spelling.bytes : 1;
        if (!token || (token->special && search->set->split_special))
            continue;
        if (!token->single_word || !(before(text, start, lt_unicode_is_word) ||
                                     after(text, search->searched, lt_unicode_is_word)))
            return token;
    }
    return NULL;
}

// Remembers the last answer, so that a run of spaces is read once however many tokens it holds.
static size_t skip_spaces(lt_added_search *search, size_t at) {
    if (at > search->spaces_end) {
        for (size_t length; (length = after(search->text, at, lt_unicode_is_space)) > 0;)
            at += length;
        search->spaces_end = at;
    }
    return search->spaces_end;
}

bool lt_added_next(lt_added_search *search, lt_chars *plain, int32_t *id) {
    const lt_chars text = search->text;
    const size_t from = search->taken;
    const lt_added_token *token = find_next(search);
    if (!token) {
        *plain = lt_chars_slice(text, from, text.bytes);
        *id = LT_NO_TOKEN;
        search->taken = text.bytes;
        return from < text.bytes;
    }
    // As in Hugging Face's tokenizers, a token is found even among spaces that the previous token
    // absorbed.
    size_t start = search->searched - token->spelling.bytes;
    if (token->lstrip)
        for (size_t length;
             start > from && (length = before(text, start, lt_unicode_is_space)) > 0;)
            start -= length;
    search->token_start = start;
    search->taken = token->rstrip ? skip_spaces(search, search->searched) : search->searched;
    *plain = lt_chars_slice(text, from, start > from ? start : from);
    *id = token->lstrip && from >= search->taken ? LT_NO_TOKEN : token->id;
    return true;
}
