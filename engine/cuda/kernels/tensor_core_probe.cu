// For the self-test: one product through the wrappers in tensor_cores.cuh, which rest on our
// reading of each instruction's layout, and the same through wmma, which does not.
#include "cuda/kernels/fragments.cuh"
#include "cuda/kernels/tensor_cores.cuh"

namespace {

template <typename T> struct __align__(32) operands {
    T left[FRAGMENT][FRAGMENT], right[FRAGMENT][FRAGMENT];
};

typedef float square[FRAGMENT][FRAGMENT];

template <typename T> __global__ void probe_kernel(const operands<T> *given, square *products) {
    LT_SHARED(operands<T>, shared);
    const int lane = threadIdx.x, row = lane % FRAGMENT, column = lane / FRAGMENT * 8;
    copy_async(&shared.left[row][column], &given->left[row][column]);
    copy_async(&shared.right[row][column], &given->right[row][column]);
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    uint32_t left[4], right[4];
    ldmatrix(left, &shared.left[row][column]);
    ldmatrix_transposed(right, &shared.right[row][column]);
    const T *first_pair = &given->left[lane / 4][lane % 4 * 2];
    left[0] = pack_pair<T>(widen(first_pair[0]), widen(first_pair[1]));
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        float sums[4] = {};
        mma<T>(sums, left, right[2 * tile], right[2 * tile + 1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            products[0][lane / 4 + i / 2 * 8][tile * 8 + lane % 4 * 2 + i % 2] = sums[i];
    }

    left_fragment<T> a;
    right_fragment<T, wmma::row_major> b;
    sum_fragment sums;
    wmma::load_matrix_sync(a, given->left[0], FRAGMENT);
    wmma::load_matrix_sync(b, given->right[0], FRAGMENT);
    wmma::fill_fragment(sums, 0.0F);
    wmma::mma_sync(sums, a, b, sums);
    wmma::store_matrix_sync(products[1][0], sums, FRAGMENT, wmma::mem_row_major);
}

template <typename T>
lt_code probe_as(lt_cuda_device *device, const lt_tensor *given, const lt_tensor *products,
                 lt_error *err) {
    return launch(device, err, {1, WARP, 0}, probe_kernel<T>, (const operands<T> *)address(given),
                  (square *)address(products));
}

} // namespace

lt_code lt_cuda_probe_tensor_cores(lt_backend *backend, const lt_tensor *operands,
                                   const lt_tensor *products, lt_error *err) {
    lt_cuda_device *device = lt_cuda_device_of(backend);
    LT_TRY(lt_cuda_settle(device, err));
    return operands->dtype == LT_F16 ? probe_as<__half>(device, operands, products, err)
                                     : probe_as<__nv_bfloat16>(device, operands, products, err);
}
