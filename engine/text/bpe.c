#include "text/bpe.h"

#include "base/map.h"
#include "base/utf8.h"
#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct lt_bpe_token {
    uint32_t offset, bytes; // in `spellings`
    int32_t id;
} token;

typedef struct lt_bpe_merge {
    int32_t left, right, id;
} merge;

// The index is at most half full, since most pairs that are looked up have no merge.
static bool make_index(lt_bpe_index *index, size_t count, lt_arena *arena) {
    size_t slots = 2;
    while (slots < 2 * count)
        slots *= 2;
    *index = (lt_bpe_index){LT_NEW(arena, uint32_t, slots), slots - 1};
    return index->slots;
}

static lt_chars spelling_of(const lt_bpe *bpe, uint32_t slot) {
    const token *entry = &bpe->tokens[slot - 1];
    return (lt_chars){bpe->spellings + entry->offset, entry->bytes};
}

// The token's slot, or the free slot where it belongs.
static uint32_t *find_token(const lt_bpe *bpe, lt_chars spelling) {
    for (size_t i = lt_hash(spelling.at, spelling.bytes);; i++) {
        uint32_t *slot = &bpe->by_spelling.slots[i & bpe->by_spelling.mask];
        if (!*slot || lt_chars_equal(spelling_of(bpe, *slot), spelling))
            return slot;
    }
}

static uint32_t *find_merge(const lt_bpe *bpe, int32_t left, int32_t right) {
    for (size_t i = lt_mix((uint64_t)left << 32 | (uint32_t)right);; i++) {
        uint32_t *slot = &bpe->by_pair.slots[i & bpe->by_pair.mask];
        if (!*slot ||
            (bpe->merges[*slot - 1].left == left && bpe->merges[*slot - 1].right == right))
            return slot;
    }
}

int32_t lt_bpe_id(const lt_bpe *bpe, lt_chars spelling) {
    const uint32_t slot = *find_token(bpe, spelling);
    return slot ? bpe->tokens[slot - 1].id : LT_NO_TOKEN;
}

lt_chars lt_bpe_spelling(const lt_bpe *bpe, int32_t id) {
    const uint32_t slot = (uint32_t)id < bpe->id_count ? bpe->by_id[id] : 0;
    return slot ? spelling_of(bpe, slot) : lt_chars_of("");
}

lt_code lt_bpe_reserve_tokens(lt_bpe *bpe, size_t count, size_t bytes, lt_arena *arena,
                              lt_error *err) {
    bpe->tokens = LT_NEW(arena, token, count + 1);
    bpe->spellings = LT_NEW(arena, char, bytes + 1);
    const bool made = bpe->tokens && bpe->spellings && make_index(&bpe->by_spelling, count, arena);
    return made ? LT_OK : lt_fail_memory(err);
}

void lt_bpe_add_token(lt_bpe *bpe, lt_chars spelling, int32_t id) {
    uint32_t *slot = find_token(bpe, spelling);
    if (!*slot) {
        memcpy(bpe->spellings + bpe->spelling_bytes, spelling.at, spelling.bytes);
        bpe->tokens[bpe->token_count] = (token){bpe->spelling_bytes, (uint32_t)spelling.bytes};
        bpe->spelling_bytes += (uint32_t)spelling.bytes;
        *slot = ++bpe->token_count;
    }
    bpe->tokens[*slot - 1].id = id;
    bpe->id_count = (uint32_t)lt_max(bpe->id_count, id + 1);
}

lt_code lt_bpe_reserve_merges(lt_bpe *bpe, size_t count, lt_arena *arena, lt_error *err) {
    bpe->merges = LT_NEW(arena, merge, count + 1);
    return bpe->merges && make_index(&bpe->by_pair, count, arena) ? LT_OK : lt_fail_memory(err);
}

