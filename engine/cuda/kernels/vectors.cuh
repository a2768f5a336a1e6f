// Loads and stores of several adjacent elements at once, and rounding to 16 bits on the way out.
#ifndef LT_CUDA_KERNELS_VECTORS_CUH
#define LT_CUDA_KERNELS_VECTORS_CUH

#include "cuda/kernels/elements.cuh"

enum { QUAD = 4 };
typedef float quad_values[QUAD];

// Its address is a multiple of its size, or of 16 bytes if that is less.
template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) vector_of {
    T elements[N];
};

template <typename T, int N> DEVICE void load_vector(float (&to)[N], const T *from) {
    const vector_of<T, N> loaded = *(const vector_of<T, N> *)from;
#pragma unroll
    for (int i = 0; i < N; i++)
        to[i] = widen(loaded.elements[i]);
}

// Returns whether a finite value became infinite.
template <typename T, int N> DEVICE bool store_vector(T *to, const float (&from)[N]) {
    vector_of<T, N> rounded;
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < N; i++) {
        put(&rounded.elements[i], from[i]);
        overflows |= is_finite(from[i]) && !is_finite(widen(rounded.elements[i]));
    }
    *(vector_of<T, N> *)to = rounded;
    return overflows;
}

// The same, for a float type that is known only when the kernel runs.
template <int N>
DEVICE bool store_vector(void *data, lt_dtype dtype, int64_t at, const float (&from)[N]) {
    return dtype == LT_F32    ? store_vector((float *)data + at, from)
           : dtype == LT_BF16 ? store_vector((__nv_bfloat16 *)data + at, from)
                              : store_vector((__half *)data + at, from);
}

// Whether a tensor's last axis is contiguous, with each of its lines starting on a whole quad.
static inline bool is_in_quads(const lt_tensor *tensor) {
    const int last = tensor->rank - 1;
    bool suits = tensor->shape[last] % QUAD == 0 && tensor->strides[last] == 1 &&
                 (uintptr_t)address(tensor) % (QUAD * lt_dtype_bytes(tensor->dtype)) == 0;
    for (int axis = 0; axis < last; axis++)
        suits = suits && (tensor->shape[axis] == 1 || tensor->strides[axis] % QUAD == 0);
    return suits;
}

#endif
