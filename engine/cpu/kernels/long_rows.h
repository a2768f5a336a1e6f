// The attention op for rows that see many keys, and have too few heads to keep every thread busy.
// Threads then divide the keys too, which takes four parallel loops in place of one: the scores,
// the softmax, each block's part of the mix, and those parts' sum. The bits are queries.h's.
#ifndef LT_CPU_KERNELS_LONG_ROWS_H
#define LT_CPU_KERNELS_LONG_ROWS_H

#include "cpu/kernels/kernels.h"

bool has_long_rows(const lt_cpu *cpu, const lt_call *call) PER_SET(has_long_rows);
lt_code attend_long_rows(lt_cpu *cpu, const lt_call *call, lt_error *err) PER_SET(attend_long_rows);

#endif
