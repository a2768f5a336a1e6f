// Lays escaped text out in a terminal's columns.
#ifndef LT_CLI_SHOW_COLUMNS_H
#define LT_CLI_SHOW_COLUMNS_H

#include "cli/memory.h"

// The columns that escaped text takes.
int cli_text_width(const char *text);
// The bytes at the start of escaped text that fit in `width` columns.
size_t cli_bytes_fitting(const char *text, int width);
// Escaped text in exactly `width` columns: cut with an ellipsis, or padded.
const char *cli_fitted(const char *text, int width, bool to_the_right);

// Rows of escaped text in aligned columns. The first row is the heading.
typedef struct {
    const char *alignment; // 'l' or 'r' for each column
    LT_LIST(const char *) cells;
} cli_table;

void cli_table_add(cli_table *table, const char *const *row);
#define CLI_TABLE_ROW(table, ...) cli_table_add(table, (const char *const[]){__VA_ARGS__})
void cli_table_print(const cli_table *table);

#endif
