// Downloads that are cut, damaged, killed or run at the same time.
#include "harness.h"

#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum { PART = 500000 };

TestSuite(transfers, .init = set_up, .fini = tear_down);

static const char *partial_path(void) {
    return path_of(REPOSITORY "/blobs/%s.incomplete", weights->etag);
}

// The bytes in all partial files, whoever's they are.
static int64_t partial_bytes(void) {
    glob_t files;
    int64_t bytes = 0;
    if (glob(REPOSITORY "/blobs/*.incomplete", 0, NULL, &files) != 0)
        return 0;
    struct stat facts;
    for (size_t i = 0; i < files.gl_pathc; i++)
        bytes += stat(files.gl_pathv[i], &facts) == 0 ? facts.st_size : 0;
    globfree(&files);
    return bytes;
}

Test(transfers, go_on_from_each_cut) {
    hub.cut_after = WEIGHT_BYTES / 8;
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert(weights->downloads == 8 && weights->sent == WEIGHT_BYTES);
    cr_assert(!exists(partial_path()));
}

Test(transfers, go_on_after_a_stall) {
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
    hub.freeze_after = 1;
    mock_add(&hub, "model.safetensors", "ab", 2, true);
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert_eq(weights->downloads, 2);
}

Test(transfers, start_again_where_ranges_are_ignored) {
    write_file(partial_path(), weights->data, PART);
    hub.ignores_ranges = true;
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert_eq(weights->downloads, 1);
}

Test(transfers, give_up_without_progress_and_keep_the_part) {
    hub.ignores_ranges = true;
    hub.cut_after = PART;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "cannot reach");
    cr_assert(holds(partial_path(), weights->data, PART));
    cr_assert(!exists(SNAPSHOT "/model.safetensors") && !exists(REPOSITORY "/refs/main"));
}

Test(transfers, replace_a_wrong_part) {
    static const char zeros[WEIGHT_BYTES + 1];
    static const size_t sizes[] = {PART, WEIGHT_BYTES, WEIGHT_BYTES + 1};
    for (int i = 0; i < LT_COUNT(sizes); i++) {
        write_file(partial_path(), zeros, sizes[i]);
        expect_found("lab/tiny");
        expect_copy(weights);
        cr_assert(unlink(path_of(REPOSITORY "/blobs/%s", weights->etag)) == 0);
    }
}

Test(transfers, refuse_bytes_that_miss_either_kind_of_hash) {
    config->data = "[]\n";
    expect_failure("lab/tiny", LT_DATA_LOSS, "config.json arrived with another size or hash");
    cr_assert(!exists(REPOSITORY "/blobs/" CONFIG_HASH));

    config->data = CONFIG_TEXT;
    mock_add(&hub, "model.safetensors", "right", 5, true)->data = "wrong";
    expect_failure("lab/tiny", LT_DATA_LOSS, "model.safetensors arrived");
    cr_assert(!exists(SNAPSHOT "/model.safetensors") && !exists(partial_path()));
}

Test(transfers, check_the_size_where_a_tag_is_no_hash) {
    strcpy(weights->etag, "opaque-7");
    storage.answer = "200 OK\r\nContent-Length: 0", storage.answers = 1;
    expect_failure("lab/tiny", LT_DATA_LOSS, "another size");
    expect_found("lab/tiny");
    expect_copy(weights);
}

Test(transfers, refuse_a_file_larger_than_the_disk_at_once) {
    weights->bytes = (size_t)1 << 60;
    expect_failure("lab/tiny", LT_RESOURCE_EXHAUSTED, "more room");
    cr_assert_eq(storage.requests, 0);
}

Test(transfers, outlast_passing_errors) {
    hub.answer = "429 Slow down", hub.answers = 1;
    storage.answer = "502 Bad gateway", storage.answers = 1;
    expect_found("lab/tiny");
    expect_copy(weights);
}

Test(transfers, wait_as_long_as_the_hub_asks) {
    static const struct {
        const char *answer;
        double least, most;
    } cases[] = {
        {"429 No\r\nRateLimit: \"resolvers\";r=0;t=55\r\nRetry-After: 7", 55, 56},
        {"429 No\r\nratelimit: \"api\" ; r = 0 ; t = 30", 30, 31},
        {"429 No\r\nRateLimit: \"resolvers\";r=9;t=55\r\nRetry-After: 7", 7, 8},
        {"503 No\r\nRetry-After: 20", 20, 21},
        {"429 No\r\nRetry-After: soon", 0.01, 1},
    };
    for (int i = 0; i < 2 * LT_COUNT(cases); i++) {
        mock_hub *limited = i % 2 ? &storage : &hub;
        limited->answer = cases[i / 2].answer, limited->answers = 1;
        setenv("HF_HUB_CACHE", path_of("cache%d", i), 1);
        expect_found("lab/tiny");
        cr_assert(paused >= cases[i / 2].least && paused <= cases[i / 2].most, "%d: %g", i, paused);
    }
    setenv("HF_HUB_CACHE", "another", 1);
    hub.answer = "429 No\r\nRetry-After: 86400", hub.answers = 1;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "a pause of 86400 s");
    cr_assert_eq(paused, 0);
}

