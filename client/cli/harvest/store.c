#include "cli/harvest/store.h"

#include "cli/formats/output.h"
#include "cli/formats/safetensors.h"
#include "cli/harvest/folder.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHARD_NAME CLI_SHARD_PREFIX "%05lld.safetensors"
static const char FORMAT[] = "harvest/1";

const char *const cli_index_names[CLI_INDICES] = {"index.prompt", "index.position", "index.token",
                                                  "prompts.ids", "prompts.lengths"};

static const char *shard_path(const cli_store *store, int64_t number) {
    return CLI_FORMAT("%s/" SHARD_NAME, store->folder, (long long)number);
}

static const char *manifest_path(const cli_store *store) {
    return CLI_FORMAT("%s/%s", store->folder, CLI_MANIFEST);
}

// As in "3/8", and empty for a harvest that is not in parts.
static const char *part_name(const cli_store *store) {
    return store->part.count ? CLI_FORMAT("%d/%d", store->part.index, store->part.count) : "";
}

static int64_t next_shard_start(const cli_store *store) {
    return store->start.prompts + store->written.prompts;
}

cli_mark cli_store_mark(const cli_store *store) {
    return (cli_mark){next_shard_start(store) + store->pending.prompts, store->digest};
}

int64_t cli_column_row_bytes(const cli_column *column) {
    return layertap_tensor_bytes(column->dtype, LAYERTAP_SCALES_IN_ROWS, column->rank,
                                 column->shape);
}

const char *cli_store_layout(const cli_store *store) {
    cli_buffer text = {0};
    for (int i = 0; i < store->columns.count; i++) {
        const cli_column *column = &store->columns.items[i];
        cli_buffer_format(&text, "%s%s %s %s", i ? "; " : "", column->name,
                          layertap_dtype_name(column->dtype),
                          cli_format_shape(column->rank, column->shape));
    }
    return cli_buffer_keep(&text);
}

void cli_store_close(cli_store *store) {
    for (int i = 0; i < store->columns.count; i++)
        free(store->columns.items[i].rows.data);
    for (int i = 0; i < CLI_INDICES; i++)
        free(store->indices[i].data);
    *store = (cli_store){0};
}

static void close_store(void *store) {
    cli_store_close(store);
}

static const char *note(const lt_tensor_file *shard, const char *key) {
    const char *value = lt_tensor_file_metadata(shard, key);
    return value ? value : "";
}

static lt_code check_origin(const cli_store *store, const lt_tensor_file *shard, lt_error *err) {
    const char *fingerprint = note(shard, "fingerprint");
    if (*fingerprint && strcmp(fingerprint, store->fingerprint) != 0)
        return lt_fail(
            err, LT_FAILED_PRECONDITION,
            "%s is of another model: %s with the fingerprint %s, where the server has %s "
            "with %s. The weights, config, tokenizer, types or preloaded operands "
            "differ; choose another --out",
            shard->path, note(shard, "model"), fingerprint, store->model, store->fingerprint);
    // clang-format off
    const char *same[] = {
        "layertap_format", FORMAT,
        "request", store->request,
        "quantisation", store->quantisation,
        "part", part_name(store),
        "dataset_sha256", store->dataset.digest.text,
        "layout", store->layout ? store->layout : note(shard, "layout"),
        NULL};
    // clang-format on
    for (const char **pair = same; *pair; pair += 2)
        if (strcmp(note(shard, pair[0]), pair[1]) != 0)
            return lt_fail(err, LT_FAILED_PRECONDITION,
                           "%s holds a harvest with another %s; repeat its command, or choose "
                           "another --out. It has: %s",
                           store->folder, pair[0],
                           *note(shard, pair[0]) ? note(shard, pair[0]) : "none");
    return LT_OK;
}

static lt_code adopt_shard(cli_store *store, const lt_tensor_file *shard, lt_error *err) {
    LT_TRY(check_origin(store, shard, err));
    const lt_stored_tensor *rows = lt_tensor_file_find(shard, cli_index_names[CLI_INDEX_PROMPT]);
    const lt_stored_tensor *prompts =
        lt_tensor_file_find(shard, cli_index_names[CLI_PROMPT_LENGTHS]);
    if (!rows || !prompts || prompts->shape[0] == 0 ||
        strtoll(note(shard, "first_prompt"), NULL, 10) != next_shard_start(store))
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s does not follow the shard before it; remove it and those after it",
                       shard->path);
    store->written.shards++;
    store->written.prompts += prompts->shape[0];
    store->written.rows += rows->shape[0];
    for (int i = 0; i < shard->count; i++)
        store->written.bytes += shard->tensors[i].bytes;
    snprintf(store->digest.text, sizeof store->digest.text, "%s", note(shard, "prompts_sha256"));
    if (!store->layout)
        store->layout = CLI_FORMAT("%s", note(shard, "layout"));
    int32_t witness = -1;
    if (!*note(shard, "fingerprint") && rows->bytes >= (int64_t)sizeof witness)
        LT_TRY(lt_tensor_file_read(shard, rows, 0, sizeof witness, &witness, err));
    *CLI_APPEND(&store->found) =
        (cli_found_shard){CLI_FORMAT("%s", shard->path), cli_store_mark(store), witness};
    return LT_OK;
}

