// Which lane holds which element, according to the tables in NVIDIA's CuTe. They are worked out in
// a file of their own, because CuTe needs the toolkit's headers and the emulator stands in for
// those.
#ifndef LT_TESTS_EMULATOR_CUTE_LAYOUTS_H
#define LT_TESTS_EMULATOR_CUTE_LAYOUTS_H

// Of mma.m16n8k16: the index of each lane's elements in a column-major [m, k], [n, k] or [m, n].
struct mma_layout {
    int left[32][8], right[32][4], sums[32][4];
};
mma_layout cute_mma_layout(bool bfloat16);

// Of ldmatrix.x4: a number for each 16-bit element of the row that a lane names, and the numbers of
// the elements that a lane gets.
struct ldmatrix_layout {
    int named[32][8], received[32][8];
};
ldmatrix_layout cute_ldmatrix_layout(bool transposed);

#endif
