#include "cute_layouts.h"

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace {

// `step` is the units of the layout to an element.
template <typename Layout, int VALUES> void tabulate(int (&table)[32][VALUES], int step = 1) {
    for (int lane = 0; lane < 32; lane++)
        for (int value = 0; value < VALUES; value++)
            table[lane][value] = Layout{}(lane, value * step) / step;
}

template <typename Instruction> mma_layout of_mma() {
    using traits = cute::MMA_Traits<Instruction>;
    mma_layout layout;
    tabulate<typename traits::ALayout>(layout.left);
    tabulate<typename traits::BLayout>(layout.right);
    tabulate<typename traits::CLayout>(layout.sums);
    return layout;
}

template <typename Instruction> ldmatrix_layout of_ldmatrix() {
    using traits = cute::Copy_Traits<Instruction>;
    ldmatrix_layout layout;
    tabulate<typename traits::SrcLayout>(layout.named, 16);
    tabulate<typename traits::DstLayout>(layout.received, 16);
    return layout;
}

} // namespace

mma_layout cute_mma_layout(bool bfloat16) {
    return bfloat16 ? of_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>()
                    : of_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
}

ldmatrix_layout cute_ldmatrix_layout(bool transposed) {
    return transposed ? of_ldmatrix<cute::SM75_U16x8_LDSM_T>()
                      : of_ldmatrix<cute::SM75_U32x4_LDSM_N>();
}
