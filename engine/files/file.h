// Reading files that users supply. Every message starts with the path.
#ifndef LT_FILES_FILE_H
#define LT_FILES_FILE_H

#include "base/status.h"

#include <stddef.h>

// The whole of a file or a pipe, with a NUL after it; the caller frees it. LT_NOT_FOUND if there is
// none, and LT_RESOURCE_EXHAUSTED if it is longer than `limit` bytes.
lt_code lt_file_read(const char *path, size_t limit, char **data, size_t *bytes, lt_error *err);

// The failure that errno describes, as "PATH: cause".
lt_code lt_file_failure(const char *path, lt_error *err);

// Fails, with the remedy, if a file that starts with these bytes only stands in for the real one: a
// Git LFS pointer, or a web page.
lt_code lt_file_check_real(const char *path, const char *start, size_t bytes, lt_error *err);

// The encoding that a byte-order mark at `start` names, as iconv spells it, or NULL without a mark.
const char *lt_marked_encoding(const char *start, size_t bytes, size_t *mark_bytes);

// lt_file_read for text. It applies lt_file_check_real, and gives UTF-8 with no byte-order mark.
lt_code lt_file_read_text(const char *path, size_t limit, char **text, size_t *bytes,
                          lt_error *err);

#endif
