// UTF-8, and the messages that must stay one line of it.
#include "base/status.h"
#include "base/utf8.h"
#include "base/util.h"

#include <criterion/criterion.h>
#include <string.h>

// RFC 3629's bit layout, for any length, and so with overlong forms too.
static void encode(uint32_t character, size_t length, char *text) {
    for (size_t i = length - 1; i > 0; i--, character >>= 6)
        text[i] = (char)(0x80 | (character & 0x3f));
    text[0] = (char)(length == 1 ? character : (0xff00 >> length | character) & 0xff);
}

Test(utf8, only_the_shortest_form_of_a_scalar_value_decodes) {
    static const uint32_t ends[] = {0, 0x80, 0x800, 0x10000, 0x200000};
    int wrong = 0;
    for (size_t length = 1; length <= 4; length++)
        for (uint32_t character = 0, decoded = 0; character < ends[length]; character++) {
            char text[4];
            encode(character, length, text);
            bool valid = character >= ends[length - 1] && character <= 0x10ffff &&
                         (character < 0xd800 || character > 0xdfff);
            wrong += lt_utf8_decode(text, length, &decoded) != (valid ? length : 0) ||
                     (valid && decoded != character) || lt_utf8_decode(text, length - 1, &decoded);
        }
    cr_expect_eq(wrong, 0);
}

Test(utf8, stray_and_missing_bytes_are_invalid) {
    static const char *const texts[] = {"\x80", "a\xc3", "\xc3(", "\xe2\x82(",
                                        "\xf8\x88\x80\x80\x80"};
    for (int i = 0; i < LT_COUNT(texts); i++)
        cr_expect(!lt_utf8_valid(texts[i], strlen(texts[i])), "text %d", i);
    cr_expect(lt_utf8_valid("a\0\xe2\x82\xac", 5) && lt_utf8_valid("", 0));
}

Test(status, a_message_spells_out_what_a_terminal_would_obey) {
    lt_error err;
    lt_error_set(&err, LT_NOT_FOUND, "no %s", "a\nb\t\x1b[2J\xc2\x9b\xff \xe2\x82\xac");
    cr_expect_str_eq(err.message, "no a\\nb\\t\\x1b[2J\\xc2\\x9b\\xff \xe2\x82\xac");
}

Test(status, a_long_message_is_cut_between_characters) {
    char text[4 * LT_MESSAGE_BYTES] = {0};
    for (size_t i = 0; i + 4 < sizeof text; i += 4)
        encode(0x1f600, 4, text + i);
    for (int shift = 0; shift < 4; shift++) {
        lt_error err;
        lt_error_set(&err, LT_UNKNOWN, "%.*s%s", shift, "xxx", text);
        size_t length = strlen(err.message);
        cr_expect(length < LT_MESSAGE_BYTES && lt_utf8_valid(err.message, length));
        cr_expect_str_eq(err.message + length - 3, "...");
    }
}

Test(status, context_goes_in_front_and_keeps_the_code) {
    lt_error err;
    lt_error_set(&err, LT_DATA_LOSS, "cut short");
    cr_expect_eq(lt_error_context(&err, "shard %d", 2), LT_DATA_LOSS);
    cr_expect_str_eq(err.message, "shard 2: cut short");
}
