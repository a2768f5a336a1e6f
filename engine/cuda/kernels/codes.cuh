// Widening the codes of a scaled matrix.
#ifndef LT_CUDA_KERNELS_CODES_CUH
#define LT_CUDA_KERNELS_CODES_CUH

#include "cuda/kernels/elements.cuh"

// COUNT adjacent codes, which one load brings.
template <lt_element_type ELEMENT, int COUNT> struct code_piece {
    static constexpr int BITS = ELEMENT == LT_E4M3 ? 8 : 4, BYTES = COUNT * BITS / 8;
    alignas(BYTES) uint32_t words[BYTES / 4];
};

// The code's bits are placed as a float's lowest exponents. A card handles subnormals at full
// speed.
template <lt_element_type ELEMENT, int COUNT>
DEVICE float widen_code(const code_piece<ELEMENT, COUNT> &codes, int index) {
    constexpr int BITS = code_piece<ELEMENT, COUNT>::BITS, IN_WORD = 32 / BITS;
    const int32_t on_top =
        (int32_t)(codes.words[index / IN_WORD] << (32 - BITS * (index % IN_WORD + 1)));
    if (ELEMENT == LT_E4M3)
        return lt_bits_float((uint32_t)(on_top >> 4) & 0x87f00000U) * 0x1p120F;
    return lt_bits_float((uint32_t)(on_top >> 6) & 0x81c00000U) * 0x1p126F;
}

// Where an element of a view of a scaled matrix is stored.
struct stored_place {
    const uint8_t *row;
    int64_t column;
};

DEVICE stored_place place_of(const scaled_view &view, int64_t at) {
    int64_t row = view.offset + at;
    const int64_t column = divide(&row, view.columns);
    return {view.data + row * view.layout.panel_bytes, column};
}

// The codes from a column that is a multiple of COUNT.
template <lt_element_type ELEMENT, int COUNT>
DEVICE code_piece<ELEMENT, COUNT> load_codes(const scaled_view &view, const uint8_t *row,
                                             int64_t column) {
    return ((const code_piece<ELEMENT, COUNT> *)(row + view.layout.codes_at))[column / COUNT];
}

#endif
