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

static lt_code read_shard_size(const cli_args *args, int64_t *bytes, lt_error *err) {
    static const char UNITS[] = "KMG";
    const char *given = cli_flag_text(args, CLI_FLAG_SHARD_SIZE, "128M");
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

static void put_taps(cli_json_out *out, const char *key, const cli_taps *taps) {
    cli_put_open(out, key, '[');
    for (int i = 0; i < taps->count; i++) {
        cli_put_open(out, NULL, '{');
        cli_put_string(out, "name", taps->items[i].name);
        cli_put_string(out, "path", taps->items[i].path);
        cli_put_string(out, "expr", taps->items[i].expr);
        cli_put_close(out, '}');
    }
    cli_put_close(out, ']');
}

// All that decides the rows, beside the model and the prompts.
static const char *request_text(const cli_inputs *inputs, int max_tokens) {
    cli_json_text text;
    cli_json_out *out = cli_json_text_begin(&text);
    cli_put_open(out, NULL, '{');
    put_taps(out, "captures", &inputs->captures);
    put_taps(out, "edits", &inputs->edits);
    cli_put_open(out, "operands", '{');
    for (int i = 0; i < inputs->operands.count; i++) {
        const cli_array *operand = &inputs->operands.items[i];
        cli_digest digest = {0};
        cli_digest_chain(&digest, 'o', operand->data, (size_t)cli_array_bytes(operand));
        cli_put_open(out, operand->name, '{');
        cli_put_string(out, "dtype", layertap_dtype_name(operand->dtype));
        cli_put_shape(out, operand->shape, operand->rank);
        cli_put_string(out, "digest", digest.text);
        cli_put_close(out, '}');
    }
    cli_put_close(out, '}');
    cli_put_string(out, "dtype", layertap_dtype_name(inputs->dtype));
    cli_put_bool(out, "special_tokens", inputs->special_tokens);
    cli_put_integer(out, "max_tokens", max_tokens);
    cli_put_close(out, '}');
    return cli_json_text_end(&text);
}

static void release_prompts(void *prompts) {
    cli_prompts_close(prompts);
}

static lt_code open_prompts(const cli_args *args, cli_prompts **prompts, lt_error *err) {
    cli_prompt_options options = cli_prompt_options_of(args);
    LT_TRY(cli_prompts_open(args->words.items[0], &options, prompts, err));
    cli_defer(release_prompts, *prompts);
    return LT_OK;
}

// Only text with more bytes than the model takes tokens needs tokenising to tell.
static lt_code check_length(const cli_pipeline *pipeline, const cli_prompt *prompt, lt_error *err) {
    size_t most = pipeline->session->model->max_tokens, count = prompt->id_count;
    bool whole = true;
    if (prompt->text && strlen(prompt->text) + MOST_ADDED_TOKENS > most) {
        layertap_tokens *tokens;
        LT_TRY(cli_pipeline_tokenize(pipeline, prompt->text, &tokens, &whole, err));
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
    cli_digest digest;
} surveyed;

// Reads the whole file once, so that a bad line shows now and not hours in. A pipe cannot be.
static lt_code survey(const cli_args *args, const cli_pipeline *pipeline, surveyed *file,
                      lt_error *err) {
    struct stat status;
    const char *path = args->words.items[0];
    if (strcmp(path, "-") == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return LT_OK;
    cli_prompts *prompts;
    LT_TRY(open_prompts(args, &prompts, err));
    for (const cli_prompt *prompt;; file->prompts++) {
        LT_TRY(cli_prompts_next(prompts, &prompt, err));
        if (cli_session_interruption())
            return lt_fail(err, LT_CANCELLED, "cancelled");
        if (!prompt)
            return LT_OK;
        cli_digest_prompt(&file->digest, prompt);
        if (pipeline->max_tokens == 0)
            LT_TRY(check_length(pipeline, prompt, err));
    }
}

// What was harvested must be what was surveyed, or the manifest would call a part the whole.
static lt_code check_complete(const cli_pipeline *pipeline, const cli_store *store,
                              const surveyed *file, lt_error *err) {
    int64_t harvested = store->written.prompts + store->pending.prompts;
    if (file->prompts > 0 && strcmp(file->digest.text, store->digest.text) != 0)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s changed during the harvest: it had %s, and %lld were then read that are "
                       "not the same; run the command again once the file is final",
                       pipeline->file_name, cli_counted(file->prompts, "prompt"),
                       (long long)harvested);
    if (harvested == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s holds no prompts", pipeline->file_name);
    return LT_OK;
}

static void print_summary(const cli_args *args, const cli_store *store, int64_t resumed) {
    const cli_tally *all = &store->written;
    if (cli_given(args, CLI_FLAG_JSON)) {
        cli_json_out out = {stdout};
        cli_put_open(&out, NULL, '{');
        cli_put_string(&out, "fingerprint", store->fingerprint);
        cli_put_integer(&out, "prompts", all->prompts);
        cli_put_integer(&out, "resumed_prompts", resumed);
        cli_put_integer(&out, "rows", all->rows);
        cli_put_integer(&out, "shards", all->shards);
        cli_put_integer(&out, "bytes", all->bytes);
        cli_put_close(&out, '}');
        return;
    }
    cli_table table = {"lllr"};
    CLI_TABLE_ROW(&table, "tensor", "type", "a row", "size");
    for (int i = 0; i < store->columns.count; i++) {
        const cli_column *column = &store->columns.items[i];
        CLI_TABLE_ROW(&table, cli_escaped(column->name, CLI_AS_LINE),
                      layertap_dtype_name(column->dtype),
                      cli_format_shape(column->rank, column->shape),
                      cli_size_text((double)(all->rows * cli_column_row_bytes(column))));
    }
    if (store->columns.count > 0) {
        cli_table_print(&table);
        putchar('\n');
    }
    printf("%s %s from %s in %s, %s", store->folder ? "harvested" : "would harvest",
           cli_counted(all->rows, "row"), cli_counted(all->prompts, "prompt"),
           cli_counted(all->shards, "shard"), cli_size_text((double)all->bytes));
    puts(resumed > 0 ? CLI_FORMAT("; %s had been done before", cli_counted(resumed, "prompt"))
                     : "");
}

static lt_code read_flags(const cli_args *args, cli_inputs *inputs, cli_store *store,
                          lt_error *err) {
    if (args->words.count != 1)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "give one file of prompts, or - for standard input");
    LT_TRY(cli_read_taps(args, inputs, err));
    if (inputs->captures.count == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "say what to harvest, as in --capture layers.6.layer_output");
    if (!cli_given(args, CLI_FLAG_DRY_RUN) &&
        !(store->folder = cli_flag_text(args, CLI_FLAG_OUT, NULL)))
        return lt_fail(err, LT_INVALID_ARGUMENT, "name a folder for the shards with --out");
    if (cli_flag_integer(args, CLI_FLAG_JOBS, 1) > MOST_JOBS)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--jobs is at most %d", MOST_JOBS);
    store->request = request_text(inputs, cli_flag_integer(args, CLI_FLAG_MAX_TOKENS, 0));
    cli_ask_for_positions(&inputs->captures);
    return read_shard_size(args, &store->shard_bytes, err);
}

static lt_code open_session(const cli_args *args, cli_session *session, cli_store *store,
                            lt_error *err) {
    LT_TRY(cli_session_open(args, session, err));
    LT_TRY(cli_session_describe(session, err));
    store->model = session->model->model;
    store->revision = session->model->revision;
    store->quantisation = cli_quantisation_of(session->model);
    store->fingerprint = session->model->fingerprint;
    return cli_session_persist(args, PATIENT_RETRIES, session, err);
}

static int usual_jobs(const cli_session *session) {
    return (int)lt_min(lt_max(4, 2 * layertap_replica_count(session->client)), MOST_JOBS);
}

static lt_code harvest(const cli_args *args, lt_error *err) {
    cli_inputs inputs = {0};
    cli_store *store = CLI_MAKE(cli_store, 1);
    cli_prompts *prompts;
    cli_session session;
    LT_TRY(read_flags(args, &inputs, store, err));
    LT_TRY(open_prompts(args, &prompts, err));
    LT_TRY(open_session(args, &session, store, err));
    cli_pipeline pipeline = {
        .session = &session,
        .inputs = &inputs,
        .file_name = strcmp(args->words.items[0], "-") ? args->words.items[0] : "standard input",
        .batch = cli_flag_integer(args, CLI_FLAG_BATCH, USUAL_BATCH),
        .jobs = cli_flag_integer(args, CLI_FLAG_JOBS, usual_jobs(&session)),
        .max_tokens = cli_flag_integer(args, CLI_FLAG_MAX_TOKENS, 0),
        .dry_run = !store->folder,
    };
    surveyed file = {0};
    LT_TRY(survey(args, &pipeline, &file, err));
    cli_progress progress = {"prompts", file.prompts};
    LT_TRY(cli_store_open(store, err));
    LT_TRY(cli_skip_harvested(&pipeline, prompts, store, err));
    progress.previous = store->written.prompts;
    LT_TRY(cli_pipeline_run(&pipeline, prompts, store, &progress, err));
    LT_TRY(check_complete(&pipeline, store, &file, err));
    LT_TRY(cli_store_finish(store, err));
    print_summary(args, store, progress.previous);
    return LT_OK;
}

const cli_command cli_harvest_command = {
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
    .flags = CLI_FLAGS(CLI_FLAG_CAPTURE, CLI_FLAG_EDIT, CLI_FLAG_OPERAND, CLI_FLAG_DTYPE,
                       CLI_PROMPT_FILE_FLAGS, CLI_FLAG_NO_SPECIAL_TOKENS, CLI_FLAG_MAX_TOKENS,
                       CLI_FLAG_SHARD_SIZE, CLI_FLAG_BATCH, CLI_FLAG_JOBS, CLI_FLAG_OUT,
                       CLI_FLAG_JSON, CLI_FLAG_DRY_RUN, CLI_FLAG_COLOR, CLI_CONNECTION_FLAGS),
    .run = harvest,
};
