#include "cli/command.h"
#include "cli/inputs.h"
#include "cli/session.h"
#include "cli/show/columns.h"
#include "cli/show/escape.h"
#include "cli/show/json.h"

static void print_tokens(const layertap_tokens *tokens) {
    cli_table table = {"rrl"};
    CLI_TABLE_ROW(&table, "position", "id", "token");
    for (size_t i = 0; i < tokens->count; i++)
        CLI_TABLE_ROW(&table, CLI_FORMAT("%zu", i), CLI_FORMAT("%d", tokens->ids[i]),
                      tokens->pieces ? cli_escaped(tokens->pieces[i], CLI_AS_QUOTED) : "");
    cli_table_print(&table);
}

static void put_offsets(cli_json_out *out, const layertap_tokens *tokens) {
    cli_put_open(out, "offsets", '[');
    for (size_t i = 0; i < tokens->count; i++) {
        cli_put_open(out, NULL, '[');
        cli_put_integer(out, NULL, tokens->offsets[2 * i]);
        cli_put_integer(out, NULL, tokens->offsets[2 * i + 1]);
        cli_put_close(out, ']');
    }
    cli_put_close(out, ']');
}

static lt_code tokens(const cli_args *args, lt_error *err) {
    cli_inputs inputs = {0};
    LT_TRY(cli_read_taps(args, &inputs, err));
    LT_TRY(cli_read_prompts(args, &inputs, err));
    cli_session session;
    LT_TRY(cli_session_open(args, &session, err));
    for (int i = 0; i < inputs.prompts.count; i++) {
        const cli_prompt *prompt = &inputs.prompts.items[i];
        layertap_tokens *found;
        LT_TRY(cli_called(
            prompt->text
                ? layertap_tokenize(session.client, prompt->text, inputs.special_tokens, &found)
                : layertap_detokenize(session.client, prompt->ids, prompt->id_count, &found),
            err));
        if (cli_given(args, CLI_FLAG_JSON)) {
            cli_json_out out = {stdout};
            cli_put_open(&out, NULL, '{');
            cli_put_tokens(&out, found);
            cli_put_string(&out, "text", found->text);
            if (found->offsets)
                put_offsets(&out, found);
            cli_put_close(&out, '}');
        } else {
            fputs(i > 0 ? "\n" : "", stdout);
            print_tokens(found);
            if (!prompt->text)
                printf("\ntext: %s\n", cli_escaped(found->text, CLI_AS_QUOTED));
        }
        layertap_tokens_free(found);
    }
    return LT_OK;
}

const cli_command cli_tokens_command = {
    .name = "tokens",
    .arguments = "TEXT... | --ids ID,ID,...",
    .summary = "Split text into tokens, or decode ids",
    .details = "The positions are those that an index in a path means. With --json, each prompt "
               "is one line.",
    .examples = "layertap tokens -m openai-community/gpt2 'The Eiffel Tower is in'\n"
                "layertap tokens --ids 464,412,733",
    .flags =
        CLI_FLAGS(CLI_FLAG_IDS, CLI_FLAG_PROMPTS, CLI_PROMPT_FILE_FLAGS, CLI_FLAG_NO_SPECIAL_TOKENS,
                  CLI_FLAG_JSON, CLI_FLAG_COLOR, CLI_CONNECTION_FLAGS),
    .run = tokens,
};
