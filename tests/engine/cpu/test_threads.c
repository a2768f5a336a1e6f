#include "base/machine.h"
#include "base/threads.h"
#include "base/util.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WORKERS = 5, MOST_TASKS = 40 };

typedef struct {
    int runs[MOST_TASKS];
    int allowed;
    atomic_bool busy[WORKERS], wrong;
} tally;

static void count_task(void *argument, int64_t index, int worker) {
    tally *seen = argument;
    if (worker >= seen->allowed || atomic_exchange(&seen->busy[worker], true))
        seen->wrong = true;
    seen->runs[index]++;
    if (index % 16 == 15)
        sched_yield();
    seen->busy[worker] = false;
}

Test(threads, every_task_runs_once_on_an_allowed_worker) {
    lt_threads *pool;
    lt_error err;
    cr_assert_eq(lt_threads_open(WORKERS, &pool, &err), LT_OK);
    for (uint64_t round = 0; round < 600; round++) {
        int count = (int)(lt_mix(round) % MOST_TASKS), limit = (int)(round % (WORKERS + 1));
        tally seen = {.allowed = limit ? limit : WORKERS};
        if (round % 100 == 0)
            usleep(2000); // the workers fall asleep
        lt_threads_run(pool, count, limit, count_task, &seen);
        for (int task = 0; task < MOST_TASKS; task++)
            seen.wrong |= seen.runs[task] != (task < count);
        cr_assert(!seen.wrong, "round %d", (int)round);
    }
    lt_threads_close(pool);
}

// Ends only if all the tasks run at once. The caller's is first done, so it has to sleep too.
static void meet(void *argument, int64_t index, int worker) {
    (void)index;
    atomic_int *arrived = argument;
    for (++*arrived; *arrived < WORKERS;)
        usleep(100);
    if (worker != 0)
        usleep(5000);
}

Test(threads, sleeping_threads_are_woken) {
    lt_threads *pool;
    lt_error err;
    cr_assert_eq(lt_threads_open(WORKERS, &pool, &err), LT_OK);
    for (int round = 0; round < 5; round++) {
        atomic_int arrived = 0;
        usleep(5000);
        lt_threads_run(pool, WORKERS, 0, meet, &arrived);
        cr_assert_eq(arrived, WORKERS);
    }
    lt_threads_close(pool);
}

enum { TURNS = 3 };

typedef struct {
    pthread_barrier_t turn;
    int64_t tasks[WORKERS][TURNS];
    int taken[WORKERS];
} shares;

// No worker gets ahead of another, so none has any to help with.
static void take_turns(void *argument, int64_t index, int worker) {
    shares *seen = argument;
    seen->tasks[worker][seen->taken[worker]++] = index;
    pthread_barrier_wait(&seen->turn);
}

Test(threads, each_worker_takes_its_own_share_in_order) {
    lt_threads *pool;
    lt_error err;
    cr_assert_eq(lt_threads_open(WORKERS, &pool, &err), LT_OK);
    for (int round = 0; round < 20; round++) {
        shares seen = {0};
        pthread_barrier_init(&seen.turn, NULL, WORKERS);
        lt_threads_run(pool, (int64_t)WORKERS * TURNS, 0, take_turns, &seen);
        pthread_barrier_destroy(&seen.turn);
        for (int task = 0; task < WORKERS * TURNS; task++)
            cr_assert_eq(seen.tasks[task / TURNS][task % TURNS], task);
    }
    lt_threads_close(pool);
}

// The last worker is held in its first task until all the others are done.
static void hold_up(void *argument, int64_t index, int worker) {
    (void)worker;
    atomic_int *done = argument;
    while (index == (int64_t)(WORKERS - 1) * TURNS && *done < WORKERS * TURNS - 1)
        usleep(100);
    ++*done;
}

