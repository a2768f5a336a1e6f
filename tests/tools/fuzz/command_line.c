// What users type for the command: flags, edits, captures, selections and JSON requests.
#include "cli/inputs.h"
#include "cli/request_file.h"
#include "cli/show/escape.h"

#include <stdlib.h>
#include <string.h>

static void parse_words(char *text) {
    cli_strings words = {0};
    while (text)
        *CLI_APPEND(&words) = strsep(&text, "\n");
    cli_args args = {0};
    lt_error err;
    cli_flag all[CLI_FLAG_COUNT + 1];
    for (int flag = 0; flag <= CLI_FLAG_COUNT; flag++)
        all[flag] = (cli_flag)flag;
    if (cli_args_parse("fuzz", all, words.count, (char **)words.items, &args, &err) == LT_OK)
        cli_flag_selection(&args, CLI_FLAG_LAYERS, 12, &(cli_integers){0}, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = cli_substring((const char *)data, size);
    if (strpbrk(cli_escaped(text, CLI_AS_LINE), "\033\r\n\a"))
        abort();
    // Text that could name a real file is left out.
    if (!strpbrk(text, "@/~") && !strstr(text, "\\u")) {
        cli_tap tap;
        lt_error err;
        cli_parse_edit(text, &tap, &err);
        cli_parse_capture(text, &tap, &err);
        json_t *json = json_loads(text, 0, NULL);
        layertap_request *request = cli_must(layertap_request_new());
        cli_request_from_json(json, "/dev/null", request, &(cli_strings){0}, &err);
        layertap_request_free(request);
        json_decref(json);
    }
    parse_words(text);
    cli_end_command();
    return 0;
}
