// Scaled matrices, in every format. Each is held against its twin: a float32 matrix of the values
// that the codec gives for the same codes and scales.
#include "check/trial.h"
#include "ops/scaled.h"

typedef struct {
    int64_t rows, columns; // of the matrix
    int64_t m;             // of the other operand
    int64_t top, left;     // the view starts here, and has the rest of the matrix
    bool backward;         // b is the view, and not its transpose
    lt_grouping along;
    int64_t groups;
    double ends[4];
    bool swizzled;
    int spread;   // E8M0 scales are lowered by up to this many steps
    bool extreme; // on the CPU, some E8M0 scales are the least there is, and some over 2^8
} product_setup;
typedef product_setup rows_alone_setup, reading_setup;

typedef struct {
    lt_tensor scaled, twin;
} twins;

// Keeps every value below 1. A card may round the values to 16 bits, so there they need no more.
static float random_scale(lt_trial *trial, int exponent) {
    const int64_t steps = trial->on_cpu ? 1 << 23 : 2;
    return ldexpf(1 + (float)lt_trial_pick(trial, steps) / (float)steps,
                  exponent - (int)lt_trial_pick(trial, 3));
}

static void fill_scales(lt_trial *trial, lt_scaled_matrix *host) {
    const lt_format_traits traits = lt_traits_of(host->format);
    const int64_t bytes = lt_scale_bytes(host), top = traits.element == LT_E4M3 ? 118 : 124;
    host->scales = LT_TRIAL_NEW(trial, uint8_t, bytes);
    host->outer = random_scale(trial, -8);
    if (traits.scale == LT_SCALE_F32)
        for (int64_t at = 0; at < bytes; at += sizeof(float))
            memcpy(host->scales + at, &(float){random_scale(trial, -10)}, sizeof(float));
    else
        for (int64_t at = 0; at < bytes; at++) // E4M3's from 0, through the subnormals, to 16
            host->scales[at] =
                (uint8_t)(traits.scale == LT_SCALE_E4M3 ? lt_trial_pick(trial, 0x59)
                                                        : top - lt_trial_pick(trial, 4));
}

static void make_extreme(lt_trial *trial, const lt_scaled_matrix *host) {
    for (int64_t row = 0; row < host->rows && trial->on_cpu; row += 7)
        if (lt_traits_of(host->format).scale == LT_SCALE_E8M0)
            for (int64_t column = 0; column < host->columns; column += 32)
                *lt_stored_scale(host, row, column) = (uint8_t)(row % 2 ? 134 + row / 14 : 0);
}

static twins make_twins(lt_trial *trial, const product_setup *s, lt_format format) {
    const lt_format_traits traits = lt_traits_of(format);
    lt_scaled_matrix host = {format, s->swizzled, s->rows, s->columns};
    const int64_t bytes = s->rows * lt_scaled_row_bytes(&host);
    host.codes = LT_TRIAL_NEW(trial, uint8_t, bytes);
    for (int64_t at = 0; at < bytes; at++) {
        const uint8_t code = (uint8_t)lt_trial_pick(trial, 256);
        host.codes[at] = traits.element == LT_E4M3 && isnan(lt_e4m3_to_float(code)) ? 0 : code;
    }
    fill_scales(trial, &host);
    for (int64_t at = 0; s->spread && at < lt_scale_bytes(&host); at++)
        host.scales[at] -= (uint8_t)lt_trial_pick(trial, s->spread - 1);
    if (s->extreme)
        make_extreme(trial, &host);

    float *values = LT_TRIAL_NEW(trial, float, s->rows * s->columns);
    for (int64_t row = 0; row < s->rows; row++)
        lt_dequantise_row(&host, row, values + row * s->columns);
    const lt_scaled_operand operand = {
        traits.element,        s->rows,           s->columns,           host.codes,  bytes,
        traits.scale,          traits.block_rows, traits.block_columns, s->swizzled, host.scales,
        lt_scale_bytes(&host), host.outer};
    return (twins){lt_upload_scaled(&trial->ctx, &operand),
                   lt_upload(&trial->ctx, values, LT_F32, LT_SHAPE(s->rows, s->columns))};
}

