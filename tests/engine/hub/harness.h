// What every test of the hub starts with: an empty home as the working folder, a clean environment,
// and a mock hub whose large files are on a second host.
#ifndef LT_TESTS_HUB_HARNESS_H
#define LT_TESTS_HUB_HARNESS_H

#include "base/util.h"
#include "hub/hub.h"
#include "mock_hub.h"

#include <criterion/criterion.h>
#include <string.h>
#include <unistd.h>

#define CACHE ".cache/huggingface/hub"
#define REPOSITORY CACHE "/models--lab--tiny"
#define SNAPSHOT REPOSITORY "/snapshots/" COMMIT

// By `git hash-object`.
#define CONFIG_TEXT "{}\n"
#define CONFIG_HASH "0967ef424bce6791893e9a57bb952f80fd536e93"

enum { WEIGHT_BYTES = 1200000 };

extern mock_hub hub, storage;
extern mock_file *config, *weights;
extern lt_checkpoint_location found;
extern lt_error error;
extern char notes[4096]; // what the last call showed
extern double paused;    // seconds that it would have slept
extern bool locks_exclude_nobody;

void enter_empty_home(void);
void leave_home(void);
void set_up_without_serving(void);
void set_up(void);
void tear_down(void);

lt_code locate(const char *model);
void expect_found(const char *model);
void expect_failure(const char *model, lt_code code, const char *words);

// A path that lasts until the next call.
const char *path_of(const char *format, ...) LT_PRINTF(1, 2);
bool exists(const char *path);
bool holds(const char *path, const char *data, size_t bytes);
void write_file(const char *path, const char *data, size_t bytes); // and the folders above it

// That the folder last found has the file as the hub has it.
void expect_copy(const mock_file *file);

#endif
