// Runs the command as a user would: through a shell, in a folder of the test's own.
#ifndef LT_TESTS_CLIENT_HARNESS_H
#define LT_TESTS_CLIENT_HARNESS_H

#include "base/util.h"
#include "cli/formats/array.h"
#include "support/fixture.h"
#include "support/server_process.h"

#include <criterion/criterion.h>
#include <string.h>

enum { LAYERS = 4, HEADS = 4, HIDDEN = 32, VOCABULARY = 331 }; // of the gpt2 fixture

extern lt_fixture *fixture;
extern lt_test_server server;

// Commands find the fixture's folder in $MODEL and its text in $TEXT. v.npy is its operand.
void enter_scratch(void);
// Also starts a server on the fixture, which commands then use unless they name another.
void enter_with_server(void);
void leave_scratch(void);

typedef struct {
    int status; // 128 and the signal's number for a command that was killed
    const char *out, *err;
} outcome;

LT_PRINTF(1, 2) outcome shell(const char *format, ...);
// The standard output of a command that must succeed.
LT_PRINTF(1, 2) const char *succeed(const char *format, ...);
// The command must end with `status` and one line on standard error, which has `words` in it.
void expect_failure(int status, const char *words, const char *command);

// Starts a simple command, and gives its process.
pid_t launch(const char *command);
int await_exit(pid_t process);
// Repeats a command until it succeeds, for at most a minute.
void await_success(const char *command);

// These last until the test ends. `path` is as in "runs.0.values".
json_t *parse(const char *text);
json_t *at(json_t *json, const char *path);
const float *numbers(json_t *nested, int64_t count);
cli_array load(const char *source);
const char *read_text(const char *path);

void write_bytes(const char *path, const void *data, size_t bytes);
void write_text(const char *path, const char *text);

void expect_close(lt_expected want, const float *got);
lt_expected last_row(const char *path);

#define expect_text(text, part) cr_expect(strstr(text, part), "no '%s' in: %s", part, text)

#endif
