#include "runtime/results/generation.h"

#include "base/util.h"
#include "runtime/core/failure.h"
#include "runtime/core/outbox.h"

#include <stdlib.h>
#include <sys/random.h>

lt_code lt_generation_prepare(lt_job *job, lt_error *err) {
    uint64_t fresh_seed;
    if (getrandom(&fresh_seed, sizeof fresh_seed, 0) != sizeof fresh_seed)
        return lt_fail(err, LT_UNAVAILABLE, "the system has no random numbers for a seed");
    for (int i = 0; i < job->plan.run_count; i++) {
        const lt_run_plan *plan = &job->plan.runs[i];
        lt_run_state *run = &job->runs[i];
        *run = (lt_run_state){.plan = plan,
                              .tokens = plan->tokens,
                              .known = (int)lt_min(plan->rows, plan->prompt + plan->forced),
                              .reason = LT_FINISH_PROMPT};
        if (plan->new_tokens == 0)
            continue;
        const lt_generation_spec *generation = plan->spec->generation;
        // A fresh seed stays below 2^53, so that it survives a trip through JSON.
        run->seed = generation->seeded ? generation->seed : lt_mix(fresh_seed + (uint64_t)i) >> 11;
        if (!(run->tokens = LT_NEW(&job->arena, int32_t, plan->prompt + plan->new_tokens)))
            return lt_fail_memory(err);
        memcpy(run->tokens, plan->tokens, (size_t)(plan->prompt + plan->forced) * sizeof(int32_t));
    }
    return LT_OK;
}

lt_sampling lt_run_sampling(const lt_run_state *run, int position) {
    const lt_run_plan *plan = run->plan;
    int index = position - (plan->prompt - 1);
    if (plan->new_tokens == 0 || index < 0)
        return (lt_sampling){.forced = -1, .skip = 1};
    const lt_generation_spec *generation = plan->spec->generation;
    // Each draw depends on the seed and its own number alone.
    uint64_t random = lt_mix(lt_mix(run->seed) + 0x9e3779b97f4a7c15U * (uint64_t)(index + 1));
    return (lt_sampling){
        .temperature = generation->temperature,
        .top_p = generation->top_p,
        .draw = (float)(random >> 40) * 0x1p-24F,
        .top_k = (int32_t)lt_min(generation->top_k, INT32_MAX),
        .forced = index < plan->forced ? plan->tokens[position + 1] : -1,
    };
}

static bool is_eos(const lt_model_facts *model, int32_t token) {
    for (int i = 0; i < model->eos_count; i++)
        if (model->eos_tokens[i] == token)
            return true;
    return false;
}

// Whether the new text completes a stop string.
static bool completes_a_stop(lt_job *job, lt_run_state *run, const char *text) {
    const lt_generation_spec *generation = run->plan->spec->generation;
    size_t before = run->text ? strlen(run->text) : 0, bytes = before + strlen(text), longest = 0;
    char *joined = realloc(run->text, bytes + 1);
    if (!joined) {
        lt_job_fail_memory(job);
        return false;
    }
    run->text = joined;
    memcpy(joined + before, text, bytes - before + 1);
    for (size_t i = 0; i < generation->stop_count; i++) {
        if (strstr(joined, generation->stop[i]))
            return true;
        longest = (size_t)lt_max((int64_t)longest, (int64_t)strlen(generation->stop[i]));
    }
    if (bytes > longest)
        memmove(joined, joined + bytes - longest, longest + 1);
    return false;
}

static void send_token(lt_job *job, const lt_run_state *run, lt_token_event token) {
    size_t bytes = strlen(token.text) + 1;
    void *room;
    lt_event *event = run->finished ? NULL : lt_outbox_add(job, LT_EVENT_TOKEN, run, bytes, &room);
    if (event) {
        event->token = token;
        event->token.text = memcpy(room, token.text, bytes);
    }
}

bool lt_run_take_token(lt_lane_state *lane, int position, int32_t token, float logprob) {
    lt_job *job = lane->job;
    lt_run_state *run = &job->runs[lane->plan->run];
    const lt_generation_spec *generation = run->plan->spec->generation;
    lt_error err;
    if (token < 0) {
        lt_error_set(
            &err, LT_OUT_OF_RANGE,
            "no token can be sampled at position %d: its logits have NaN or +inf, or only -inf",
            position);
        lt_lane_note_failure(lane, &err);
        return false;
    }
    bool chosen = position + 1 >= run->plan->prompt + run->plan->forced;
    bool eos = chosen && !generation->ignore_eos && is_eos(job->engine->info.model, token);
    bool last = eos || position + 1 == run->plan->rows;
    lt_text text = {0};
    if (job->engine->tokenizer && lt_text_stream_push(&run->decoder, job->engine->tokenizer, token,
                                                      last, &text, &err) != LT_OK)
        lt_job_fail(job, &err);
    send_token(job, run, (lt_token_event){token, logprob, text.text ? text.text : ""});
    bool stop =
        chosen && generation->stop_count && text.text && completes_a_stop(job, run, text.text);
    free(text.text);

    run->tokens[position + 1] = token;
    run->reason = eos ? LT_FINISH_EOS : stop ? LT_FINISH_STOP : LT_FINISH_LENGTH;
    if (!last && !stop)
        run->known = (int)lt_max(run->known, position + 2);
    return !last && !stop;
}

void lt_generation_close(lt_job *job) {
    for (int i = 0; i < job->plan.run_count; i++)
        free(job->runs[i].text);
}
