#include "cli/formats/stack.h"

#include "base/util.h"
#include "cli/flags.h"
#include "cli/formats/safetensors.h"

#include <stdlib.h>

enum { LARGEST_NUMBER = 1 << 20 };

typedef struct {
    const lt_stored_tensor *tensor;
    long number; // the first in the part of its name that the pattern leaves open, or -1
} match;

typedef LT_LIST(match) matches;

static int by_number(const void *a, const void *b) {
    const match *left = a, *right = b;
    if (left->number != right->number)
        return left->number < right->number ? -1 : 1;
    return strverscmp(left->tensor->name, right->tensor->name);
}

static matches find_matches(const lt_tensor_file *file, const char *before, const char *after) {
    matches found = {0};
    const size_t fixed = strlen(before) + strlen(after);
    for (const lt_stored_tensor *each = file->tensors; each < file->tensors + file->count; each++) {
        const size_t length = strlen(each->name);
        if (length <= fixed || strncmp(each->name, before, strlen(before)) != 0 ||
            strcmp(each->name + length - strlen(after), after) != 0)
            continue;
        const char *open = cli_substring(each->name + strlen(before), length - fixed);
        const char *digits = strpbrk(open, "0123456789");
        *CLI_APPEND(&found) = (match){each, digits ? strtol(digits, NULL, 10) : -1};
    }
    if (found.count > 0)
        qsort(found.items, (size_t)found.count, sizeof *found.items, by_number);
    return found;
}

// "1-3,7", which cli_parse_selection reads.
static const char *numbers_text(const matches *all) {
    cli_buffer text = {0};
    for (int first = 0, last; first < all->count; first = last + 1) {
        for (last = first;
             last + 1 < all->count && all->items[last + 1].number - 1 == all->items[last].number;)
            last++;
        cli_buffer_format(&text, "%s%ld", first ? "," : "", all->items[first].number);
        if (last > first)
            cli_buffer_format(&text, "-%ld", all->items[last].number);
    }
    return cli_buffer_keep(&text);
}

// Tensors without numbers stack in the order of their names.
static lt_code check_distinct(const matches *all, lt_error *err) {
    const bool numbered = all->items[all->count - 1].number >= 0;
    for (int i = 0; numbered && i < all->count; i++) {
        const match *each = &all->items[i];
        if (each->number < 0 || (i > 0 && each->number == each[-1].number))
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "'%s' has no number of its own; spell out more of the key",
                           each->tensor->name);
    }
    return LT_OK;
}

static lt_code check_from_zero(const matches *all, const char *before, const char *after,
                               lt_error *err) {
    const long last = all->items[all->count - 1].number;
    if (last < 0 || last == all->count - 1)
        return LT_OK;
    const char *numbers = numbers_text(all);
    return lt_fail(err, LT_INVALID_ARGUMENT,
                   "the tensors are numbered %.80s, not 0 to %d, so an index would not be a "
                   "tensor's number; write '%s{%.80s}%s' to stack them all the same, with '%s' at "
                   "index 0",
                   numbers, all->count - 1, before, numbers, after, all->items[0].tensor->name);
}

static lt_code choose(const char *list, matches *all, lt_error *err) {
    const int64_t last = lt_min(all->items[all->count - 1].number, LARGEST_NUMBER);
    cli_integers numbers = {0};
    matches chosen = {0};
    const bool parsed = cli_parse_selection(list, (int)last + 1, &numbers);
    for (int n = 0; parsed && n == chosen.count && n < numbers.count; n++)
        for (int i = 0; i < all->count; i++)
            if (all->items[i].number == numbers.items[n])
                *CLI_APPEND(&chosen) = all->items[i];
    if (!parsed || chosen.count != numbers.count)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the braces must list some of the numbers %.80s",
                       last < 0 ? "that the names have, and they have none" : numbers_text(all));
    *all = chosen;
    return LT_OK;
}

lt_code cli_stack_matches(const lt_tensor_file *file, const char *pattern, cli_array *stacked,
                          lt_error *err) {
    const char *open = strpbrk(pattern, "*{");
    const char *close = open && *open == '{' ? strchr(open, '}') : open;
    if (!close)
        return lt_fail(err, LT_NOT_FOUND, "it is no pattern");
    const char *before = cli_substring(pattern, (size_t)(open - pattern)), *after = close + 1;
    matches found = find_matches(file, before, after);
    if (found.count == 0)
        return lt_fail(err, LT_NOT_FOUND, "nothing matches it");
    LT_TRY(check_distinct(&found, err));
    if (*open == '{')
        LT_TRY(choose(cli_substring(open + 1, (size_t)(close - open - 1)), &found, err));
    else
        LT_TRY(check_from_zero(&found, before, after, err));
    cli_array *parts = CLI_MAKE(cli_array, found.count);
    for (int i = 0; i < found.count; i++)
        LT_TRY(cli_stored_array(file, found.items[i].tensor, &parts[i], err));
    return cli_array_stack(parts, found.count, stacked, err);
}