lt_code lt_bpe_add_merge(lt_bpe *bpe, lt_chars joined, size_t left_bytes, lt_error *err) {
    const lt_chars parts[] = {lt_chars_slice(joined, 0, left_bytes),
                              lt_chars_slice(joined, left_bytes, joined.bytes), joined};
    int32_t ids[LT_COUNT(parts)];
    for (int i = 0; i < LT_COUNT(parts); i++) {
        ids[i] = lt_bpe_id(bpe, parts[i]);
        if (ids[i] == LT_NO_TOKEN)
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "a merge needs the token `%.*s`, which the vocabulary lacks",
                           LT_CHARS_SHOWN(parts[i]));
    }
    bpe->merges[bpe->merge_count++] = (merge){ids[0], ids[1], ids[2]};
    *find_merge(bpe, ids[0], ids[1]) = bpe->merge_count; // A repeat takes the later rank.
    return LT_OK;
}

lt_code lt_bpe_finish(lt_bpe *bpe, lt_arena *arena, lt_error *err) {
    bpe->by_id = LT_NEW(arena, uint32_t, bpe->id_count + 1);
    if (!bpe->by_id)
        return lt_fail_memory(err);
    for (uint32_t i = 0; i < bpe->token_count; i++)
        bpe->by_id[bpe->tokens[i].id] = i + 1;
    char spelling[8];
    for (int byte = 0; byte < LT_COUNT(bpe->byte_ids); byte++) {
        snprintf(spelling, sizeof spelling, "<0x%02X>", (unsigned char)byte);
        bpe->byte_ids[byte] = lt_bpe_id(bpe, lt_chars_of(spelling));
    }
    for (int character = 0; character < LT_COUNT(bpe->character_ids); character++) {
        const size_t bytes = lt_utf8_encode((uint32_t)character, spelling);
        bpe->character_ids[character] = lt_bpe_id(bpe, (lt_chars){spelling, bytes});
    }
    bpe->unknown_id = bpe->unknown.bytes ? lt_bpe_id(bpe, bpe->unknown) : LT_NO_TOKEN;
    return LT_OK;
}

// A word's tokens so far, linked by index. One that has been merged away has no id.
typedef struct {
    int32_t id, previous, next;
    uint32_t start, end; // its bytes of the word
} symbol;

static void add_symbol(lt_text_buffer *symbols, int32_t id, size_t start, size_t end) {
    const int32_t index = (int32_t)(symbols->bytes / sizeof(symbol));
    const symbol added = {id, index - 1, index + 1, (uint32_t)start, (uint32_t)end};
    lt_text_buffer_add(symbols, &added, sizeof added);
}

static bool add_as_bytes(const lt_bpe *bpe, lt_chars character, size_t at,
                         lt_text_buffer *symbols) {
    for (size_t i = 0; i < character.bytes; i++)
        if (bpe->byte_ids[(unsigned char)character.at[i]] == LT_NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.bytes; i++)
        add_symbol(symbols, bpe->byte_ids[(unsigned char)character.at[i]], at + i, at + i + 1);
    return true;
}

// As in Hugging Face's tokenizers, an unknown token is added only at the next known character, so
// fallback bytes may come before it.
static lt_code spell(const lt_bpe *bpe, lt_chars word, lt_text_buffer *symbols, lt_error *err) {
    bool waiting = false;
    size_t unknown_start = 0, unknown_end = 0;
    for (size_t at = 0, length; at < word.bytes; at += length) {
        uint32_t code = 0;
        length = lt_utf8_decode(word.at + at, word.bytes - at, &code);
        const lt_chars character = {word.at + at, length};
        const int32_t id =
            code < LT_BPE_DIRECT_CHARACTERS ? bpe->character_ids[code] : lt_bpe_id(bpe, character);
        if (id != LT_NO_TOKEN) {
            if (waiting)
                add_symbol(symbols, bpe->unknown_id, unknown_start, unknown_end);
            waiting = false;
            add_symbol(symbols, id, at, at + length);
        } else if (!(bpe->byte_fallback && add_as_bytes(bpe, character, at, symbols)) &&
                   bpe->unknown.bytes > 0) {
            if (bpe->unknown_id == LT_NO_TOKEN)
                return lt_fail(
                    err, LT_INVALID_ARGUMENT,
                    "the tokenizer has no token for U+%04X, and its vocabulary lacks its "
                    "unknown token `%.*s`; leave that character out",
                    code, LT_CHARS_SHOWN(bpe->unknown));
            if (waiting && !bpe->fuse_unknown)
                add_symbol(symbols, bpe->unknown_id, unknown_start, unknown_end);
            unknown_start = waiting && bpe->fuse_unknown ? unknown_start : at;
            unknown_end = at + length;
            waiting = true;
        }
    }
    if (waiting)
        add_symbol(symbols, bpe->unknown_id, unknown_start, unknown_end);
    return symbols->failed ? lt_fail_memory(err) : LT_OK;
}

