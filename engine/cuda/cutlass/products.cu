// Each tiling here is one that NVIDIA builds and tests in CUTLASS's own library, and fits the 99
// KiB of shared memory of the smallest card. Both 16-bit tilings are equally deep and give each
// warp the whole depth, which is why they sum alike.
#include "cuda/cutlass/products.h"

#include <cutlass/device_kernel.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

namespace {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

struct on_tensor_cores {
    using unit = cutlass::arch::OpClassTensorOp;
    using instruction = GemmShape<16, 8, 16>;
    static constexpr int ALIGNMENT = LT_CUTLASS_ALIGNMENT;
};

struct large_tiles : on_tensor_cores {
    using block = GemmShape<128, 128, 64>;
    using warp = GemmShape<64, 64, 64>;
    static constexpr int STAGES = 3;
};

struct small_tiles : on_tensor_cores {
    using block = GemmShape<64, 64, 64>;
    using warp = GemmShape<32, 32, 64>;
    static constexpr int STAGES = 5;
};

struct float_tiles {
    using unit = cutlass::arch::OpClassSimt;
    using instruction = GemmShape<1, 1, 1>;
    using block = GemmShape<64, 64, 8>;
    using warp = GemmShape<32, 64, 8>;
    static constexpr int ALIGNMENT = 1, STAGES = 5;
};

// One float at a time, so that c needs no alignment.
using scale_and_add = cutlass::epilogue::thread::LinearCombination<float, 1, float, float>;

template <typename T, typename BLayout, typename Tiling>
cudaError_t multiply(const lt_cutlass_products &of, int multiprocessors, cudaStream_t stream) {
    using kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
        T, RowMajor, cutlass::ComplexTransform::kNone, Tiling::ALIGNMENT, T, BLayout,
        cutlass::ComplexTransform::kNone, Tiling::ALIGNMENT, float, RowMajor, float,
        typename Tiling::unit, cutlass::arch::Sm80, typename Tiling::block, typename Tiling::warp,
        typename Tiling::instruction, scale_and_add,
        cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, Tiling::STAGES,
        cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;
    static_assert(sizeof(cutlass::gemm::GemmCoord) == sizeof(lt_cutlass_size));
    constexpr int SHARED_BYTES = sizeof(typename kernel::SharedStorage);
    static_assert(SHARED_BYTES <= 99 << 10);

    // The blocks are persistent, and share the tiles among themselves, so launch as many as fit at
    // once.
    int resident = 0;
    cudaError_t result = cudaFuncSetAttribute(
        cutlass::Kernel<kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    if (result == cudaSuccess)
        result = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, cutlass::Kernel<kernel>,
                                                               kernel::kThreadCount, SHARED_BYTES);
    if (result != cudaSuccess)
        return result;
    const int blocks = resident * multiprocessors;
    const typename kernel::Arguments arguments(
        (cutlass::gemm::GemmCoord *)of.sizes, of.count, blocks, {1.0F, of.adds ? 1.0F : 0.0F},
        (T **)of.a, (T **)of.b, (float **)of.c, (float **)of.c, of.a_leading, of.b_leading,
        of.c_leading, of.c_leading);
    cutlass::Kernel<kernel><<<blocks, kernel::kThreadCount, SHARED_BYTES, stream>>>(
        typename kernel::Params(arguments));
    return cudaGetLastError();
}

// A row-major b is a weight in a backward pass, which seldom has few rows.
template <typename T> auto choose_tiling(const lt_cutlass_products &of) {
    return !of.b_column_major ? multiply<T, RowMajor, large_tiles>
           : of.few_rows      ? multiply<T, ColumnMajor, small_tiles>
                              : multiply<T, ColumnMajor, large_tiles>;
}

} // namespace

cudaError_t lt_cutlass_multiply(const lt_cutlass_products *products, int multiprocessors,
                                cudaStream_t stream) {
    const auto chosen = products->dtype == LT_BF16  ? choose_tiling<cutlass::bfloat16_t>(*products)
                        : products->dtype == LT_F16 ? choose_tiling<cutlass::half_t>(*products)
                        : products->b_column_major  ? multiply<float, ColumnMajor, float_tiles>
                                                    : multiply<float, RowMajor, float_tiles>;
    return chosen(*products, multiprocessors, stream);
}