Test(threads, others_finish_a_slow_workers_share, .timeout = 60) {
    lt_threads *pool;
    lt_error err;
    cr_assert_eq(lt_threads_open(WORKERS, &pool, &err), LT_OK);
    atomic_int done = 0;
    lt_threads_run(pool, (int64_t)WORKERS * TURNS, 0, hold_up, &done);
    cr_assert_eq(done, WORKERS * TURNS);
    lt_threads_close(pool);
}

Test(machine, cpus_follow_the_affinity) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    cr_assert_eq(lt_usable_cpus(), 1);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *where) {
    (void)status, (void)kind, (void)where;
    return remove(path);
}

// Makes a temporary folder. `files` is paths and their contents in turn.
static void make_files(char *mount, const char *const *files) {
    char path[256];
    cr_assert_not_null(mkdtemp(mount));
    for (; *files; files += 2) {
        snprintf(path, sizeof path, "%s/%s", mount, files[0]);
        for (char *slash = path + strlen(mount) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
            *slash = '\0';
            mkdir(path, 0700);
        }
        FILE *file = fopen(path, "w");
        cr_assert(file && fputs(files[1], file) >= 0 && fclose(file) == 0);
    }
}

Test(machine, nodes_follow_the_affinity) {
    const int cpu = sched_getcpu();
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    char folder[] = "/tmp/layertap-nodes-XXXXXX", ours[32], theirs[32];
    snprintf(ours, sizeof ours, "node12/cpu%d", cpu);
    snprintf(theirs, sizeof theirs, "node0/cpu%d", cpu + 1);
    make_files(folder, (const char *const[]){ours, "", theirs, "", "node1/cpulist", "", NULL});
    cr_expect_eq(lt_usable_nodes(folder), 1 << 12);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    cr_assert_eq(lt_usable_nodes(folder), 0);
}

// The file "self" is the membership.
static lt_group_limits limits_of(const char *const *files) {
    char mount[] = "/tmp/layertap-groups-XXXXXX", path[256];
    make_files(mount, files);
    snprintf(path, sizeof path, "%s/self", mount);
    lt_group_limits limits = lt_read_group_limits(path, mount);
    nftw(mount, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return limits;
}

#define LIMITS_OF(...) limits_of((const char *const[]){__VA_ARGS__, NULL})

Test(machine, version_2_takes_the_tightest_ancestor) {
    lt_group_limits limits =
        LIMITS_OF("self", "0::/pods/one\n", "pods/cpu.max", "250000 100000\n", "pods/one/cpu.max",
                  "max 100000\n", "pods/memory.max", "max\n", "pods/one/memory.max", "1000000\n",
                  "pods/one/memory.stat", "anon_thp 7\nanon 300000\nfile 600000\n");
    cr_assert_eq(limits.cpus, 3);
    cr_assert_eq(limits.free_bytes, 700000);
}

Test(machine, the_throttling_limit_counts_too) {
    lt_group_limits limits =
        LIMITS_OF("self", "0::/job\n", "job/memory.max", "9000\n", "job/memory.high", "5000\n",
                  "job/memory.stat", "anon 1000\n");
    cr_assert_eq(limits.free_bytes, 4000);
}

Test(machine, version_1_in_a_container_has_only_the_top) {
    lt_group_limits limits = LIMITS_OF(
        "self", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n",
        "cpu/cpu.cfs_quota_us", "50000\n", "cpu/cpu.cfs_period_us", "100000\n",
        "memory/memory.limit_in_bytes", "5000\n", "memory/memory.stat", "rss 1\ntotal_rss 2000\n");
    cr_assert_eq(limits.cpus, 1);
    cr_assert_eq(limits.free_bytes, 3000);
}

Test(machine, no_quota_is_no_limit) {
    lt_group_limits limits = LIMITS_OF("self", "1:cpu:/\nnonsense\n0::/\n", "cpu/cpu.cfs_quota_us",
                                       "-1\n", "cpu/cpu.cfs_period_us", "100000\n");
    cr_assert(limits.cpus == INT64_MAX && limits.free_bytes == INT64_MAX);
    cr_assert_eq(lt_read_group_limits("/nonexistent", "/nonexistent").cpus, INT64_MAX);
}
