#include "cli/show/columns.h"

#include "base/utf8.h"
#include "base/util.h"
#include "cli/show/terminal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

// The bytes at the start of `text` that fit in `limit` columns, and their width.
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
