#include "text/unicode.h"

#include "base/utf8.h"
#include "base/util.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    uint32_t first, last, value;
} range;

// A character of Unicode 14 for each general category and length in bytes.
// clang-format off
enum {
    CF3 = 0x2060, CF4 = 0x1d17a, LL3 = 0xff5a, LL4 = 0x1e943, LM4 = 0x1e94b, LO4 = 0x3134a,
    LU3 = 0xff3a, LU4 = 0x1e921, MC3 = 0xabec, MC4 = 0x1d172, MN3 = 0xfe2f, MN4 = 0x1e94a,
    ND4 = 0x1fbf9, NO4 = 0x1f10c, PD4 = 0x10ead, PO3 = 0xff65, PO4 = 0x1e95f, SM4 = 0x1eef1,
    SO3 = 0xfffd, SO4 = 0x1fbca
};
// clang-format on

// What Unicode 15 and 16 added or changed, since PCRE2 10.42 has Unicode 14; and U+180E, which only
// PCRE2 takes for a space.
static const range reclassed[] = {
    {0x897, 0x897, MN3},     {0xcf3, 0xcf3, MC3},     {0xece, 0xece, MN3},
    {0x180e, 0x180e, CF3},   {0x1b4e, 0x1b4f, PO3},   {0x1b7f, 0x1b7f, PO3},
    {0x1c89, 0x1c89, LU3},   {0x1c8a, 0x1c8a, LL3},   {0x2427, 0x2429, SO3},
    {0x2ffc, 0x2fff, SO3},   {0x31e4, 0x31e5, SO3},   {0x31ef, 0x31ef, SO3},
    {0xa7cb, 0xa7cc, LU3},   {0xa7cd, 0xa7cd, LL3},   {0xa7da, 0xa7da, LU3},
    {0xa7db, 0xa7db, LL3},   {0xa7dc, 0xa7dc, LU3},   {0x105c0, 0x105f3, LO4},
    {0x10d40, 0x10d49, ND4}, {0x10d4a, 0x10d4d, LO4}, {0x10d4e, 0x10d4e, LM4},
    {0x10d4f, 0x10d4f, LO4}, {0x10d50, 0x10d65, LU4}, {0x10d69, 0x10d6d, MN4},
    {0x10d6e, 0x10d6e, PD4}, {0x10d6f, 0x10d6f, LM4}, {0x10d70, 0x10d85, LL4},
    {0x10d8e, 0x10d8f, SM4}, {0x10ec2, 0x10ec4, LO4}, {0x10efc, 0x10eff, MN4},
    {0x1123f, 0x11240, LO4}, {0x11241, 0x11241, MN4}, {0x11380, 0x11389, LO4},
    {0x1138b, 0x1138b, LO4}, {0x1138e, 0x1138e, LO4}, {0x11390, 0x113b5, LO4},
    {0x113b7, 0x113b7, LO4}, {0x113b8, 0x113ba, MC4}, {0x113bb, 0x113c0, MN4},
    {0x113c2, 0x113c2, MC4}, {0x113c5, 0x113c5, MC4}, {0x113c7, 0x113ca, MC4},
    {0x113cc, 0x113cd, MC4}, {0x113ce, 0x113ce, MN4}, {0x113cf, 0x113cf, MC4},
    {0x113d0, 0x113d0, MN4}, {0x113d1, 0x113d1, LO4}, {0x113d2, 0x113d2, MN4},
    {0x113d3, 0x113d3, LO4}, {0x113d4, 0x113d5, PO4}, {0x113d7, 0x113d8, PO4},
    {0x113e1, 0x113e2, MN4}, {0x116d0, 0x116e3, ND4}, {0x1171e, 0x1171e, MC4},
    {0x11b00, 0x11b09, PO4}, {0x11bc0, 0x11be0, LO4}, {0x11be1, 0x11be1, PO4},
    {0x11bf0, 0x11bf9, ND4}, {0x11f00, 0x11f01, MN4}, {0x11f02, 0x11f02, LO4},
    {0x11f03, 0x11f03, MC4}, {0x11f04, 0x11f10, LO4}, {0x11f12, 0x11f33, LO4},
    {0x11f34, 0x11f35, MC4}, {0x11f36, 0x11f3a, MN4}, {0x11f3e, 0x11f3f, MC4},
    {0x11f40, 0x11f40, MN4}, {0x11f41, 0x11f41, MC4}, {0x11f42, 0x11f42, MN4},
    {0x11f43, 0x11f4f, PO4}, {0x11f50, 0x11f59, ND4}, {0x11f5a, 0x11f5a, MN4},
    {0x1342f, 0x1342f, LO4}, {0x13439, 0x1343f, CF4}, {0x13440, 0x13440, MN4},
    {0x13441, 0x13446, LO4}, {0x13447, 0x13455, MN4}, {0x13460, 0x143fa, LO4},
    {0x16100, 0x1611d, LO4}, {0x1611e, 0x16129, MN4}, {0x1612a, 0x1612c, MC4},
    {0x1612d, 0x1612f, MN4}, {0x16130, 0x16139, ND4}, {0x16d40, 0x16d42, LM4},
    {0x16d43, 0x16d6a, LO4}, {0x16d6b, 0x16d6c, LM4}, {0x16d6d, 0x16d6f, PO4},
    {0x16d70, 0x16d79, ND4}, {0x18cff, 0x18cff, LO4}, {0x1b132, 0x1b132, LO4},
    {0x1b155, 0x1b155, LO4}, {0x1cc00, 0x1ccef, SO4}, {0x1ccf0, 0x1ccf9, ND4},
    {0x1cd00, 0x1ceb3, SO4}, {0x1d2c0, 0x1d2d3, NO4}, {0x1df25, 0x1df2a, LL4},
    {0x1e030, 0x1e06d, LM4}, {0x1e08f, 0x1e08f, MN4}, {0x1e4d0, 0x1e4ea, LO4},
    {0x1e4eb, 0x1e4eb, LM4}, {0x1e4ec, 0x1e4ef, MN4}, {0x1e4f0, 0x1e4f9, ND4},
    {0x1e5d0, 0x1e5ed, LO4}, {0x1e5ee, 0x1e5ef, MN4}, {0x1e5f0, 0x1e5f0, LO4},
    {0x1e5f1, 0x1e5fa, ND4}, {0x1e5ff, 0x1e5ff, PO4}, {0x1f6dc, 0x1f6dc, SO4},
    {0x1f774, 0x1f776, SO4}, {0x1f77b, 0x1f77f, SO4}, {0x1f7d9, 0x1f7d9, SO4},
    {0x1f8b2, 0x1f8bb, SO4}, {0x1f8c0, 0x1f8c1, SO4}, {0x1fa75, 0x1fa77, SO4},
    {0x1fa87, 0x1fa89, SO4}, {0x1fa8f, 0x1fa8f, SO4}, {0x1faad, 0x1faaf, SO4},
    {0x1fabb, 0x1fabf, SO4}, {0x1fac6, 0x1fac6, SO4}, {0x1face, 0x1facf, SO4},
    {0x1fada, 0x1fadc, SO4}, {0x1fadf, 0x1fadf, SO4}, {0x1fae8, 0x1fae9, SO4},
    {0x1faf7, 0x1faf8, SO4}, {0x1fbcb, 0x1fbef, SO4}, {0x2b739, 0x2b739, LO4},
    {0x2ebf0, 0x2ee5d, LO4}, {0x31350, 0x323af, LO4},
};

