#include "text/pattern.h"

#include "base/utf8.h"
#include "base/util.h"
#include "text/unicode.h"

#include <ctype.h>

// The families' patterns backtrack over one run of characters a few times, and need no stack. These
// limits are for a pattern that does worse.
enum { BASE_STEPS = 1000 * 1000, STEPS_PER_BYTE = 32, HEAP_KIB = 256 << 10 };

static bool is_one_of(char character, const char *set) {
    return character != '\0' && strchr(set, character);
}

static bool starts(lt_chars text, const char *start) {
    return lt_chars_start_with(text, lt_chars_of(start));
}

// The length of the escape that starts `rest`, or 0 if the two engines may differ on it.
static size_t common_escape(lt_chars rest) {
    if (rest.bytes < 2)
        return 0;
    if (!isalnum((unsigned char)rest.at[1]) || is_one_of(rest.at[1], "sSdDrntfAz"))
        return 2;
    const char *close = memchr(rest.at, '}', rest.bytes);
    const size_t length = close ? (size_t)(close - rest.at) + 1 : 0;
    if (starts(rest, "\\x{"))
        return length;
    // Only general categories: for a script, PCRE2 also takes what other scripts share with it.
    const bool property = starts(rest, "\\p{") || starts(rest, "\\P{");
    const bool category = length == 5 || (length == 6 && islower((unsigned char)rest.at[4]));
    return property && category && is_one_of(rest.at[3], "LMNPSZC") ? length : 0;
}

static size_t common_group(lt_chars rest) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (int i = 0; i < LT_COUNT(openings); i++)
        if (starts(rest, openings[i]))
            return strlen(openings[i]);
    return starts(rest, "(?") || starts(rest, "(*") ? 0 : 1;
}

// The same for any construct of a pattern. Oniguruma intersects classes, and reads {1,3}+
// as a repeat of a repeat and {3}? as an optional one.
static size_t common_construct(lt_chars rest, bool in_class) {
    if (rest.at[0] == '\\')
        return common_escape(rest);
    if (in_class)
        return rest.at[0] == '[' || starts(rest, "&&") ? 0 : 1;
    if (rest.at[0] == '(')
        return common_group(rest);
    static const char *const others[] = {"}+", "}?", "{,", "[]", "[^]"};
    for (int i = 0; i < LT_COUNT(others); i++)
        if (starts(rest, others[i]))
            return 0;
    return 1;
}

// A class inside another adds its characters to it, so PCRE2 gets it without its brackets. That
// does not do for a negated or named class, or where neighbours would meet as a range or an `&&`.
static bool is_needless_bracket(lt_chars source, size_t at, int depth) {
    if (!(source.at[at] == '[' && depth == 1) && !(source.at[at] == ']' && depth == 2))
        return false;
    return at + 1 < source.bytes && !is_one_of(source.at[at - 1], "-&") &&
           !is_one_of(source.at[at + 1], source.at[at] == '[' ? "-&^:]" : "-&");
}

static lt_code translate(lt_chars source, lt_text_buffer *out, lt_error *err) {
    int depth = 0; // of classes
    for (size_t at = 0, length; at < source.bytes; at += length) {
        const lt_chars rest = lt_chars_slice(source, at, source.bytes);
        const bool dropped = is_needless_bracket(source, at, depth);
        length = dropped ? 1 : common_construct(rest, depth > 0);
        if (length == 0 || (rest.at[0] == ']' && depth == 2 && !dropped))
            return lt_fail(err, LT_UNIMPLEMENTED,
                           "the regular expression is not supported from `%.*s` on",
                           LT_CHARS_SHOWN(rest));
        if (!dropped)
            lt_text_buffer_add(out, rest.at, length);
        depth += (rest.at[0] == '[') - (rest.at[0] == ']' && depth > 0);
    }
    return out->failed ? lt_fail_memory(err) : LT_OK;
}

static lt_code fail_pcre2(lt_error *err, lt_code code, const char *what, int failure) {
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(failure, cause, sizeof cause);
    return lt_fail(err, code, "%s: %s", what, (const char *)cause);
}

static lt_code compile(lt_chars source, lt_text_pattern *pattern, lt_error *err) {
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context)
        return lt_fail_memory(err);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int failure;
    PCRE2_SIZE offset;
    pattern->regex =
        pcre2_compile((PCRE2_SPTR)source.at, source.bytes, PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                      &failure, &offset, context);
    pcre2_compile_context_free(context);
    if (!pattern->regex)
        return fail_pcre2(err, LT_INVALID_ARGUMENT, "the regular expression is not valid", failure);
    pcre2_jit_compile(pattern->regex, PCRE2_JIT_COMPLETE); // Where this fails, PCRE2 interprets.
    return LT_OK;
}

