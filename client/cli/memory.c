#include "cli/memory.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    void (*release)(void *);
    void *resource;
} deferral;

static lt_arena command_arena;
static LT_LIST(deferral) deferred;

void *cli_must(void *allocated) {
    if (!allocated) {
        fputs("layertap: out of memory; ask for fewer or smaller values\n", stderr);
        _exit(EXIT_FAILURE);
    }
    return allocated;
}

lt_arena *cli_command_arena(void) {
    return &command_arena;
}

char *cli_substring(const char *text, size_t bytes) {
    return cli_must(lt_arena_copy(&command_arena, text, bytes));
}

void cli_defer(void (*release)(void *), void *resource) {
    *CLI_APPEND(&deferred) = (deferral){release, resource};
}

void cli_end_command(void) {
    while (deferred.count > 0) {
        deferral last = deferred.items[--deferred.count];
        last.release(last.resource);
    }
    memset(&deferred, 0, sizeof deferred);
    lt_arena_free(&command_arena);
}

void cli_buffer_add(cli_buffer *buffer, const void *data, size_t bytes) {
    char *room = cli_must(lt_byte_array_room(buffer, bytes, PTRDIFF_MAX));
    if (bytes > 0)
        memcpy(room, data, bytes);
    room[bytes] = '\0';
    buffer->bytes += bytes;
}

void cli_buffer_format(cli_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    cli_buffer_add(buffer, cli_must(length < 0 ? NULL : text), (size_t)length);
    free(text);
}

char *cli_buffer_keep(cli_buffer *buffer) {
    char *text = cli_substring(buffer->data, buffer->bytes);
    free(buffer->data);
    *buffer = (cli_buffer){0};
    return text;
}
