#include "runtime/results/adjustments.h"

#include <stdlib.h>

static bool penalises_prompt(const lt_generation_spec *how) {
    return how->repetition_penalty != 0 && how->repetition_penalty != 1;
}

static bool penalises(const lt_generation_spec *how) {
    return penalises_prompt(how) || how->frequency_penalty != 0 || how->presence_penalty != 0;
}

static int compare_tokens(const void *left, const void *right) {
    const lt_adjustment *a = left, *b = right;
    return a->token - b->token;
}

// Sorts the list, and leaves one entry for each token. Gives how many those are.
static int merge(lt_adjustment *list, int count) {
    qsort(list, (size_t)count, sizeof *list, compare_tokens);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (kept == 0 || list[kept - 1].token != list[i].token) {
            list[kept++] = list[i];
            continue;
        }
        list[kept - 1].bias += list[i].bias;
        list[kept - 1].generated += list[i].generated;
        list[kept - 1].in_prompt |= list[i].in_prompt;
    }
    return kept;
}

lt_code lt_adjustments_prepare(lt_job *job, lt_run_state *run, lt_error *err) {
    const lt_run_plan *plan = run->plan;
    const lt_generation_spec *how = plan->spec->generation;
    const int first = penalises_prompt(how) ? 0 : plan->prompt;
    const int end = plan->prompt + (penalises(how) ? plan->forced : 0);
    const size_t room =
        how->bias_count + (size_t)(penalises(how) ? plan->prompt + plan->new_tokens - first : 0);
    if (room == 0)
        return LT_OK;
    lt_adjustment *list = run->adjustments = LT_NEW(&job->arena, lt_adjustment, room);
    if (!list)
        return lt_fail_memory(err);
    int count = 0;
    for (size_t i = 0; i < how->bias_count; i++)
        list[count++] = (lt_adjustment){how->biases[i].token, how->biases[i].bias};
    for (int p = first; p < end; p++)
        list[count++] = (lt_adjustment){plan->tokens[p], .generated = p >= plan->prompt,
                                        .in_prompt = p < plan->prompt};
    run->adjustment_count = merge(list, count);
    return LT_OK;
}

void lt_adjustments_count_sampled(lt_run_state *run, int32_t token) {
    if (!penalises(run->plan->spec->generation))
        return;
    lt_adjustment *at = run->adjustments, *end = at + run->adjustment_count;
    while (at < end && at->token < token)
        at++;
    if (at == end || at->token != token) {
        memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
        *at = (lt_adjustment){token};
        run->adjustment_count++;
    }
    at->generated++;
}
