#include <ptx.h>
#include <vector>

namespace emulator {
namespace {

enum { LANES = 32, MOST_THREADS = 1024, ROW_BYTES = 16 };

struct alignas(EXCHANGE_BYTES) mma_operands {
    uint16_t left[4][2], right[2][2];
    float sums[4];
};

float from_bf16(uint16_t bits) {
    return lt_bf16_to_float(bits);
}

float from_f16(uint16_t bits) {
    static const std::vector<float> &table = *[] {
        auto *all = new std::vector<float>(1 << 16);
        for (size_t i = 0; i < all->size(); i++)
            (*all)[i] = lt_f16_to_float((uint16_t)i);
        return all;
    }();
    return table[bits];
}

float add_towards_zero(float a, float b) {
    const double sum = (double)a + b;
    const float rounded = (float)sum;
    const bool grew = fabs(rounded) > fabs(sum) && fabsf(rounded) < INFINITY;
    return lt_bits_float(lt_float_bits(rounded) - grew);
}

// One lane does the whole warp's work, which lets the compiler use vectors.
template <float (*widen)(uint16_t)> void multiply(char *exchanged) {
    auto *lanes = (mma_operands *)exchanged;
    float left[16][16], right[16][8], products[16][8];
    for (int lane = 0; lane < LANES; lane++) {
        const int row = lane / 4, pair = lane % 4 * 2;
        for (int half = 0; half < 2; half++) {
            for (int i = 0; i < 4; i++)
                left[row + i % 2 * 8][pair + i / 2 * 8 + half] = widen(lanes[lane].left[i][half]);
            for (int i = 0; i < 2; i++)
                right[pair + i * 8 + half][row] = widen(lanes[lane].right[i][half]);
        }
    }
    typedef float four __attribute__((vector_size(16), aligned(4)));
    for (int row = 0; row < 16; row++) {
        four low = {}, high = {};
        for (int k = 0; k < 16; k++) {
            low += left[row][k] * *(const four *)&right[k][0];
            high += left[row][k] * *(const four *)&right[k][4];
        }
        *(four *)&products[row][0] = low;
        *(four *)&products[row][4] = high;
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++)
            lanes[lane].sums[i] = add_towards_zero(
                lanes[lane].sums[i], products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

void mma(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1,
         void (*combine)(char *)) {
    auto *mine = (mma_operands *)exchange_place();
    memcpy(mine->left, left, sizeof left);
    memcpy(mine->right[0], &right0, sizeof right0);
    memcpy(mine->right[1], &right1, sizeof right1);
    memcpy(mine->sums, sums, sizeof sums);
    warp_barrier(combine);
    memcpy(sums, mine->sums, sizeof sums);
}

struct pending_copy {
    void *to;
    const void *from;
    int bytes, group;
};

// One thread's, oldest first.
struct copy_queue {
    uint64_t block;
    int groups;
    std::vector<pending_copy> copies;
};

copy_queue &own_copies() {
    static auto *const queues = new copy_queue[MOST_THREADS]();
    copy_queue &own = queues[threadIdx.x];
    if (std::exchange(own.block, block_serial()) != block_serial()) {
        own.groups = 0;
        own.copies.clear();
    }
    return own;
}

} // namespace

void mma_f16(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1) {
    mma(sums, left, right0, right1, multiply<from_f16>);
}

void mma_bf16(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1) {
    mma(sums, left, right0, right1, multiply<from_bf16>);
}

void ldmatrix(uint32_t (&to)[4], const void *row, bool transposed) {
    if ((uintptr_t)row % ROW_BYTES != 0)
        trap("a misaligned ldmatrix");
    const unsigned lane = threadIdx.x % LANES;
    char *mine = exchange_place();
    memcpy(mine, row, ROW_BYTES);
    warp_barrier();
    const auto *rows = (const uint16_t(*)[EXCHANGE_BYTES / 2])(mine - lane * EXCHANGE_BYTES);
    const unsigned across = lane / 4, pair = lane % 4 * 2;
    for (unsigned i = 0; i < 4; i++, rows += 8)
        to[i] = transposed ? (uint32_t)rows[pair + 1][across] << 16 | rows[pair][across]
                           : (uint32_t)rows[across][pair + 1] << 16 | rows[across][pair];
}

void cp_async(void *to, const void *from, int bytes) {
    if (((uintptr_t)to | (uintptr_t)from) % ROW_BYTES != 0 || bytes < 0 || bytes > ROW_BYTES)
        trap("a cp.async that is misaligned, or of more than 16 bytes");
    memset(to, 0xff, ROW_BYTES);
    copy_queue &own = own_copies();
    own.copies.push_back({to, from, bytes, own.groups});
}

void cp_async_commit_group() {
    own_copies().groups++;
}

void cp_async_wait_group(int pending) {
    copy_queue &own = own_copies();
    auto next = own.copies.begin();
    for (; next != own.copies.end() && next->group < own.groups - pending; ++next) {
        memset(next->to, 0, ROW_BYTES);
        if (next->bytes > 0)
            memcpy(next->to, next->from, next->bytes);
    }
    own.copies.erase(own.copies.begin(), next);
}

} // namespace emulator
