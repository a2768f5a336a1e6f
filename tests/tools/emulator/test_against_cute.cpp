// Our kernels and the emulator were written from one reading of the PTX manual. This holds that
// reading against NVIDIA's own.
#include "cuda/kernels/tensor_cores.cuh"
#include "cute_layouts.h"

#include <criterion/criterion.h>

namespace {

enum { M = 16, N = 8, K = 16 };

// Small whole numbers, so that every sum is exact.
float number(int matrix, int index) {
    return (float)(lt_mix((uint64_t)matrix << 32 | (unsigned)index) % 101) - 50;
}

enum { LEFT, RIGHT, SUMS };

// `results` is host memory, which only an emulated kernel could write.
template <typename T> __global__ void multiply(const mma_layout layout, float *results) {
    const unsigned lane = threadIdx.x;
    T left_elements[8], right_elements[4];
    float sums[4];
    for (int i = 0; i < 8; i++)
        put(&left_elements[i], number(LEFT, layout.left[lane][i]));
    for (int i = 0; i < 4; i++) {
        put(&right_elements[i], number(RIGHT, layout.right[lane][i]));
        sums[i] = number(SUMS, layout.sums[lane][i]);
    }
    uint32_t left[4], right[2];
    memcpy(left, left_elements, sizeof left);
    memcpy(right, right_elements, sizeof right);
    mma<T>(sums, left, right[0], right[1]);
    for (int i = 0; i < 4; i++)
        results[layout.sums[lane][i]] = sums[i];
}

struct alignas(16) lane_rows {
    uint16_t of[WARP][8];
};

__global__ void load_rows(const ldmatrix_layout layout, bool transposed, lane_rows *received) {
    LT_SHARED(lane_rows, shared);
    uint16_t *row = shared.of[threadIdx.x * 5 % WARP]; // The rows need not be in order.
    for (int i = 0; i < 8; i++)
        row[i] = (uint16_t)layout.named[threadIdx.x][i];
    uint32_t registers[4];
    transposed ? ldmatrix_transposed(registers, row) : ldmatrix(registers, row);
    memcpy(received->of[threadIdx.x], registers, sizeof registers);
}

template <typename... Parameters, typename... Arguments>
void run_warp(void (*kernel)(Parameters...), const Arguments &...arguments) {
    cudaStream_t stream;
    cr_assert_eq(cudaStreamCreateWithFlags(&stream, 0), cudaSuccess);
    emulator::launch(kernel, 1, WARP, 0, stream, arguments...);
    cr_assert_eq(cudaStreamSynchronize(stream), cudaSuccess);
    cudaStreamDestroy(stream);
}

template <typename T> void check_mma(bool bfloat16) {
    float results[M * N] = {};
    run_warp(multiply<T>, cute_mma_layout(bfloat16), &results[0]);
    for (int m = 0; m < M; m++) {
        for (int n = 0; n < N; n++) {
            float wanted = number(SUMS, m + n * M);
            for (int k = 0; k < K; k++)
                wanted += number(LEFT, m + k * M) * number(RIGHT, n + k * N);
            cr_assert_eq(results[m + n * M], wanted, "row %d, column %d", m, n);
        }
    }
}

void check_ldmatrix(bool transposed) {
    const ldmatrix_layout layout = cute_ldmatrix_layout(transposed);
    lane_rows received = {};
    run_warp(load_rows, layout, transposed, &received);
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 8; i++)
            cr_assert_eq(received.of[lane][i], layout.received[lane][i], "lane %d, element %d",
                         lane, i);
}

} // namespace

Test(against_cute, mma_of_float16) {
    check_mma<__half>(false);
}

Test(against_cute, mma_of_bfloat16) {
    check_mma<__nv_bfloat16>(true);
}

Test(against_cute, ldmatrix_plain) {
    check_ldmatrix(false);
}

Test(against_cute, ldmatrix_with_a_transpose) {
    check_ldmatrix(true);
}
