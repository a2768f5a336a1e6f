// What this machine can do at best, measured without the kernels.
#ifndef LT_BENCH_CEILINGS_H
#define LT_BENCH_CEILINGS_H

#include "base/threads.h"

// Float32 operations a second, in registers, with the named instruction set.
double arithmetic_ceiling(lt_threads *pool, int threads, const char *instructions);
// Bytes read a second from memory far larger than the caches, by the best of several ways. 0 if
// there is no room to measure it.
double memory_ceiling(lt_threads *pool, int threads);

#endif
