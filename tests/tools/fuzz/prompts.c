// Whatever a file of prompts holds, in each format, a prompt that comes out is UTF-8 and not empty.
#include "cli/formats/prompts.h"

#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void read_as(const char *format, const char *path) {
    cli_prompts *prompts;
    lt_error err;
    if (cli_prompts_open(path, &(cli_prompt_options){format}, &prompts, &err) != LT_OK)
        return;
    for (const cli_prompt *next; cli_prompts_next(prompts, &next, &err) == LT_OK && next;)
        if (next->text ? !*next->text || !lt_utf8_valid(next->text, strlen(next->text))
                       : next->id_count == 0)
            abort();
    cli_prompts_close(prompts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int file = memfd_create("input", 0);
    if (file < 0 || write(file, data, size) != (ssize_t)size)
        abort();
    const char *path = CLI_FORMAT("/proc/self/fd/%d", file);
    read_as("text", path);
    read_as("csv", path);
    read_as("jsonl", path);
    close(file);
    cli_end_command();
    return 0;
}
