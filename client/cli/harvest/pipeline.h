// Runs a dataset in batches, several at a time, and stores their rows in the dataset's order.
#ifndef LT_CLI_HARVEST_PIPELINE_H
#define LT_CLI_HARVEST_PIPELINE_H

#include "cli/harvest/store.h"
#include "cli/inputs.h"
#include "cli/session.h"
#include "cli/show/terminal.h"

typedef struct {
    const cli_session *session;
    const cli_inputs *inputs;
    const char *file_name;
    int batch, jobs;
    int max_tokens; // 0 to leave prompts whole
    bool dry_run;
} cli_pipeline;

void cli_digest_prompt(cli_digest *digest, const cli_prompt *prompt);

// The tokens of a text. Of one that is too long for the server to take whole, they are those of as
// much as it takes, and `whole` is false. Any thread may call it, and the caller frees them.
lt_code cli_pipeline_tokenize(const cli_pipeline *pipeline, const char *text,
                              layertap_tokens **tokens, bool *whole, lt_error *err);

lt_code cli_pipeline_run_one(const cli_pipeline *pipeline, const cli_prompt *prompt,
                             cli_store *store, lt_error *err);

// Runs the rest of `prompts`. Memory is bounded by the batches in flight and one shard.
lt_code cli_pipeline_run(const cli_pipeline *pipeline, cli_prompts *prompts, cli_store *store,
                         cli_progress *progress, lt_error *err);

#endif
