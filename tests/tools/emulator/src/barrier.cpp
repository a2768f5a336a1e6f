#include "card.h"

#include <cuda/barrier>
#include <vector>

namespace emulator {
namespace {

struct started_copy {
    unsigned thread;
    void *to;
    const void *from;
    size_t bytes;
};

// Of the running block.
std::vector<started_copy> &started() {
    static auto *const copies = new std::vector<started_copy>;
    return *copies;
}

} // namespace

// LAYERTAP_EMULATOR_LOST_COPIES=N loses the copies in pieces of N bytes, so a test can see them.
void start_copy(void *to, const void *from, size_t bytes, size_t alignment) {
    if (((uintptr_t)to | (uintptr_t)from | bytes) % alignment != 0)
        trap("a memcpy_async that is not as aligned as it says");
    memset(to, 0xff, bytes);
    if (setting("LOST_COPIES", 0) != (long)alignment)
        started().push_back({threadIdx.x, to, from, bytes});
}

void finish_copies() {
    std::vector<started_copy> &copies = started();
    size_t kept = 0;
    for (const started_copy &copy : copies)
        if (copy.thread == threadIdx.x)
            memcpy(copy.to, copy.from, copy.bytes);
        else
            copies[kept++] = copy;
    copies.resize(kept);
}

} // namespace emulator
