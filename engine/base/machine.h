// How much of the machine this process may use, in a container too.
#ifndef LT_BASE_MACHINE_H
#define LT_BASE_MACHINE_H

#include <stdint.h>

// The number of CPUs in the process's affinity, limited by its control groups' quota.
int lt_usable_cpus(void);
// The bytes that the process can still take without swapping, and without passing its own limits or
// those of its control groups.
int64_t lt_usable_memory(void);

// A bit for each of the first 64 memory nodes that has a CPU of the process's affinity. The
// argument is "/sys/devices/system/node".
uint64_t lt_usable_nodes(const char *folder);

// What the control groups, of either version, allow; INT64_MAX where they set no limit.
typedef struct {
    int64_t cpus; // rounded up
    int64_t free_bytes;
} lt_group_limits;

// The arguments are "/proc/self/cgroup" and "/sys/fs/cgroup".
lt_group_limits lt_read_group_limits(const char *membership, const char *mount);

#endif
