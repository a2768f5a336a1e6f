// Mistakes that need no server to be seen, and the help that prevents them.
#include "cli/command.h"
#include "harness.h"

TestSuite(usage, .init = enter_scratch, .fini = leave_scratch);

static void expect_usage_errors(const char *const (*cases)[2], int count) {
    for (int i = 0; i < count; i++)
        expect_failure(2, cases[i][1], CLI_FORMAT("layertap %s", cases[i][0]));
}

Test(usage, names_the_mistake_and_the_remedy) {
    static const char *const CASES[][2] = {
        {"trcae a", "did you mean 'trace'?"},
        {"--model m trace", "the command comes first"},
        {"trace a --captur x", "did you mean --capture?"},
        {"generate a --max_new_tokens 3", "did you mean --max-new-tokens?"},
        {"trace a --compare", "trace has no flag --compare"},
        {"trace a --capture", "--capture needs a value"},
        {"trace a --json=1", "takes no value"},
        {"trace a -o a.npy -o b.npy", "given twice"},
        {"trace a --dtype half", "float32|float16|bfloat16"},
        {"trace", "give a prompt"},
        {"trace a", "--model FOLDER_OR_HUB_ID"},
        {"trace $'caf\\xe9'", "not UTF-8"},
        {"trace --ids 1,x", "--ids takes token ids"},
        {"trace a -e logits", "an edit is 'PATH = EXPR'"},
        {"trace a -c 'logits = softmax(x)'", "'PATH -> EXPR'"},
        {"trace a -e 'logits = @absent.py'", "cannot read absent.py"},
        {"trace a --source b", "a source is NAME=TEXT"},
        {"trace a -o a.pt", ".safetensors .npy"},
        {"trace a -o absent/a.npy", "absent: No such file"},
        {"trace a --column q", "goes with --prompts"},
        {"trace a -s localhost", "HOST:PORT"},
        {"trace a -s http://localhost:1", "HOST:PORT"},
        {"trace a -s unix:s --threads 2", "private server"},
        {"trace a -m m --tls", "remote server"},
        {"generate a -n 0", "whole number from 1"},
        {"generate a -t 0,8", "like 0.8"},
        {"generate a --seed -1", "--seed takes"},
        {"generate a --top-k 5", "add --temperature"},
        {"generate a --compare", "needs an --edit"},
        {"lens two words", "one prompt, in quotes"},
        {"lens a -o a.png", ".svg .html"},
        {"patch a b", "--answer"},
        {"patch a b --answer c --metric d", "cannot go with --metric"},
        {"patch a b --answer c --heads 1", "--over heads"},
        {"harvest p.txt -o out", "--capture"},
        {"harvest p.txt -c logits", "--out"},
        {"harvest p.txt -c logits -o out", "cannot read p.txt"},
        {"harvest p.txt -c logits -o out --shard-size big", "like 64M"},
        {"completion csh", "bash, zsh or fish"},
    };
    expect_usage_errors(CASES, LT_COUNT(CASES));
}

Test(usage, finds_the_fault_in_a_request_file) {
    static const char *const CASES[][2] = {
        {"trace --request - <<<'{\n\"runs\": [}'", "line 2"},
        {"trace --request - <<<'{}'", "runs must list"},
        {"trace --request - <<<'{\"runs\": [{\"txet\": \"a\"}]}'",
         "runs[0].txet is not a field; did you mean text?"},
        {"trace --request - <<<'{\"runs\": [{\"text\": \"a\", \"tokens\": [1]}]}'", "not both"},
        {"trace --request - <<<'{\"runs\": [{\"tokens\": [1.5]}]}'", "runs[0].tokens[0] must be"},
        {"trace --request - <<<'{\"runs\": [{\"text\": \"a\", \"generation\": {\"stop\": "
         "\"b\"}}]}'",
         "runs[0].generation.stop must be a list"},
        {"trace --request - <<<'{\"operands\": {\"v\": {\"shape\": [2], \"data\": \"AAAAPw==\"}}}'",
         "operands.v.data must be"},
        {"trace a --request r.json", "cannot go with --request"},
    };
    expect_usage_errors(CASES, LT_COUNT(CASES));
}

Test(usage, every_flag_is_in_help_the_manual_and_the_docs) {
    const char *manual = succeed("layertap manual | sed 's/\\\\-/-/g'");
    const char *docs = read_text(LT_SOURCE_DIR "/docs/cli.md");
    bool used[CLI_FLAG_COUNT] = {[CLI_FLAG_HELP] = true};
    for (const cli_command *const *command = cli_commands; *command; command++) {
        const char *help = succeed("layertap %s --help", (*command)->name);
        for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++) {
            const char *name = CLI_FORMAT("--%s", cli_flag_table[flag].name);
            if (!cli_flag_is_among(flag, (*command)->flags))
                continue;
            used[flag] = true;
            cr_expect(strstr(help, name) && strstr(manual, name) && strstr(docs, name), "%s", name);
        }
    }
    for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++)
        cr_expect(used[flag], "--%s belongs to no command", cli_flag_table[flag].name);
}

Test(usage, bash_completes_commands_flags_and_choices) {
    const char *complete = "source <(layertap completion bash); COMP_WORDS=(layertap %s); "
                           "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _layertap; echo ${COMPREPLY[*]}";
    cr_expect_str_eq(succeed(complete, "t"), "tokens trace\n");
    cr_expect_str_eq(succeed(complete, "generate --com"), "--compare\n");
    cr_expect_str_eq(succeed(complete, "patch --over h"), "heads\n");
}

Test(usage, zsh_and_fish_take_their_scripts) {
    if (shell("command -v zsh && command -v fish").status != 0)
        cr_skip_test("zsh or fish is not installed");
    succeed("layertap completion zsh | zsh -n");
    expect_text(succeed("HOME=$PWD fish -c 'layertap completion fish | source; "
                        "complete -C \"layertap patch --over h\"'"),
                "heads");
}
