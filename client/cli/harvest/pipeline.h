// Runs a dataset in batches, several at a time, and stores their rows in the dataset's order.
#ifndef LT_CLI_HARVEST_PIPELINE_H
#define LT_CLI_HARVEST_PIPELINE_H

#include "base/progress.h"
#include "cli/harvest/store.h"
#include "cli/inputs.h"
#include "cli/session.h"

typedef struct {
    const cli_session *session;
    const cli_inputs *inputs;
    const char *file_name;
    int batch, jobs;
    int max_tokens; // 0 to leave prompts whole
    bool dry_run;
} cli_pipeline;

// As cli_prompts_next, but it fails once the command is interrupted. It moves `mark`, which may be
// NULL, past the prompt.
lt_code cli_next_prompt(cli_prompts *prompts, cli_mark *mark, const cli_prompt **prompt,
                        lt_error *err);

cli_prompt cli_copy_prompt(lt_arena *arena, const cli_prompt *prompt);

// About how many of the prompt's tokens will run, by its bytes alone.
int64_t cli_guess_tokens(const cli_pipeline *pipeline, const cli_prompt *prompt);

// Tokenises a text, or as much of it as the server takes at once, and then `whole` is false. Any
// thread may call this. The caller frees the tokens.
lt_code cli_pipeline_tokenize(const cli_pipeline *pipeline, const char *text,
                              layertap_tokens **tokens, bool *whole, lt_error *err);

// Runs one prompt into a store that writes no files, and that lasts until the command ends.
lt_code cli_pipeline_try(const cli_pipeline *pipeline, const cli_prompt *prompt, cli_store **rows,
                         lt_error *err);

// Runs the next of `prompts`, which follow those in the store, up to the one numbered `end` or the
// file's end. Memory is bounded by the batches in flight and one shard.
lt_code cli_pipeline_run(const cli_pipeline *pipeline, cli_prompts *prompts, int64_t end,
                         cli_store *store, lt_progress *progress, lt_error *err);

#endif
