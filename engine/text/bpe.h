// A vocabulary with its merges, and the byte-pair encoding of a word by them.
//
// It starts zeroed and lives in an arena: reserve and add the tokens, then the merges, then finish.
// From then on any number of threads may read it.
#ifndef LT_TEXT_BPE_H
#define LT_TEXT_BPE_H

#include "base/arena.h"
#include "text/origins.h"

enum { LT_NO_TOKEN = -1, LT_TOKEN_ID_LIMIT = 1 << 22, LT_BPE_DIRECT_CHARACTERS = 0x180 };

// An open-addressed table of 1 + the index of each entry.
typedef struct {
    uint32_t *slots;
    size_t mask;
} lt_bpe_index;

typedef struct {
    lt_chars unknown;   // what stands for a character without a token; empty to drop those
    bool fuse_unknown;  // one of it stands for a run of them
    bool byte_fallback; // such a character is first tried as tokens like <0x0A>
    bool ignore_merges; // a word that is a token is taken whole

    struct lt_bpe_token *tokens;
    struct lt_bpe_merge *merges; // by rank
    uint32_t token_count, merge_count, id_count, spelling_bytes;
    char *spellings;
    lt_bpe_index by_spelling, by_pair;
    uint32_t *by_id; // 1 + the index of its token
    int32_t unknown_id, byte_ids[256], character_ids[LT_BPE_DIRECT_CHARACTERS];
} lt_bpe;

// The caller adds no more than it reserves.
lt_code lt_bpe_reserve_tokens(lt_bpe *bpe, size_t count, size_t bytes, lt_arena *arena,
                              lt_error *err);
void lt_bpe_add_token(lt_bpe *bpe, lt_chars spelling, int32_t id);
lt_code lt_bpe_reserve_merges(lt_bpe *bpe, size_t count, lt_arena *arena, lt_error *err);
// The merge of the first `left_bytes` of `joined` with the rest. Earlier merges go first.
lt_code lt_bpe_add_merge(lt_bpe *bpe, lt_chars joined, size_t left_bytes, lt_error *err);
lt_code lt_bpe_finish(lt_bpe *bpe, lt_arena *arena, lt_error *err);

// The id of the token with that spelling, or LT_NO_TOKEN.
int32_t lt_bpe_id(const lt_bpe *bpe, lt_chars spelling);
// Empty for an id that has no token.
lt_chars lt_bpe_spelling(const lt_bpe *bpe, int32_t id);

// Memory to use again for the next word. It starts zeroed.
typedef struct {
    lt_text_buffer symbols, heap;
} lt_bpe_scratch;

// An int32 id for each token, and an lt_text_range for each if their text was tracked.
typedef struct {
    lt_text_buffer ids, offsets;
} lt_token_buffers;

// Adds the token that stands for the bytes of `text` from `start` to `end`.
static inline void lt_token_buffers_add(lt_token_buffers *tokens, int32_t id, lt_tracked_chars text,
                                        size_t start, size_t end) {
    lt_text_buffer_add(&tokens->ids, &id, sizeof id);
    if (text.origins)
        lt_origins_repeat(lt_origin_of(text, start, end), 1, &tokens->offsets);
}

// Adds the tokens of a word. Takes time n log n.
lt_code lt_bpe_encode(const lt_bpe *bpe, lt_tracked_chars word, lt_bpe_scratch *scratch,
                      lt_token_buffers *tokens, lt_error *err);
void lt_bpe_scratch_free(lt_bpe_scratch *scratch);

#endif