// What has gained a decomposition or a combining class from Unicode 10 to 15, and later from 16 and
// 17 where `reclassed` lacks it. U+11A7 is here because utf8proc 2.8 drops it after a Hangul
// syllable.
static const range never_normalized[] = {
    {0x7fd, 0x7fd},     {0x898, 0x89f},     {0x8ca, 0x8d3},     {0x9fe, 0x9fe},
    {0xc3c, 0xc3c},     {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x11a7, 0x11a7},
    {0x1715, 0x1715},   {0x1abf, 0x1aeb},   {0x1df6, 0x1dfa},   {0x32ff, 0x32ff},
    {0xa7f1, 0xa7f4},   {0xa82c, 0xa82c},   {0xab69, 0xab69},   {0x10781, 0x107ba},
    {0x10d24, 0x10d27}, {0x10eab, 0x10eac}, {0x10efa, 0x10efb}, {0x10f46, 0x10f50},
    {0x10f82, 0x10f85}, {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x1145e, 0x1145e},
    {0x11839, 0x1183a}, {0x11930, 0x11943}, {0x119e0, 0x119e0}, {0x11a34, 0x11a34},
    {0x11a47, 0x11a47}, {0x11a99, 0x11a99}, {0x11d42, 0x11d45}, {0x11d97, 0x11d97},
    {0x16ff0, 0x16ff1}, {0x1e130, 0x1e136}, {0x1e2ae, 0x1e2ae}, {0x1e2ec, 0x1e2ef},
    {0x1e6e3, 0x1e6f5}, {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9},
};

