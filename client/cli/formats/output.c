#include "cli/formats/output.h"

#include "cli/formats/text.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    dev_t device;
    ino_t inode;
} file_identity;

static LT_LIST(file_identity) inputs;

static void forget_inputs(void *unused) {
    (void)unused;
    memset(&inputs, 0, sizeof inputs);
}

void cli_note_input(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return;
    if (inputs.count == 0)
        cli_defer(forget_inputs, &inputs);
    *CLI_APPEND(&inputs) = (file_identity){status.st_dev, status.st_ino};
}

static lt_code refuse_input(const char *path, const struct stat *status, lt_error *err) {
    for (int i = 0; i < inputs.count; i++)
        if (inputs.items[i].device == status->st_dev && inputs.items[i].inode == status->st_ino)
            return lt_fail(err, LT_INVALID_ARGUMENT,
                           "--out would replace %s, which this command reads; choose another name",
                           path);
    return LT_OK;
}

lt_code cli_output_check(const char *path, const char *extensions, lt_error *err) {
    bool known = false;
    for (char *rest = CLI_FORMAT("%s", extensions); rest && !known;)
        known = cli_has_extension(path, strsep(&rest, " "));
    if (!known)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--out %s: end its name in one of %s", path,
                       extensions);
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists)
        LT_TRY(refuse_input(path, &status, err));
    if (exists && S_ISDIR(status.st_mode))
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot write %s: it is a folder", path);
    const char *folder = dirname(CLI_FORMAT("%s", path));
    if (access(exists && !S_ISREG(status.st_mode) ? path : folder, W_OK) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot write %s: %s: %s", path, folder,
                       strerror(errno));
    return LT_OK;
}

// Containers and machines that share a folder may have the same process id.
static unsigned random_tag(void) {
    unsigned tag;
    return getrandom(&tag, sizeof tag, 0) == sizeof tag ? tag : (unsigned)getpid();
}

lt_code cli_output_open(const char *path, cli_output *output, lt_error *err) {
    *output = (cli_output){0};
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists)
        LT_TRY(refuse_input(path, &status, err));
    if (!exists || !realpath(path, output->path)) // a link stays, and its target is replaced
        snprintf(output->path, sizeof output->path, "%s", path);
    if (!exists || S_ISREG(status.st_mode))
        snprintf(output->partial, sizeof output->partial, "%s.%08x" CLI_PARTIAL_SUFFIX,
                 output->path, random_tag());
    output->file = *output->partial ? fopen(output->partial, "wbxe") : fopen(path, "wbe");
    if (!output->file)
        return lt_fail(err, LT_UNKNOWN, "cannot write %s: %s", path, strerror(errno));
    if (exists && *output->partial)
        fchmod(fileno(output->file), status.st_mode & ACCESSPERMS);
    return LT_OK;
}

// Of two processes that link one name, only one succeeds, on NFS too. A file system without links
// leaves a moment between the look and the rename.
static bool put_in_place(const cli_output *output) {
    if (output->never_replaces) {
        if (link(output->partial, output->path) == 0) {
            unlink(output->partial);
            return true;
        }
        if (errno == EEXIST || access(output->path, F_OK) == 0) {
            errno = EEXIST;
            return false;
        }
    }
    return rename(output->partial, output->path) == 0;
}

lt_code cli_output_close(cli_output *output, lt_code outcome, lt_error *err) {
    bool renames = *output->partial != '\0';
    bool written = fflush(output->file) == 0 && !ferror(output->file) &&
                   (!renames || fsync(fileno(output->file)) == 0);
    written &= fclose(output->file) == 0;
    if (outcome == LT_OK && !(written && (!renames || put_in_place(output)))) {
        outcome = errno == EEXIST ? LT_ALREADY_EXISTS : LT_UNKNOWN;
        lt_error_set(err, outcome, "cannot write %s: %s", output->path, strerror(errno));
    }
    if (outcome != LT_OK && renames)
        unlink(output->partial);
    return outcome;
}
