#include "harness.h"

#include "hub/files.h"

#include <ftw.h>

mock_hub hub, storage;
mock_file *config, *weights;
lt_checkpoint_location found;
lt_error error;
char notes[4096];

double paused;
bool locks_exclude_nobody;

int __real_flock(int descriptor, int operation);

int __wrap_flock(int descriptor, int operation) {
    return locks_exclude_nobody ? 0 : __real_flock(descriptor, operation);
}

int __wrap_nanosleep(const struct timespec *pause, struct timespec *left) {
    (void)left;
    paused += (double)pause->tv_sec + 1e-9 * (double)pause->tv_nsec;
    return 0;
}

static char home[] = "/tmp/layertap hub XXXXXX";

void enter_empty_home(void) {
    cr_assert(mkdtemp(home) && chdir(home) == 0);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void leave_home(void) {
    nftw(home, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void set_up_without_serving(void) {
    static char data[WEIGHT_BYTES];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (char)lt_mix(i);
    mock_open(&hub);
    mock_open(&storage);
    hub.storage = &storage;
    storage.origin = &hub;
    config = mock_add_text(&hub, "config.json", CONFIG_TEXT);
    weights = mock_add(&hub, "model.safetensors", data, sizeof data, true);

    enter_empty_home();
    clearenv();
    setenv("HOME", home, 1);
    setenv("HF_ENDPOINT", hub.url, 1);
}

void set_up(void) {
    set_up_without_serving();
    mock_serve(&hub);
    mock_serve(&storage);
}

void tear_down(void) {
    mock_close(&hub);
    mock_close(&storage);
    leave_home();
}

lt_code locate(const char *model) {
    notes[0] = error.message[0] = '\0';
    paused = 0;
    FILE *out = fmemopen(notes, sizeof notes, "w");
    lt_code code = lt_hub_locate(model, NULL, out, &found, &error);
    fclose(out);
    return code;
}

void expect_found(const char *model) {
    cr_assert_eq(locate(model), LT_OK, "%s", error.message);
}

void expect_failure(const char *model, lt_code code, const char *words) {
    lt_code got = locate(model);
    cr_assert(got == code && strstr(error.message, words),
              "for '%s' wanted code %d and '%s', got %d: %s", model, code, words, got,
              error.message);
}

const char *path_of(const char *format, ...) {
    static char path[2 * PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    return path;
}

bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool holds(const char *path, const char *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return false;
    char *held = malloc(bytes + 1);
    bool same = held && fread(held, 1, bytes + 1, file) == bytes && memcmp(held, data, bytes) == 0;
    free(held);
    fclose(file);
    return same;
}

void write_file(const char *path, const char *data, size_t bytes) {
    cr_assert_eq(lt_hub_make_parents(path, &error), LT_OK);
    FILE *file = fopen(path, "wb");
    cr_assert(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

void expect_copy(const mock_file *file) {
    cr_assert(holds(path_of("%s/%s", found.folder, file->name), file->data, file->bytes),
              "%s differs from the hub's", file->name);
}
