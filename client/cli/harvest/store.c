#include "cli/harvest/store.h"

#include "cli/flags.h"
#include "cli/formats/output.h"
#include "cli/formats/safetensors.h"
#include "cli/formats/text.h"
#include "cli/show/json.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHARD_PREFIX "shard-"
#define SHARD_NAME SHARD_PREFIX "%05lld.safetensors"
static const char FORMAT[] = "harvest/1", MANIFEST[] = "harvest.json";

const char *const cli_index_names[CLI_INDICES] = {"index.prompt", "index.position", "index.token",
                                                  "prompts.ids", "prompts.lengths"};

static const char *shard_path(const cli_store *store, int64_t number) {
    return CLI_FORMAT("%s/" SHARD_NAME, store->folder, (long long)number);
}

static const char *manifest_path(const cli_store *store) {
    return CLI_FORMAT("%s/%s", store->folder, MANIFEST);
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
    if (store->lock >= 0)
        close(store->lock);
    *store = (cli_store){.lock = -1};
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
        strtoll(note(shard, "first_prompt"), NULL, 10) != store->written.prompts)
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
    *CLI_APPEND(&store->found) = (cli_found_shard){CLI_FORMAT("%s", shard->path),
                                                   store->written.prompts, store->digest, witness};
    return LT_OK;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

// Removes what a killed harvest was writing, and counts the shards.
static lt_code sweep_folder(const cli_store *store, int64_t *shards, lt_error *err) {
    DIR *folder = opendir(store->folder);
    if (!folder)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot read %s: %s", store->folder,
                       strerror(errno));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        bool is_shard = starts_with(name, SHARD_PREFIX);
        if ((is_shard || starts_with(name, MANIFEST)) &&
            cli_has_extension(name, CLI_PARTIAL_SUFFIX))
            unlinkat(dirfd(folder), name, 0);
        *shards += is_shard && cli_has_extension(name, ".safetensors");
    }
    closedir(folder);
    return LT_OK;
}

static lt_code lock_folder(cli_store *store, lt_error *err) {
    char *path = CLI_FORMAT("%s/", store->folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, ACCESSPERMS);
    }
    store->lock = open(store->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (store->lock < 0 || access(store->folder, W_OK) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot write in the folder %s: %s", store->folder,
                       strerror(errno));
    // Some network file systems have no locks, and there the user must take care.
    if (flock(store->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "another harvest is writing to %s; wait for it, or choose another --out",
                       store->folder);
    return LT_OK;
}

lt_code cli_store_open(cli_store *store, lt_error *err) {
    store->lock = -1;
    cli_defer(close_store, store);
    if (!store->folder)
        return LT_OK;
    int64_t shards = 0;
    LT_TRY(lock_folder(store, err));
    LT_TRY(cli_output_check(manifest_path(store), ".json", err));
    LT_TRY(sweep_folder(store, &shards, err));
    while (store->written.shards < shards) {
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
        "first_prompt", CLI_FORMAT("%lld", (long long)store->written.prompts),
        "prompts_sha256", store->digest.text,
        NULL};
    // clang-format on
    cli_output output;
    lt_code code = cli_output_open(shard_path(store, store->written.shards), &output, err);
    if (code == LT_OK)
        code = cli_output_close(
            &output,
            cli_safetensors_write(output.file, arrays, (int)(next - arrays), metadata, err), err);
    free(arrays);
    fsync(store->lock); // so that no later shard survives a crash without this one
    return code;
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

// Done once, as the first prompt of this command is added.
static lt_code begin_writing(cli_store *store, lt_error *err) {
    const char *layout = cli_store_layout(store);
    if (store->layout && strcmp(layout, store->layout) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the rows are %s, and those of the shards %s",
                       layout, store->layout);
    store->layout = layout;
    store->writing = true;
    if (store->folder)
        unlink(manifest_path(store));
    return LT_OK;
}

lt_code cli_store_add(cli_store *store, const cli_harvested *prompt, lt_error *err) {
    if (!store->writing)
        LT_TRY(begin_writing(store, err));
    int64_t number = store->written.prompts + store->pending.prompts;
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
    cli_put_string(&out, "model", store->model);
    cli_put_string(&out, "revision", store->revision);
    cli_put_string(&out, "fingerprint", store->fingerprint);
    cli_put_string(&out, "quantisation", store->quantisation);
    fprintf(output.file, ", \"request\": %s", store->request);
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
