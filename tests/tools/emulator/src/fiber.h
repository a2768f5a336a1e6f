// Stacks that one host thread takes turns on, with the sanitizers told of each switch.
#ifndef LT_EMULATOR_FIBER_H
#define LT_EMULATOR_FIBER_H

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

struct fiber {
#ifdef __x86_64__
    void *stack_pointer;
#else
    ucontext_t context;
#endif
    const void *stack;
    size_t stack_bytes;
    void *race_state; // TSan's
};

// Stands for the calling thread's own stack, until that thread leaves the emulator.
fiber *host_fiber();
// `run` never returns. A fiber lasts as long as the process.
fiber *new_fiber(void (*run)());
void switch_fiber(fiber *from, fiber *to);

} // namespace emulator

#endif
