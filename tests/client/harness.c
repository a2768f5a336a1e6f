#include "harness.h"

#include "cli/formats/npy.h"
#include "cli/formats/operand.h"
#include "files/file.h"

#include <ftw.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

lt_fixture *fixture;
lt_test_server server;
static char scratch[] = "/tmp/layertap-test-XXXXXX";

void enter_scratch(void) {
    static const char *const UNSET[] = {"LAYERTAP_ADDRESS", "LAYERTAP_MODEL", "LAYERTAP_TOKEN",
                                        "NO_COLOR",         "COLUMNS",        "COLORTERM"};
    cr_assert(mkdtemp(scratch) && chdir(scratch) == 0);
    fixture = lt_fixture_open("gpt2");
    for (int i = 0; i < LT_COUNT(UNSET); i++)
        unsetenv(UNSET[i]);
    setenv("PATH", CLI_FORMAT("%s:%s", LT_BUILD_DIR, getenv("PATH")), true);
    setenv("MODEL", fixture->folder, true);
    setenv("TEXT", fixture->text, true);
    setenv("TMPDIR", scratch, true);
    setenv("LAYERTAP_DEVICE", "cpu", true); // only it gives the same bits in any batch

    float v[HIDDEN];
    for (int i = 0; i < HIDDEN; i++)
        v[i] = lt_fixture_operand(i);
    FILE *file = fopen("v.npy", "wb");
    cr_assert(file);
    cli_npy_write(file, &(cli_array){"v", LAYERTAP_FLOAT32, 1, {HIDDEN}, v});
    fclose(file);
}

void enter_with_server(void) {
    enter_scratch();
    cr_assert(lt_test_server_start(&server, fixture->folder, LT_FLAGS("--threads", "1")));
    setenv("LAYERTAP_ADDRESS", server.address, true);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void leave_scratch(void) {
    int status = server.log ? lt_test_server_stop(&server) : 0;
    nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    lt_fixture_close(fixture);
    cli_end_command();
    cr_assert_eq(status, 0, "the server ended with %d", status);
}

static pid_t start_shell(const char *script) {
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGINT, SIG_DFL);
        signal(SIGPIPE, SIG_DFL);
        execlp("bash", "bash", "-o", "pipefail", "-c", script, NULL);
        _exit(127);
    }
    return child;
}

pid_t launch(const char *command) {
    return start_shell(CLI_FORMAT("exec %s", command));
}

int await_exit(pid_t process) {
    int status;
    cr_assert_eq(waitpid(process, &status, 0), process);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

static outcome run(const char *command) {
    int status = await_exit(start_shell(CLI_FORMAT("{ %s\n} >.out 2>.err </dev/null", command)));
    return (outcome){status, read_text(".out"), read_text(".err")};
}

#define FORMATTED(command, format)                          \
    char command[8192];                                     \
    va_list arguments;                                      \
    va_start(arguments, format);                            \
    vsnprintf(command, sizeof(command), format, arguments); \
    va_end(arguments)

outcome shell(const char *format, ...) {
    FORMATTED(command, format);
    return run(command);
}

const char *succeed(const char *format, ...) {
    FORMATTED(command, format);
    outcome ended = run(command);
    cr_assert_eq(ended.status, 0, "%s\nended with %d: %s%s", command, ended.status, ended.out,
                 ended.err);
    return ended.out;
}

void expect_failure(int status, const char *words, const char *command) {
    outcome ended = run(command);
    const char *newline = strchr(ended.err, '\n');
    cr_expect(ended.status == status && strstr(ended.err, words) && newline && !newline[1],
              "%s\nshould end with %d and '%s', and gave %d: %s", command, status, words,
              ended.status, ended.err);
}

void await_success(const char *command) {
    succeed("until %s; do ((SECONDS < 60)) || exit 1; sleep 0.01; done", command);
}

json_t *parse(const char *text) {
    json_error_t why;
    json_t *json = cli_parse_json_text(text, &why);
    cr_assert(json, "%s: %s", why.text, text);

    return json;
}

json_t *at(json_t *json, const char *path) {
    for (char *rest = CLI_FORMAT("%s", path); rest;) {
        const char *key = strsep(&rest, ".");
        json = json_is_array(json) ? json_array_get(json, strtoul(key, NULL, 10))
                                   : json_object_get(json, key);
    }
    cr_assert(json, "there is no %s", path);
    return json;
}

const float *numbers(json_t *nested, int64_t count) {
    cli_array array;
    lt_error err;
    cr_assert_eq(cli_array_from_json(nested, &array, &err), LT_OK, "%s", err.message);
    cr_assert(array.dtype == LAYERTAP_FLOAT32);
    cr_assert_eq(cli_array_count(&array), count);
    return array.data;
}

cli_array load(const char *source) {
    cli_array array;
    lt_error err;
    cr_assert_eq(cli_operand_load("it", source, &array, &err), LT_OK, "%s", err.message);
    return array;
}

const char *read_text(const char *path) {
    char *data;
    size_t bytes;
    lt_error err;
    cr_assert_eq(lt_file_read(path, 1 << 26, &data, &bytes, &err), LT_OK, "%s", err.message);
    cli_defer(free, data);
    return data;
}

void write_bytes(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    cr_assert(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

void write_text(const char *path, const char *text) {
    write_bytes(path, text, strlen(text));
}

void expect_close(lt_expected want, const float *got) {
    double error = lt_expected_error(&want, got);
    cr_expect_lt(error, LT_FIXTURE_TOLERANCE, "off by %g", error);
}

lt_expected last_row(const char *path) {
    return lt_expected_rows(lt_fixture_value(fixture, path), fixture->prompt_length - 1, 1);
}
