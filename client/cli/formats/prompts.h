// Datasets of prompts, read one prompt at a time in constant memory.
//
//     LT_TRY(cli_prompts_open(path, &options, &prompts, err));
//     while ((code = cli_prompts_next(prompts, &prompt, err)) == LT_OK && prompt)
//         use(prompt);
//     cli_prompts_close(prompts);
#ifndef LT_CLI_FORMATS_PROMPTS_H
#define LT_CLI_FORMATS_PROMPTS_H

#include "cli/formats/text.h"

typedef struct {
    const char *text; // NULL when the prompt is ids
    const int32_t *ids;
    size_t id_count;
    int64_t line; // where it starts in its file
} cli_prompt;

// Any of these options may be NULL.
typedef struct {
    const char *format; // "text", "jsonl" or "csv"; by default the name's extension says
    const char *column, *encoding;
} cli_prompt_options;

typedef struct cli_prompts cli_prompts;

lt_code cli_prompts_open(const char *path, const cli_prompt_options *options, cli_prompts **prompts,
                         lt_error *err);

// The prompt lasts until the next call, and is NULL at the end. Blank lines and rows are skipped.
lt_code cli_prompts_next(cli_prompts *prompts, const cli_prompt **prompt, lt_error *err);

void cli_prompts_close(cli_prompts *prompts);

#endif
