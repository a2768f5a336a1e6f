// The terminal's width, and whether to use colour.
#ifndef LT_CLI_SHOW_TERMINAL_H
#define LT_CLI_SHOW_TERMINAL_H

#include <stdbool.h>
#include <stdio.h>

// `wanted` is "auto", "always" or "never".
void cli_terminal_setup(const char *wanted);
bool cli_color(void);
// The columns of the terminal, or of a usual one when the output is not a terminal.
int cli_terminal_width(void);

// Each is empty without colour.
#define CLI_BOLD (cli_color() ? "\033[1m" : "")
#define CLI_PLAIN (cli_color() ? "\033[0m" : "")

#endif
