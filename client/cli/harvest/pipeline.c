#include "cli/harvest/pipeline.h"

#include "base/util.h"
#include "cli/harvest/rows.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// A batch ends at about this many tokens, so that long prompts do not make its results large.
enum { BATCH_TOKENS = 2048, BYTES_PER_TOKEN = 4 };

enum {
    TOKENIZE_OVERHEAD = 128, // the bytes of a Tokenize request beside its text
    UNSURE_TOKENS = 64,      // cutting a text may change this many tokens before the cut
};

typedef struct {
    cli_prompt prompt;
    cli_digest digest; // of the file's prompts up to this one
} entry;

// The prompts that are still to be put in batches.
typedef struct {
    cli_prompts *prompts;
    cli_mark mark;
    int64_t end;
} backlog;

// One request. From launch until join, only the batch's own thread touches it.
typedef struct {
    const cli_pipeline *pipeline;
    lt_arena arena;
    LT_LIST(entry) entries;
    pthread_t thread;
    bool in_flight;
    layertap_result *result;
    lt_code code;
    lt_error failure;
} batch;

static const void *prompt_data(const cli_prompt *prompt) {
    return prompt->text ? (const void *)prompt->text : prompt->ids;
}

static size_t prompt_bytes(const cli_prompt *prompt) {
    return prompt->text ? strlen(prompt->text) : prompt->id_count * sizeof *prompt->ids;
}

lt_code cli_next_prompt(cli_prompts *prompts, cli_mark *mark, const cli_prompt **prompt,
                        lt_error *err) {
    LT_TRY(cli_prompts_next(prompts, prompt, err));
    if (cli_session_interruption())
        return lt_fail(err, LT_CANCELLED, "cancelled");
    if (*prompt && mark) {
        mark->prompts++;
        cli_digest_chain(&mark->digest, (*prompt)->text ? 't' : 'i', prompt_data(*prompt),
                         prompt_bytes(*prompt));
    }
    return LT_OK;
}

cli_prompt cli_copy_prompt(lt_arena *arena, const cli_prompt *prompt) {
    cli_prompt copy = *prompt;
    const void *data = cli_must(lt_arena_copy(arena, prompt_data(prompt), prompt_bytes(prompt)));
    if (prompt->text)
        copy.text = data;
    else
        copy.ids = data;
    return copy;
}

int64_t cli_guess_tokens(const cli_pipeline *pipeline, const cli_prompt *prompt) {
    return lt_min((int64_t)prompt_bytes(prompt) / BYTES_PER_TOKEN,
                  pipeline->max_tokens ? pipeline->max_tokens : INT32_MAX);
}

static size_t longest_text(const layertap_description *model) {
    for (size_t i = 0; i < model->limit_count; i++)
        if (strcmp(model->limits[i]->name, "max_tokenize_bytes") == 0 &&
            model->limits[i]->value > TOKENIZE_OVERHEAD)
            return model->limits[i]->value - TOKENIZE_OVERHEAD;
    return SIZE_MAX;
}

lt_code cli_pipeline_tokenize(const cli_pipeline *pipeline, const char *text,
                              layertap_tokens **tokens, bool *whole, lt_error *err) {
    size_t bytes = strnlen(text, longest_text(pipeline->session->model));
    *whole = text[bytes] == '\0';
    while (bytes > 0 && (text[bytes] & 0xc0) == 0x80) // inside a character
        bytes--;
    char *start = cli_must(strndup(text, bytes));
    layertap_code code = layertap_tokenize(pipeline->session->client, start,
                                           pipeline->inputs->special_tokens, tokens);
    free(start);
    return cli_called(code, err);
}

static lt_code add_run(const cli_pipeline *pipeline, const cli_prompt *prompt,
                       layertap_request *request, lt_error *err) {
    cli_prompt cut = *prompt;
    layertap_tokens *tokens = NULL;
    if (pipeline->max_tokens > 0 && prompt->text) {
        bool whole;
        LT_TRY(cli_pipeline_tokenize(pipeline, prompt->text, &tokens, &whole, err));
        if (!whole && tokens->count < (size_t)pipeline->max_tokens + UNSURE_TOKENS) {
            layertap_tokens_free(tokens);
            return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                           "the prompt's first --max-tokens are past the server's "
                           "max_tokenize_bytes; lower the one, or raise the other");
        }
        cut = (cli_prompt){.ids = tokens->ids, .id_count = tokens->count};
    }
    if (pipeline->max_tokens > 0)
        cut.id_count = (size_t)lt_min((int64_t)cut.id_count, pipeline->max_tokens);
    cli_add_prompt(request, pipeline->inputs, &cut);
    layertap_tokens_free(tokens);
    return LT_OK;
}

static lt_code trace(const cli_pipeline *pipeline, const entry *entries, int count, bool dry_run,
                     layertap_result **result, lt_error *err) {
    const cli_inputs *inputs = pipeline->inputs;
    layertap_request *request = layertap_request_new();
    lt_code code = LT_OK;
    for (int i = 0; i < count && code == LT_OK; i++)
        code = add_run(pipeline, &entries[i].prompt, request, err);
    cli_add_edits(request, NULL, &inputs->edits);
    cli_add_captures(request, NULL, &inputs->captures, inputs->dtype);
    cli_add_referents(request, inputs);
    layertap_request_set_dry_run(request, dry_run);
    if (code == LT_OK)
        code = cli_called(layertap_trace(pipeline->session->client, request, result), err);
    layertap_request_free(request);
    return code;
}