static const range spaces[] = {
    {0x9, 0xd},       {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680},
    {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000},
};

// The joiners, and the enclosed letters that are symbols and yet alphabetic.
static const range other_word_characters[] = {
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189},
};

// The library's punctuation is Unicode 8's, with ASCII's symbols. It has these, which utf8proc does
// not class so, and lacks the newer ones below.
static const range other_punctuation[] = {
    {'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}, {0x166d, 0x166d}, {0x111c9, 0x111c9},
};
static const range newer_punctuation[] = {
    {0x61d, 0x61d},     {0x9fd, 0x9fd},     {0xa76, 0xa76},     {0xc77, 0xc77},
    {0xc84, 0xc84},     {0x1b7d, 0x1b7e},   {0x2e43, 0x2e5d},   {0x10ead, 0x10ead},
    {0x10f55, 0x10f59}, {0x10f86, 0x10f89}, {0x1144b, 0x1145d}, {0x11660, 0x1166c},
    {0x116b9, 0x116b9}, {0x1183b, 0x1183b}, {0x11944, 0x11946}, {0x119e2, 0x119e2},
    {0x11a3f, 0x11aa2}, {0x11c41, 0x11c71}, {0x11ef7, 0x11ef8}, {0x11fff, 0x11fff},
    {0x12ff1, 0x12ff2}, {0x16e97, 0x16e9a}, {0x16fe2, 0x16fe2}, {0x1e95e, 0x1e95f},
};

// The capitals of Unicode 16 and 17, with the lower case of each range's first.
static const range newer_capitals[] = {
    {0x1c89, 0x1c89, 0x1c8a},    {0xa7cb, 0xa7cb, 0x264},  {0xa7cc, 0xa7cc, 0xa7cd},
    {0xa7ce, 0xa7ce, 0xa7cf},    {0xa7d2, 0xa7d2, 0xa7d3}, {0xa7d4, 0xa7d4, 0xa7d5},
    {0xa7da, 0xa7da, 0xa7db},    {0xa7dc, 0xa7dc, 0x19b},  {0x10d50, 0x10d65, 0x10d70},
    {0x16ea0, 0x16eb8, 0x16ebb},
};

static const range *find_range(const range *ranges, int count, uint32_t character) {
    if (character < ranges[0].first)
        return NULL;
    for (int low = 0, high = count; low < high;) {
        const int middle = (low + high) / 2;
        if (character < ranges[middle].first)
            high = middle;
        else if (character > ranges[middle].last)
            low = middle + 1;
        else
            return &ranges[middle];
    }
    return NULL;
}

#define FIND(ranges, character) find_range(ranges, LT_COUNT(ranges), character)

uint32_t lt_unicode_stand_in(uint32_t character) {
    const range *found = FIND(reclassed, character);
    return found ? found->value : character;
}

bool lt_unicode_is_space(uint32_t character) {
    return FIND(spaces, character);
}

bool lt_unicode_is_word(uint32_t character) {
    const char *category = utf8proc_category_string((int32_t)lt_unicode_stand_in(character));
    return category[0] == 'L' || category[0] == 'M' || strcmp(category, "Nd") == 0 ||
           strcmp(category, "Nl") == 0 || strcmp(category, "Pc") == 0 ||
           FIND(other_word_characters, character);
}

bool lt_unicode_is_punctuation(uint32_t character) {
    return FIND(other_punctuation, character) ||
           (utf8proc_category_string((int32_t)character)[0] == 'P' &&
            !FIND(newer_punctuation, character) && !FIND(reclassed, character));
}

enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };

size_t lt_unicode_lowercase_length(uint32_t character) {
    return character == DOTTED_CAPITAL_I ? 2 : 1;
}

void lt_unicode_lowercase(lt_chars text, lt_text_buffer *out) {
    for (size_t at = 0; at < text.bytes;) {
        uint32_t character = 0;
        at += lt_utf8_decode(text.at + at, text.bytes - at, &character);
        const range *newer = FIND(newer_capitals, character);
        lt_text_buffer_add_character(out, newer ? newer->value + character - newer->first
                                                : (uint32_t)utf8proc_tolower((int32_t)character));
        if (character == DOTTED_CAPITAL_I)
            lt_text_buffer_add_character(out, DOT_ABOVE);
    }
}

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

