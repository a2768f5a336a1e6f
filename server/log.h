// The log: one JSON object a line on standard error, in ASCII. For the loop's thread, which never
// waits for it: lines that the reader has no room for are kept, up to a MiB, and then dropped.
#ifndef LT_SERVER_LOG_H
#define LT_SERVER_LOG_H

#include "server/options.h"
#include "server/rpc.h"

// Takes ownership of `fields`, which is an object, or NULL if there was no memory for it.
void lt_log(const lt_options *options, const char *event, json_t *fields);
void lt_log_call(const lt_rpc *call);

// A line for people, even when the log is off.
void lt_log_plain(const char *format, ...) LT_PRINTF(1, 2);

// Writes what has been kept, waiting this long at most for the reader.
void lt_log_flush(const lt_options *options, double seconds);
int64_t lt_log_lines_dropped(void);

// Text up to `limit` bytes, or up to where it stops being UTF-8.
json_t *lt_log_text(const char *text, size_t limit);

#endif
