#include "base/machine.h"

#include "base/util.h"

#include <glob.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

// The number in column `column`, counted from 0, of the first line that starts with `key`. 0 if it
// is not there, or is a word such as "max".
static int64_t read_number(const char *folder, const char *name, const char *key, int column) {
    char path[PATH_MAX + 32], line[128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    if (!found)
        return 0;
    const char *text = line;
    for (; column > 0; column--)
        text += strcspn(text, " "), text += *text == ' ';
    return strtoll(text, NULL, 10);
}

static void limit_cpus(lt_group_limits *limits, int64_t quota, int64_t period) {
    if (quota > 0 && period > 0)
        limits->cpus = lt_min(limits->cpus, (quota - 1) / period + 1);
}

// Cached files give way when they have to, so only anonymous memory counts as taken.
static void limit_memory(lt_group_limits *limits, int64_t most, int64_t anonymous) {
    if (most > 0)
        limits->free_bytes = lt_min(limits->free_bytes, lt_max(most - anonymous, 0));
}

// Reads the files of both versions of control groups. Those that are absent set no limit.
static void read_group(lt_group_limits *limits, const char *folder) {
    limit_cpus(limits, read_number(folder, "cpu.max", "", 0),
               read_number(folder, "cpu.max", "", 1));
    limit_cpus(limits, read_number(folder, "cpu.cfs_quota_us", "", 0),
               read_number(folder, "cpu.cfs_period_us", "", 0));
    limit_memory(limits, read_number(folder, "memory.max", "", 0),
                 read_number(folder, "memory.stat", "anon ", 1));
    // Past memory.high the process is not killed, but it is slowed to a crawl.
    limit_memory(limits, read_number(folder, "memory.high", "", 0),
                 read_number(folder, "memory.stat", "anon ", 1));
    limit_memory(limits, read_number(folder, "memory.limit_in_bytes", "", 0),
                 read_number(folder, "memory.stat", "total_rss ", 1));
}

// Any ancestor may set a limit. In a container, only the top of the path may exist.
static void read_lineage(lt_group_limits *limits, const char *mount, const char *controller,
                         const char *group) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%s%s", mount, controller, group);
    read_group(limits, folder);
    size_t top = strlen(mount) + 1 + strlen(controller);
    for (char *slash; (slash = strrchr(folder, '/')) && (size_t)(slash - folder) >= top;) {
        *slash = '\0';
        read_group(limits, folder);
    }
}

lt_group_limits lt_read_group_limits(const char *membership, const char *mount) {
    lt_group_limits limits = {INT64_MAX, INT64_MAX};
    FILE *file = fopen(membership, "re");
    if (!file)
        return limits;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) { // ID:CONTROLLERS:GROUP
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":"); // none in version 2
        for (const char *name; group && (name = strsep(&controllers, ","));)
            if (name[0] == '\0' || strcmp(name, "cpu") == 0 || strcmp(name, "memory") == 0)
                read_lineage(&limits, mount, name, group);
    }
    fclose(file);
    return limits;
}

static lt_group_limits own_limits(void) {
    return lt_read_group_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

int lt_usable_cpus(void) {
    cpu_set_t allowed;
    int64_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)lt_min(lt_max(cpus, 1), own_limits().cpus);
}

uint64_t lt_usable_nodes(const char *folder) {
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/node[0-9]*/cpu[0-9]*", folder);
    cpu_set_t allowed;
    glob_t links = {0};
    uint64_t nodes = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        (void)glob(pattern, GLOB_NOSORT, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char *rest;
        const unsigned long node =
            strtoul(links.gl_pathv[i] + strlen(folder) + strlen("/node"), &rest, 10);
        if (node < 64 && CPU_ISSET(strtoul(rest + strlen("/cpu"), NULL, 10), &allowed))
            nodes |= UINT64_C(1) << node;
    }
    globfree(&links);
    return nodes;
}

// `column` is that of /proc/self/statm which counts what the limit applies to, in pages.
static int64_t left_under(int resource, int column) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > (rlim_t)INT64_MAX)
        return INT64_MAX;
    const int64_t taken = read_number("/proc/self", "statm", "", column) * sysconf(_SC_PAGESIZE);
    return lt_max(0, (int64_t)limit.rlim_cur - taken);
}

int64_t lt_usable_memory(void) {
    int64_t available = lt_times(read_number("/proc", "meminfo", "MemAvailable:", 1), 1024);
    if (available == 0)
        available = lt_times(sysconf(_SC_PHYS_PAGES), sysconf(_SC_PAGESIZE));
    return lt_min(lt_min(available, own_limits().free_bytes),
                  lt_min(left_under(RLIMIT_AS, 0), left_under(RLIMIT_DATA, 5)));
}
