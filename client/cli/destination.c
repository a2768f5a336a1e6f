#include "cli/destination.h"

#include "cli/formats/output.h"
#include "cli/formats/text.h"
#include "files/json.h"
#include "files/safetensors.h"

#include <jansson.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

// We also wrote a harvest's shard, but it does not count: replacing it would break its harvest.
static bool holds_a_result(const char *path) {
    lt_tensor_file file;
    if (lt_safetensors_open(path, &file, &(lt_error){0}) != LT_OK)
        return false;
    const char *format = lt_tensor_file_metadata(&file, "layertap_format");
    bool result = format && strncmp(format, "harvest/", strlen("harvest/")) != 0;
    lt_tensor_file_close(&file);
    return result;
}

static bool holds_a_picture(const char *path) {
    json_t *json = json_load_file(path, 0, NULL);
    bool picture = json_object_get(json, "quantity") && json_object_get(json, "axes");
    json_decref(json);
    return picture;
}

// We cannot know which folder a running server or a hub id uses, so every checkpoint is protected.
static bool lies_in_a_checkpoint(const char *path) {
    json_t *config = NULL;
    (void)lt_json_read(CLI_FORMAT("%s/config.json", dirname(CLI_FORMAT("%s", path))), &config,
                       &(lt_error){0});
    bool checkpoint = json_object_get(config, "model_type");
    json_decref(config);
    return checkpoint;
}

lt_code cli_check_destination(const cli_args *args, const char *extensions, lt_error *err) {
    const char *path = cli_flag_text(args, CLI_FLAG_OUT, NULL);
    if (!path)
        return LT_OK;
    LT_TRY(cli_output_check(path, extensions, err));
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0)
        return LT_OK;
    const char *what = NULL;
    if (cli_has_extension(path, ".safetensors") && !holds_a_result(path))
        what = "a safetensors file that no --out FILE of layertap's wrote";
    if (cli_has_extension(path, ".json") && lies_in_a_checkpoint(path) && !holds_a_picture(path))
        what = "a file of a checkpoint";
    if (what)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--out %s would replace %s; choose another name, or remove it first", path,
                       what);
    return LT_OK;
}
