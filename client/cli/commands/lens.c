#include "cli/command.h"
#include "cli/show/escape.h"
#include "cli/study.h"

#include <string.h>

// `target` is negative where each cell has its own top token.
static lt_code fill(cli_study *study, const layertap_run_result *run, int32_t target,
                    lt_error *err) {
    cli_picture *picture = &study->picture;
    size_t columns = (size_t)study->positions.numbers.count;
    size_t cells = (size_t)cli_picture_cells(picture);
    int32_t *ids = CLI_MAKE(int32_t, cells);
    for (size_t i = 0; i < cells; i++)
        ids[i] = target;
    for (int row = 0; row < study->blocks.numbers.count; row++) {
        int block = study->blocks.numbers.items[row];
        const void *data;
        LT_TRY(
            cli_study_value(run, block, target < 0 ? ".values" : "", (int64_t)columns, &data, err));
        memcpy(picture->values + row * columns, data, columns * sizeof(float));
        if (target >= 0)
            continue;
        LT_TRY(cli_study_value(run, block, ".indices", (int64_t)columns, &data, err));
        memcpy(ids + row * columns, data, columns * sizeof *ids);
    }
    picture->ids = ids;
    return cli_session_name_tokens(&study->session, ids, cells, &picture->tokens, err);
}

static lt_code lens(const cli_args *args, lt_error *err) {
    cli_study study;
    LT_TRY(cli_study_begin(args, 1, "layer_output", &study, err));
    int32_t target = -1;
    if (cli_given(args, CLI_FLAG_TARGET))
        LT_TRY(cli_study_token(&study, CLI_FLAG_TARGET, &target, err));

    cli_picture *picture = &study.picture;
    picture->title = "Logit lens";
    picture->quantity =
        target < 0
            ? "probability of the likeliest next token"
            : CLI_FORMAT("probability that %s is next",
                         cli_escaped(cli_flag_text(args, CLI_FLAG_TARGET, ""), CLI_AS_QUOTED));
    picture->kind = CLI_CELLS_TOKENS;
    picture->rank = 2;
    picture->axes[0] = study.blocks;
    picture->axes[1] = study.positions;

    const layertap_run_result *run;
    LT_TRY(cli_study_capture(
        &study, CLI_FORMAT("layer_output[%s]", cli_study_index(&study, &study.positions)),
        target < 0 ? "topk(softmax(unembed(x)), 1)"
                   : CLI_FORMAT("softmax(unembed(x))[:, %d]", target),
        &run, err));
    if (!run)
        return LT_OK;
    LT_TRY(fill(&study, run, target, err));
    return cli_picture_show(picture, args, err);
}

const cli_command cli_lens_command = {
    .name = "lens",
    .arguments = "PROMPT",
    .summary = "Draw what each block would predict at each position",
    .details = "Each block's output goes through the final norm and the head, so the last block's "
               "row is the model's own prediction.\n" CLI_PICTURE_HELP,
    .examples = "layertap lens -m openai-community/gpt2 'The Eiffel Tower is in the city of'\n"
                "layertap lens 'The Eiffel Tower is in the city of' --target ' Paris' --out "
                "lens.html",
    .flags = CLI_FLAGS(CLI_STUDY_FLAGS, CLI_EDIT_FLAGS, CLI_FLAG_TARGET),
    .run = lens,
};