// Removes the files that a killed harvest was writing. Where locks do not work, this may take one
// from a live harvest, which then fails and leaves the folder to us.
static lt_code remove_partial_files(const cli_store *store, lt_error *err) {
    cli_strings names = {0};
    LT_TRY(cli_folder_list(store->folder, CLI_SHARD_PREFIX "*" CLI_PARTIAL_SUFFIX, &names, err));
    LT_TRY(cli_folder_list(store->folder, CLI_MANIFEST "*" CLI_PARTIAL_SUFFIX, &names, err));
    for (int i = 0; i < names.count; i++)
        unlink(CLI_FORMAT("%s/%s", store->folder, names.items[i]));
    return LT_OK;
}

lt_code cli_store_open(cli_store *store, lt_error *err) {
    cli_defer(close_store, store);
    store->digest = store->start.digest;
    if (!store->folder)
        return LT_OK;
    cli_strings shards = {0};
    LT_TRY(cli_folder_make(store->folder, err));
    // A scheduler may start a part again before its first process has gone. Failing would count
    // against the part, so the second waits.
    LT_TRY(cli_folder_lock(store->folder, store->part.count > 0, err));
    LT_TRY(cli_output_check(manifest_path(store), ".json", err));
    LT_TRY(remove_partial_files(store, err));
    LT_TRY(cli_folder_list(store->folder, CLI_SHARD_PREFIX "*.safetensors", &shards, err));
    while (store->written.shards < shards.count) {
        lt_tensor_file shard;
        lt_error why;
        if (lt_safetensors_open(shard_path(store, store->written.shards), &shard, &why) != LT_OK)
            return lt_fail(err, LT_FAILED_PRECONDITION,
                           "remove shard %lld and those after it to harvest them again: %s",
                           (long long)store->written.shards, why.message);
        lt_code code = adopt_shard(store, &shard, err);
        lt_tensor_file_close(&shard);
        LT_TRY(code);
    }
    return LT_OK;
}

// Another process has written the shard that we were about to. It will do if it ends where ours
// does: the shards before it are the same for both of us.
static lt_code accept_rival_shard(const cli_store *store, const char *path, lt_error *err) {
    lt_tensor_file shard;
    LT_TRY(lt_safetensors_open(path, &shard, err));
    bool same = check_origin(store, &shard, err) == LT_OK &&
                strcmp(note(&shard, "prompts_sha256"), store->digest.text) == 0;
    lt_tensor_file_close(&shard);
    if (same)
        return LT_OK;
    return lt_fail(err, LT_ALREADY_EXISTS,
                   "another harvest, with other flags or prompts, has just written %s; let it "
                   "finish, or stop it and run this command again",
                   path);
}

static lt_code write_shard(cli_store *store, lt_error *err) {
    cli_array *arrays =
        cli_must(calloc((size_t)store->columns.count + CLI_INDICES, sizeof *arrays));
    cli_array *next = arrays;
    for (int i = 0; i < store->columns.count; i++, next++) {
        const cli_column *column = &store->columns.items[i];
        *next = (cli_array){column->name,
                            column->dtype,
                            column->rank + 1,
                            {store->pending.rows},
                            column->rows.data};
        memcpy(next->shape + 1, column->shape, column->rank * sizeof *column->shape);
    }
    for (int i = 0; i < CLI_INDICES; i++)
        *next++ = (cli_array){cli_index_names[i],
                              LAYERTAP_INT32,
                              1,
                              {(int64_t)(store->indices[i].bytes / sizeof(int32_t))},
                              store->indices[i].data};
    // clang-format off
    const char *metadata[] = {
        "layertap_format", FORMAT,
        "model", store->model,
        "revision", store->revision,
        "fingerprint", store->fingerprint,
        "quantisation", store->quantisation,
        "request", store->request,
        "layout", store->layout,
        "first_prompt", CLI_FORMAT("%lld", (long long)next_shard_start(store)),
        "prompts_sha256", store->digest.text,
        store->part.count ? "part" : NULL, part_name(store), // a whole harvest's list ends here
        "dataset_sha256", store->dataset.digest.text,
        NULL};
    // clang-format on
    const char *path = shard_path(store, store->written.shards);
    cli_output output;
    lt_code code = cli_output_open(path, &output, err);
    output.never_replaces = true;
    if (code == LT_OK)
        code = cli_output_close(
            &output,
            cli_safetensors_write(output.file, arrays, (int)(next - arrays), metadata, err), err);
    free(arrays);
    cli_folder_sync(store->folder); // so that no later shard survives a crash without this one
    return code == LT_ALREADY_EXISTS ? accept_rival_shard(store, path, err) : code;
}

