#include "base/util.h"
#include "cli/command.h"
#include "cli/harvest/pipeline.h"
#include "cli/harvest/resume.h"
#include "cli/harvest/rows.h"
#include "cli/show/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { USUAL_BATCH = 64, PATIENT_RETRIES = 8, MOST_JOBS = 1024, MOST_ADDED_TOKENS = 8 };

static lt_code read_shard_size(const lt_args *args, int64_t *bytes, lt_error *err) {
    static const char UNITS[] = "KMG";
    const char *given = lt_flag_text(args, LT_FLAG_SHARD_SIZE, "128M");
    char *end;
    double size = strtod(given, &end);
    const char *unit = *end ? strchr(UNITS, toupper((unsigned char)*end)) : NULL;
    size *= unit ? 1 << 10 * (unit - UNITS + 1) : 1;
    end += unit != NULL;
    if (!(size >= 1 && size < 0x1p50) || (*end && strcmp(end, "B") != 0 && strcmp(end, "iB") != 0))
        return lt_fail(err, LT_INVALID_ARGUMENT, "--shard-size takes a size like 64M, not '%s'",
                       given);
    *bytes = (int64_t)size;
    return LT_OK;
}

static void put_taps(lt_json_out *out, const char *key, const lt_taps *taps) {
    lt_put_open(out, key, '[');
    for (int i = 0; i < taps->count; i++) {
        lt_put_open(out, NULL, '{');
        lt_put_string(out, "name", taps->items[i].name);
        lt_put_string(out, "path", taps->items[i].path);
        lt_put_string(out, "expr", taps->items[i].expr);
        lt_put_close(out, '}');
    }
    lt_put_close(out, ']');
}

// All that decides the rows, beside the model and the prompts.
static const char *request_text(const lt_inputs *inputs, int max_tokens) {
    lt_json_text text;
    lt_json_out *out = lt_json_text_begin(&text);
    lt_put_open(out, NULL, '{');
    put_taps(out, "captures", &inputs->captures);
    put_taps(out, "edits", &inputs->edits);
    lt_put_open(out, "operands", '{');
    for (int i = 0; i < inputs->operands.count; i++) {
        const lt_array *operand = &inputs->operands.items[i];
        lt_digest digest = {0};
        lt_digest_chain(&digest, 'o', operand->data, (size_t)lt_array_bytes(operand));
        lt_put_open(out, operand->name, '{');
        lt_put_string(out, "dtype", layertap_dtype_name(operand->dtype));
        lt_put_shape(out, operand->shape, operand->rank);
        lt_put_string(out, "digest", digest.text);
        lt_put_close(out, '}');
    }
    lt_put_close(out, '}');
    lt_put_string(out, "dtype", layertap_dtype_name(inputs->dtype));
    lt_put_bool(out, "special_tokens", inputs->special_tokens);
    lt_put_integer(out, "max_tokens", max_tokens);
    lt_put_close(out, '}');
    return lt_json_text_end(&text);
}

static void release_prompts(void *prompts) {
    lt_prompts_close(prompts);
}

static lt_code open_prompts(const lt_args *args, lt_prompts **prompts, lt_error *err) {
    lt_prompt_options options = lt_prompt_options_of(args);
    LT_TRY(lt_prompts_open(args->words.items[0], &options, prompts, err));
    lt_defer(release_prompts, *prompts);
    return LT_OK;
}

// Only text with more bytes than the model takes tokens needs tokenising to tell.
static lt_code check_length(const lt_pipeline *pipeline, const lt_prompt *prompt, lt_error *err) {
    size_t most = pipeline->session->model->max_tokens, count = prompt->id_count;
    bool whole = true;
    if (prompt->text && strlen(prompt->text) + MOST_ADDED_TOKENS > most) {
        layertap_tokens *tokens;
        LT_TRY(lt_pipeline_tokenize(pipeline, prompt->text, &tokens, &whole, err));
        count = tokens->count;
        layertap_tokens_free(tokens);
    }
    if (count > most)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s line %lld: the prompt has %s%zu tokens, and the model takes %zu; cut "
                       "prompts with --max-tokens %zu",
                       pipeline->file_name, (long long)prompt->line, whole ? "" : "over ", count,
                       most, most);
    return LT_OK;
}

