#include "cli/flags.h"

#include "base/suggest.h"
#include "base/util.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FLAG_ROW(constant, name, letter, kind, value, help) \
    {name, letter, CLI_TAKES_##kind, value, help},
const cli_flag_info cli_flag_table[CLI_FLAG_COUNT] = {CLI_FLAG_LIST(FLAG_ROW)};

bool cli_flag_is_among(cli_flag flag, const cli_flag *list) {
    for (; list && *list != CLI_FLAG_COUNT; list++)
        if (*list == flag)
            return true;
    return false;
}

const char *cli_nearest(const char *word, const char *const *candidates, int count) {
    lt_suggester near = {.wrong = word};
    for (int i = 0; i < count; i++)
        if (candidates[i])
            lt_suggest_consider(&near, candidates[i]);
    return near.best[0];
}

static bool is_choice(const char *choices, const char *value) {
    return !strchr(value, '|') && strstr(CLI_FORMAT("|%s|", choices), CLI_FORMAT("|%s|", value));
}

static lt_code check_value(const cli_flag_info *flag, const char *value, lt_error *err) {
    char *end = NULL;
    const char *wanted = NULL;
    if (flag->kind == CLI_TAKES_CHOICE && !is_choice(flag->value, value)) {
        wanted = CLI_FORMAT("one of %s", flag->value);
    } else if (flag->kind == CLI_TAKES_WHOLE || flag->kind == CLI_TAKES_COUNT) {
        int least = flag->kind == CLI_TAKES_COUNT;
        long number = strtol(value, &end, 10);
        if (end == value || *end || number < least || number > INT32_MAX)
            wanted = CLI_FORMAT("a whole number from %d to %d", least, INT32_MAX);
    } else if (flag->kind == CLI_TAKES_NUMBER) {
        double number = strtod(value, &end);
        if (end == value || *end || !isfinite(number) || number < 0)
            wanted = "a number that is 0 or more, like 0.8";
    } else if (flag->kind == CLI_TAKES_SIGNED) {
        if (!isfinite(strtod(value, &end)) || end == value || *end)
            wanted = "a number, like 0.5 or -0.5";
    } else if (flag->kind == CLI_TAKES_FILE && !*value) {
        wanted = "a path";
    }
    if (wanted)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--%s takes %s, not '%s'", flag->name, wanted,
                       value);
    return LT_OK;
}

static lt_code find_flag(const char *command, const cli_flag *allowed, const char *spelt,
                         cli_flag *found, lt_error *err) {
    const char *name = spelt + strspn(spelt, "-"), *names[CLI_FLAG_COUNT] = {0};
    bool is_long = name - spelt == 2, of_another_command = false;
    for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++) {
        const cli_flag_info *info = &cli_flag_table[flag];
        bool matches = is_long ? strcmp(name, info->name) == 0
                               : info->letter && spelt[1] == info->letter && !spelt[2];
        if (flag == CLI_FLAG_HELP || cli_flag_is_among(flag, allowed))
            names[flag] = info->name;
        if (matches && names[flag]) {
            *found = flag;
            return LT_OK;
        }
        of_another_command |= matches;
    }
    const char *nearest = of_another_command ? NULL : cli_nearest(name, names, CLI_FLAG_COUNT);
    if (nearest)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s has no flag %s; did you mean --%s?", command,
                       spelt, nearest);
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "%s has no flag %s; see 'layertap %s --help', or put -- before text that "
                   "starts with a dash",
                   command, spelt, command);
}

static lt_code set_flag(cli_args *args, cli_flag flag, const char *value, lt_error *err) {
    const cli_flag_info *info = &cli_flag_table[flag];
    // --dense-embeddings is the one switch that takes a value, which the private server checks.
    if (info->kind == CLI_TAKES_NOTHING && value && flag != CLI_FLAG_DENSE_EMBEDDINGS)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--%s takes no value", info->name);
    if (info->kind != CLI_TAKES_NOTHING && !value)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--%s needs a value: --%s %s", info->name,
                       info->name, info->value);
    if (value && info->kind != CLI_TAKES_TEXTS && cli_given(args, flag))
        return lt_fail(err, LT_INVALID_ARGUMENT, "--%s is given twice; keep one", info->name);
    if (value)
        LT_TRY(check_value(info, value, err));
    *CLI_APPEND(&args->values[flag]) = value ? value : "";
    return LT_OK;
}

