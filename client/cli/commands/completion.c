// Completion scripts for shells, from the tables of commands and flags.
#include "cli/command.h"

#include <stdio.h>
#include <string.h>

#define EACH_COMMAND(command) \
    for (const cli_command *const *(command) = cli_commands; *(command); (command)++)

static bool has_flag(const cli_command *command, cli_flag flag) {
    return flag == CLI_FLAG_HELP || cli_flag_is_among(flag, command->flags);
}

// `text` with `before` and `after` around each character that is in `special`.
static const char *replaced(const char *text, const char *special, const char *before,
                            const char *after) {
    cli_buffer out = {0};
    for (; *text; text++) {
        bool is_special = strchr(special, *text);
        cli_buffer_format(&out, "%s%c%s", is_special ? before : "", *text, is_special ? after : "");
    }
    return cli_buffer_keep(&out);
}

static const char *in_single_quotes(const char *text) {
    return replaced(text, "'", "'\\", "'");
}

static const char *choices(const cli_flag_info *flag) {
    char *words = CLI_FORMAT("%s", flag->value);
    for (char *bar; (bar = strchr(words, '|'));)
        *bar = ' ';
    return words;
}

static void print_bash(void) {
    printf("_layertap() {\n    local word=${COMP_WORDS[COMP_CWORD]} offers=\n"
           "    if ((COMP_CWORD == 1)); then\n        offers='");
    EACH_COMMAND(command) {
        printf("%s ", (*command)->name);
    }
    printf("help'\n    elif [[ $word == -* ]]; then\n        case ${COMP_WORDS[1]} in\n");
    EACH_COMMAND(command) {
        printf("        %s) offers='", (*command)->name);
        for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++)
            if (has_flag(*command, flag))
                printf("--%s ", cli_flag_table[flag].name);
        puts("' ;;");
    }
    printf("        esac\n    else\n        case ${COMP_WORDS[COMP_CWORD - 1]} in\n");
    for (const cli_flag_info *flag = cli_flag_table; flag < cli_flag_table + CLI_FLAG_COUNT; flag++)
        if (flag->kind == CLI_TAKES_CHOICE)
            printf("        --%s) offers='%s' ;;\n", flag->name, choices(flag));
    printf(
        "        esac\n    fi\n    mapfile -t COMPREPLY < <(compgen -W \"$offers\" -- \"$word\")\n"
        "}\ncomplete -o default -F _layertap layertap\n");
}

static void print_zsh_flag(const cli_flag_info *flag) {
    printf(" \\\n            '%s--%s%s[%s]", flag->kind == CLI_TAKES_TEXTS ? "*" : "", flag->name,
           flag->kind == CLI_TAKES_NOTHING ? "" : "=",
           in_single_quotes(replaced(flag->help, "[]", "\\", "")));
    if (flag->kind == CLI_TAKES_CHOICE)
        printf(":value:(%s)", choices(flag));
    else if (flag->kind != CLI_TAKES_NOTHING)
        printf(":%s:%s", flag->value, flag->kind == CLI_TAKES_FILE ? "_files" : " ");
    putchar('\'');
}

static void print_zsh(void) {
    printf("#compdef layertap\n_layertap() {\n    if ((CURRENT == 2)); then\n"
           "        local -a offers=(\n");
    EACH_COMMAND(command) {
        printf("            '%s:%s'\n", (*command)->name, in_single_quotes((*command)->summary));
    }
    printf("        )\n        _describe command offers\n        return\n    fi\n"
           "    shift words\n    ((CURRENT--))\n    case $words[1] in\n");
    EACH_COMMAND(command) {
        printf("    %s)\n        _arguments '*:argument:_files'", (*command)->name);
        for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++)
            if (has_flag(*command, flag))
                print_zsh_flag(&cli_flag_table[flag]);
        puts(" ;;");
    }
    // The file is either loaded by compinit as the function's body, or sourced.
    puts("    esac\n}\nif [[ $funcstack[1] == _layertap ]]; then _layertap \"$@\"; "
         "else compdef _layertap layertap; fi");
}

static void print_fish(void) {
    EACH_COMMAND(command) {
        printf("complete -c layertap -f -n __fish_use_subcommand -a %s -d '%s'\n", (*command)->name,
               in_single_quotes((*command)->summary));
        for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++) {
            const cli_flag_info *info = &cli_flag_table[flag];
            if (!has_flag(*command, flag))
                continue;
            printf("complete -c layertap -n '__fish_seen_subcommand_from %s' -l %s -d '%s'",
                   (*command)->name, info->name, in_single_quotes(info->help));
            if (info->kind == CLI_TAKES_CHOICE)
                printf(" -a '%s'", choices(info));
            puts(info->kind == CLI_TAKES_NOTHING ? ""
                 : info->kind == CLI_TAKES_FILE  ? " -r"
                                                 : " -x");
        }
    }
}

static lt_code print_completion(const cli_args *args, lt_error *err) {
    const char *shell = args->words.count == 1 ? args->words.items[0] : "";
    if (strcmp(shell, "bash") == 0)
        print_bash();
    else if (strcmp(shell, "zsh") == 0)
        print_zsh();
    else if (strcmp(shell, "fish") == 0)
        print_fish();
    else
        return lt_fail(err, LT_INVALID_ARGUMENT, "completion takes one shell: bash, zsh or fish");
    return LT_OK;
}

const cli_command cli_completion_command = {
    .name = "completion",
    .arguments = "bash|zsh|fish",
    .summary = "Print a shell's completion script",
    .details = "An installed layertap has these in place already.",
    .examples = "source <(layertap completion bash)",
    .run = print_completion,
};
