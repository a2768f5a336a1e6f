#include "cli/formats/json.h"

#include "cli/formats/text.h"

static void release(void *json) {
    json_decref(json);
}

json_t *cli_parse_json_text(const char *text, json_error_t *why) {
    json_t *json = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, why);
    cli_defer(release, json);
    return json;
}

lt_code cli_read_json_file(const char *path, json_t **json, lt_error *err) {
    const char *text;
    LT_TRY(cli_text_read_all(path, &text, err));
    json_error_t why;
    *json = cli_parse_json_text(text, &why);
    if (!*json)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s line %d: %s", path, why.line,
                       cli_json_fault(&why));
    return LT_OK;
}

const char *cli_json_fault(const json_error_t *why) {
    if (json_error_code(why) == json_error_null_character)
        return "a string has a NUL, which text does not hold; remove it";
    return CLI_FORMAT("this is not JSON: %s", why->text);
}
