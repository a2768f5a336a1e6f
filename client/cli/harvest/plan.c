#include "cli/harvest/plan.h"

#include "cli/formats/output.h"
#include "cli/harvest/folder.h"
#include "cli/show/json.h"
#include "files/json.h"

#include <string.h>
#include <unistd.h>

static const char FORMAT[] = "harvest-parts/1", PLAN[] = "parts.json";

const char *cli_part_folder(const char *folder, cli_part part) {
    return CLI_FORMAT("%s/part-%05d-of-%05d", folder, part.index, part.count);
}

lt_code cli_plan_refuse(const char *folder, lt_error *err) {
    if (access(CLI_FORMAT("%s/%s", folder, PLAN), F_OK) != 0)
        return LT_OK;
    return lt_fail(err, LT_FAILED_PRECONDITION,
                   "%s holds a harvest in parts; give --part, or choose another --out", folder);
}

static lt_code refuse_whole_harvest(const char *folder, lt_error *err) {
    cli_strings names = {0};
    LT_TRY(cli_folder_list(folder, CLI_SHARD_PREFIX "*.safetensors", &names, err));
    if (names.count == 0)
        return LT_OK;
    return lt_fail(err, LT_FAILED_PRECONDITION,
                   "%s holds a harvest that is not in parts; drop --part, or choose another --out",
                   folder);
}

static const char *plan_text(const cli_store *store) {
    cli_json_text text;
    cli_json_out *out = cli_json_text_begin(&text);
    cli_put_open(out, NULL, '{');
    cli_put_string(out, "layertap_format", FORMAT);
    cli_put_integer(out, "parts", store->part.count);
    cli_store_put_origin(store, out);
    cli_put_integer(out, "prompts", store->dataset.prompts);
    cli_put_string(out, "dataset_sha256", store->dataset.digest.text);
    cli_put_close(out, '}');
    return cli_json_text_end(&text);
}

static lt_code write_unless_present(const char *path, const char *text, lt_error *err) {
    if (access(path, F_OK) == 0)
        return LT_OK;
    cli_output output;
    LT_TRY(cli_output_open(path, &output, err));
    output.never_replaces = true;
    fputs(text, output.file);
    lt_code code = cli_output_close(&output, LT_OK, err);
    return code == LT_ALREADY_EXISTS ? LT_OK : code;
}

static bool agree(const json_t *ours, const json_t *pinned, const char *key) {
    return json_equal(json_object_get(ours, key), json_object_get(pinned, key));
}

// A member's value, for a message.
static const char *shown(const json_t *object, const char *key) {
    char text[240];
    const json_t *value = json_object_get(object, key);
    size_t bytes = value ? json_dumpb(value, text, sizeof text, JSON_ENCODE_ANY) : 0;
    return bytes == 0 ? "none" : bytes > sizeof text ? "others" : cli_substring(text, bytes);
}

static const char *request_difference(json_t *ours, const json_t *pinned) {
    for (void *at = json_object_iter(ours); at; at = json_object_iter_next(ours, at)) {
        const char *key = json_object_iter_key(at);
        if (!agree(ours, pinned, key))
            return CLI_FORMAT("has another request, with %s %s", key, shown(pinned, key));
    }
    return "has another request";
}

// How the pinned plan differs from ours, and the remedy. NULL if they agree.
static const char *difference(const json_t *ours, const json_t *pinned) {
    if (!agree(ours, pinned, "layertap_format"))
        return CLI_FORMAT("has the format %s, not %s; use the layertap that wrote it",
                          shown(pinned, "layertap_format"), FORMAT);
    if (!agree(ours, pinned, "parts"))
        return CLI_FORMAT("has %s parts; give --part I/%s or auto/%s", shown(pinned, "parts"),
                          shown(pinned, "parts"), shown(pinned, "parts"));
    if (!agree(ours, pinned, "fingerprint"))
        return CLI_FORMAT(
            "is of another model: %s with the fingerprint %s, where the server has %s "
            "with %s; use the same weights, tokenizer and types",
            shown(pinned, "model"), shown(pinned, "fingerprint"), shown(ours, "model"),
            shown(ours, "fingerprint"));
    if (!agree(ours, pinned, "request"))
        return CLI_FORMAT("%s; repeat the other parts' flags",
                          request_difference(json_object_get(ours, "request"),
                                             json_object_get(pinned, "request")));
    if (!agree(ours, pinned, "dataset_sha256") || !agree(ours, pinned, "prompts"))
        return CLI_FORMAT("is of another dataset: %s prompts that are not this file's %s; give the "
                          "file that the other parts read",
                          shown(pinned, "prompts"), shown(ours, "prompts"));
    return NULL;
}

static void release_json(void *json) {
    json_decref(json);
}

lt_code cli_plan_join(const char *folder, const cli_store *store, lt_error *err) {
    const char *path = CLI_FORMAT("%s/%s", folder, PLAN), *text = plan_text(store);
    json_t *ours, *pinned;
    LT_TRY(lt_json_parse(path, text, strlen(text), &ours, err));
    cli_defer(release_json, ours);
    LT_TRY(refuse_whole_harvest(folder, err));
    LT_TRY(cli_folder_make(folder, err));
    LT_TRY(write_unless_present(path, text, err));
    cli_folder_sync(folder);
    if (lt_json_read(path, &pinned, err) != LT_OK)
        return lt_fail(err, LT_FAILED_PRECONDITION, "%s; remove it, and a part writes it again",
                       CLI_FORMAT("%s", err->message));
    cli_defer(release_json, pinned);
    const char *fault = difference(ours, pinned);
    if (fault)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "part %d/%d does not fit %s, which %s, or start afresh in an empty --out",
                       store->part.index, store->part.count, path, fault);
    return LT_OK;
}
