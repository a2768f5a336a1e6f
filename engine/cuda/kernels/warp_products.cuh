// The two products that attention and its backward pass are made of. A warp owns 16 vectors, and
// meets STEP others at a time, all in shared memory. The results stay in registers, as mma's sums:
// a lane has two of the 16 rows, and of each a quarter of the columns.
//
// 16-bit types go to tensor cores, and float32 to a tile of multiply-adds in each lane. Either way
// a row's bits depend on no other row.
#ifndef LT_CUDA_KERNELS_WARP_PRODUCTS_CUH
#define LT_CUDA_KERNELS_WARP_PRODUCTS_CUH

#include "cuda/kernels/block.cuh"
#include "cuda/kernels/tensor_cores.cuh"

constexpr int WARP_ROWS = 16, MOST_WARPS = 4, MAX_HEAD_DIM = 512;
// A warp's registers hold the sums of this many columns. Wider results take a launch for each part.
constexpr int MOST_COLUMNS = 256;
constexpr int MOST_SHARED_BYTES = 99 << 10; // for a block, on every card

// The sizes for heads of type T. WIDTH is head_dim rounded up, and the difference is zeros.
template <typename T, int WIDTH_> struct head_form {
    typedef T element;
    static constexpr bool FLOAT32 = std::is_same_v<T, float>, FLOAT16 = std::is_same_v<T, __half>;
    static constexpr int WIDTH = WIDTH_, BYTES = WIDTH * sizeof(T);
    static constexpr int PIECE = 16 / sizeof(T), PIECES = WIDTH / PIECE;        // of 16 bytes
    static constexpr int COLUMNS = WIDTH < MOST_COLUMNS ? WIDTH : MOST_COLUMNS; // of the sums
    static constexpr int STEP = BYTES <= 256 ? 32 : 8192 / (COLUMNS * sizeof(T));
    // A piece longer than its data, so that eight in a row start in different banks.
    typedef T vector[WIDTH + PIECE];
    // [tile][i] is of the lane's row i / 2, and of column step_column or head_column + i % 2.
    typedef float step_matrix[STEP / 8][4];
    typedef float head_matrix[COLUMNS / 8][4];
};
constexpr int LONGEST_STEP = 32;

// Calls `use` with a head_form.
template <typename T, typename Use> static lt_code with_width(int head_dim, Use use) {
    if (head_dim <= 64)
        return use(head_form<T, 64>());
    if (head_dim <= 128)
        return use(head_form<T, 128>());
    return head_dim <= 256 ? use(head_form<T, 256>()) : use(head_form<T, MAX_HEAD_DIM>());
}

template <typename Use>
static lt_code with_head_form(lt_dtype dtype, int head_dim, lt_error *err, Use use) {
    if (head_dim > MAX_HEAD_DIM)
        return lt_fail(err, LT_UNIMPLEMENTED,
                       "on CUDA a head may be %d wide, and this model's are %d; use the CPU",
                       MAX_HEAD_DIM, head_dim);
    return FOR_FLOAT_TYPE(dtype, with_width, head_dim, use);
}

// Which of two buffers a step uses. A step is known by its first vector, a multiple of STEP.
template <typename F> DEVICE int stage_of(int step) {
    return (int)((unsigned)step / F::STEP % 2);
}

DEVICE int lane_index() {
    return (int)(threadIdx.x % WARP);
}

// The first or the second of the lane's rows, among its warp's.
DEVICE int lane_row(int half) {
    return lane_index() / 4 + half * 8;
}

DEVICE int step_column(int tile) {
    return tile * 8 + lane_index() % 4 * 2;
}

// In float32 two tiles interleave, so that a lane reads four columns at once.
template <typename F> DEVICE int head_column(int tile) {
    return F::FLOAT32 ? tile / 2 * 16 + lane_index() % 4 * 4 + tile % 2 * 2 : step_column(tile);
}

// Over the four lanes that share a row.
DEVICE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

#define FOR_EACH_SUM(tile, i, matrix)                                               \
    _Pragma("unroll") for (int tile = 0; tile < (int)(sizeof(matrix) / 16); tile++) \
        _Pragma("unroll") for (int i = 0; i < 4; i++)

// A warp's own vectors. Narrow ones are read once, into registers.
template <typename F> struct held_vectors {
    static constexpr bool IN_REGISTERS = !F::FLOAT32 && F::WIDTH <= 128;
    const typename F::vector *rows;
    uint32_t parts[IN_REGISTERS ? F::WIDTH / 16 : 1][4];
    bool idle; // nobody wants this lane's rows
};

// The address that gives ldmatrix a 16 x 16 square, as mma's left operand.
template <typename F> DEVICE const void *square_at(const typename F::vector *rows, int column) {
    return &rows[lane_index() % 16][column + lane_index() / 16 * 8];
}

