// Escapes text, so that what a model or a file wrote is shown by a terminal and never obeyed.
#ifndef LT_CLI_SHOW_ESCAPE_H
#define LT_CLI_SHOW_ESCAPE_H

// Controls, characters that reorder text and invalid bytes are spelt out, as in \x1b.
typedef enum {
    CLI_AS_PROSE,  // but newlines and tabs stay
    CLI_AS_LINE,   // on one line
    CLI_AS_QUOTED, // as a C string
    CLI_AS_TOKEN,  // with a dot for each space
} cli_escaping;
const char *cli_escaped(const char *text, cli_escaping how);

#endif
