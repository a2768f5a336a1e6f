// The emulator's stand-in for wmma, at 16 x 16 x 16. CUDA does not say which lane holds which
// element, so each kind of fragment is scrambled in its own way, and a kernel that guesses fails.
#ifndef LT_EMULATOR_MMA_H
#define LT_EMULATOR_MMA_H

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

#include <type_traits>

namespace nvcuda::wmma {

// Each multiplier is odd, and so permutes the 256 elements.
struct matrix_a {
    static constexpr unsigned multiplier = 37;
};
struct matrix_b {
    static constexpr unsigned multiplier = 91;
};
struct accumulator {
    static constexpr unsigned multiplier = 53;
};
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    enum { num_elements = 8 };
    float x[num_elements];
};

namespace detail {

template <typename Use> constexpr unsigned element_of(unsigned lane, unsigned i) {
    return (lane * 8 + i) * Use::multiplier % 256;
}

// The other way round: where an exchange, in floats, has each element.
template <typename Use> struct holders {
    uint16_t of[256] = {};
    constexpr holders() {
        for (unsigned lane = 0; lane < 32; lane++)
            for (unsigned i = 0; i < 8; i++)
                of[element_of<Use>(lane, i)] = lane * emulator::EXCHANGE_BYTES / sizeof(float) + i;
    }
};

inline float widen(float value) {
    return value;
}

inline float widen(__half value) {
    return __half2float(value);
}

inline float widen(__nv_bfloat16 value) {
    return __bfloat162float(value);
}

template <typename Use, typename T>
T &element(T *matrix, unsigned stride, unsigned i, bool by_columns) {
    if ((uintptr_t)matrix % 32 != 0 || stride * sizeof(T) % 16 != 0)
        emulator::trap("a misaligned wmma load or store");
    unsigned at = element_of<Use>(threadIdx.x % 32, i), row = at / 16, column = at % 16;
    return matrix[by_columns ? column * stride + row : row * stride + column];
}

} // namespace detail

using sums = fragment<accumulator, 16, 16, 16, float>;

inline void fill_fragment(sums &to, float value) {
    for (float &each : to.x)
        each = value;
}

// Loads and stores do not wait for the warp, so a missing __syncwarp around one shows.
template <typename Use, typename T, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout> &to, const T *from, unsigned stride) {
    for (unsigned i = 0; i < 8; i++)
        to.x[i] =
            detail::widen(detail::element<Use>(from, stride, i, std::is_same_v<Layout, col_major>));
}

inline void load_matrix_sync(sums &to, const float *from, unsigned stride, layout_t) {
    load_matrix_sync<accumulator, float, void>(to, from, stride);
}

inline void store_matrix_sync(float *to, const sums &from, unsigned stride, layout_t) {
    for (unsigned i = 0; i < 8; i++)
        detail::element<accumulator>(to, stride, i, false) = from.x[i];
}

template <typename T, typename LeftLayout, typename RightLayout>
void mma_sync(sums &to, const fragment<matrix_a, 16, 16, 16, T, LeftLayout> &a,
              const fragment<matrix_b, 16, 16, 16, T, RightLayout> &b, const sums &from) {
    static constexpr detail::holders<matrix_a> left;
    static constexpr detail::holders<matrix_b> right;
    float mine[16];
    memcpy(mine, a.x, sizeof a.x);
    memcpy(mine + 8, b.x, sizeof b.x);
    const float *all = (const float *)emulator::exchange(mine, sizeof mine);
    for (unsigned i = 0; i < 8; i++) {
        unsigned at = detail::element_of<accumulator>(threadIdx.x % 32, i);
        double sum = from.x[i];
        for (unsigned k = 0; k < 16; k++)
            sum += all[left.of[at / 16 * 16 + k]] * all[8 + right.of[k * 16 + at % 16]];
        // Tensor cores cut their sums short, where a float32 addition would round.
        float rounded = (float)sum;
        to.x[i] = fabs(rounded) > fabs(sum) && isfinite(rounded) ? nextafterf(rounded, 0) : rounded;
    }
}

} // namespace nvcuda::wmma

#endif
