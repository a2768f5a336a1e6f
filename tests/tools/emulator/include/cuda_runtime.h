// The emulator's stand-in for what nvcc gives a .cu file: the language's keywords, its built-in
// variables and functions, and a way to launch. docs/cuda.md says what the emulator can show.
#ifndef LT_EMULATOR_CUDA_RUNTIME_H
#define LT_EMULATOR_CUDA_RUNTIME_H

#include "cuda_runtime_api.h"

#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include "math_functions.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

// Grids and blocks have one dimension. One thread runs at a time, so these are plain variables.
struct emulated_index {
    unsigned x;
};
extern emulated_index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

namespace emulator {

// One declaration of shared memory. Each block finds it full of NaN.
class shared_variable {
  public:
    void *in_this_block(size_t bytes);

  private:
    void *data;
    uint64_t block;
};
void *dynamic_shared(size_t bytes);

// Gives the number of threads whose `vote` was true. All must come from the same line.
unsigned block_barrier(bool vote, int line);
// The last lane to arrive calls `combine`, if any, with the first lane's exchange_place().
void warp_barrier(void (*combine)(char *exchanged) = nullptr);
// Waits for the warp, and gives every lane's `bytes`, each EXCHANGE_BYTES after the last.
enum { EXCHANGE_BYTES = 64 };
const char *exchange(const void *mine, size_t bytes);
// Where this lane's bytes go for the next warp barrier. They last until the one after it.
char *exchange_place();
// Differs for every block that has run.
uint64_t block_serial();

// Ends the running kernel, and loses the card, as a real one's fault does.
[[noreturn]] void trap(const char *what);

cudaError_t allow_dynamic_shared(const void *kernel, int bytes);
void queue_kernel(const void *kernel, unsigned blocks, unsigned threads, size_t shared_bytes,
                  cudaStream_t stream, std::function<void()> thread);

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared_bytes,
            cudaStream_t stream, const Arguments &...arguments) {
    queue_kernel(
        (const void *)kernel, blocks, threads, shared_bytes, stream,
        [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); });
}

} // namespace emulator

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute, int bytes) {
    return emulator::allow_dynamic_shared((const void *)kernel, bytes);
}

inline void __syncthreads(int line = __builtin_LINE()) {
    emulator::block_barrier(true, line);
}

inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
    return emulator::block_barrier(vote != 0, line) == blockDim.x;
}

inline void __syncwarp() {
    emulator::warp_barrier();
}

inline void __threadfence() {
}

template <typename T> T __shfl_sync(unsigned lanes, T value, int from) {
    if (lanes != 0xffffffffU)
        emulator::trap("a shuffle of part of a warp, which is not emulated");
    const char *all = emulator::exchange(&value, sizeof value);
    memcpy(&value, all + from % 32 * emulator::EXCHANGE_BYTES, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    return __shfl_sync(lanes, value, (int)threadIdx.x ^ distance);
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
    if (lanes != 0xffffffffU)
        emulator::trap("a ballot of part of a warp, which is not emulated");
    const char *all = emulator::exchange(&vote, sizeof vote);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++)
        votes |= (unsigned)all[lane * emulator::EXCHANGE_BYTES] << lane;
    return votes;
}

template <typename T> T __ldcg(const T *from) {
    return *from;
}

inline unsigned atomicInc(unsigned *to, unsigned last) {
    return std::exchange(*to, *to >= last ? 0 : *to + 1);
}

inline unsigned atomicAdd(unsigned *to, unsigned value) {
    return std::exchange(*to, *to + value);
}

inline int atomicOr(int *to, int value) {
    return std::exchange(*to, *to | value);
}

inline int atomicMax(int *to, int value) {
    return std::exchange(*to, *to > value ? *to : value);
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

inline float __uint_as_float(unsigned bits) {
    return lt_bits_float(bits);
}

inline int __popc(unsigned value) {
    return __builtin_popcount(value);
}

inline int __clzll(long long value) {
    return value ? __builtin_clzll(value) : 64;
}

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}

#endif
