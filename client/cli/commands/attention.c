#include "cli/command.h"
#include "cli/study.h"

#include <string.h>

// The server gives [query, head, key], and a picture wants each head's panel whole.
static lt_code fill(cli_study *study, const layertap_run_result *run, lt_error *err) {
    const cli_integers *queries = &study->positions.numbers;
    int64_t heads = study->heads.numbers.count, keys = study->prompts[0].count;
    float *row = study->picture.values;
    for (int b = 0; b < study->blocks.numbers.count; b++) {
        const void *data;
        LT_TRY(cli_study_value(run, study->blocks.numbers.items[b], "",
                               queries->count * heads * keys, &data, err));
        for (int64_t head = 0; head < heads; head++)
            for (int64_t query = 0; query < queries->count; query++, row += keys)
                memcpy(row, (const float *)data + (query * heads + head) * keys,
                       (size_t)keys * sizeof *row);
    }
    return LT_OK;
}

static lt_code attention(const cli_args *args, lt_error *err) {
    cli_study study;
    LT_TRY(cli_study_begin(args, 1, "self_attn.attention_probabilities", &study, err));
    cli_picture *picture = &study.picture;
    picture->title = "Attention";
    picture->quantity = "attention of each row's token to each column's";
    picture->kind = CLI_CELLS_PATTERN;
    picture->rank = 4;
    picture->axes[0] = study.blocks;
    picture->axes[1] = study.heads;
    picture->axes[2] = (cli_axis){"query", study.positions.numbers, study.positions.tokens};
    picture->axes[3] = (cli_axis){"key", .tokens = study.positions.tokens};
    for (int key = 0; key < study.prompts[0].count; key++)
        *CLI_APPEND(&picture->axes[3].numbers) = key;

    // Two lists in an index would be paired, so the heads are chosen in the expression.
    const layertap_run_result *run;
    LT_TRY(cli_study_capture(&study,
                             CLI_FORMAT("self_attn.attention_probabilities[%s]",
                                        cli_study_index(&study, &study.positions)),
                             CLI_FORMAT("x[:, %s]", cli_study_index(&study, &study.heads)), &run,
                             err));
    if (!run)
        return LT_OK;
    LT_TRY(fill(&study, run, err));
    return cli_picture_show(picture, args, err);
}

const cli_command cli_attention_command = {
    .name = "attention",
    .arguments = "PROMPT [--layers LIST] [--heads LIST]",
    .summary = "Draw heads' attention patterns",
    .details = "Each head is a panel, in which a row is a query and a column a key. --positions "
               "chooses the queries.\n" CLI_PICTURE_HELP,
    .examples = "layertap attention -m openai-community/gpt2 'a b c d a b c d' --layers 5 --heads "
                "1,5\n"
                "layertap attention 'When Mary and John went out, John gave a drink to' -l 9 --out "
                "heads.html",
    .flags = CLI_FLAGS(CLI_STUDY_FLAGS, CLI_EDIT_FLAGS, CLI_FLAG_HEADS),
    .run = attention,
};