// The merges that could be made, as a binary heap of rank << 32 | position.
typedef struct {
    const lt_bpe *bpe;
    symbol *symbols;
    int32_t count;
    uint64_t *heap;
    size_t candidates;
} merger;

// 1 + the rank of the merge of a symbol with the next, or 0.
static uint32_t merge_at(const merger *word, int32_t position) {
    if (position < 0)
        return 0;
    const symbol *left = &word->symbols[position];
    if (left->id == LT_NO_TOKEN || left->next == word->count)
        return 0;
    return *find_merge(word->bpe, left->id, word->symbols[left->next].id);
}

static void offer(merger *word, int32_t position) {
    const uint32_t slot = merge_at(word, position);
    if (!slot)
        return;
    const uint64_t key = (uint64_t)(slot - 1) << 32 | (uint32_t)position;
    size_t at = word->candidates++;
    for (; at > 0 && word->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        word->heap[at] = word->heap[(at - 1) / 2];
    word->heap[at] = key;
}

static uint64_t take_best(merger *word) {
    uint64_t *heap = word->heap;
    const uint64_t best = heap[0], last = heap[--word->candidates];
    size_t at = 0;
    for (size_t child = 1; child < word->candidates; at = child, child = 2 * at + 1) {
        child += heap[child + 1] < heap[child]; // One past the end is `last`, which ends the loop.
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

static void merge_all(merger *word) {
    const merge *merges = word->bpe->merges;
    for (int32_t position = 0; position < word->count; position++)
        offer(word, position);
    while (word->candidates > 0) {
        const uint64_t best = take_best(word);
        const int32_t position = (int32_t)(best & UINT32_MAX), id = merges[best >> 32].id;
        const uint32_t now = merge_at(word, position);
        if (!now || merges[now - 1].id != id)
            continue; // Another merge has changed this pair.
        symbol *left = &word->symbols[position], *right = &word->symbols[left->next];
        *left = (symbol){id, left->previous, right->next, left->start, right->end};
        right->id = LT_NO_TOKEN;
        if (left->next < word->count)
            word->symbols[left->next].previous = position;
        offer(word, left->previous);
        offer(word, position);
    }
}

lt_code lt_bpe_encode(const lt_bpe *bpe, lt_tracked_chars word, lt_bpe_scratch *scratch,
                      lt_token_buffers *tokens, lt_error *err) {
    const int32_t whole = bpe->ignore_merges ? lt_bpe_id(bpe, word.chars) : LT_NO_TOKEN;
    if (whole != LT_NO_TOKEN) {
        lt_token_buffers_add(tokens, whole, word, 0, word.chars.bytes);
        return LT_OK;
    }
    scratch->symbols.bytes = 0;
    LT_TRY(spell(bpe, word.chars, &scratch->symbols, err));
    if (!scratch->symbols.data) // Every character so far has been dropped.
        return LT_OK;
    // Each symbol is offered once, and each merge takes one candidate and offers two.
    const size_t count = scratch->symbols.bytes / sizeof(symbol);
    merger merged = {bpe, (symbol *)scratch->symbols.data, (int32_t)count,
                     lt_text_buffer_room(&scratch->heap, 2 * count * sizeof(uint64_t))};
    if (!merged.heap)
        return lt_fail_memory(err);
    merge_all(&merged);
    for (int32_t at = 0; at < merged.count; at = merged.symbols[at].next) {
        const symbol *found = &merged.symbols[at];
        lt_token_buffers_add(tokens, found->id, word, found->start, found->end);
    }
    return LT_OK;
}

void lt_bpe_scratch_free(lt_bpe_scratch *scratch) {
    free(scratch->symbols.data);
    free(scratch->heap.data);
}
