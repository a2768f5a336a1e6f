#include "hub/partial.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// Longer than any download waits between writes.
enum { DEAD_AFTER_SECONDS = 2 * 3600, COPIED_AT_ONCE = 1 << 30 };

typedef void sibling_visitor(int folder, const char *name, void *context);

// Visits the private files of this blob's downloads, whose owners may be alive.
static void visit_siblings(const char *blob, sibling_visitor *visit, void *context) {
    const char *etag = strrchr(blob, '/') + 1;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s", (int)(etag - blob), blob);
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (lt_hub_is_private_name(entry->d_name, etag))
            visit(dirfd(folder), entry->d_name, context);
    closedir(folder);
}

typedef struct {
    int descriptor;
    off_t bytes;
} longest_sibling;

static void keep_longest(int folder, const char *name, void *context) {
    longest_sibling *longest = context;
    int descriptor = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0)
        return;
    struct stat facts;
    const bool is_file = fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode);
    if (is_file && time(NULL) - facts.st_mtime > DEAD_AFTER_SECONDS)
        unlinkat(folder, name, 0);
    if (is_file && facts.st_size > longest->bytes) {
        const int shorter = longest->descriptor;
        *longest = (longest_sibling){descriptor, facts.st_size};
        descriptor = shorter;
    }
    if (descriptor >= 0)
        close(descriptor);
}

// A killed download looks like one that is running on another machine, so its bytes are copied and
// not taken. If the copy fails, there is only more to download.
static void copy_longest_sibling(const lt_hub_partial *partial) {
    longest_sibling longest = {.descriptor = -1};
    visit_siblings(partial->blob, keep_longest, &longest);
    if (longest.descriptor < 0)
        return;
    while (sendfile(partial->descriptor, longest.descriptor, NULL, COPIED_AT_ONCE) > 0)
        continue;
    close(longest.descriptor);
}

static lt_code abandoned_path(const char *blob, char *path, lt_error *err) {
    return lt_hub_path(path, err, "%s.incomplete", blob);
}

lt_code lt_hub_partial_open(lt_hub_partial *partial, const char *blob, lt_error *err) {
    char abandoned[PATH_MAX];
    partial->blob = blob;
    LT_TRY(abandoned_path(blob, abandoned, err));
    LT_TRY(lt_hub_private_path(blob, partial->path, err));
    LT_TRY(lt_hub_make_parents(blob, err));
    // Only one of several processes can succeed in renaming it.
    const bool claimed = access(abandoned, W_OK) == 0 && rename(abandoned, partial->path) == 0;
    partial->descriptor = open(partial->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (partial->descriptor < 0)
        return lt_hub_fail_write(partial->path, err);
    if (!claimed)
        copy_longest_sibling(partial);
    return LT_OK;
}

static void remove_sibling(int folder, const char *name, void *context) {
    (void)context;
    unlinkat(folder, name, 0);
}

lt_code lt_hub_partial_publish(lt_hub_partial *partial, lt_error *err) {
    if (fsync(partial->descriptor) != 0 || rename(partial->path, partial->blob) != 0) {
        const lt_code code = lt_hub_fail_write(partial->blob, err);
        lt_hub_partial_abandon(partial, true);
        return code;
    }
    close(partial->descriptor);
    visit_siblings(partial->blob, remove_sibling, NULL);
    return LT_OK;
}

void lt_hub_partial_abandon(lt_hub_partial *partial, bool worth_resuming) {
    char abandoned[PATH_MAX];
    lt_error ignored;
    close(partial->descriptor);
    if (!worth_resuming || abandoned_path(partial->blob, abandoned, &ignored) != LT_OK ||
        rename(partial->path, abandoned) != 0)
        unlink(partial->path);
}