static lt_tensor window(const product_setup *s, lt_tensor matrix) {
    return lt_slice(lt_slice(matrix, 0, s->top, s->rows - s->top, 1), 1, s->left,
                    s->columns - s->left, 1);
}

static lt_tensor as_b(const product_setup *s, lt_tensor matrix) {
    lt_tensor b = window(s, matrix);
    if (s->along == LT_ALONG_M)
        b = lt_split_axis(b, 0, b.shape[0] / s->groups);
    return s->backward ? b : lt_transpose(b, b.rank - 2, b.rank - 1);
}

static void product(lt_trial *trial, const void *setup) {
    const product_setup *s = setup;
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++) {
        const twins w = make_twins(trial, s, format);
        const lt_tensor b = as_b(s, w.twin);
        const bool batched = s->along == LT_ALONG_N;
        const int64_t k = lt_present(&b) ? b.shape[b.rank - 2] : 0;
        const int64_t shape[] = {batched ? s->groups : 1, s->m, k};
        const double *a =
            lt_trial_noise(trial, shape[0] * s->m * k, 1, trial->on_cpu ? LT_F32 : LT_BF16);
        lt_gemm_arguments dense = {
            lt_trial_tensor(trial, a, LT_F32, LT_DENSE, 2 + batched, shape + !batched), b,
            .along = s->along};
        if (s->along != LT_UNGROUPED)
            dense.offsets = lt_trial_tensor(trial, s->ends, LT_I32, LT_DENSE, 1, &s->groups);
        lt_gemm_arguments scaled = dense;
        scaled.b = as_b(s, w.scaled);
        const lt_tensor result = lt_gemm(&trial->ctx, &scaled);
        // As in the dense products' cases.
        if (!s->extreme)
            lt_trial_expect(trial, lt_traits_of(format).name, result,
                            (lt_tolerance){2e-7 * (double)k + 2e-6, 1e-5});
        if (trial->on_cpu)
            lt_trial_same(trial, lt_traits_of(format).name, result, lt_gemm(&trial->ctx, &dense));
        if (trial->keeps_bits && s->along == LT_UNGROUPED)
            lt_trial_same(trial, "a row alone",
                          lt_matmul(&trial->ctx, lt_select(scaled.a, 0, s->m - 1), scaled.b),
                          lt_select(result, 0, s->m - 1));
    }
}

// The CPU has a kernel for one row, with limits on its elements and on the scales. Each row here
// has another size, within the limits, at them or past them, and must give alone what it gives in
// all.
static void rows_alone(lt_trial *trial, const void *setup) {
    static const int exponents[] = {0, -49, -50, -51, -120, -140, 23, 24, 60, 110};
    const rows_alone_setup *s = setup;
    const int64_t m = LT_COUNT(exponents), k = s->columns;
    if (!trial->on_cpu)
        return;
    double *values = lt_trial_noise(trial, m * k, 1, LT_F32);
    for (int64_t i = 0; i < m * k; i++)
        values[i] = i % 5 ? ldexp(values[i] + copysign(1, values[i]), exponents[i / k]) : 0;
    const lt_tensor a = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, LT_SHAPE(m, k));
    for (lt_format format = LT_MXFP8; format <= LT_MXFP4; format++) {
        const lt_tensor b = as_b(s, make_twins(trial, s, format).scaled);
        const lt_tensor all = lt_matmul(&trial->ctx, a, b);
        for (int64_t row = 0; row < m; row++)
            lt_trial_same(trial, lt_traits_of(format).name,
                          lt_matmul(&trial->ctx, lt_select(a, 0, row), b), lt_select(all, 0, row));
    }
}

enum { READINGS = 6 };

