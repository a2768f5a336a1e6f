#include "cli/harvest/folder.h"

#include "cli/session.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LOCK_POLL_MICROSECONDS = 200000 };

lt_code cli_folder_make(const char *folder, lt_error *err) {
    char *path = CLI_FORMAT("%s/", folder);
    int failure = 0;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        failure = mkdir(path, ACCESSPERMS) == 0 || errno == EEXIST ? 0 : errno;
    }
    if (access(path, W_OK) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot write in the folder %s: %s", folder,
                       strerror(failure ? failure : errno));
    return LT_OK;
}

lt_code cli_folder_list(const char *folder, const char *pattern, cli_strings *names,
                        lt_error *err) {
    DIR *entries = opendir(folder);
    if (!entries && (errno == ENOENT || errno == ENOTDIR))
        return LT_OK;
    if (!entries)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot read %s: %s", folder, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (fnmatch(pattern, entry->d_name, 0) == 0)
            *CLI_APPEND(names) = CLI_FORMAT("%s", entry->d_name);
    closedir(entries);
    return LT_OK;
}

// NFS tells its server only of a lock on a file that is open for writing, so the folder itself
// cannot be the lock.
typedef struct {
    const char *path;
    int descriptor;
} lock_file;

static void release_lock(void *resource) {
    const lock_file *lock = resource;
    unlink(lock->path);
    close(lock->descriptor);
}

// Its last holder removes the file, and a lock on a removed file keeps nobody out.
static bool is_in_place(const lock_file *lock) {
    struct stat held, named;
    return fstat(lock->descriptor, &held) == 0 && stat(lock->path, &named) == 0 &&
           held.st_ino == named.st_ino;
}

// False if another process holds the lock, and true also where there are no locks.
static bool try_lock(lock_file *lock) {
    for (;;) {
        lock->descriptor = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, DEFFILEMODE);
        if (lock->descriptor < 0)
            return true;
        int failure = flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
        if (failure ? failure != EWOULDBLOCK : is_in_place(lock)) {
            cli_defer(release_lock, lock);
            return true;
        }
        close(lock->descriptor);
        if (failure)
            return false;
    }
}

lt_code cli_folder_lock(const char *folder, bool wait, lt_error *err) {
    lock_file *lock = CLI_MAKE(lock_file, 1);
    lock->path = CLI_FORMAT("%s/.lock", folder);
    if (try_lock(lock))
        return LT_OK;
    if (!wait)
        return lt_fail(err, LT_FAILED_PRECONDITION,
                       "another harvest is writing to %s; wait for it, or choose another --out",
                       folder);
    fprintf(stderr, "layertap: waiting for another process that is writing to %s\n", folder);
    while (!try_lock(lock)) {
        if (cli_session_interruption())
            return lt_fail(err, LT_CANCELLED, "cancelled");
        usleep(LOCK_POLL_MICROSECONDS);
    }
    return LT_OK;
}

void cli_folder_sync(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    fsync(descriptor);
    close(descriptor);
}