static lt_code blame(const batch *work, int index, lt_error *err) {
    return lt_error_context(err, "%s line %lld", work->pipeline->file_name,
                            (long long)work->entries.items[index].prompt.line);
}

// The server names a run of the batch, and the user needs a line of the file.
static void find_refused_prompt(batch *work) {
    for (int i = 0; i < work->entries.count; i++) {
        layertap_result *result = NULL;
        lt_error why;
        lt_code code = trace(work->pipeline, &work->entries.items[i], 1, true, &result, &why);
        layertap_result_free(result);
        if (code == work->code) {
            work->failure = why;
            blame(work, i, &work->failure);
            return;
        }
    }
}

static void *run_batch(void *argument) {
    batch *work = argument;
    work->code = trace(work->pipeline, work->entries.items, work->entries.count,
                       work->pipeline->dry_run, &work->result, &work->failure);
    if (work->code == LT_INVALID_ARGUMENT || work->code == LT_RESOURCE_EXHAUSTED)
        find_refused_prompt(work);
    return NULL;
}

static lt_code fill(batch *work, backlog *rest, lt_error *err) {
    const cli_pipeline *pipeline = work->pipeline;
    int64_t tokens = 0;
    while (tokens < BATCH_TOKENS && work->entries.count < pipeline->batch &&
           rest->mark.prompts < rest->end) {
        const cli_prompt *next;
        LT_TRY(cli_next_prompt(rest->prompts, &rest->mark, &next, err));
        if (!next)
            break;
        entry *added = cli_must(LT_PUSH(&work->arena, &work->entries));
        *added = (entry){cli_copy_prompt(&work->arena, next), rest->mark.digest};
        tokens += cli_guess_tokens(pipeline, next);
    }
    return LT_OK;
}

static lt_code launch(batch *work, backlog *rest, lt_error *err) {
    LT_TRY(fill(work, rest, err));
    if (work->entries.count == 0)
        return LT_OK;
    int failure = pthread_create(&work->thread, NULL, run_batch, work);
    if (failure)
        return lt_fail(err, LT_UNKNOWN, "cannot start a thread (%s); lower --jobs",
                       strerror(failure));
    work->in_flight = true;
    return LT_OK;
}

static void join(batch *work) {
    if (work->in_flight)
        pthread_join(work->thread, NULL);
    work->in_flight = false;
}

static void reset(batch *work) {
    layertap_result_free(work->result);
    lt_arena_free(&work->arena);
    *work = (batch){.pipeline = work->pipeline};
}

static lt_code store_batch(const batch *work, cli_store *store, lt_error *err) {
    if (!work->result) {
        *err = work->failure;
        return work->code;
    }
    for (int i = 0; i < work->entries.count; i++) {
        const layertap_run_result *run = work->result->runs[i];
        lt_code code = run->finish->reason == LAYERTAP_FINISH_ERROR
                           ? lt_fail(err, LT_ABORTED, "%s", run->finish->error)
                           : cli_store_run(store, run, &work->entries.items[i].digest, err);
        // A full disk, or another process in the folder, is not the fault of a line.
        if (code != LT_OK)
            return code == LT_UNKNOWN || code == LT_ALREADY_EXISTS ? code : blame(work, i, err);
    }
    return LT_OK;
}

lt_code cli_pipeline_try(const cli_pipeline *pipeline, const cli_prompt *prompt, cli_store **rows,
                         lt_error *err) {
    *rows = CLI_MAKE(cli_store, 1);
    (*rows)->shard_bytes = INT64_MAX;
    LT_TRY(cli_store_open(*rows, err));
    batch work = {pipeline};
    *(entry *)cli_must(LT_PUSH(&work.arena, &work.entries)) = (entry){*prompt};
    run_batch(&work);
    lt_code code = store_batch(&work, *rows, err);
    reset(&work);
    return code;
}

static lt_code cycle(batch *ring, int size, backlog *rest, cli_store *store, lt_progress *progress,
                     lt_error *err) {
    for (int i = 0; i < size; i++)
        LT_TRY(launch(&ring[i], rest, err));
    for (int oldest = 0; ring[oldest].in_flight; oldest = (oldest + 1) % size) {
        lt_progress_update(progress, store->written.prompts + store->pending.prompts);
        join(&ring[oldest]);
        LT_TRY(store_batch(&ring[oldest], store, err));
        reset(&ring[oldest]);
        LT_TRY(launch(&ring[oldest], rest, err));
    }
    return LT_OK;
}

lt_code cli_pipeline_run(const cli_pipeline *pipeline, cli_prompts *prompts, int64_t end,
                         cli_store *store, lt_progress *progress, lt_error *err) {
    backlog rest = {prompts, cli_store_mark(store), end};
    batch *ring = CLI_MAKE(batch, pipeline->jobs);
    for (int i = 0; i < pipeline->jobs; i++)
        ring[i].pipeline = pipeline;
    lt_code code = cycle(ring, pipeline->jobs, &rest, store, progress, err);
    lt_progress_erase(progress);
    if (code != LT_OK)
        layertap_cancel(pipeline->session->client);
    for (int i = 0; i < pipeline->jobs; i++) {
        join(&ring[i]);
        reset(&ring[i]);
    }
    return code;
}
