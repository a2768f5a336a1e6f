#include "hub/download.h"

#include "base/progress.h"
#include "base/util.h"
#include "hub/partial.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SMALLEST_SHOWN = 1 << 20 }; // A smaller file is too quick to need a progress bar.

typedef struct {
    lt_hub_client *client;
    const char *file;
    lt_hub_file_info info;
    FILE *notes;
    lt_hub_partial partial;
    int64_t held; // bytes in it
    lt_progress progress;
} download;

static int64_t size_of(int descriptor) {
    struct stat info;
    return fstat(descriptor, &info) == 0 ? info.st_size : -1;
}

static bool has_digest(int descriptor, const EVP_MD *kind, const char *prefix, size_t prefix_bytes,
                       const char *wanted) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool good = context && EVP_DigestInit_ex(context, kind, NULL) &&
                EVP_DigestUpdate(context, prefix, prefix_bytes);
    char buffer[1 << 16];
    ssize_t bytes = 0;
    for (off_t at = 0; good && (bytes = pread(descriptor, buffer, sizeof buffer, at)) > 0;
         at += bytes)
        good = EVP_DigestUpdate(context, buffer, (size_t)bytes);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    good = good && bytes == 0 && EVP_DigestFinal_ex(context, digest, &length);
    EVP_MD_CTX_free(context);

    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return good && strcmp(hex, wanted) == 0;
}

// Some mirrors give tags that are no hash. There the size is all that can be checked.
static bool is_intact(int descriptor, const lt_hub_file_info *info) {
    const int64_t bytes = size_of(descriptor);
    if (info->bytes != LT_HUB_UNKNOWN_SIZE && bytes != info->bytes)
        return false;
    if (lt_hub_is_hex(info->etag, 64))
        return has_digest(descriptor, EVP_sha256(), "", 0, info->etag);
    if (!lt_hub_is_hex(info->etag, 40))
        return true;
    char git_header[32];
    int length = snprintf(git_header, sizeof git_header, "blob %" PRId64, bytes);
    return has_digest(descriptor, EVP_sha1(), git_header, (size_t)length + 1, info->etag);
}

static bool is_intact_at(const char *path, const lt_hub_file_info *info) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    bool intact = is_intact(descriptor, info);
    close(descriptor);
    return intact;
}

static lt_code fail_damaged(const download *d, lt_error *err) {
    return lt_fail(err, LT_DATA_LOSS,
                   "%s arrived with another size or hash than the hub gives for it, and was "
                   "discarded; try again, and check any proxy or mirror",
                   d->file);
}

static lt_code store(void *context, int64_t offset, const char *data, size_t bytes, lt_error *err) {
    download *d = context;
    const int64_t size = d->info.bytes == LT_HUB_UNKNOWN_SIZE ? INT64_MAX : d->info.bytes;
    if (offset > d->held || (int64_t)bytes > size - offset)
        return fail_damaged(d, err);
    for (size_t done = 0; done < bytes;) {
        ssize_t written = TEMP_FAILURE_RETRY(
            pwrite(d->partial.descriptor, data + done, bytes - done, offset + (off_t)done));
        if (written < 0)
            return lt_hub_fail_write(d->partial.path, err);
        done += (size_t)written;
    }
    d->held = lt_max(d->held, offset + (int64_t)bytes);
    lt_progress_update(&d->progress, offset + (int64_t)bytes);
    return LT_OK;
}

static lt_code check_room(const download *d, lt_error *err) {
    struct statvfs disk;
    if (fstatvfs(d->partial.descriptor, &disk) != 0 || disk.f_blocks == 0)
        return LT_OK;
    double room = (double)disk.f_bfree * (double)disk.f_frsize;
    double needed = (double)(d->info.bytes - d->held);
    if (needed > room)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "%s needs %.0f MB and the cache's disk has %.0f MB free; set HF_HUB_CACHE "
                       "to a folder with more room",
                       d->file, needed / 1e6, room / 1e6);
    return LT_OK;
}

static bool wants_more(const download *d) {
    return d->info.bytes == LT_HUB_UNKNOWN_SIZE || d->held < d->info.bytes;
}

// A try that brought new bytes does not count as a failure, so a poor connection still finishes.
static lt_code get_rest(download *d, lt_error *err) {
    LT_TRY(check_room(d, err));
    d->progress = (lt_progress){.out = d->info.bytes >= SMALLEST_SHOWN ? d->notes : NULL,
                                .total = d->info.bytes,
                                .previous = d->held,
                                .name = d->file};
    lt_progress_update(&d->progress, d->held);
    lt_code code = LT_OK;
    for (int failures = 0; code == LT_OK && wants_more(d);) {
        int64_t before = d->held;
        code = lt_hub_get(d->client, &d->info, d->file, d->held, store, d, err);
        failures = d->held > before ? 0 : failures + 1;
        if (code == LT_OK && failures && wants_more(d))
            code = fail_damaged(d, err);
        else if (code == LT_UNAVAILABLE && lt_hub_wait_to_retry(d->client, failures))
            code = LT_OK;
    }
    lt_progress_conclude(&d->progress);
    LT_TRY(code);
    return is_intact(d->partial.descriptor, &d->info) ? LT_OK : fail_damaged(d, err);
}

static lt_code fill_partial(download *d, lt_error *err) {
    d->held = lt_max(size_of(d->partial.descriptor), 0);
    const lt_hub_file_info described = d->info;
    bool resumed = d->held > 0;
    lt_code code = get_rest(d, err);
    // The damage may be in what an earlier process left.
    if (code == LT_DATA_LOSS && resumed && ftruncate(d->partial.descriptor, 0) == 0) {
        d->held = 0;
        d->info = described;
        code = get_rest(d, err);
    }
    return code;
}

static lt_code write_blob(download *d, const char *blob, lt_error *err) {
    LT_TRY(lt_hub_partial_open(&d->partial, blob, err));
    lt_code code = fill_partial(d, err);
    if (code == LT_OK)
        return lt_hub_partial_publish(&d->partial, err);
    lt_hub_partial_abandon(&d->partial, code != LT_DATA_LOSS && d->held > 0);
    return code;
}

static lt_code add_to_snapshot(download *d, const lt_hub_cache *cache, lt_error *err) {
    if (lt_hub_cache_has(cache, d->info.commit, d->file))
        return LT_OK; // the process that we waited for brought it
    char blob[PATH_MAX];
    LT_TRY(lt_hub_path(blob, err, "%s/blobs/%s", cache->folder, d->info.etag));
    lt_code code = is_intact_at(blob, &d->info) ? LT_OK : write_blob(d, blob, err);
    // Where file locks do not work, the process that finishes first removes our partial file.
    if (code == LT_OK || is_intact_at(blob, &d->info))
        code = lt_hub_cache_link(cache, d->info.commit, d->file, d->info.etag, err);
    return lt_hub_cache_has(cache, d->info.commit, d->file) ? LT_OK : code;
}

lt_code lt_hub_download(lt_hub_client *client, const lt_hub_cache *cache, const char *file,
                        const lt_hub_file_info *info, FILE *progress, lt_error *err) {
    int lock;
    LT_TRY(lt_hub_cache_lock(cache, info->etag, progress, &lock, err));
    download d = {.client = client, .file = file, .info = *info, .notes = progress};
    lt_code code = add_to_snapshot(&d, cache, err);
    if (lock >= 0)
        close(lock);
    return code;
}
