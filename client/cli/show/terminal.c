#include "cli/show/terminal.h"

#include "base/utf8.h"
#include "base/util.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

enum { USUAL_WIDTH = 120, NARROWEST = 40 };

static bool color;

void cli_terminal_setup(const char *wanted) {
    setlocale(LC_CTYPE, "C.UTF-8"); // for wcwidth
    const char *no_color = getenv("NO_COLOR"), *term = getenv("TERM");
    color = strcmp(wanted, "always") == 0 ||
            (strcmp(wanted, "auto") == 0 && isatty(STDOUT_FILENO) && !(no_color && *no_color) &&
             !(term && strcmp(term, "dumb") == 0));
}

bool cli_color(void) {
    return color;
}

int cli_terminal_width(void) {
    struct winsize size = {0};
    const char *columns = getenv("COLUMNS");
    long width = columns ? strtol(columns, NULL, 10) : 0;
    if (width <= 0 && ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0)
        width = size.ws_col;
    return width > 0 ? (int)lt_max(NARROWEST, lt_min(width, 1000)) : USUAL_WIDTH;
}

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

// Walks over as much as fits in `limit` columns.
static size_t measure(const char *text, int limit, int *width) {
    size_t length = strlen(text), used = 0;
    *width = 0;
    while (used < length) {
        uint32_t character = '?';
        size_t bytes = lt_utf8_decode(text + used, length - used, &character);
        int columns = wcwidth((wchar_t)character);
        columns = columns < 0 ? 1 : columns;
        if (*width + columns > limit)
            break;
        *width += columns;
        used += bytes ? bytes : 1;
    }
    return used;
}

int cli_text_width(const char *text) {
    int width;
    measure(text, INT32_MAX - 2, &width);
    return width;
}

size_t cli_bytes_fitting(const char *text, int width) {
    return measure(text, width, &(int){0});
}

const char *cli_fitted(const char *text, int width, bool to_the_right) {
    if (cli_text_width(text) > width)
        text = CLI_FORMAT("%.*s…", (int)cli_bytes_fitting(text, width - 1), text);
    int spare = (int)lt_max(0, width - cli_text_width(text));
    return CLI_FORMAT("%*s%s%*s", to_the_right ? spare : 0, "", text, to_the_right ? 0 : spare, "");
}

const char *cli_size_text(double bytes) {
    static const char *const UNITS[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit + 1 < LT_COUNT(UNITS); unit++)
        bytes /= 1024;
    return CLI_FORMAT("%.*f %s", unit > 0, bytes, UNITS[unit]);
}

const char *cli_counted(int64_t count, const char *noun) {
    return CLI_FORMAT("%lld %s%s", (long long)count, noun, count == 1 ? "" : "s");
}

void cli_table_add(cli_table *table, const char *const *row) {
    for (size_t column = 0; table->alignment[column]; column++)
        *CLI_APPEND(&table->cells) = row[column];
}

void cli_table_print(const cli_table *table) {
    int columns = (int)strlen(table->alignment), *widths = CLI_MAKE(int, columns);
    for (int row = 0; row < table->cells.count; row += columns)
        for (int i = 0; i < columns; i++)
            widths[i] = (int)lt_max(widths[i], cli_text_width(table->cells.items[row + i]));
    for (int row = 0; row < table->cells.count; row += columns) {
        cli_buffer line = {0};
        for (int i = 0; i < columns; i++) {
            const char *cell = table->cells.items[row + i];
            int spare = widths[i] - cli_text_width(cell), before = table->alignment[i] == 'r';
            cli_buffer_format(&line, "%*s%s%*s  ", before * spare, "", cell, !before * spare, "");
        }
        while (line.bytes > 0 && line.data[line.bytes - 1] == ' ')
            line.bytes--;
        printf("%s%.*s%s\n", row ? "" : CLI_BOLD, (int)line.bytes, line.data, row ? "" : CLI_PLAIN);
        free(line.data);
    }
}
