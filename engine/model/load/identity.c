#include "model/load/identity.h"

#include "base/util.h"
#include "files/file.h"
#include "files/json.h"
#include "model/model.h"
#include "ops/scaled.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char *const SMALL_FILES[] = {
    "config.json",        "generation_config.json",  "tokenizer_config.json",
    "added_tokens.json",  "special_tokens_map.json", "chat_template.jinja",
    "chat_template.json",
};
// Beside a tokenizer.json these are not read, and one hub cache has them where another does not.
static const char *const OLDER_TOKENIZER_FILES[] = {"vocab.json", "merges.txt", "tokenizer.model"};
static const char TEMPLATES[] = "additional_chat_templates";

void lt_identify_vector(lt_source *source, const float *values) {
    const int64_t count = source->stored->bytes / lt_dtype_bytes(source->stored->dtype);
    lt_fingerprint_add(&source->loaded, "vector", values, (size_t)count * sizeof *values);
}

void lt_identify_rows(const lt_stored_rows *chunk, const void *rows, lt_dtype dtype) {
    char label[64];
    snprintf(label, sizeof label, "%s as %s", lt_dtype_name(dtype),
             lt_dtype_name(chunk->matrix->dtype));
    lt_fingerprint_add_rows(&chunk->source->loaded, label, chunk->first, chunk->rows, rows,
                            (size_t)(chunk->source->stored->shape[1] * lt_dtype_bytes(dtype)));
}

void lt_identify_scaled_rows(const lt_stored_rows *chunk, const lt_scaled_matrix *host,
                             int64_t skipped) {
    lt_fingerprint *loaded = &chunk->source->loaded;
    const lt_format_traits traits = lt_traits_of(host->format);
    const int64_t code_bytes = lt_scaled_row_bytes(host);
    const int64_t scale_bytes = lt_scale_bytes(host) / lt_scale_rows(host);
    // Each of a stack's transposed matrices counts its rows from 0.
    const int64_t first = chunk->first + chunk->origin * chunk->source->stored->shape[1];
    lt_fingerprint_add_rows(loaded, traits.name, first, chunk->rows,
                            host->codes + skipped * code_bytes, (size_t)code_bytes);
    for (int64_t row = 0; row < chunk->rows; row++) {
        const int64_t scale_row = traits.block_rows ? (skipped + row) / traits.block_rows : 0;
        lt_fingerprint_add_rows(loaded, "scales", first + row, 1,
                                host->scales + scale_row * scale_bytes, (size_t)scale_bytes);
    }
    if (host->format == LT_NVFP4 && first == 0)
        lt_fingerprint_add(loaded, "outer scale", &host->outer, sizeof host->outer);
}

lt_code lt_identify_weights(const lt_checkpoint *checkpoint, lt_fingerprint *whole, lt_error *err) {
    for (int i = 0; i < checkpoint->file_count; i++)
        LT_TRY(lt_tensor_file_check_unchanged(&checkpoint->files[i], err));
    if (checkpoint->adapter)
        LT_TRY(lt_tensor_file_check_unchanged(checkpoint->adapter->files, err));
    for (int i = 0; i < checkpoint->source_count; i++) {
        const lt_source *source = &checkpoint->sources[i];
        if (source->loaded.low || source->loaded.high)
            lt_fingerprint_add(whole, source->stored->name, &source->loaded, sizeof source->loaded);
    }
    return LT_OK;
}

static bool add_file(lt_fingerprint *whole, const char *folder, const char *name) {
    char path[2 * PATH_MAX], *data;
    size_t bytes;
    lt_error unread;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (lt_file_read(path, LT_JSON_FILE_LIMIT, &data, &bytes, &unread) != LT_OK)
        return false;
    lt_fingerprint_add(whole, name, data, bytes);
    free(data);
    return true;
}

static void add_templates(lt_fingerprint *whole, const char *folder) {
    char path[PATH_MAX + sizeof TEMPLATES + 1];
    snprintf(path, sizeof path, "%s/%s", folder, TEMPLATES);
    DIR *listing = opendir(path);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        snprintf(path, sizeof path, "%s/%s", TEMPLATES, entry->d_name);
        if (fnmatch("*.jinja", entry->d_name, 0) == 0)
            add_file(whole, folder, path);
    }
    closedir(listing);
}

lt_fingerprint lt_identify_small_files(const char *folder) {
    lt_fingerprint whole = {0};
    for (int i = 0; i < LT_COUNT(SMALL_FILES); i++)
        add_file(&whole, folder, SMALL_FILES[i]);
    if (!add_file(&whole, folder, "tokenizer.json"))
        for (int i = 0; i < LT_COUNT(OLDER_TOKENIZER_FILES); i++)
            add_file(&whole, folder, OLDER_TOKENIZER_FILES[i]);
    add_templates(&whole, folder);
    return whole;
}
