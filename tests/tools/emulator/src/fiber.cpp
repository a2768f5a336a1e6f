#include "fiber.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <sys/mman.h>

// Weak, and so null without that sanitizer.
extern "C" {
#define WEAK __attribute__((weak, visibility("default")))
WEAK void __sanitizer_start_switch_fiber(void **fake_stack, const void *stack, size_t bytes);
WEAK void __sanitizer_finish_switch_fiber(void *fake_stack, const void **stack, size_t *bytes);
WEAK void *__tsan_get_current_fiber();
WEAK void *__tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void *state, unsigned flags);
}

#ifdef __x86_64__
// swapcontext makes a system call each time, and a kernel switches at every shuffle of every lane.
extern "C" void emulator_switch_stack(void **from, void *to);
asm(R"(
    .pushsection .text
    .type emulator_switch_stack, @function
emulator_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .size emulator_switch_stack, . - emulator_switch_stack
    .popsection
)");
#endif

namespace emulator {
namespace {

enum { STACK_BYTES = 256 << 10, PAGE_BYTES = 64 << 10, CACHE_LINE = 64 };

fiber *left; // by the last switch
void (*entry)();

void arrive(void *fake_stack) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &left->stack, &left->stack_bytes);
}

void start() {
    arrive(nullptr);
    entry();
}

} // namespace

fiber *host_fiber() {
    static fiber host;
    host.race_state = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
    return &host;
}

fiber *new_fiber(void (*run)()) {
    static auto *const all = new std::deque<fiber>;
    entry = run;
    char *stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, PAGE_BYTES, PROT_NONE) != 0) {
        perror("CUDA emulator: a thread's stack");
        abort();
    }
    fiber *made = &all->emplace_back();
    made->stack = stack + PAGE_BYTES;
    // Staggered, or all the stacks' tops would compete for a few cache sets.
    made->stack_bytes = STACK_BYTES - PAGE_BYTES - all->size() % 64 * 17 * CACHE_LINE;
    made->race_state = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
#ifdef __x86_64__
    void **top = (void **)(stack + PAGE_BYTES + made->stack_bytes);
    top[-2] = (void *)start; // with a null return address above it, and six registers below
    made->stack_pointer = top - 8;
#else
    getcontext(&made->context);
    made->context.uc_stack = {stack + PAGE_BYTES, 0, made->stack_bytes};
    makecontext(&made->context, start, 0);
#endif
    return made;
}

void switch_fiber(fiber *from, fiber *to) {
    void *fake_stack = nullptr;
    left = from;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    if (__tsan_switch_to_fiber)
        __tsan_switch_to_fiber(to->race_state, 0);
#ifdef __x86_64__
    emulator_switch_stack(&from->stack_pointer, to->stack_pointer);
#else
    swapcontext(&from->context, &to->context);
#endif
    arrive(fake_stack);
}

} // namespace emulator
