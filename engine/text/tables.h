// Reads a BPE model's two tables, the vocabulary and then the merges.
#ifndef LT_TEXT_TABLES_H
#define LT_TEXT_TABLES_H

#include "text/bpe.h"

#include <jansson.h>

lt_code lt_text_read_vocab(json_t *vocab, lt_bpe *bpe, lt_arena *arena, lt_error *err);
// Each merge is "a b", or ["a", "b"].
lt_code lt_text_read_merges(const json_t *merges, lt_bpe *bpe, lt_arena *arena, lt_error *err);
// Each merge is a line, as in merges.txt.
lt_code lt_text_read_merge_lines(lt_chars file, lt_bpe *bpe, lt_arena *arena, lt_error *err);

#endif
