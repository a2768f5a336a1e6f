// Runs elementwise programs. Maps, gates, epilogues and edits all come through here, and an
// incomplete vector is padded and run as the others are, so that they cannot differ in a bit.
#ifndef LT_CPU_KERNELS_PROGRAM_H
#define LT_CPU_KERNELS_PROGRAM_H

#include "cpu/kernels/vector.h"
#include "ops/program.h"

// Floats a stride apart. Those of an input are only read.
typedef struct {
    float *data;
    int64_t stride;
} strided;

void run_program(const lt_program *program, const strided *inputs, const strided *outputs,
                 int64_t count) PER_SET(run_program);
// A function of one argument, on whole vectors.
void apply_in_place(lt_function function, float *values, int64_t count) PER_SET(apply_in_place);
// About the cycles that an element takes, its loads and stores included.
double program_cycles(const lt_program *program) PER_SET(program_cycles);

#endif
