// A file that appears whole or not at all: it is written under another name, and then renamed.
//
//     LT_TRY(cli_output_open(path, &output, err));
//     LT_TRY(cli_output_close(&output, write_to(output.file, err), err));
#ifndef LT_CLI_FORMATS_OUTPUT_H
#define LT_CLI_FORMATS_OUTPUT_H

#include "base/status.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#define CLI_PARTIAL_SUFFIX ".partial"

typedef struct {
    FILE *file;
    char path[PATH_MAX];
    char partial[PATH_MAX + 32]; // empty for a pipe or a device, which is written in place
    // Set after opening: closing then gives LT_ALREADY_EXISTS if the path has been taken.
    bool never_replaces;
} cli_output;

// Notes a file that the command reads. No output then replaces it, under any of its names.
void cli_note_input(const char *path);

// Fails as opening would, so that no work is done for a result with nowhere to go. `extensions`
// are those allowed, with spaces between them.
lt_code cli_output_check(const char *path, const char *extensions, lt_error *err);

lt_code cli_output_open(const char *path, cli_output *output, lt_error *err);

// Puts the file in place if `outcome` is LT_OK and every write succeeded; otherwise removes it.
lt_code cli_output_close(cli_output *output, lt_code outcome, lt_error *err);

#endif
