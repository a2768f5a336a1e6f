#include "base/util.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/show/terminal.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

static bool is_any(const char *word, const char *plain, const char *flag, const char *letter) {
    return strcmp(word, plain) == 0 || strcmp(word, flag) == 0 || strcmp(word, letter) == 0;
}

static lt_code find_command(const char *name, const lt_command **command, lt_error *err) {
    lt_strings names = {0};
    for (const lt_command *const *each = lt_commands; *each; each++) {
        *command = *each;
        if (strcmp(name, (*each)->name) == 0)
            return LT_OK;
        *LT_APPEND(&names) = (*each)->name;
    }
    if (name[0] == '-')
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the command comes first, as in 'layertap trace %s ...'", name);
    const char *nearest = lt_nearest(name, names.items, names.count);
    return lt_fail(err, LT_INVALID_ARGUMENT, "there is no command '%s'; %s", name,
                   nearest ? LT_FORMAT("did you mean '%s'?", nearest) : "see 'layertap --help'");
}

static lt_code run(int argc, char **argv, lt_error *err) {
    bool help = argc < 2 || is_any(argv[1], "help", "--help", "-h");
    if (help && argc <= 2) {
        lt_print_overview();
        return LT_OK;
    }
    if (is_any(argv[1], "version", "--version", "-V")) {
        printf("layertap %s\n", layertap_version());
        return LT_OK;
    }
    const lt_command *command = NULL;
    LT_TRY(find_command(argv[help ? 2 : 1], &command, err));
    lt_args *args = LT_MAKE(lt_args, 1);
    if (!help)
        LT_TRY(lt_args_parse(command->name, command->flags | LT_WITH(HELP), argc - 2, argv + 2,
                             args, err));
    if (help || lt_given(args, LT_FLAG_HELP)) {
        lt_print_help(command);
        return LT_OK;
    }
    const char *color = lt_flag_text(args, LT_FLAG_COLOR, "auto");
    if (strcmp(color, "always") == 0)
        LT_TRY(lt_refuse_flags(args, LT_WITH(JSON), "has no colour; drop --color always", err));
    lt_terminal_setup(color);
    return command->run(args, err);
}

static lt_exit exit_for(lt_code code) {
    switch (code) {
    case LT_OK:
        return LT_EXIT_OK;
    case LT_INVALID_ARGUMENT:
    case LT_NOT_FOUND:
    case LT_ALREADY_EXISTS:
    case LT_FAILED_PRECONDITION:
    case LT_OUT_OF_RANGE:
    case LT_UNIMPLEMENTED:
        return LT_EXIT_USAGE;
    case LT_UNAVAILABLE:
        return LT_EXIT_UNAVAILABLE;
    case LT_UNAUTHENTICATED:
    case LT_PERMISSION_DENIED:
        return LT_EXIT_DENIED;
    case LT_RESOURCE_EXHAUSTED:
        return LT_EXIT_LIMIT;
    case LT_ABORTED:
        return LT_EXIT_RUN;
    case LT_DEADLINE_EXCEEDED:
        return LT_EXIT_TIMEOUT;
    default:
        return LT_EXIT_FAILURE;
    }
}

int main(int argc, char **argv) {
    lt_error err;
    lt_code code = run(argc, argv, &err);
    if ((fflush(stdout) != 0 || ferror(stdout)) && code == LT_OK)
        code = lt_fail(&err, LT_UNKNOWN, "cannot write to standard output: %s", strerror(errno));
    lt_end_command();

    int signal_number = lt_session_interruption(), server_exit = lt_session_server_exit();
    if (signal_number) {
        fputs("layertap: interrupted\n", stderr);
        // Dying of the signal, unlike any exit code, also stops the shell loop that runs us.
        signal(signal_number, SIG_DFL);
        raise(signal_number);
    }
    if (server_exit)
        return server_exit;
    if (code != LT_OK)
        fprintf(stderr, "layertap: %s\n", err.message);
    return (int)exit_for(code);
}