typedef struct {
    int64_t prompts; // 0 if the file could not be read ahead
    lt_digest digest;
} surveyed;

// Reads the whole file once, so that a bad line shows now and not hours in. A pipe cannot be.
static lt_code survey(const lt_args *args, const lt_pipeline *pipeline, surveyed *file,
                      lt_error *err) {
    struct stat status;
    const char *path = args->words.items[0];
    if (strcmp(path, "-") == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return LT_OK;
    lt_prompts *prompts;
    LT_TRY(open_prompts(args, &prompts, err));
    for (const lt_prompt *prompt;; file->prompts++) {
        LT_TRY(lt_prompts_next(prompts, &prompt, err));
        if (lt_session_interruption())
            return lt_fail(err, LT_CANCELLED, "cancelled");
        if (!prompt)
            return LT_OK;
        lt_digest_prompt(&file->digest, prompt);
        if (pipeline->max_tokens == 0)
            LT_TRY(check_length(pipeline, prompt, err));
    }
}

// What was harvested must be what was surveyed, or the manifest would call a part the whole.
static lt_code check_complete(const lt_pipeline *pipeline, const lt_store *store,
                              const surveyed *file, lt_error *err) {
    int64_t harvested = store->written.prompts + store->pending.prompts;
    if (file->prompts > 0 && strcmp(file->digest.text, store->digest.text) != 0)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s changed during the harvest: it had %s, and %lld were then read that are "
                       "not the same; run the command again once the file is final",
                       pipeline->file_name, lt_counted(file->prompts, "prompt"),
                       (long long)harvested);
    if (harvested == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s holds no prompts", pipeline->file_name);
    return LT_OK;
}

static void print_summary(const lt_args *args, const lt_store *store, int64_t resumed) {
    const lt_tally *all = &store->written;
    if (lt_given(args, LT_FLAG_JSON)) {
        lt_json_out out = {stdout};
        lt_put_open(&out, NULL, '{');
        lt_put_string(&out, "fingerprint", store->fingerprint);
        lt_put_integer(&out, "prompts", all->prompts);
        lt_put_integer(&out, "resumed_prompts", resumed);
        lt_put_integer(&out, "rows", all->rows);
        lt_put_integer(&out, "shards", all->shards);
        lt_put_integer(&out, "bytes", all->bytes);
        lt_put_close(&out, '}');
        return;
    }
    lt_table table = {"lllr"};
    LT_TABLE_ROW(&table, "tensor", "type", "a row", "size");
    for (int i = 0; i < store->columns.count; i++) {
        const lt_column *column = &store->columns.items[i];
        LT_TABLE_ROW(&table, lt_escaped(column->name, LT_AS_LINE),
                     layertap_dtype_name(column->dtype),
                     lt_format_shape(column->rank, column->shape),
                     lt_size_text((double)(all->rows * lt_column_row_bytes(column))));
    }
    if (store->columns.count > 0) {
        lt_table_print(&table);
        putchar('\n');
    }
    printf("%s %s from %s in %s, %s", store->folder ? "harvested" : "would harvest",
           lt_counted(all->rows, "row"), lt_counted(all->prompts, "prompt"),
           lt_counted(all->shards, "shard"), lt_size_text((double)all->bytes));
    puts(resumed > 0 ? LT_FORMAT("; %s had been done before", lt_counted(resumed, "prompt")) : "");
}

static lt_code read_flags(const lt_args *args, lt_inputs *inputs, lt_store *store, lt_error *err) {
    if (args->words.count != 1)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "give one file of prompts, or - for standard input");
    LT_TRY(lt_read_taps(args, inputs, err));
    if (inputs->captures.count == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "say what to harvest, as in --capture layers.6.layer_output");
    if (!lt_given(args, LT_FLAG_DRY_RUN) &&
        !(store->folder = lt_flag_text(args, LT_FLAG_OUT, NULL)))
        return lt_fail(err, LT_INVALID_ARGUMENT, "name a folder for the shards with --out");
    if (lt_flag_integer(args, LT_FLAG_JOBS, 1) > MOST_JOBS)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--jobs is at most %d", MOST_JOBS);
    store->request = request_text(inputs, lt_flag_integer(args, LT_FLAG_MAX_TOKENS, 0));
    lt_ask_for_positions(&inputs->captures);
    return read_shard_size(args, &store->shard_bytes, err);
}

