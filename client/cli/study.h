// What the commands that draw have in common: tokenised prompts go in, and a picture comes out.
#ifndef LT_CLI_STUDY_H
#define LT_CLI_STUDY_H

#include "cli/inputs.h"
#include "cli/session.h"
#include "cli/show/picture.h"

#define CLI_STUDY_FLAGS                                                                 \
    CLI_PROMPT_FLAGS, CLI_FLAG_LAYERS, CLI_FLAG_POSITIONS, CLI_FLAG_OUT, CLI_FLAG_JSON, \
        CLI_FLAG_DRY_RUN, CLI_FLAG_COLOR, CLI_CONNECTION_FLAGS

typedef struct {
    const int32_t *ids;
    int count;
    const char *const *names;
    const char *quoted; // all of it
} cli_study_prompt;

typedef struct {
    const cli_args *args;
    cli_inputs inputs;
    cli_session session; // described
    cli_study_prompt prompts[2];
    cli_axis blocks, heads, positions; // as the flags choose them; positions are the last prompt's
    cli_picture picture;
} cli_study;

// `value` follows "layers.N.". Without --layers, the blocks are those that have it.
lt_code cli_study_begin(const cli_args *args, int prompt_count, const char *value, cli_study *study,
                        lt_error *err);

// The id of the single token that a flag gives, as text or as "#ID".
lt_code cli_study_token(const cli_study *study, cli_flag flag, int32_t *id, lt_error *err);

// An index that selects an axis's numbers: ":" or "[0, 2]".
const char *cli_study_index(const cli_study *study, const cli_axis *axis);

// Adds a capture at each chosen block. `rest` follows "layers.N.".
void cli_study_add_captures(const cli_study *study, layertap_run *run, const char *rest,
                            const char *expr);

// Runs the prompt under the edits, with those captures. `run` is left NULL by a dry run, which has
// then been printed.
lt_code cli_study_capture(cli_study *study, const char *rest, const char *expr,
                          const layertap_run_result **run, lt_error *err);

// What such a capture gave at a block. `part` is "", or names one of several results: ".values".
lt_code cli_study_value(const layertap_run_result *run, int block, const char *part, int64_t count,
                        const void **data, lt_error *err);

#endif