// As an embedding, as a few logits' rows, and as a value or a left operand in an expression.
static void read_every_way(lt_context *ctx, lt_tensor matrix, lt_tensor indices,
                           lt_tensor results[READINGS]) {
    const lt_tensor backward = lt_slice(matrix, 1, matrix.shape[1] - 1, matrix.shape[1] / 2, -2);
    results[0] = lt_clone(ctx, matrix, LT_F32);
    results[1] = lt_clone(ctx, lt_transpose(matrix, 0, 1), LT_BF16);
    results[2] = lt_index_select(ctx, matrix, 0, indices);
    results[3] = lt_index_select(ctx, matrix, 1, indices);
    results[4] = lt_unary(ctx, LT_FN_NEGATE, backward);
    results[5] = lt_matmul(ctx, lt_slice(matrix, 1, 3, 1, 1), lt_full(ctx, 3, LT_SHAPE(1, 2)));
}

static void reading(lt_trial *trial, const void *setup) {
    const reading_setup *s = setup;
    const lt_tensor indices =
        lt_trial_tensor(trial, (const double[]){17, 0, 5, 17}, LT_I32, LT_DENSE, LT_SHAPE(4));
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++) {
        const twins w = make_twins(trial, s, format);
        lt_tensor results[READINGS], expected[READINGS];
        read_every_way(&trial->ctx, window(s, w.scaled), indices, results);
        read_every_way(&trial->ctx, window(s, w.twin), indices, expected);
        for (int i = 0; i < READINGS; i++)
            lt_trial_same(trial, lt_traits_of(format).name, results[i], expected[i]);
    }
}

const lt_op_case lt_scaled_cases[] = {
    LT_QUICK_CASE("scaled/one row", product, 37, 80, 1),
    LT_QUICK_CASE("scaled/tensor cores", product, 45, 352, 11),
    LT_CASE("scaled/tensor cores, more rows", product, 33, 1376, 41, 1, 64),
    LT_QUICK_CASE("scaled/widened", product, 20, 64, 130),
    LT_CASE("scaled/widened backward", product, 40, 64, 9, 0, 8, true),
    LT_CASE("scaled/experts on tensor cores", product, 136, 96, 60, .along = LT_ALONG_M, 4,
            {1, 1, 41, 60}),
    LT_CASE("scaled/fewer rows than experts", product, 136, 288, 3, .along = LT_ALONG_M, 4,
            {0, 2, 2, 3}),
    LT_CASE("scaled/two rows, deep", product, 70, 560, 2),
    LT_CASE("scaled/few rows, from an aligned column", product, 21, 176, 5, 3, 48),
    LT_QUICK_CASE("scaled/many rows", product, 19, 45, 13),
    LT_CASE("scaled/a prompt", product, 35, 291, 34, .swizzled = true),
    LT_CASE("scaled/window", product, 40, 171, 3, 5, 7),
    LT_CASE("scaled/one column", product, 19, 144, 4, 18),
    LT_CASE("scaled/backward", product, 131, 37, 3, .backward = true, .swizzled = true),
    LT_CASE("scaled/backward window", product, 45, 50, 7, 3, 9, true),
    LT_CASE("scaled/experts", product, 40, 48, 5, .along = LT_ALONG_M, 4, {1, 1, 4, 5}),
    LT_CASE("scaled/experts of odd width", product, 27, 35, 11, .along = LT_ALONG_M, 3, {8, 8, 11}),
    LT_CASE("scaled/experts backward", product, 38, 33, 5, 0, 0, true, LT_ALONG_M, 2, {2, 5}),
    LT_CASE("scaled/along n", product, 23, 40, 2, .along = LT_ALONG_N, 2, {6, 23}),
    LT_CASE("scaled/heads", product, 18, 72, 2, .along = LT_ALONG_K, 3, {24, 48, 72}),
    LT_CASE("scaled/extreme scales", product, 64, 64, 1, .extreme = true),
    LT_CASE("scaled/reading extremes", reading, 40, 35, .extreme = true),
    LT_CASE("scaled/rows alone", rows_alone, 70, 320),
    LT_CASE("scaled/rows alone, scales far apart", rows_alone, 64, 320, .spread = 30),
    LT_CASE("scaled/rows alone, scales too far apart", rows_alone, 64, 96, .spread = 90),
    LT_CASE("scaled/reading", reading, 19, 133),
    LT_CASE("scaled/reading a window", reading, 22, 39, .top = 3, 5, .swizzled = true),
    {0},
};
