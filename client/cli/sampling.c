#include "cli/sampling.h"

#include "base/util.h"
#include "cli/memory.h"

#include <stdlib.h>
#include <sys/random.h>

enum { USUAL_NEW_TOKENS = 32 };

static float flag_float(const cli_args *args, cli_flag flag, float otherwise) {
    return (float)cli_flag_number(args, flag, otherwise);
}

static lt_code choose_seed(cli_sampling *sampling, lt_error *err) {
    const char *given = cli_flag_text(sampling->args, CLI_FLAG_SEED, NULL);
    if (given && !cli_parse_unsigned(given, &sampling->seed))
        return lt_fail(err, LT_INVALID_ARGUMENT, "--seed takes a whole number, not '%s'", given);
    if (given || sampling->is_greedy)
        return LT_OK;
    uint32_t fresh;
    if (getrandom(&fresh, sizeof fresh, 0) < 0)
        return lt_fail(err, LT_UNKNOWN, "the system gives no random numbers; add --seed");
    sampling->seed = fresh;
    return LT_OK;
}

static lt_code parse_bias(const char *spec, cli_logit_bias *entry, lt_error *err) {
    char *middle, *end = NULL;
    const long long token = strtoll(spec, &middle, 10);
    if (middle != spec && *middle == '=')
        *entry = (cli_logit_bias){(int32_t)token, strtof(middle + 1, &end)};
    if (!end || end == middle + 1 || *end || token < 0 || token > INT32_MAX)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--logit-bias takes a token's id and a number, as in 198=-2.5, not '%s'",
                       spec);
    return LT_OK;
}

lt_code cli_read_sampling(const cli_args *args, cli_sampling *sampling, lt_error *err) {
    *sampling = (cli_sampling){args, flag_float(args, CLI_FLAG_TEMPERATURE, 0) == 0};
    if (sampling->is_greedy)
        LT_TRY(cli_refuse_flags(
            args, CLI_FLAGS(CLI_FLAG_TOP_K, CLI_FLAG_TOP_P, CLI_FLAG_MIN_P, CLI_FLAG_SAMPLES),
            "does nothing while decoding is greedy; add --temperature", err));
    if (flag_float(args, CLI_FLAG_TOP_P, 1) == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--top-p 0 leaves no token; leave it out, or give --top-k 1");
    if (flag_float(args, CLI_FLAG_REPETITION_PENALTY, 1) == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--repetition-penalty must be above 0; 1 changes nothing");
    if (!*cli_flag_text(args, CLI_FLAG_STOP_WHEN, "none"))
        return lt_fail(err, LT_INVALID_ARGUMENT, "--stop-when needs an expression");
    const char *stops = cli_flag_text(args, CLI_FLAG_STOP_TOKENS, NULL);
    if (stops && !cli_parse_ids(stops, &sampling->stop_tokens))
        return lt_fail(err, LT_INVALID_ARGUMENT, "--stop-tokens takes ids, as in 13,198, not '%s'",
                       stops);
    const cli_strings *biases = &args->values[CLI_FLAG_LOGIT_BIAS];
    for (int i = 0; i < biases->count; i++)
        LT_TRY(parse_bias(biases->items[i], CLI_APPEND(&sampling->biases), err));
    return choose_seed(sampling, err);
}

// A prompt given twice is two samples, and nearby seeds share none. The first prompt keeps the
// seed, so that any result's seed repeats it alone. The Python client derives the same ones.
static uint64_t seed_of_prompt(uint64_t seed, int number) {
    return number == 0 ? seed : lt_mix(lt_mix(seed) + (uint64_t)number * 0x9E3779B97F4A7C15);
}

void cli_add_generation(const cli_sampling *sampling, int number, layertap_run *run) {
    const cli_args *args = sampling->args;
    layertap_run_generate(
        run, (uint32_t)cli_flag_integer(args, CLI_FLAG_MAX_NEW_TOKENS, USUAL_NEW_TOKENS));
    layertap_run_set_sampling(run, flag_float(args, CLI_FLAG_TEMPERATURE, 0),
                              (uint32_t)cli_flag_integer(args, CLI_FLAG_TOP_K, 0),
                              flag_float(args, CLI_FLAG_TOP_P, 0));
    layertap_run_set_min_p(run, flag_float(args, CLI_FLAG_MIN_P, 0));
    layertap_run_set_penalties(run, flag_float(args, CLI_FLAG_REPETITION_PENALTY, 1),
                               flag_float(args, CLI_FLAG_FREQUENCY_PENALTY, 0),
                               flag_float(args, CLI_FLAG_PRESENCE_PENALTY, 0));
    for (int i = 0; i < sampling->biases.count; i++)
        layertap_run_add_logit_bias(run, sampling->biases.items[i].token,
                                    sampling->biases.items[i].bias);
    layertap_run_set_seed(run, seed_of_prompt(sampling->seed, number));
    layertap_run_set_ignore_eos(run, cli_given(args, CLI_FLAG_IGNORE_EOS));
    for (int i = 0; i < args->values[CLI_FLAG_STOP].count; i++)
        layertap_run_add_stop(run, args->values[CLI_FLAG_STOP].items[i]);
    layertap_run_set_stop_tokens(run, sampling->stop_tokens.items,
                                 (size_t)sampling->stop_tokens.count);
    layertap_run_stop_when(run, cli_flag_text(args, CLI_FLAG_STOP_WHEN, NULL));
}