lt_code lt_text_pattern_compile(lt_chars source, lt_text_pattern *pattern, lt_error *err) {
    lt_text_buffer translated = {0};
    lt_code code = translate(source, &translated, err);
    if (code == LT_OK)
        code = compile(translated.bytes ? lt_text_buffer_chars(&translated) : source, pattern, err);
    free(translated.data);
    return code;
}

void lt_text_pattern_free(lt_text_pattern *pattern) {
    pcre2_code_free(pattern->regex);
}

// Searches a copy with stand-ins, if the text has a character that PCRE2 would class wrongly.
static void disguise(lt_text_search *search) {
    const lt_chars text = search->text;
    lt_text_buffer *copy = &search->disguised;
    copy->bytes = 0;
    for (size_t at = 0; at < text.bytes && !copy->failed; at++) {
        uint32_t character;
        if ((unsigned char)text.at[at] < 0xe0 ||
            !lt_utf8_decode(text.at + at, text.bytes - at, &character))
            continue;
        const uint32_t stand_in = lt_unicode_stand_in(character);
        if (stand_in != character) {
            lt_text_buffer_add_chars(copy, lt_chars_slice(text, copy->bytes, at));
            lt_text_buffer_add_character(copy, stand_in);
        }
    }
    if (copy->bytes > 0) {
        lt_text_buffer_add_chars(copy, lt_chars_slice(text, copy->bytes, text.bytes));
        search->text = lt_text_buffer_chars(copy);
    }
}

void lt_text_search_start(lt_text_search *search, const lt_text_pattern *pattern, lt_chars text) {
    search->pattern = pattern;
    search->text = text;
    search->start = search->end = 0;
    search->matched = false;
    if (!pattern->regex || search->failure)
        return;
    if (!search->match) {
        search->match = pcre2_match_data_create(1, NULL);
        search->limits = pcre2_match_context_create(NULL);
    }
    disguise(search);
    if (!search->match || !search->limits || search->disguised.failed) {
        search->failure = PCRE2_ERROR_NOMEMORY;
        return;
    }
    const int64_t steps = BASE_STEPS + STEPS_PER_BYTE * (int64_t)text.bytes;
    pcre2_set_match_limit(search->limits, (uint32_t)lt_min(steps, INT32_MAX));
    pcre2_set_heap_limit(search->limits, HEAP_KIB);
}

static bool find_literal(lt_text_search *search) {
    const lt_chars text = search->text, literal = search->pattern->literal;
    const char *found =
        memmem(text.at + search->end, text.bytes - search->end, literal.at, literal.bytes);
    if (!found)
        return false;
    search->start = (size_t)(found - text.at);
    search->end = search->start + literal.bytes;
    return true;
}

static bool find_character(lt_text_search *search) {
    const lt_chars text = search->text;
    for (size_t at = search->end, length; at < text.bytes; at += length) {
        uint32_t character = 0;
        length = lt_utf8_decode(text.at + at, text.bytes - at, &character);
        if (search->pattern->character(character)) {
            search->start = at;
            search->end = at + length;
            return true;
        }
    }
    return false;
}

static int match(const lt_text_search *search, size_t from, uint32_t options) {
    return pcre2_match(search->pattern->regex, (PCRE2_SPTR)search->text.at, search->text.bytes,
                       from, options | PCRE2_NO_UTF_CHECK, search->match, search->limits);
}

static bool find_regex(lt_text_search *search, size_t from) {
    int result = match(search, from, 0);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT)
        result = match(search, from, PCRE2_NO_JIT);
    if (result < 0) {
        search->failure = result == PCRE2_ERROR_NOMATCH ? 0 : result;
        return false;
    }
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(search->match);
    search->start = found[0];
    search->end = found[1];
    return true;
}

bool lt_text_search_next(lt_text_search *search) {
    if (search->failure)
        return false;
    if (!search->pattern->regex)
        return search->pattern->character ? find_character(search) : find_literal(search);
    const size_t from = search->end;
    if (!find_regex(search, from))
        return false;
    if (search->matched && search->end == from) { // No empty match where the last one ended.
        uint32_t character;
        const size_t skip =
            lt_utf8_decode(search->text.at + from, search->text.bytes - from, &character);
        return skip > 0 && find_regex(search, from + skip);
    }
    search->matched = true;
    return true;
}

lt_code lt_text_search_check(const lt_text_search *search, lt_error *err) {
    if (!search->failure)
        return LT_OK;
    return fail_pcre2(err, LT_RESOURCE_EXHAUSTED,
                      "the tokenizer's regular expression cannot split this text; send token ids",
                      search->failure);
}

void lt_text_search_free(lt_text_search *search) {
    free(search->disguised.data);
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
}
