// Text for people. What a model or a file wrote never reaches the terminal as anything but text.
#ifndef LT_CLI_SHOW_TERMINAL_H
#define LT_CLI_SHOW_TERMINAL_H

#include "cli/memory.h"

#include <stdint.h>
#include <stdio.h>

// `wanted` is "auto", "always" or "never".
void cli_terminal_setup(const char *wanted);
bool cli_color(void);
// The columns of the terminal, or of a usual one when the output is not a terminal.
int cli_terminal_width(void);

// Each is empty without colour.
#define CLI_BOLD (cli_color() ? "\033[1m" : "")
#define CLI_DIM (cli_color() ? "\033[2m" : "")
#define CLI_PLAIN (cli_color() ? "\033[0m" : "")

// Controls, characters that reorder text and invalid bytes are spelt out, as in \x1b.
typedef enum {
    CLI_AS_PROSE,  // but newlines and tabs stay
    CLI_AS_LINE,   // on one line
    CLI_AS_QUOTED, // as a C string
    CLI_AS_TOKEN,  // with a dot for each space
} cli_escaping;
const char *cli_escaped(const char *text, cli_escaping how);

// The columns that escaped text takes.
int cli_text_width(const char *text);
// The bytes at the start of escaped text that fit in `width` columns.
size_t cli_bytes_fitting(const char *text, int width);
// Escaped text in exactly `width` columns: cut with an ellipsis, or padded.
const char *cli_fitted(const char *text, int width, bool to_the_right);

// "1.5 MiB"
const char *cli_size_text(double bytes);
// "1 run", "2 runs"
const char *cli_counted(int64_t count, const char *noun);

// Rows of escaped text in aligned columns. The first row is the heading.
typedef struct {
    const char *alignment; // 'l' or 'r' for each column
    LT_LIST(const char *) cells;
} cli_table;

void cli_table_add(cli_table *table, const char *const *row);
#define CLI_TABLE_ROW(table, ...) cli_table_add(table, (const char *const[]){__VA_ARGS__})
void cli_table_print(const cli_table *table);

#endif
