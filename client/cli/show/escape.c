#include "cli/show/escape.h"

#include "base/utf8.h"
#include "cli/memory.h"

#include <string.h>

// Line separators, the controls of text direction, and what XML forbids.
static bool is_disruptive(uint32_t c) {
    return c == 0x61c || c == 0x200e || c == 0x200f || (c >= 0x2028 && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069) || c == 0xfeff || c == 0xfffe || c == 0xffff;
}

const char *cli_escaped(const char *text, cli_escaping how) {
    cli_buffer out = {0};
    for (size_t left = strlen(text), bytes; left > 0; text += bytes, left -= bytes) {
        uint32_t c = 0;
        bytes = lt_utf8_decode(text, left, &c);
        if (bytes == 0) {
            bytes = 1;
            cli_buffer_format(&out, "\\x%02x", (unsigned char)*text);
        } else if (c == '\n' || c == '\t') {
            cli_buffer_format(&out, how == CLI_AS_PROSE ? "%c" : c == '\n' ? "\\n" : "\\t", *text);
        } else if (lt_is_control(c) || is_disruptive(c)) {
            cli_buffer_format(&out, c < 0x80 ? "\\x%02x" : "\\u%04x", c);
        } else if (how == CLI_AS_QUOTED && (c == '"' || c == '\\')) {
            cli_buffer_format(&out, "\\%c", *text);
        } else if (how == CLI_AS_TOKEN && c == ' ') {
            cli_buffer_format(&out, "·");
        } else {
            cli_buffer_add(&out, text, bytes);
        }
    }
    const char *escaped = cli_buffer_keep(&out);
    return how == CLI_AS_QUOTED ? CLI_FORMAT("\"%s\"", escaped) : escaped;
}
