#include "cpu/memory.h"

#include "cpu/workers.h"

#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// Tensors that come and go are best left to malloc, which reuses their pages. Larger ones, such as
// the cache, are often mostly untouched, and huge pages would make much of them resident.
static const int64_t SPARSE_BYTES = INT64_C(32) << 20;
// Weights are read whole at every step, which huge pages make faster. Neighbouring mappings merge,
// so even the small ones share huge pages.
static const int64_t DENSE_BYTES = INT64_C(256) << 10;

enum { ALIGNMENT = 64 };

// A size that may be either malloc's or a mapping is told by its address: malloc's is put on an odd
// multiple of the alignment. A header would touch a mapping's first page, and keep it small.
static size_t heap_shift(int64_t bytes) {
    return bytes < DENSE_BYTES ? 0 : ALIGNMENT;
}

static void *from_heap(int64_t bytes) {
    void *start = NULL;
    size_t shift = heap_shift(bytes);
    if (posix_memalign(&start, ALIGNMENT + shift, (size_t)bytes + shift) != 0)
        return NULL;
    return (char *)start + shift;
}

static void *from_system(int64_t bytes, int advice) {
    void *data =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    (void)madvise(data, (size_t)bytes, advice);
    return data;
}

void *lt_cpu_allocate(lt_backend *backend, int64_t bytes) {
    (void)backend;
    return bytes < SPARSE_BYTES ? from_heap(bytes) : from_system(bytes, MADV_NOHUGEPAGE);
}

// Every thread reads each matrix. On the node of the thread that loaded it, that one node's memory
// would serve them all. A policy that the process was started with, as by numactl, stands.
static void interleave(void *data, int64_t bytes, unsigned long nodes) {
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 && policy == MPOL_DEFAULT)
        (void)syscall(SYS_mbind, data, bytes, MPOL_INTERLEAVE, &nodes, 8 * sizeof nodes + 1, 0U);
}

void *lt_cpu_allocate_packed(lt_backend *backend, int64_t bytes) {
    if (bytes < DENSE_BYTES)
        return from_heap(bytes);
    void *data = from_system(bytes, MADV_HUGEPAGE);
    const uint64_t nodes = lt_cpu_of(backend)->nodes;
    if (data && __builtin_popcountll(nodes) > 1)
        interleave(data, bytes, nodes);
    return data;
}

void lt_cpu_free(lt_backend *backend, void *data, int64_t bytes) {
    (void)backend;
    if (!data)
        return;
    if (bytes < DENSE_BYTES || (uintptr_t)data & ALIGNMENT)
        free((char *)data - heap_shift(bytes));
    else
        munmap(data, (size_t)bytes);
}
