// Text files as people save them, gzipped or not, read as a stream of UTF-8 in which every line
// ends in "\n".
//
//     LT_TRY(cli_text_open(path, NULL, &text, err));
//     for (int byte; (byte = cli_text_next(&text)) != EOF;)
//         use(byte);
//     cli_text_close(&text); // text.failure says whether the end was a true one
#ifndef LT_CLI_FORMATS_TEXT_H
#define LT_CLI_FORMATS_TEXT_H

#include "cli/memory.h"

#include <iconv.h>
#include <stdint.h>
#include <stdio.h>
#include <zlib.h>

enum { CLI_TEXT_CHUNK = 1 << 14, CLI_LONGEST_TEXT = 64 << 20 };

typedef struct {
    const char *name; // for messages
    int64_t line;     // of the next byte, from 1
    lt_error failure; // the code is LT_OK unless the file could not be read or decoded

    gzFile file;
    const char *encoding;
    iconv_t converter;
    bool after_return, at_line_start;
    char raw[CLI_TEXT_CHUNK], decoded[CLI_TEXT_CHUNK];
    size_t raw_bytes, decoded_bytes, next;
    const char *bad_byte; // what follows the decoded bytes, if it is not text
} cli_text;

// "-" is standard input. A byte-order mark names the encoding. Without a mark it is `encoding`, or
// UTF-8 if that is NULL.
lt_code cli_text_open(const char *path, const char *encoding, cli_text *text, lt_error *err);
void cli_text_close(cli_text *text);

int cli_text_peek(cli_text *text);
int cli_text_next(cli_text *text);

// The whole of a small file.
lt_code cli_text_read_all(const char *path, const char **contents, lt_error *err);

// A copy without white space at either end.
char *cli_trimmed(const char *text, size_t bytes);

// Ignores case. `extension` includes the dot.
bool cli_has_extension(const char *path, const char *extension);

#endif
