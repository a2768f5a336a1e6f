// The strings and regular expressions that a tokenizer splits at or replaces.
//
//     lt_text_search_start(&search, &pattern, text);
//     while (lt_text_search_next(&search))
//         use(search.start, search.end);
//     LT_TRY(lt_text_search_check(&search, err));
//
// Any number of threads may share a pattern, each with its own search.
#ifndef LT_TEXT_PATTERN_H
#define LT_TEXT_PATTERN_H

#include "base/status.h"
#include "text/buffer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

// One of these.
typedef struct {
    pcre2_code *regex;
    bool (*character)(uint32_t character); // whether it is a match
    lt_chars literal;                      // never empty
} lt_text_pattern;

// `source` was written for Oniguruma. What PCRE2 would read another way is LT_UNIMPLEMENTED.
lt_code lt_text_pattern_compile(lt_chars source, lt_text_pattern *pattern, lt_error *err);
void lt_text_pattern_free(lt_text_pattern *pattern);

// It starts zeroed, and keeps its memory from one text to the next.
typedef struct {
    size_t start, end; // of the match

    const lt_text_pattern *pattern;
    lt_chars text;
    bool matched;
    int failure; // PCRE2's
    lt_text_buffer disguised;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} lt_text_search;

// Except for a literal, `text` must be valid UTF-8.
void lt_text_search_start(lt_text_search *search, const lt_text_pattern *pattern, lt_chars text);
bool lt_text_search_next(lt_text_search *search);
// Whether any search so far ended early.
lt_code lt_text_search_check(const lt_text_search *search, lt_error *err);
void lt_text_search_free(lt_text_search *search);

#endif