template <typename F>
DEVICE void hold_vectors(held_vectors<F> &held, const typename F::vector *rows, bool idle) {
    held.rows = rows;
    held.idle = idle;
    if constexpr (held_vectors<F>::IN_REGISTERS) {
#pragma unroll
        for (int part = 0; part < F::WIDTH / 16; part++)
            ldmatrix(held.parts[part], square_at<F>(rows, part * 16));
    }
}

DEVICE float add_dot(float sum, const float4 &a, const float4 &b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// dots = own x transposed others.
template <typename F>
DEVICE void dot_vectors(typename F::step_matrix &dots, const held_vectors<F> &own,
                        const typename F::vector *others) {
    FOR_EACH_SUM(tile, i, dots) {
        dots[tile][i] = 0;
    }
    if constexpr (F::FLOAT32) {
#pragma unroll 2
        for (int at = own.idle ? F::WIDTH : 0; at < F::WIDTH; at += 4) {
            FOR_EACH_SUM(tile, i, dots) {
                dots[tile][i] =
                    add_dot(dots[tile][i], (const float4 &)own.rows[lane_row(i / 2)][at],
                            (const float4 &)others[step_column(tile) + i % 2][at]);
            }
        }
    } else {
        const int lane = lane_index(), row = lane / 16 * 8 + lane % 8, column = lane / 8 % 2 * 8;
#pragma unroll
        for (int part = 0; part < F::WIDTH / 16; part++) {
            uint32_t left[4], right[4];
            if constexpr (held_vectors<F>::IN_REGISTERS)
                memcpy(left, own.parts[part], sizeof left);
            else
                ldmatrix(left, square_at<F>(own.rows, part * 16));
#pragma unroll
            for (int tile = 0; tile < F::STEP / 8; tile += 2) {
                ldmatrix(right, &others[tile * 8 + row][part * 16 + column]);
                mma<typename F::element>(dots[tile], left, right[0], right[1]);
                mma<typename F::element>(dots[tile + 1], left, right[2], right[3]);
            }
        }
    }
}

// Where a warp's float32 weights pass between its lanes.
template <typename F> struct __align__(16) weight_exchange {
    float of[F::FLOAT32 ? WARP_ROWS : 1][F::FLOAT32 ? F::STEP + 4 : 1];
};

// sums += weights x others, with the weights rounded to the vectors' type.
template <typename F>
DEVICE void add_weighted(typename F::head_matrix &sums, const typename F::step_matrix &weights,
                         const typename F::vector *others, weight_exchange<F> &exchange,
                         bool idle) {
    if constexpr (F::FLOAT32) {
        __syncwarp();
        FOR_EACH_SUM(tile, i, weights) {
            exchange.of[lane_row(i / 2)][step_column(tile) + i % 2] = weights[tile][i];
        }
        __syncwarp();
#pragma unroll 2
        for (int other = idle ? F::STEP : 0; other < F::STEP; other++) {
#pragma unroll
            for (int tile = 0; tile < F::COLUMNS / 8; tile += 2) {
                const float4 four = (const float4 &)others[other][head_column<F>(tile)];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float weight = exchange.of[lane_row(i / 2)][other];
                    sums[tile][i] = fmaf(weight, i % 2 ? four.y : four.x, sums[tile][i]);
                    sums[tile + 1][i] = fmaf(weight, i % 2 ? four.w : four.z, sums[tile + 1][i]);
                }
            }
        }
    } else {
        typedef typename F::element T;
#pragma unroll
        for (int part = 0; part < F::STEP / 16; part++) {
            uint32_t left[4], right[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *pair = &weights[part * 2 + i / 2][i % 2 * 2];
                left[i] = pack_pair<T>(pair[0], pair[1]);
            }
#pragma unroll
            for (int tile = 0; tile < F::COLUMNS / 8; tile += 2) {
                ldmatrix_transposed(right, square_at<F>(others + part * 16, tile * 8));
                mma<T>(sums[tile], left, right[0], right[1]);
                mma<T>(sums[tile + 1], left, right[2], right[3]);
            }
        }
    }
}

template <int TILES> DEVICE void scale_rows(float (&matrix)[TILES][4], const float (&factors)[2]) {
    FOR_EACH_SUM(tile, i, matrix) {
        matrix[tile][i] *= factors[i / 2];
    }
}

// A kernel's dynamic shared memory: what its warps share, and then what each has to itself.
template <typename Common, typename Own> struct block_memory {
    Common common;
    Own of_first_warp;

    static size_t bytes(int warps) {
        return sizeof(Common) + warps * sizeof(Own);
    }
    static int most_warps() {
        return (int)lt_min(MOST_WARPS, (MOST_SHARED_BYTES - sizeof(Common)) / sizeof(Own));
    }
    __device__ Own &own() {
        static_assert(sizeof(block_memory) <= MOST_SHARED_BYTES);
        return *(Own *)((char *)this + sizeof(Common) + threadIdx.x / WARP * sizeof(Own));
    }
};

#endif
