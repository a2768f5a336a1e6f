#include "files/file.h"

#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

lt_code lt_file_failure(const char *path, lt_error *err) {
    const int cause = errno;
    struct stat link;
    if (cause == ENOENT && lstat(path, &link) == 0)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s: it links to a file that is gone; download or copy it again, following "
                       "links (cp -L)",
                       path);
    if (cause == ENOENT || cause == ENOTDIR)
        return lt_fail(err, LT_NOT_FOUND, "%s: there is no such file", path);
    if (cause == EACCES)
        return lt_fail(err, LT_PERMISSION_DENIED, "%s: this user may not read it", path);
    return lt_fail(err, LT_FAILED_PRECONDITION, "%s: %s", path, strerror(cause));
}

static bool starts_with(const char *text, size_t bytes, const char *prefix) {
    return bytes >= strlen(prefix) && strncasecmp(text, prefix, strlen(prefix)) == 0;
}

lt_code lt_file_check_real(const char *path, const char *start, size_t bytes, lt_error *err) {
    if (starts_with(start, bytes, "version https://git-lfs"))
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s: this is a Git LFS pointer, not the file; run `git lfs pull` in its "
                       "folder",
                       path);
    if (starts_with(start, bytes, "<!doctype html") || starts_with(start, bytes, "<html"))
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "%s: this is a web page, not the file; download the file itself", path);
    return LT_OK;
}

const char *lt_marked_encoding(const char *start, size_t bytes, size_t *mark_bytes) {
    static const struct {
        const char *mark;
        size_t bytes;
        const char *encoding;
    } MARKS[] = {
        {"\xff\xfe\0\0", 4, "UTF-32LE"}, {"\0\0\xfe\xff", 4, "UTF-32BE"},
        {"\xff\xfe", 2, "UTF-16LE"},     {"\xfe\xff", 2, "UTF-16BE"},
        {"\xef\xbb\xbf", 3, "UTF-8"},
    };
    *mark_bytes = 0;
    for (int i = 0; i < LT_COUNT(MARKS); i++) {
        if (bytes >= MARKS[i].bytes && memcmp(start, MARKS[i].mark, MARKS[i].bytes) == 0) {
            *mark_bytes = MARKS[i].bytes;
            return MARKS[i].encoding;
        }
    }
    return NULL;
}

// Grows `*data` as it reads. The caller frees it whatever happens.
static lt_code read_all(int fd, const char *path, size_t limit, char **data, size_t *bytes,
                        lt_error *err) {
    struct stat facts;
    const size_t expected = fstat(fd, &facts) == 0 && facts.st_size > 0 ? (size_t)facts.st_size : 0;
    for (size_t room = 0; expected <= limit && *bytes <= limit;) {
        if (*bytes == room) {
            room = room ? 2 * room : expected + 4096;
            char *larger = realloc(*data, room);
            if (!larger)
                return lt_fail_memory(err);
            *data = larger;
        }
        const ssize_t got = read(fd, *data + *bytes, room - *bytes);
        if (got == 0) {
            (*data)[*bytes] = '\0';
            return LT_OK;
        }
        if (got < 0 && errno != EINTR)
            return lt_file_failure(path, err);
        *bytes += got > 0 ? (size_t)got : 0;
    }
    return lt_fail(err, LT_RESOURCE_EXHAUSTED, "%s: it is longer than the limit of %zu bytes", path,
                   limit);
}

lt_code lt_file_read(const char *path, size_t limit, char **data, size_t *bytes, lt_error *err) {
    *data = NULL;
    *bytes = 0;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return lt_file_failure(path, err);
    const lt_code code = read_all(fd, path, limit, data, bytes, err);
    close(fd);
    if (code != LT_OK) {
        free(*data);
        *data = NULL;
    }
    return code;
}

// Puts the text in UTF-8 in place of `*text`, which the caller frees whatever happens.
static lt_code decode(const char *path, char **text, size_t *bytes, lt_error *err) {
    LT_TRY(lt_file_check_real(path, *text, *bytes, err));
    size_t mark;
    const char *encoding = lt_marked_encoding(*text, *bytes, &mark);
    if (!encoding)
        return LT_OK;
    size_t left = *bytes - mark, room = 2 * left;
    char *utf8 = malloc(room + 1), *from = *text + mark, *to = utf8;
    if (!utf8)
        return lt_fail_memory(err);
    iconv_t converter = iconv_open("UTF-8", encoding);
    const bool opened = (intptr_t)converter != -1;
    const bool done = opened && iconv(converter, &from, &left, &to, &room) != (size_t)-1;
    if (opened)
        iconv_close(converter);
    *to = '\0';
    free(*text);
    *text = utf8;
    *bytes = (size_t)(to - utf8);
    if (!done)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: not valid %s; save it as UTF-8", path,
                       encoding);
    return LT_OK;
}

lt_code lt_file_read_text(const char *path, size_t limit, char **text, size_t *bytes,
                          lt_error *err) {
    LT_TRY(lt_file_read(path, limit, text, bytes, err));
    const lt_code code = decode(path, text, bytes, err);
    if (code != LT_OK) {
        free(*text);
        *text = NULL;
    }
    return code;
}