// A stable counting sort by combining class. utf8proc's own sort is quadratic.
static bool sort_marks(int32_t *marks, size_t count) {
    int32_t *sorted = malloc(count * sizeof *sorted);
    if (!sorted)
        return false;
    uint32_t starts[257] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (int i = 1; i < LT_COUNT(starts); i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        sorted[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *sorted);
    free(sorted);
    return true;
}

static bool order_marks(int32_t *characters, size_t count) {
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool ordered = true;
        int previous = 0;
        for (end = start; end < count && combining_class(characters[end]) != 0; end++) {
            ordered &= previous <= combining_class(characters[end]);
            previous = combining_class(characters[end]);
        }
        if (!ordered && !sort_marks(characters + start, end - start))
            return false;
    }
    return true;
}

// Moves decomposed characters to `out`, in their normal form.
static void flush(lt_normal_form form, lt_text_buffer *decomposed, lt_text_buffer *out) {
    int32_t *characters = (int32_t *)decomposed->data;
    utf8proc_ssize_t count = (utf8proc_ssize_t)(decomposed->bytes / sizeof *characters);
    out->failed |= decomposed->failed || !order_marks(characters, (size_t)count);
    if (form.composed && count > 1)
        count = utf8proc_normalize_utf32(characters, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        lt_text_buffer_add_character(out, (uint32_t)characters[i]);
    decomposed->bytes = 0;
}

enum { MOST_PARTS = 18 }; // of U+FDFA

static size_t find_parts(lt_normal_form form, uint32_t character,
                         int32_t parts[static MOST_PARTS]) {
    const utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0);
    const int64_t count =
        utf8proc_decompose_char((int32_t)character, parts, MOST_PARTS, options, NULL);
    return (size_t)lt_max(0, lt_min(count, MOST_PARTS));
}

static void decompose(lt_normal_form form, uint32_t character, lt_text_buffer *decomposed) {
    int32_t *room = lt_text_buffer_room(decomposed, MOST_PARTS * sizeof *room);
    if (room)
        decomposed->bytes += find_parts(form, character, room) * sizeof *room;
}

static bool is_normalizable(uint32_t character) {
    return !FIND(never_normalized, character) && !FIND(reclassed, character);
}

size_t lt_unicode_decomposed_length(lt_normal_form form, uint32_t character) {
    int32_t parts[MOST_PARTS];
    return character >= 0x80 && is_normalizable(character) ? find_parts(form, character, parts) : 1;
}

// The length of the ASCII at `at`, less its last character, which a mark may follow.
static size_t unchanging_bytes(lt_chars text, size_t at) {
    size_t end = at;
    while (end + 1 < text.bytes && !((text.at[end] | text.at[end + 1]) & 0x80))
        end++;
    return end - at;
}

void lt_unicode_normalize(lt_normal_form form, lt_chars text, lt_text_buffer *out) {
    lt_text_buffer decomposed = {0};
    for (size_t at = 0, length; at < text.bytes; at += length) {
        length = unchanging_bytes(text, at);
        if (length == 0) {
            uint32_t character = 0;
            length = lt_utf8_decode(text.at + at, text.bytes - at, &character);
            if (is_normalizable(character)) {
                decompose(form, character, &decomposed);
                continue;
            }
        }
        flush(form, &decomposed, out);
        lt_text_buffer_add(out, text.at + at, length);
    }
    flush(form, &decomposed, out);
    free(decomposed.data);
}

// How many of these bytes, which start no whole character, could be the start of one.
static size_t unfinished_bytes(const char *at, size_t bytes) {
    for (size_t length = bytes < 3 ? bytes : 3; length > 0; length--) {
        // A lead byte limits only the next byte, and always allows it to be 0x80 or 0xa0.
        char low[] = "\x80\x80\x80\x80", high[] = "\xa0\xa0\xa0\xa0";
        uint32_t character;
        if (lt_utf8_decode(memcpy(low, at, length), 4, &character) > length ||
            lt_utf8_decode(memcpy(high, at, length), 4, &character) > length)
            return length;
    }
    return 0;
}

size_t lt_unicode_repair(lt_chars bytes, bool more_to_come, lt_text_buffer *out) {
    for (size_t at = 0, length; at < bytes.bytes; at += length) {
        uint32_t character;
        length = lt_utf8_decode(bytes.at + at, bytes.bytes - at, &character);
        if (length > 0) {
            lt_text_buffer_add(out, bytes.at + at, length);
            continue;
        }
        length = unfinished_bytes(bytes.at + at, bytes.bytes - at);
        if (more_to_come && at + length == bytes.bytes)
            return length;
        lt_text_buffer_add_chars(out, lt_chars_of(LT_REPLACEMENT_CHARACTER));
        length += length == 0;
    }
    return 0;
}