Test(transfers, outlast_a_timeout_before_the_headers) {
    setenv("HF_HUB_ETAG_TIMEOUT", "1", 1);
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
    hub.silences = storage.silences = 1;
    expect_found("lab/tiny");
    expect_copy(weights);
}

Test(transfers, ask_for_a_range_from_the_first_byte) {
    hub.needs_range = true;
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert_str_eq(storage.range, path_of("0-%d", WEIGHT_BYTES - 1));
}

Test(transfers, need_no_size_in_advance) {
    hub.hides_sizes = true;
    mock_file *empty = mock_add_text(&hub, "merges.txt", "");
    for (int i = 0; i < 4; i++) {
        hub.ignores_ranges = i == 1;
        hub.cut_after = i == 2 ? PART : 0;
        if (i == 3) // An earlier try got all of it, and could not know that.
            write_file(path_of("cache3/models--lab--tiny/blobs/%s.incomplete", weights->etag),
                       weights->data, weights->bytes);
        setenv("HF_HUB_CACHE", path_of("cache%d", i), 1);
        expect_found("lab/tiny");
        expect_copy(config);
        expect_copy(empty);
        expect_copy(weights);
    }
    setenv("HF_HUB_CACHE", "another", 1);
    weights->bytes--;
    expect_failure("lab/tiny", LT_DATA_LOSS, "model.safetensors arrived");
}

// With a lock that excludes nobody, these may belong to downloads that are running.
Test(transfers, write_to_no_other_process_s_partial_file) {
    char ours[200], pythons[200];
    snprintf(ours, sizeof ours, REPOSITORY "/blobs/%s.0123456789abcdef.incomplete", weights->etag);
    snprintf(pythons, sizeof pythons, REPOSITORY "/blobs/%s.01234567.incomplete", weights->etag);
    write_file(ours, weights->data, PART);
    write_file(pythons, "x", 1);
    cr_assert(link(ours, "still open") == 0);
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert_eq(weights->sent, WEIGHT_BYTES - PART);
    cr_assert(holds("still open", weights->data, PART) && holds(pythons, "x", 1) && !exists(ours));
}

// These fork before the mock's threads start.
TestSuite(processes, .init = set_up_without_serving, .fini = tear_down, .timeout = 120);

static pid_t start_download(void) {
    mock_listen(&hub);
    mock_listen(&storage);
    pid_t child = fork();
    cr_assert(child >= 0);
    if (child == 0)
        _exit(lt_hub_locate("lab/tiny", NULL, NULL, &found, &error));
    return child;
}

static void serve(void) {
    mock_serve(&hub);
    mock_serve(&storage);
}

static void expect_success(pid_t child) {
    int status;
    cr_assert(waitpid(child, &status, 0) == child && status == 0, "status %#x", status);
}

Test(processes, several_at_once_download_each_file_once) {
    pid_t children[4];
    for (int i = 0; i < LT_COUNT(children); i++)
        children[i] = start_download();
    serve();
    for (int i = 0; i < LT_COUNT(children); i++)
        expect_success(children[i]);
    cr_assert(config->downloads == 1 && weights->downloads == 1);
    cr_assert(holds(SNAPSHOT "/model.safetensors", weights->data, weights->bytes));
}

Test(processes, all_succeed_where_a_lock_excludes_nobody) {
    locks_exclude_nobody = true;
    hub.cut_after = WEIGHT_BYTES / 50;
    pid_t children[4];
    for (int i = 0; i < LT_COUNT(children); i++)
        children[i] = start_download();
    serve();
    for (int i = 0; i < LT_COUNT(children); i++)
        expect_success(children[i]);
    cr_assert(holds(SNAPSHOT "/model.safetensors", weights->data, weights->bytes));
    cr_assert_eq(partial_bytes(), 0);
}

Test(processes, wait_for_the_lock_that_huggingface_hub_takes) {
    pid_t child = start_download();
    const char *path = path_of(CACHE "/.locks/models--lab--tiny/%s.lock", weights->etag);
    write_file(path, "", 0);
    int lock = open(path, O_RDWR);
    cr_assert(flock(lock, LOCK_EX) == 0);
    serve();
    while (!exists(REPOSITORY "/.no_exist/" COMMIT "/tokenizer.model"))
        usleep(2000);
    usleep(100000);
    write_file(path_of(REPOSITORY "/blobs/%s", weights->etag), weights->data, weights->bytes);
    close(lock);
    expect_success(child);
    cr_assert_eq(weights->downloads, 0);
    cr_assert(holds(SNAPSHOT "/model.safetensors", weights->data, weights->bytes));
}

Test(processes, a_killed_download_is_resumed) {
    hub.freeze_after = WEIGHT_BYTES - PART;
    pid_t child = start_download();
    serve();
    while (partial_bytes() < WEIGHT_BYTES - PART)
        usleep(2000);
    cr_assert(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    cr_assert(!exists(SNAPSHOT "/model.safetensors"));
    expect_found("lab/tiny");
    expect_copy(weights);
    cr_assert(weights->sent == WEIGHT_BYTES && partial_bytes() == 0);
}
