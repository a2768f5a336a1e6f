// Zip archives, as torch.save and numpy.savez write them. A stored member is read where it lies,
// and a compressed one is inflated into memory.
#include "base/util.h"
#include "files/file.h"
#include "files/formats.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
#include <zip.h>

enum { DEFLATE_RATIO = 1032 }; // the most that the method can reach
static const int64_t inflated_limit = (int64_t)16 << 30;

typedef struct {
    lt_tensor_file *file;
    zip_t *zip;
    FILE *stream; // that libzip reads
    int64_t inflated;
    lt_error *err;
} archive;

static lt_code fail_damaged(const archive *a, const char *cause) {
    return lt_fail(a->err, LT_DATA_LOSS,
                   "%s: the archive is truncated or damaged (%s); download or copy it again",
                   a->file->path, cause);
}

// libzip does not give a member's offset, but reading the member's first byte leaves the stream
// just after that byte.
static lt_code locate(const archive *a, zip_file_t *member, lt_extent *extent) {
    char first;
    if (extent->bytes == 0)
        return LT_OK;
    if (zip_fread(member, &first, 1) != 1)
        return fail_damaged(a, "a member cannot be read");
    extent->offset = ftello(a->stream) - 1;
    if (extent->offset < 0 || extent->bytes > a->file->bytes - extent->offset)
        return fail_damaged(a, "a member passes its end");
    return LT_OK;
}

static lt_code inflate_member(archive *a, zip_file_t *member, lt_extent *extent) {
    a->inflated += extent->bytes;
    if (a->inflated > lt_times(a->file->bytes, DEFLATE_RATIO))
        return fail_damaged(a, "its members' sizes are impossible");
    if (a->inflated > inflated_limit)
        return lt_fail(a->err, LT_RESOURCE_EXHAUSTED,
                       "%s: it inflates to over 16 GiB; save it without compression",
                       a->file->path);
    char *memory = LT_NEW(&a->file->arena, char, extent->bytes + 1);
    if (!memory)
        return lt_fail_memory(a->err);
    extent->memory = memory;
    // Only a read that finds the member's end checks its CRC.
    int64_t done = 0, got = 1;
    while (got > 0 && done <= extent->bytes) {
        got = zip_fread(member, memory + done, (zip_uint64_t)(extent->bytes + 1 - done));
        done += got;
    }
    if (got < 0)
        return fail_damaged(a, zip_file_strerror(member));
    return done == extent->bytes ? LT_OK : fail_damaged(a, "a member has the wrong size");
}

static lt_code find_extent(archive *a, zip_uint64_t index, lt_extent *extent) {
    zip_stat_t facts;
    if (zip_stat_index(a->zip, index, 0, &facts) != 0)
        return fail_damaged(a, zip_strerror(a->zip));
    if (facts.size > INT64_MAX / 2)
        return fail_damaged(a, "a member's size is impossible");
    *extent = (lt_extent){.bytes = (int64_t)facts.size};
    zip_file_t *member = zip_fopen_index(a->zip, index, 0);
    if (!member)
        return lt_fail(a->err, LT_INVALID_ARGUMENT, "%s: member '%s' cannot be read: %s",
                       a->file->path, facts.name, zip_strerror(a->zip));
    const lt_code code = facts.comp_method == ZIP_CM_STORE ? locate(a, member, extent)
                                                           : inflate_member(a, member, extent);
    zip_fclose(member);
    return code;
}

static const char *name_of(const archive *a, zip_int64_t index) {
    const char *name = zip_get_name(a->zip, (zip_uint64_t)index, ZIP_FL_ENC_RAW);
    return name ? name : "";
}

// Everything is in one folder, which is named after the file as it was first saved.
static lt_code list_torch(archive *a, const char *folder, size_t folder_bytes) {
    lt_arena *arena = &a->file->arena;
    lt_map members = {0};
    for (zip_int64_t i = 0; i < zip_get_num_entries(a->zip, 0); i++) {
        const char *name = name_of(a, i);
        if (strncmp(name, folder, folder_bytes) != 0)
            continue;
        name += folder_bytes;
        void **slot = lt_map_slot(&members, arena, name, strlen(name));
        if (!slot || !(*slot = LT_NEW(arena, lt_extent, 1)))
            return lt_fail_memory(a->err);
        LT_TRY(find_extent(a, (zip_uint64_t)i, *slot));
    }
    return lt_list_pickle(a->file, &members, a->err);
}

static lt_code list_npz(archive *a) {
    const zip_int64_t count = zip_get_num_entries(a->zip, 0);
    for (zip_int64_t i = 0; i < count; i++) {
        const char *member = name_of(a, i), *extension = strrchr(member, '.');
        if (!extension || strcmp(extension, ".npy") != 0 || strncmp(member, "__MACOSX/", 9) == 0)
            continue;
        const char *name = lt_arena_copy(&a->file->arena, member, (size_t)(extension - member));
        if (!name)
            return lt_fail_memory(a->err);
        lt_extent npy;
        LT_TRY(find_extent(a, (zip_uint64_t)i, &npy));
        LT_TRY(lt_list_npy(a->file, name, npy, a->err));
    }
    if (count > 0 && a->file->count == 0)
        return lt_fail(a->err, LT_INVALID_ARGUMENT,
                       "%s: neither torch.save nor numpy.savez wrote this archive; unpack it",
                       a->file->path);
    return LT_OK;
}

static lt_code list_members(archive *a) {
    for (zip_int64_t i = 0; i < zip_get_num_entries(a->zip, 0); i++) {
        const char *name = name_of(a, i), *slash = strchr(name, '/');
        if (slash && strcmp(slash, "/data.pkl") == 0)
            return list_torch(a, name, (size_t)(slash + 1 - name));
    }
    return list_npz(a);
}

lt_code lt_list_archive(lt_tensor_file *file, lt_error *err) {
    const int fd = fcntl(file->fd, F_DUPFD_CLOEXEC, 0);
    archive a = {file, .stream = fd < 0 ? NULL : fdopen(fd, "rb"), .err = err};
    if (!a.stream) {
        const lt_code code = lt_file_failure(file->path, err);
        if (fd >= 0)
            close(fd);
        return code;
    }
    zip_error_t error;
    zip_error_init(&error);
    // The source takes over the stream, and the archive the source.
    zip_source_t *source = zip_source_filep_create(a.stream, 0, file->bytes, &error);
    a.zip = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
    const lt_code code = a.zip ? list_members(&a) : fail_damaged(&a, zip_error_strerror(&error));
    if (a.zip)
        zip_discard(a.zip);
    else if (source)
        zip_source_free(source);
    else
        fclose(a.stream);
    zip_error_fini(&error);
    return code;
}
