// Datasets of prompts, read one prompt at a time in constant memory.
//
//     LT_TRY(lt_prompts_open(path, &options, &prompts, err));
//     while ((code = lt_prompts_next(prompts, &prompt, err)) == LT_OK && prompt)
//         use(prompt);
//     lt_prompts_close(prompts);
#ifndef LT_CLI_FORMATS_PROMPTS_H
#define LT_CLI_FORMATS_PROMPTS_H

#include "cli/formats/text.h"

typedef struct {
    const char *text; // NULL when the prompt is ids
    const int32_t *ids;
    size_t id_count;
    int64_t line; // where it starts in its file
} lt_prompt;

// Each may be NULL.
typedef struct {
    const char *format; // "text", "jsonl" or "csv"; by default the name's extension says
    const char *column, *encoding;
} lt_prompt_options;

typedef struct lt_prompts lt_prompts;

lt_code lt_prompts_open(const char *path, const lt_prompt_options *options, lt_prompts **prompts,
                        lt_error *err);

// The prompt lasts until the next call, and is NULL at the end. Blank lines and rows are skipped.
lt_code lt_prompts_next(lt_prompts *prompts, const lt_prompt **prompt, lt_error *err);

void lt_prompts_close(lt_prompts *prompts);

#endif
