#include "hub/files.h"

#include "files/file.h"

#include <errno.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_TEXT = 8192 };

lt_code lt_hub_path(char *path, lt_error *err, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the path %.80s... is longer than %d bytes", path,
                       PATH_MAX - 1);
    return LT_OK;
}

lt_code lt_hub_expand_home(const char *given, char *path, lt_error *err) {
    if (given[0] != '~' || (given[1] != '/' && given[1] != '\0'))
        return lt_hub_path(path, err, "%s", given);
    const char *home = getenv("HOME");
    if (!home || !*home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : "";
    }
    return lt_hub_path(path, err, "%s%s", home, given + 1);
}

bool lt_hub_is_file(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool lt_hub_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool lt_hub_trim(const char *given, char *text, size_t capacity) {
    static const char space[] = " \t\r\n";
    given += strspn(given, space);
    size_t length = strlen(given);
    while (length > 0 && strchr(space, given[length - 1]))
        length--;
    if (length >= capacity)
        return false;
    memcpy(text, given, length);
    text[length] = '\0';
    return true;
}

bool lt_hub_read_text(const char *path, char *text, size_t capacity) {
    char *whole;
    size_t bytes;
    lt_error unread;
    if (lt_file_read_text(path, LONGEST_TEXT, &whole, &bytes, &unread) != LT_OK)
        return false;
    const bool fits = lt_hub_trim(whole, text, capacity);
    free(whole);
    return fits;
}

lt_code lt_hub_make_parents(const char *path, lt_error *err) {
    char folder[PATH_MAX];
    LT_TRY(lt_hub_path(folder, err, "%s", path));
    for (char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!lt_hub_is_folder(folder) && mkdir(folder, 0777) != 0 && errno != EEXIST)
            return lt_hub_fail_write(folder, err);
        *slash = '/';
    }
    return LT_OK;
}

lt_code lt_hub_fail_write(const char *path, lt_error *err) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    lt_code code = full ? LT_RESOURCE_EXHAUSTED : LT_FAILED_PRECONDITION;
    return lt_fail(err, code, "cannot write %s: %s; set HF_HUB_CACHE to a folder %s", path,
                   strerror(errno), full ? "with more room" : "that you can write to");
}
