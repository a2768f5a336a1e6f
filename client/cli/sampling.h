// The flags that say how a run chooses its tokens, and when it stops.
#ifndef LT_CLI_SAMPLING_H
#define LT_CLI_SAMPLING_H

#include "cli/flags.h"
#include "layertap.h"

#define CLI_SAMPLING_FLAGS                                                                         \
    CLI_FLAG_MAX_NEW_TOKENS, CLI_FLAG_TEMPERATURE, CLI_FLAG_TOP_K, CLI_FLAG_TOP_P, CLI_FLAG_MIN_P, \
        CLI_FLAG_REPETITION_PENALTY, CLI_FLAG_FREQUENCY_PENALTY, CLI_FLAG_PRESENCE_PENALTY,        \
        CLI_FLAG_LOGIT_BIAS, CLI_FLAG_SAMPLES, CLI_FLAG_SEED, CLI_FLAG_STOP, CLI_FLAG_STOP_TOKENS, \
        CLI_FLAG_STOP_WHEN, CLI_FLAG_IGNORE_EOS

typedef struct {
    int32_t token;
    float bias;
} cli_logit_bias;

typedef struct {
    const cli_args *args;
    bool is_greedy;
    uint64_t seed; // the one given, or else a fresh one if it samples
    cli_integers stop_tokens;
    LT_LIST(cli_logit_bias) biases;
} cli_sampling;

lt_code cli_read_sampling(const cli_args *args, cli_sampling *sampling, lt_error *err);
// `number` is the sample's among all those of the command, and decides its seed.
void cli_add_generation(const cli_sampling *sampling, int number, layertap_run *run);

#endif
