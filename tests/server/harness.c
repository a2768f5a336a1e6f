#include "harness.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

lt_test_server server;
_Thread_local lt_arena arena;
static char folder[64];
int metrics_port;

void set_up(void) {
    signal(SIGPIPE, SIG_IGN);
    grpc_init();
    snprintf(folder, sizeof folder, "/tmp/layertap-test-XXXXXX");
    cr_assert(mkdtemp(folder));
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk) {
    (void)file, (void)kind, (void)walk;
    return remove(path);
}

void tear_down(void) {
    disconnect();
    int status = lt_test_server_stop(&server);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    lt_arena_free(&arena);
    grpc_shutdown_blocking();
    if (status != 0) // An assertion would not count here.
        abort();
}

void *keep(size_t count, size_t item_bytes) {
    void *memory = lt_arena_alloc(&arena, count, item_bytes);
    if (!memory)
        abort();
    return memory;
}

const char *scratch(const char *name) {
    return lt_arena_printf(&arena, "%s/%s", folder, name);
}

const char *write_file(const char *name, const void *data, size_t bytes) {
    FILE *file = fopen(scratch(name), "wb");
    cr_assert(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
    return scratch(name);
}

const char *write_text(const char *name, const char *text) {
    return write_file(name, text, strlen(text));
}

const char *model_without(const char *name) {
    static const char *const files[] = {"config.json", "model.safetensors", "tokenizer.json"};
    for (int i = 0; i < LT_COUNT(files); i++) {
        unlink(scratch(files[i]));
        if (strcmp(files[i], name) != 0)
            cr_assert_eq(symlink(lt_arena_printf(&arena, MODEL "/%s", files[i]), scratch(files[i])),
                         0);
    }
    return folder;
}

json_t *logged(const char *event) {
    char *text = lt_test_server_log(&server);
    json_t *found = json_array();
    for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
        json_t *parsed = json_loadb(line, (size_t)(end - line), 0, NULL);
        cr_assert(parsed, "not JSON: %s", line);
        if (strcmp(json_string_value(json_object_get(parsed, "event")), event) == 0)
            json_array_append(found, parsed);
        json_decref(parsed);
    }
    free(text);
    return found;
}

static void start(const char *command, const char *model, const char *const *flags) {
    const char *all[40] = {"--metrics-listen", "127.0.0.1:0", "--threads", "1"};
    for (int i = 0; flags && flags[i]; i++)
        all[4 + i] = flags[i];
    cr_assert(lt_test_server_spawn(&server, command, model, all));
    cr_assert(lt_test_server_ready(&server), "%s", lt_test_server_log(&server));
    json_t *ready = logged("ready");
    const char *metrics = json_string_value(json_object_get(json_array_get(ready, 0), "metrics"));
    metrics_port = metrics ? (int)strtol(strrchr(metrics, ':') + 1, NULL, 10) : 0;
    json_decref(ready);
    connect_to(server.address, NULL);
}

void serve_model(const char *model, const char *const *flags) {
    start(NULL, model, flags);
}

void serve(const char *const *flags) {
    start(NULL, MODEL, flags);
}

lt_rig *make_rig(void) {
    const char *path = write_file("rig", &(lt_rig){0}, sizeof(lt_rig));
    int fd = open(path, O_RDWR);
    lt_rig *rig = mmap(NULL, sizeof *rig, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    cr_assert(rig != MAP_FAILED && close(fd) == 0 && setenv("LAYERTAP_TEST_FAULTS", path, 1) == 0);
    return rig;
}

const char *rigged_server(void) {
    const char *other = getenv("LAYERTAP_TEST_RIGGED_SERVER");
    return other ? other : LT_RIGGED_SERVER;
}

void serve_rigged(const char *const *flags) {
    start(rigged_server(), MODEL, flags);
}

void stop(void) {
    disconnect();
    cr_assert_eq(lt_test_server_stop(&server), 0);
}

void assert_no_start(const char *model, const char *const *flags, int status, const char *cause) {
    lt_test_server failing;
    cr_assert(lt_test_server_spawn(&failing, NULL, model, flags));
    cr_assert_not(lt_test_server_ready(&failing), "it started in spite of %s", cause);
    int got = lt_test_server_wait(&failing);
    char *said = lt_test_server_log(&failing);
    cr_assert_eq(got, status, "status %d after: %s", got, said);
    ASSERT_MENTIONS(said, cause);
    cr_assert_eq(strchr(said, '\n'), said + strlen(said) - 1, "not one line: %s", said);
    free(said);
    lt_test_server_stop(&failing);
}

int health_check(const char *address, const char *const *flags) {
    const char *all[40] = {"--health-check", "--listen", address};
    for (int i = 0; flags && flags[i]; i++)
        all[3 + i] = flags[i];
    lt_test_server probe;
    cr_assert(lt_test_server_spawn(&probe, NULL, "", all));
    int status = lt_test_server_wait(&probe);
    lt_test_server_stop(&probe);
    return status;
}

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
}

int reserve_port(char address[32]) {
    struct sockaddr_in at = loopback(0);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert_eq(bind(fd, (struct sockaddr *)&at, sizeof at), 0);
    cr_assert_eq(getsockname(fd, (struct sockaddr *)&at, &(socklen_t){sizeof at}), 0);
    snprintf(address, 32, "127.0.0.1:%d", ntohs(at.sin_port));
    return fd;
}

int connect_to_port(int port) {
    struct sockaddr_in at = loopback(port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    cr_assert_eq(connect(fd, (struct sockaddr *)&at, sizeof at), 0);
    return fd;
}

int connect_and_freeze(void) {
    // HTTP/2's preface, empty settings, and the acknowledgement of the server's.
    static const char hello[] =
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0\0\0\0\4\1\0\0\0\0";
    int fd = connect_to_port((int)strtol(strchr(server.address, ':') + 1, NULL, 10));
    cr_assert_eq(write(fd, hello, sizeof hello - 1), sizeof hello - 1);
    return fd;
}

int64_t process_bytes(const char *field) {
    char status[4096] = "";
    FILE *file = fopen(lt_arena_printf(&arena, "/proc/%d/status", server.pid), "r");
    cr_assert(file && fread(status, 1, sizeof status - 1, file) > 0 && fclose(file) == 0);
    const char *line = strstr(status, field);
    return line ? strtoll(line + strlen(field), NULL, 10) << 10 : -1;
}

const char *http_get(const char *path) {
    static char reply[64 << 10];
    int fd = connect_to_port(metrics_port);
    dprintf(fd, "GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n", path);
    size_t used = 0;
    for (ssize_t got; (got = read(fd, reply + used, sizeof reply - 1 - used)) > 0;)
        used += (size_t)got;
    reply[used] = 0;
    close(fd);
    return reply;
}

double metric(const char *name) {
    char start_of_line[200];
    int bytes = snprintf(start_of_line, sizeof start_of_line, "\n%s ", name);
    const char *line = strstr(http_get("/metrics"), start_of_line);
    return line ? strtod(line + bytes, NULL) : -1;
}

void assert_idle(void) {
    EVENTUALLY(metric("layertap_active_requests") == 0 && metric("layertap_queued_requests") == 0);
    EVENTUALLY(metric("layertap_admitted_bytes") == 0);
    EVENTUALLY(metric("layertap_engine_jobs") == 0);
    EVENTUALLY(metric("layertap_cache_pages_in_use") == 0);
    EVENTUALLY(metric("layertap_held_bytes") == 0);
}