static lt_code open_session(const lt_args *args, lt_session *session, lt_store *store,
                            lt_error *err) {
    LT_TRY(lt_session_open(args, session, err));
    LT_TRY(lt_session_describe(session, err));
    store->model = session->model->model;
    store->revision = session->model->revision;
    store->quantisation = lt_quantisation_of(session->model);
    store->fingerprint = session->model->fingerprint;
    return lt_session_persist(args, PATIENT_RETRIES, session, err);
}

static int usual_jobs(const lt_session *session) {
    return (int)lt_min(lt_max(4, 2 * layertap_replica_count(session->client)), MOST_JOBS);
}

static lt_code harvest(const lt_args *args, lt_error *err) {
    lt_inputs inputs = {0};
    lt_store *store = LT_MAKE(lt_store, 1);
    lt_prompts *prompts;
    lt_session session;
    LT_TRY(read_flags(args, &inputs, store, err));
    LT_TRY(open_prompts(args, &prompts, err));
    LT_TRY(open_session(args, &session, store, err));
    lt_pipeline pipeline = {
        .session = &session,
        .inputs = &inputs,
        .file_name = strcmp(args->words.items[0], "-") ? args->words.items[0] : "standard input",
        .batch = lt_flag_integer(args, LT_FLAG_BATCH, USUAL_BATCH),
        .jobs = lt_flag_integer(args, LT_FLAG_JOBS, usual_jobs(&session)),
        .max_tokens = lt_flag_integer(args, LT_FLAG_MAX_TOKENS, 0),
        .dry_run = !store->folder,
    };
    surveyed file = {0};
    LT_TRY(survey(args, &pipeline, &file, err));
    lt_progress progress = {"prompts", file.prompts};
    LT_TRY(lt_store_open(store, err));
    LT_TRY(lt_skip_harvested(&pipeline, prompts, store, err));
    progress.previous = store->written.prompts;
    LT_TRY(lt_pipeline_run(&pipeline, prompts, store, &progress, err));
    LT_TRY(check_complete(&pipeline, store, &file, err));
    LT_TRY(lt_store_finish(store, err));
    print_summary(args, store, progress.previous);
    return LT_OK;
}

const lt_command lt_harvest_command = {
    .name = "harvest",
    .arguments = "FILE --capture SPEC --out FOLDER",
    .summary = "Capture values over a dataset, into shards",
    .details = "FILE has a prompt on each line, or is JSON Lines or CSV. Each shard is a "
               "safetensors file with one tensor of rows for each value, and with index.prompt, "
               "index.position and index.token for each row. The folder has a harvest.json once it "
               "is complete.\nStopped in any way, the same command resumes. Several servers share "
               "the work, and take over from one that dies.",
    .examples =
        "layertap harvest -m openai-community/gpt2 prompts.txt -c layers.6.layer_output "
        "--out acts\n"
        "layertap harvest data.csv --column question -c 'layers.*.layer_output[-1]' --dtype "
        "float16 -o last\n"
        "layertap harvest web.jsonl --max-tokens 128 -c layers.6.mlp_input -s "
        "a:50051,b:50051 -o mlp",
    .flags = LT_WITH_ALL(CAPTURE, OPERAND) | LT_WITH(DTYPE) |
             LT_WITH_ALL(FORMAT, NO_SPECIAL_TOKENS) | LT_WITH_ALL(MAX_TOKENS, OUT) |
             LT_WITH_ALL(JSON, COLOR) | LT_WITH_CONNECTION,
    .run = harvest,
};
