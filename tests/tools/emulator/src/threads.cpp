// Runs a grid on one host thread: a block at a time, and in it each thread as far as it can go.
//
// Blocks, warps and lanes each run in a new random order, and a warp gets as far ahead of the
// others as its barriers let it, so a missing barrier changes the result. A thread takes a fiber of
// its own only when it has to wait; one that finishes hands its fiber to the next.
#include "card.h"
#include "fiber.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

emulated_index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

enum { LANES = 32, MOST_WARPS = 32 };
constexpr uint32_t ALL_LANES = 0xffffffffU;

// Its lanes are known by their turn, which is the lane's number with some bits flipped.
struct warp {
    unsigned number, flips;
    uint32_t ready;
    unsigned waiting, exchanges;
    fiber *fibers[LANES]; // null until that thread has waited
    // A lane can be one exchange ahead of another, but not two.
    alignas(64) char exchanged[2][LANES][EXCHANGE_BYTES];
};

struct grid {
    const std::function<void()> *thread;
    std::vector<unsigned> blocks_left;
    uint64_t block_serial;
    size_t shared_bytes;
    char *shared;

    warp warps[MOST_WARPS];
    unsigned warp_count, unfinished;
    unsigned at_barrier, votes, last_votes;
    int barrier_line;

    warp *running;
    unsigned turn;
    fiber *current, *host;
    std::vector<fiber *> idle;
};

grid &state = *new grid();
std::minstd_rand random_bits((unsigned)setting("SEED", 1));

void start_block() {
    blockIdx.x = state.blocks_left.back();
    state.blocks_left.pop_back();
    state.block_serial++;
    state.unfinished = blockDim.x;
    state.at_barrier = state.votes = 0;
    if (state.shared_bytes)
        memset(state.shared, 0xff, state.shared_bytes);
    for (unsigned i = 0; i < state.warp_count; i++) {
        warp &each = state.warps[i];
        each.number = i;
        each.flips = random_bits() / 7 % LANES;
        each.ready = ALL_LANES;
        each.waiting = each.exchanges = 0;
        std::fill_n(each.fibers, LANES, nullptr);
        std::swap(each.number, state.warps[random_bits() / 7 % (i + 1)].number);
    }
    state.running = state.warps;
}

// Makes the next ready thread the running one. False if the block has none.
bool pick_thread() {
    for (unsigned i = 0; !state.running->ready; i++) {
        if (i == state.warp_count)
            return false;
        state.running = &state.warps[i];
    }
    state.turn = __builtin_ctz(state.running->ready);
    state.running->ready &= state.running->ready - 1;
    threadIdx.x = state.running->number * LANES + (state.turn ^ state.running->flips);
    return true;
}

void switch_to(fiber *next) {
    if (next != state.current)
        switch_fiber(std::exchange(state.current, next), next);
}

void run_threads();

fiber *idle_fiber() {
    if (state.idle.empty())
        return new_fiber(run_threads);
    fiber *last = state.idle.back();
    state.idle.pop_back();
    return last;
}

// What every fiber does: the running thread from its start, and then whichever comes next.
void run_threads() {
    for (;;) {
        (*state.thread)();
        fiber *next = nullptr;
        if (--state.unfinished == 0 && state.blocks_left.empty()) {
            next = state.host;
        } else {
            if (state.unfinished == 0)
                start_block();
            if (!pick_thread())
                trap("a barrier that a thread left the kernel without reaching");
            next = state.running->fibers[state.turn];
        }
        if (next) {
            state.idle.push_back(state.current);
            switch_to(next);
        }
    }
}

// Returns when this thread is ready again, and its turn has come.
void wait_for_turn() {
    state.running->fibers[state.turn] = state.current;
    if (!pick_thread())
        trap("a barrier that not every thread reaches");
    fiber *next = state.running->fibers[state.turn];
    switch_to(next ? next : idle_fiber());
}

} // namespace

void trap(const char *what) {
    lose_card(what);
    switch_to(state.host);
    abort();
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()> &thread) {
    gridDim.x = blocks;
    blockDim.x = threads;
    state.thread = &thread;
    state.warp_count = threads / LANES;
    state.blocks_left.resize(blocks);
    std::iota(state.blocks_left.begin(), state.blocks_left.end(), 0);
    std::shuffle(state.blocks_left.begin(), state.blocks_left.end(), random_bits);
    state.shared_bytes = shared_bytes;
    state.shared =
        shared_bytes ? (char *)operator new(shared_bytes, std::align_val_t(32)) : nullptr;
    start_block();
    pick_thread();
    state.current = state.host = host_fiber();
    switch_to(idle_fiber());
    operator delete(state.shared, std::align_val_t(32));
}

unsigned block_barrier(bool vote, int line) {
    if (state.at_barrier > 0 && line != state.barrier_line)
        trap("threads of a block at different barriers");
    state.barrier_line = line;
    state.votes += vote;
    if (++state.at_barrier == blockDim.x) {
        state.last_votes = std::exchange(state.votes, 0);
        state.at_barrier = 0;
        for (unsigned i = 0; i < state.warp_count; i++)
            state.warps[i].ready = ALL_LANES;
    }
    wait_for_turn();
    return state.last_votes;
}

void warp_barrier(void (*combine)(char *)) {
    if (++state.running->waiting == LANES) {
        if (combine)
            combine(state.running->exchanged[state.running->exchanges % 2][0]);
        state.running->waiting = 0;
        state.running->exchanges++;
        state.running->ready = ALL_LANES;
    }
    wait_for_turn();
}

const char *exchange(const void *mine, size_t bytes) {
    auto &all = state.running->exchanged[state.running->exchanges % 2];
    memcpy(all[threadIdx.x % LANES], mine, bytes);
    warp_barrier();
    return all[0];
}

char *exchange_place() {
    return state.running->exchanged[state.running->exchanges % 2][threadIdx.x % LANES];
}

uint64_t block_serial() {
    return state.block_serial;
}

void *shared_variable::in_this_block(size_t bytes) {
    if (!data)
        data = operator new(bytes, std::align_val_t(32));
    if (std::exchange(block, state.block_serial) != state.block_serial)
        memset(data, 0xff, bytes);
    return data;
}

void *dynamic_shared(size_t bytes) {
    if (bytes > state.shared_bytes)
        trap("more shared memory than the launch asked for");
    return state.shared;
}

} // namespace emulator
