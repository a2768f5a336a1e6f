#include "hub/cache.h"

#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

lt_code lt_hub_cache_open(lt_hub_cache *cache, const char *root, const char *id, lt_error *err) {
    char name[PATH_MAX];
    const char *slash = strchr(id, '/');
    LT_TRY(slash ? lt_hub_path(name, err, "models--%.*s--%s", (int)(slash - id), id, slash + 1)
                 : lt_hub_path(name, err, "models--%s", id));
    LT_TRY(lt_hub_path(cache->folder, err, "%s/%s", root, name));
    return lt_hub_path(cache->locks, err, "%s/.locks/%s", root, name);
}

lt_code lt_hub_private_path(const char *path, char *private_path, lt_error *err) {
    // Containers that share a volume often share a process id too.
    uint64_t mark = lt_mix((uint64_t)(lt_now() * 1e9)) ^ (uint64_t)getpid();
    return lt_hub_path(private_path, err, "%s.%016" PRIx64 ".incomplete", path, mark);
}

bool lt_hub_is_private_name(const char *name, const char *stem) {
    // huggingface_hub's temporary names have 8 digits, so with 16 we never touch its files.
    enum { MARK_DIGITS = 16 };
    const size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 && name[length] == '.' &&
           strspn(name + length + 1, "0123456789abcdef") == MARK_DIGITS &&
           strcmp(name + length + 1 + MARK_DIGITS, ".incomplete") == 0;
}

// Renames a finished entry into place, or removes it.
static lt_code publish(const char *draft, bool written, const char *path, lt_error *err) {
    if (written && rename(draft, path) == 0)
        return LT_OK;
    lt_code code = lt_hub_fail_write(path, err);
    unlink(draft);
    return code;
}

bool lt_hub_cache_read_ref(const lt_hub_cache *cache, const char *revision,
                           char commit[LT_HUB_COMMIT_BYTES]) {
    if (lt_hub_is_commit(revision))
        return lt_hub_trim(revision, commit, LT_HUB_COMMIT_BYTES);
    char path[PATH_MAX];
    lt_error ignored;
    return lt_hub_path(path, &ignored, "%s/refs/%s", cache->folder, revision) == LT_OK &&
           lt_hub_read_text(path, commit, LT_HUB_COMMIT_BYTES) && lt_hub_is_commit(commit);
}

lt_code lt_hub_cache_write_ref(const lt_hub_cache *cache, const char *revision, const char *commit,
                               lt_error *err) {
    char known[LT_HUB_COMMIT_BYTES], path[PATH_MAX], draft[PATH_MAX];
    if (lt_hub_cache_read_ref(cache, revision, known) && strcmp(known, commit) == 0)
        return LT_OK;
    LT_TRY(lt_hub_path(path, err, "%s/refs/%s", cache->folder, revision));
    LT_TRY(lt_hub_make_parents(path, err));
    LT_TRY(lt_hub_private_path(path, draft, err));
    FILE *file = fopen(draft, "wxe");
    if (!file)
        return lt_hub_fail_write(path, err);
    bool written = fputs(commit, file) >= 0;
    return publish(draft, fclose(file) == 0 && written, path, err);
}

lt_code lt_hub_cache_snapshot(const lt_hub_cache *cache, const char *commit, char *folder,
                              lt_error *err) {
    return lt_hub_path(folder, err, "%s/snapshots/%s", cache->folder, commit);
}

lt_code lt_hub_cache_path(const lt_hub_cache *cache, const char *commit, const char *file,
                          char *path, lt_error *err) {
    return lt_hub_path(path, err, "%s/snapshots/%s/%s", cache->folder, commit, file);
}

bool lt_hub_cache_has(const lt_hub_cache *cache, const char *commit, const char *file) {
    char path[PATH_MAX];
    lt_error ignored;
    return lt_hub_cache_path(cache, commit, file, path, &ignored) == LT_OK && lt_hub_is_file(path);
}

static bool marker_path(const lt_hub_cache *cache, const char *commit, const char *file,
                        char *path) {
    lt_error ignored;
    return lt_hub_path(path, &ignored, "%s/.no_exist/%s/%s", cache->folder, commit, file) == LT_OK;
}

bool lt_hub_cache_is_absent(const lt_hub_cache *cache, const char *commit, const char *file) {
    char path[PATH_MAX];
    return marker_path(cache, commit, file, path) && lt_hub_is_file(path);
}

// A marker only saves a later request, so failing to write one is no error.
void lt_hub_cache_mark_absent(const lt_hub_cache *cache, const char *commit, const char *file) {
    char path[PATH_MAX];
    lt_error ignored;
    if (!marker_path(cache, commit, file, path) || lt_hub_make_parents(path, &ignored) != LT_OK)
        return;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor >= 0)
        close(descriptor);
}

lt_code lt_hub_cache_link(const lt_hub_cache *cache, const char *commit, const char *file,
                          const char *etag, lt_error *err) {
    char path[PATH_MAX], draft[PATH_MAX], blob[PATH_MAX];
    LT_TRY(lt_hub_cache_path(cache, commit, file, path, err));
    LT_TRY(lt_hub_make_parents(path, err));
    LT_TRY(lt_hub_private_path(path, draft, err));
    char *end = blob; // `file` is short, and each of its folders is one more step up.
    for (const char *slash = file; (slash = strchr(slash, '/')); slash++)
        end = stpcpy(end, "../");
    snprintf(end, (size_t)(blob + PATH_MAX - end), "../../blobs/%s", etag);
    if (symlink(blob, draft) == 0)
        return publish(draft, true, path, err);
    // On a file system without links, the snapshot holds the bytes itself.
    LT_TRY(lt_hub_path(blob, err, "%s/blobs/%s", cache->folder, etag));
    return rename(blob, path) == 0 ? LT_OK : lt_hub_fail_write(path, err);
}

static bool take_lock(int descriptor, FILE *notes) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return false;
    if (notes)
        fputs("Waiting for another process that is downloading the same file\n", notes);
    return TEMP_FAILURE_RETRY(flock(descriptor, LOCK_EX)) == 0;
}

lt_code lt_hub_cache_lock(const lt_hub_cache *cache, const char *etag, FILE *notes, int *descriptor,
                          lt_error *err) {
    char path[PATH_MAX];
    LT_TRY(lt_hub_path(path, err, "%s/%s.lock", cache->locks, etag));
    LT_TRY(lt_hub_make_parents(path, err));
    for (;;) {
        *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (*descriptor < 0)
            return lt_hub_fail_write(path, err);
        bool locked = take_lock(*descriptor, notes);
        // Python may delete a lock's file as it unlocks, and a lock on a deleted file excludes
        // nobody.
        struct stat held;
        if (locked && (fstat(*descriptor, &held) != 0 || held.st_nlink > 0))
            return LT_OK;
        close(*descriptor);
        *descriptor = -1;
        if (!locked)
            return LT_OK;
    }
}
