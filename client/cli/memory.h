// The command's memory. Most of it lasts until the command ends, and running out of it ends the
// command, so none of these returns NULL. Only cli_must may be called off the main thread.
#ifndef LT_CLI_MEMORY_H
#define LT_CLI_MEMORY_H

#include "base/arena.h"
#include "base/byte_array.h"

__attribute__((returns_nonnull)) void *cli_must(void *allocated);

lt_arena *cli_command_arena(void);

#define CLI_MAKE(type, count) ((type *)cli_must(LT_NEW(cli_command_arena(), type, count)))
#define CLI_FORMAT(...) ((char *)cli_must(lt_arena_printf(cli_command_arena(), __VA_ARGS__)))
#define CLI_APPEND(list) ((__typeof__((list)->items))cli_must(LT_PUSH(cli_command_arena(), list)))

char *cli_substring(const char *text, size_t bytes);

// Calls `release` when the command ends, the last deferred first.
void cli_defer(void (*release)(void *), void *resource);
void cli_end_command(void);

// Bytes that grow, followed by a NUL once there are any. It starts zeroed, and its owner frees
// `data`.
typedef lt_byte_array cli_buffer;

void cli_buffer_add(cli_buffer *buffer, const void *data, size_t bytes);
LT_PRINTF(2, 3) void cli_buffer_format(cli_buffer *buffer, const char *format, ...);

// Frees the buffer, and returns a copy of its text that lasts until the command ends.
char *cli_buffer_keep(cli_buffer *buffer);

#endif