static bool looks_like_flag(const char *word) {
    return word[0] == '-' && isalpha((unsigned char)word[word[1] == '-' ? 2 : 1]);
}

lt_code cli_args_parse(const char *command, const cli_flag *allowed, int argc, char **argv,
                       cli_args *args, lt_error *err) {
    bool only_words = false;
    for (int i = 0; i < argc; i++) {
        if (!only_words && strcmp(argv[i], "--") == 0) {
            only_words = true;
        } else if (only_words || !looks_like_flag(argv[i])) {
            *CLI_APPEND(&args->words) = argv[i];
        } else {
            size_t length = strcspn(argv[i], "=");
            const char *value = argv[i][length] ? argv[i] + length + 1 : NULL;
            cli_flag flag;
            LT_TRY(find_flag(command, allowed, cli_substring(argv[i], length), &flag, err));
            if (!value && cli_flag_table[flag].kind != CLI_TAKES_NOTHING && i + 1 < argc &&
                !looks_like_flag(argv[i + 1]))
                value = argv[++i];
            LT_TRY(set_flag(args, flag, value, err));
        }
    }
    return LT_OK;
}

bool cli_given(const cli_args *args, cli_flag flag) {
    return args->values[flag].count > 0;
}

const char *cli_flag_text(const cli_args *args, cli_flag flag, const char *otherwise) {
    return cli_given(args, flag) ? args->values[flag].items[0] : otherwise;
}

int cli_flag_integer(const cli_args *args, cli_flag flag, int otherwise) {
    return cli_given(args, flag) ? (int)strtol(cli_flag_text(args, flag, ""), NULL, 10) : otherwise;
}

double cli_flag_number(const cli_args *args, cli_flag flag, double otherwise) {
    return cli_given(args, flag) ? strtod(cli_flag_text(args, flag, ""), NULL) : otherwise;
}

lt_code cli_refuse_flags(const cli_args *args, const cli_flag *list, const char *why,
                         lt_error *err) {
    for (cli_flag flag = 0; flag < CLI_FLAG_COUNT; flag++)
        if (cli_flag_is_among(flag, list) && cli_given(args, flag))
            return lt_fail(err, LT_INVALID_ARGUMENT, "--%s %s", cli_flag_table[flag].name, why);
    return LT_OK;
}

bool cli_parse_ids(const char *list, cli_integers *ids) {
    static const char BETWEEN[] = "[], \t\n";
    const char *cursor = list + strspn(list, BETWEEN);
    do {
        char *end;
        long id = strtol(cursor, &end, 10);
        if (end == cursor || id < 0 || id > INT32_MAX || !strchr(BETWEEN, *end))
            return false;
        *CLI_APPEND(ids) = (int32_t)id;
        cursor = end + strspn(end, BETWEEN);
    } while (*cursor);
    return true;
}

bool cli_parse_unsigned(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && errno == 0;
}

// Reads a number, which counts back from `count` if negative. -1 if there is none in range.
static long read_index(const char **cursor, int count) {
    char *end;
    long index = strtol(*cursor, &end, 10);
    bool found = end != *cursor && index >= -count && index < count;
    *cursor = end + strspn(end, " ");
    return !found ? -1 : index < 0 ? index + count : index;
}

bool cli_parse_selection(const char *list, int count, cli_integers *chosen) {
    const char *cursor = list;
    bool *seen = CLI_MAKE(bool, count);
    do {
        long first = read_index(&cursor, count), last = first;
        if (*cursor == '-') {
            cursor++;
            last = read_index(&cursor, count);
        }
        if (first < 0 || last < first || (*cursor && *cursor != ','))
            return false;
        for (long index = first; index <= last; seen[index++] = true)
            if (!seen[index])
                *CLI_APPEND(chosen) = (int32_t)index;
    } while (*cursor++);
    return true;
}

lt_code cli_flag_selection(const cli_args *args, cli_flag flag, int count, cli_integers *chosen,
                           lt_error *err) {
    const char *list = cli_flag_text(args, flag, "0--1");
    if (cli_parse_selection(list, count, chosen))
        return LT_OK;
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "--%s takes numbers and ranges from 0 to %d, as in 0,2-4,-1, not '%s'",
                   cli_flag_table[flag].name, count - 1, list);
}
