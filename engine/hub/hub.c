#include "hub/hub.h"

#include "hub/snapshot.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static lt_code use_snapshot(const lt_hub_cache *cache, const char *commit,
                            lt_checkpoint_location *found, lt_error *err) {
    snprintf(found->revision, sizeof found->revision, "%s", commit);
    return lt_hub_cache_snapshot(cache, commit, found->folder, err);
}

static lt_code locate_on_hub(const lt_hub_name *name, lt_hub_vet *vet, FILE *notes,
                             lt_checkpoint_location *found, lt_error *err) {
    lt_hub_settings settings;
    lt_hub_cache cache;
    LT_TRY(lt_hub_read_settings(&settings, err));
    LT_TRY(lt_hub_cache_open(&cache, settings.cache, name->id, err));
    char cached[LT_HUB_COMMIT_BYTES], current[LT_HUB_COMMIT_BYTES] = "";
    bool is_cached = lt_hub_cache_read_ref(&cache, name->revision, cached) &&
                     lt_hub_snapshot_is_whole(&cache, cached);
    if (settings.offline && is_cached)
        return use_snapshot(&cache, cached, found, err);
    if (settings.offline)
        return lt_fail(err, LT_UNAVAILABLE,
                       "it is not a folder, %s has no whole copy with its weights and tokenizer, "
                       "and HF_HUB_OFFLINE forbids a "
                       "download; unset it for one run",
                       settings.cache);

    lt_hub_order order = {.settings = &settings,
                          .name = name,
                          .has_fallback = is_cached,
                          .vet = vet,
                          .notes = notes,
                          .progress = settings.quiet ? NULL : notes};
    lt_code code = lt_hub_snapshot_update(&cache, &order, current, err);
    if (code == LT_OK)
        return use_snapshot(&cache, current, found, err);
    const char *fallback = is_cached ? cached : NULL;
    if (current[0] && lt_hub_snapshot_is_whole(&cache, current))
        fallback = current;
    if (!fallback)
        return code;
    if (notes)
        fprintf(notes, "Using the cached copy of %s, commit %.7s: %s\n", name->id, fallback,
                err->message);
    return use_snapshot(&cache, fallback, found, err);
}

static lt_code fail_not_a_model(const char *model, int reason, lt_error *err) {
    if (strstr(model, "://"))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "'%.300s' is an address; give the model's id, as in openai-community/gpt2",
                       model);
    return lt_fail(err, LT_NOT_FOUND,
                   "cannot open the folder '%.300s': %s; give a checkpoint's folder, or a Hugging "
                   "Face id as in openai-community/gpt2 or openai-community/gpt2@main",
                   model, strerror(reason));
}

// Whether an id such as models/gtp2 starts with a folder that is here, and so may be a slip.
static bool starts_with_folder(const char *id) {
    char first[LT_HUB_NAME_BYTES];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(id, "/"), id);
    return lt_hub_is_folder(first);
}

lt_code lt_hub_locate(const char *model, lt_hub_vet *vet, FILE *progress,
                      lt_checkpoint_location *found, lt_error *err) {
    found->revision[0] = '\0';
    LT_TRY(lt_hub_expand_home(model, found->folder, err));
    struct stat info;
    int reason = stat(found->folder, &info) == 0 ? 0 : errno;
    if (reason == 0 && S_ISDIR(info.st_mode))
        return LT_OK;
    if (reason == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "'%.300s' is a file; give the folder that holds config.json", model);

    lt_hub_name name;
    if (!lt_hub_parse_name(model, &name))
        return fail_not_a_model(model, reason, err);
    if (locate_on_hub(&name, vet, progress, found, err) == LT_OK)
        return LT_OK;
    if (starts_with_folder(name.id))
        return lt_error_context(err, "there is no folder %s, and as a Hugging Face id", model);
    return lt_error_context(err, "%s", model);
}

lt_code lt_hub_warn_of_links(const char *folder, lt_error *err) {
    const char *repository = strstr(folder, "models--");
    if (!repository || !strstr(repository, "/snapshots/"))
        return err->code;
    return lt_error_context(err, "in the shared Hugging Face cache, where no file should be "
                                 "changed (to change one, serve a copy made by cp -rL)");
}