static lt_code end_shard(cli_store *store, lt_error *err) {
    if (store->folder)
        LT_TRY(write_shard(store, err));
    store->written.shards++;
    store->written.prompts += store->pending.prompts;
    store->written.rows += store->pending.rows;
    store->written.bytes += store->pending.bytes;
    store->pending = (cli_tally){0};
    for (int i = 0; i < store->columns.count; i++)
        store->columns.items[i].rows.bytes = 0;
    for (int i = 0; i < CLI_INDICES; i++)
        store->indices[i].bytes = 0;
    return LT_OK;
}

static void add_index(cli_store *store, int index, int64_t value) {
    cli_buffer_add(&store->indices[index], &(int32_t){(int32_t)value}, sizeof(int32_t));
    store->pending.bytes += sizeof(int32_t);
}

// Called as this command adds its first prompt.
static lt_code begin_writing(cli_store *store, lt_error *err) {
    const char *layout = cli_store_layout(store);
    if (store->layout && strcmp(layout, store->layout) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the rows are %s here, and %s for earlier prompts",
                       layout, store->layout);
    store->layout = layout;
    store->writing = true;
    // The file has grown since the manifest was written. A part's file cannot, and its manifest may
    // be that of a second process, which has just finished.
    if (store->folder && store->part.count == 0)
        unlink(manifest_path(store));
    return LT_OK;
}

lt_code cli_store_add(cli_store *store, const cli_harvested *prompt, lt_error *err) {
    if (!store->writing)
        LT_TRY(begin_writing(store, err));
    int64_t number = cli_store_mark(store).prompts;
    if (number > INT32_MAX)
        return lt_fail(err, LT_INVALID_ARGUMENT, "a harvest holds 2^31 prompts; split the file");
    for (int64_t row = 0; row < prompt->rows; row++) {
        int32_t position = prompt->positions[row];
        add_index(store, CLI_INDEX_PROMPT, number);
        add_index(store, CLI_INDEX_POSITION, position);
        add_index(store, CLI_INDEX_TOKEN, position < 0 ? -1 : prompt->tokens->ids[position]);
    }
    for (size_t i = 0; i < prompt->tokens->count; i++)
        add_index(store, CLI_PROMPT_IDS, prompt->tokens->ids[i]);
    add_index(store, CLI_PROMPT_LENGTHS, (int64_t)prompt->tokens->count);
    for (int i = 0; i < store->columns.count; i++)
        store->pending.bytes += prompt->rows * cli_column_row_bytes(&store->columns.items[i]);
    store->pending.prompts++;
    store->pending.rows += prompt->rows;
    store->digest = prompt->digest;
    return store->pending.bytes >= store->shard_bytes ? end_shard(store, err) : LT_OK;
}

void cli_store_put_origin(const cli_store *store, cli_json_out *out) {
    cli_put_string(out, "model", store->model);
    cli_put_string(out, "revision", store->revision);
    cli_put_string(out, "fingerprint", store->fingerprint);
    cli_put_string(out, "quantisation", store->quantisation);
    fprintf(out->file, ", \"request\": %s", store->request);
}

lt_code cli_store_finish(cli_store *store, lt_error *err) {
    if (store->pending.prompts > 0)
        LT_TRY(end_shard(store, err));
    if (!store->folder)
        return LT_OK;
    cli_output output;
    LT_TRY(cli_output_open(manifest_path(store), &output, err));
    cli_json_out out = {output.file};
    cli_put_open(&out, NULL, '{');
    cli_put_string(&out, "layertap_format", FORMAT);
    cli_store_put_origin(store, &out);
    if (store->part.count > 0) {
        cli_put_string(&out, "part", part_name(store));
        cli_put_string(&out, "dataset_sha256", store->dataset.digest.text);
        cli_put_integer(&out, "first_prompt", store->start.prompts);
    }
    cli_put_string(&out, "prompts_sha256", store->digest.text);
    cli_put_integer(&out, "prompts", store->written.prompts);
    cli_put_integer(&out, "rows", store->written.rows);
    cli_put_open(&out, "shards", '[');
    for (int64_t i = 0; i < store->written.shards; i++)
        cli_put_string(&out, NULL, CLI_FORMAT(SHARD_NAME, (long long)i));
    cli_put_close(&out, ']');
    cli_put_close(&out, '}');
    return cli_output_close(&output, LT_OK, err);
}
