// Help and the manual page, from the tables of commands and flags.
#include "base/util.h"
#include "cli/command.h"
#include "layertap.h"

#include <stdio.h>
#include <string.h>

enum { PAGE_WIDTH = 100, FLAG_WIDTH = 30 };

#define COMMAND_ADDRESS(name) &cli_##name##_command,
const cli_command *const cli_commands[] = {CLI_COMMANDS(COMMAND_ADDRESS) NULL};

static const char TAGLINE[] = "read and change what happens inside a language model";

typedef struct {
    const char *term, *meaning;
} definition;

#define EXIT_ROW(constant, code, meaning) {#code, meaning},
static const definition EXITS[] = {CLI_EXITS(EXIT_ROW){"130", "interrupted with Ctrl-C"}};

static const definition ENVIRONMENT[] = {
    {"LAYERTAP_ADDRESS", "the server to use, without --server or --model"},
    {"LAYERTAP_MODEL",
     "without either flag, the model to start privately, or that LAYERTAP_ADDRESS must have"},
    {"LAYERTAP_TOKEN", "the bearer token, without --token-file"},
    {"NO_COLOR", "turns colour off"},
};

// Prints from column `indent` on, and starts each further line there.
static void print_wrapped(const char *text, int indent) {
    for (int column = indent; *text;) {
        int length = (int)strcspn(text, " \n");
        if (column > indent && column + 1 + length > PAGE_WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%s%.*s", column > indent ? " " : "", length, text);
        text += length;
        if (*text == '\n')
            column = printf("\n\n%*s", indent, "") - 2;
        text += *text != '\0';
    }
    putchar('\n');
}

static void print_definition(const char *term, int width, const char *meaning) {
    if (printf("  %-*s", width - 3, term) >= width)
        printf("\n%*s", width - 1, "");
    putchar(' ');
    print_wrapped(meaning, width);
}

static const char *flag_term(const cli_flag_info *flag) {
    return CLI_FORMAT("%s--%s%s%s", flag->letter ? CLI_FORMAT("-%c, ", flag->letter) : "",
                      flag->name, *flag->value ? " " : "", flag->value);
}

static bool is_of_connection(cli_flag flag) {
    return cli_flag_is_among(flag, CLI_FLAGS(CLI_CONNECTION_FLAGS));
}

// Prints either the list's flags that concern the connection, or its others.
static void print_flags(const char *heading, const cli_flag *list, bool of_connection) {
    int printed = 0;
    for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++) {
        const cli_flag_info *info = &cli_flag_table[flag];
        if (!cli_flag_is_among(flag, list) || is_of_connection(flag) != of_connection)
            continue;
        if (printed++ == 0)
            printf("\n%s:\n", heading);
        print_definition(CLI_FORMAT("%s%s", info->letter ? "" : "    ", flag_term(info)),
                         FLAG_WIDTH, info->help);
    }
}

void cli_print_overview(void) {
    printf("layertap: %s\n\nUsage: layertap COMMAND (--model MODEL | --server ADDRESS) ...\n\n"
           "Commands:\n",
           TAGLINE);
    for (const cli_command *const *command = cli_commands; *command; command++)
        print_definition((*command)->name, 15, (*command)->summary);
    printf("\nExample:\n  %.*s\n\nEnvironment:\n", (int)strcspn(cli_trace_command.examples, "\n"),
           cli_trace_command.examples);
    for (int i = 0; i < LT_COUNT(ENVIRONMENT); i++)
        print_definition(ENVIRONMENT[i].term, 21, ENVIRONMENT[i].meaning);
    puts("\nExit codes:");
    for (int i = 0; i < LT_COUNT(EXITS); i++)
        print_definition(EXITS[i].term, 7, EXITS[i].meaning);
    puts("\n'layertap COMMAND --help' has a command's flags and examples.");
}

void cli_print_help(const cli_command *command) {
    printf("Usage: layertap %s %s\n\n", command->name, command->arguments);
    print_wrapped(CLI_FORMAT("%s. %s", command->summary, command->details), 0);
    printf("\nExamples:\n  ");
    for (const char *c = command->examples; *c; c++)
        printf("%c%s", *c, *c == '\n' ? "  " : "");
    putchar('\n');
    print_flags("Flags", command->flags, false);
    print_flags("The server", command->flags, true);
}

static void print_roff(const char *text, const char *line_break) {
    fputs("\\&", stdout);
    for (; *text; text++) {
        const char *escape = *text == '\\'   ? "\\e"
                             : *text == '-'  ? "\\-"
                             : *text == '\'' ? "\\(aq"
                             : *text == '\n' ? line_break
                                             : NULL;
        escape ? fputs(escape, stdout) : putchar(*text);
    }
    putchar('\n');
}

static void print_roff_definition(const char *term, const char *meaning) {
    fputs(".TP\n.B\n", stdout);
    print_roff(term, " ");
    print_roff(meaning, " ");
}

static void print_roff_flags(const cli_flag *list, bool of_connection) {
    for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++)
        if (cli_flag_is_among(flag, list) && is_of_connection(flag) == of_connection)
            print_roff_definition(flag_term(&cli_flag_table[flag]), cli_flag_table[flag].help);
}

static lt_code print_manual(const cli_args *args, lt_error *err) {
    if (args->words.count > 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "manual takes no arguments");
    printf(".TH LAYERTAP 1 \"\" \"layertap %s\"\n.ad l\n.nh\n.SH NAME\nlayertap \\- %s\n"
           ".SH SYNOPSIS\n.B layertap\n.I COMMAND\n"
           "(\\fB\\-\\-model\\fP \\fIMODEL\\fP | \\fB\\-\\-server\\fP \\fIADDRESS\\fP) ...\n"
           ".SH COMMANDS\n",
           layertap_version(), TAGLINE);
    for (const cli_command *const *each = cli_commands; *each; each++) {
        const cli_command *command = *each;
        puts(".SS");
        print_roff(CLI_FORMAT("layertap %s %s", command->name, command->arguments), " ");
        print_roff(CLI_FORMAT("%s. %s", command->summary, command->details), "\n.PP\n\\&");
        puts(".PP\n.RS\n.EX");
        print_roff(command->examples, "\n\\&");
        puts(".EE\n.RE");
        print_roff_flags(command->flags, false);
    }
    puts(".SH THE SERVER");
    print_roff_flags(CLI_FLAGS(CLI_CONNECTION_FLAGS), true);
    puts(".SH ENVIRONMENT");
    for (int i = 0; i < LT_COUNT(ENVIRONMENT); i++)
        print_roff_definition(ENVIRONMENT[i].term, ENVIRONMENT[i].meaning);
    puts(".SH EXIT STATUS");
    for (int i = 0; i < LT_COUNT(EXITS); i++)
        print_roff_definition(EXITS[i].term, EXITS[i].meaning);
    return LT_OK;
}

const cli_command cli_manual_command = {
    .name = "manual",
    .arguments = "",
    .summary = "Print the manual page",
    .details = "It is in roff, for man.",
    .examples = "layertap manual | man -l -",
    .run = print_manual,
};
