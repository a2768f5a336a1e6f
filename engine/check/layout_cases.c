// Copies, packing and selections. They only move and round, so every result is exact.
#include "check/trial.h"

typedef struct {
    lt_layout from, to;
    int rank;
    int64_t shape[LT_MAX_RANK];
} copy_setup;

// Copies between every two types that the layouts allow.
static void copy(lt_trial *trial, const void *setup) {
    const copy_setup *s = setup;
    lt_tensor whole = lt_view(NULL, LT_F32, s->rank, s->shape);
    double *values = lt_trial_noise(trial, lt_elements(&whole), 3000, LT_F32);
    for (lt_dtype from = LT_F32; from <= (s->from >= LT_PACKED ? LT_BF16 : LT_I32); from++) {
        lt_tensor source = lt_trial_tensor(trial, values, from, s->from, s->rank, s->shape);
        for (lt_dtype to = LT_F32; to <= LT_I32; to++) {
            lt_tensor out = lt_trial_blank(trial, to, s->to, s->rank, s->shape);
            lt_copy(&trial->ctx, out, source);
            lt_trial_expect(trial, lt_dtype_name(from), out, LT_EXACT);
        }
    }
}

static void copy_views(lt_trial *trial, const void *setup) {
    (void)setup;
    lt_tensor source = lt_trial_random(trial, LT_F32, LT_PADDED, LT_SHAPE(2, 3, 1, 4, 2, 5));
    source = lt_permute(source, (int[]){5, 0, 3, 2, 1, 4});
    lt_tensor out = lt_trial_blank(trial, LT_F32, LT_STEPPED, LT_SHAPE(5, 2, 4, 3, 3, 2));
    lt_copy(&trial->ctx, out, source);
    lt_trial_expect(trial, "six axes", out, LT_EXACT);

    lt_tensor matrix = lt_trial_random(trial, LT_BF16, LT_PACKED, LT_SHAPE(35, 18));
    lt_tensor strays = lt_slice(lt_reshape(&trial->ctx, matrix, LT_SHAPE(30, 21)), 0, 28, 9, -3);
    out = lt_trial_blank(trial, LT_F32, LT_DENSE, LT_SHAPE(9, 21));
    lt_copy(&trial->ctx, out, strays);
    lt_trial_expect(trial, "rows that straddle a packed matrix's", out, LT_EXACT);

    lt_tensor bytes = lt_trial_table(trial, "the quick brown fox jumps", 25);
    out = lt_trial_blank(trial, LT_BYTE, LT_PADDED, LT_SHAPE(2, 25));
    lt_copy(&trial->ctx, out, bytes);
    lt_trial_expect(trial, "bytes", out, LT_EXACT);
}

typedef struct {
    lt_dtype from, to;
    int32_t faults;
    double values[12];
} convert_setup;

// The values are repeated, so that they reach both a kernel's whole vectors and its ragged edge.
static void convert(lt_trial *trial, const void *setup) {
    const convert_setup *s = setup;
    double values[43];
    for (int i = 0; i < LT_COUNT(values); i++)
        values[i] = s->values[i % LT_COUNT(s->values)];
    lt_tensor out = lt_trial_blank(trial, s->to, LT_DENSE, LT_SHAPE(LT_COUNT(values)));
    lt_copy(&trial->ctx, out, lt_trial_tensor(trial, values, s->from, LT_DENSE, 1, out.shape));
    trial->faults = s->faults;
    trial->allows_nan = true;
    lt_trial_expect(trial, "the copy", out, LT_EXACT);
}

// Packs a matrix in four parts, from each type into each type, and once from a transposed source.
static void pack_parts(lt_trial *trial, const void *setup) {
    (void)setup;
    enum { ROWS = 70, COLUMNS = 37, CUT_ROW = 19, CUT_COLUMN = 22 };
    float wide[ROWS * COLUMNS];
    uint16_t narrow[ROWS * COLUMNS];
    double *values = lt_trial_noise(trial, ROWS * COLUMNS, 4, LT_F32);
    for (int pair = 0; pair < 9; pair++) {
        lt_dtype from = LT_F32 + pair / 3, to = LT_F32 + pair % 3;
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            wide[i] = (float)values[i];
            narrow[i] = from == LT_F16 ? lt_float_to_f16(wide[i]) : lt_float_to_bf16(wide[i]);
        }
        lt_tensor matrix = lt_empty_packed(&trial->ctx, to, ROWS, COLUMNS);
        for (int i = 0; i < 4 && !lt_failed(&trial->ctx); i++) {
            lt_host_matrix part = {
                from == LT_F32 ? (void *)wide : (void *)narrow,
                from,
                .rows = i & 1 ? ROWS - CUT_ROW : CUT_ROW,
                .columns = i & 2 ? COLUMNS - CUT_COLUMN : CUT_COLUMN,
                .row_stride = i == 3 ? 1 : COLUMNS,
                .column_stride = i == 3 ? ROWS : 1,
                .to_row = i & 1 ? CUT_ROW : 0,
                .to_column = i & 2 ? CUT_COLUMN : 0,
            };
            trial->ctx.backend->pack(trial->ctx.backend, &matrix, &part, &trial->ctx.error);
        }
        lt_trial_expect(trial, lt_dtype_name(from), lt_clone(&trial->ctx, matrix, to), LT_EXACT);
    }
}

// Indices below `length`, which may repeat. With `bad`, the first and last are outside.
static double *some_indices(lt_trial *trial, int64_t count, int64_t length, bool bad) {
    double *indices = LT_TRIAL_NEW(trial, double, count);
    for (int64_t i = 0; length > 0 && i < count; i++)
        indices[i] = (double)lt_trial_pick(trial, length);
    if (bad) {
        indices[0] = -1;
        indices[count - 1] = (double)length;
        trial->faults = LT_FAULT_INDEX;
    }
    return indices;
}

typedef struct {
    lt_layout from, to;
    int rank;
    int64_t shape[3];
    int axis;
    int64_t count;
    bool bad;
} take_setup, put_setup;

static void select_along(lt_trial *trial, const take_setup *s, lt_dtype dtype) {
    lt_tensor source = lt_trial_random(trial, dtype, s->from, s->rank, s->shape);
    double *indices = some_indices(trial, s->count, s->shape[s->axis], s->bad);
    lt_tensor like = lt_slice(source, s->axis, 0, s->count, 1);
    lt_call call = {
        LT_OP_INDEX_SELECT,
        {source, lt_trial_tensor(trial, indices, LT_I32, LT_DENSE, 1, &s->count)},
        {lt_trial_blank(trial, dtype == LT_I32 ? LT_I32 : LT_F32, s->to, like.rank, like.shape)},
        &(lt_axis_attributes){s->axis}};
    lt_run(&trial->ctx, &call);
    lt_trial_expect(trial, lt_dtype_name(dtype), call.outputs[0], LT_EXACT);
}

static void take(lt_trial *trial, const void *setup) {
    const take_setup *s = setup;
    for (lt_dtype dtype = LT_F32; dtype <= (s->from >= LT_PACKED ? LT_BF16 : LT_I32); dtype++)
        select_along(trial, s, dtype);
}

static void put(lt_trial *trial, const void *setup) {
    const put_setup *s = setup;
    lt_tensor out = lt_trial_random(trial, LT_F32, s->to, s->rank, s->shape);
    double *indices = some_indices(trial, s->count, s->shape[s->axis], s->bad);
    for (int64_t i = s->bad; i < s->count - s->bad; i++) // distinct, as no axis is a multiple of 3
        indices[i] = (double)((3 * i + 2) % s->shape[s->axis]);
    lt_tensor like = lt_slice(out, s->axis, 0, s->count, 1);
    lt_tensor values = lt_trial_random(trial, LT_F32, s->from, like.rank, like.shape);
    lt_index_put(&trial->ctx, out, s->axis,
                 lt_trial_tensor(trial, indices, LT_I32, LT_DENSE, 1, &s->count), values);
    lt_trial_expect(trial, "the destination", out, LT_EXACT);
}

typedef struct {
    lt_layout layout;
    int64_t rows, n, k;
    bool bad, shared; // shared: all rows have the same indices
} by_row_setup;

static void by_row(lt_trial *trial, const void *setup) {
    const by_row_setup *s = setup;
    lt_tensor indices = lt_trial_tensor(trial, some_indices(trial, s->rows * s->k, s->n, s->bad),
                                        LT_I32, s->layout, LT_SHAPE(s->rows, s->k));
    if (s->shared)
        indices.strides[0] = 0;
    lt_tensor source = lt_trial_random(trial, LT_F32, s->layout, LT_SHAPE(s->rows, s->n));
    lt_tensor values = lt_trial_random(trial, LT_F32, s->layout, 2, indices.shape);
    lt_tensor out = lt_trial_blank(trial, LT_F32, s->layout, 2, source.shape);
    lt_run(&trial->ctx, &(lt_call){LT_OP_SCATTER, {source, indices, values}, {out}});
    lt_trial_expect(trial, "scatter", out, LT_EXACT);
    for (int i = 0; i < 2; i++) {
        out = lt_trial_blank(trial, source.dtype, s->layout, 2, indices.shape);
        lt_run(&trial->ctx, &(lt_call){LT_OP_GATHER, {source, indices}, {out}});
        lt_trial_expect(trial, "gather", out, LT_EXACT);
        source.dtype = LT_I32; // large integers, which float32 cannot hold
    }
}

const lt_op_case lt_layout_cases[] = {
    LT_QUICK_CASE("copy/dense", copy, LT_DENSE, LT_DENSE, 2, {3, 37}),
    LT_CASE("copy/scalar", copy, LT_DENSE, LT_DENSE, 0),
    LT_CASE("copy/padded", copy, LT_PADDED, LT_SPACED, 3, {2, 3, 33}),
    LT_CASE("copy/transposed", copy, LT_TRANSPOSED, LT_PADDED, 2, {35, 41}),
    LT_CASE("copy/stepped", copy, LT_STEPPED, LT_TRANSPOSED, 3, {3, 5, 7}),
    LT_CASE("copy/packed", copy, LT_PACKED, LT_DENSE, 2, {67, 19}),
    LT_CASE("copy/packed window", copy, LT_PACKED_WINDOW, LT_STEPPED, 2, {21, 35}),
    {"copy/views", false, copy_views},
    LT_CASE("copy/float16 ties", convert, LT_F32, LT_F16, 0,
            {0x1.002p0, 0x1.006p0, 0x1.00201p0, 0x1p-25, 0x3p-25, 0x1.ffcp-15, 65519, -0.0,
             INFINITY, -INFINITY, NAN}),
    LT_CASE("copy/bfloat16 ties", convert, LT_F32, LT_BF16, 0,
            {0x1.01p0, 0x1.03p0, 0x1.0101p0, 1e-40, 3e38, INFINITY, -INFINITY, NAN}),
    LT_CASE("copy/from float16", convert, LT_F16, LT_F32, 0, {0x1p-24, 65504, -INFINITY, NAN}),
    LT_QUICK_CASE("copy/float16 overflows", convert, LT_F32, LT_F16, LT_FAULT_OVERFLOW,
                  {1, 70000, -65520}),
    LT_CASE("copy/bfloat16 overflows", convert, LT_F32, LT_BF16, LT_FAULT_OVERFLOW, {3.4e38}),
    LT_CASE("copy/bfloat16 overflows float16", convert, LT_BF16, LT_F16, LT_FAULT_OVERFLOW, {1e5}),
    LT_CASE("copy/int32 overflows float16", convert, LT_I32, LT_F16, LT_FAULT_OVERFLOW, {1e5}),
    LT_CASE("copy/int32 saturates", convert, LT_F32, LT_I32, 0,
            {1.9, -1.9, 0x1p31, -0x1p31, 3e9, -3e9, INFINITY, -INFINITY, NAN}),
    LT_CASE("copy/large integers", convert, LT_I32, LT_I32, 0, {16777217, INT32_MAX, INT32_MIN}),
    {"pack/parts", false, pack_parts},
    LT_QUICK_CASE("index_select/embeddings", take, LT_PACKED, LT_DENSE, 2, {70, 33}, 0, 9),
    LT_CASE("index_select/packed columns", take, LT_PACKED, LT_PADDED, 2, {21, 40}, 1, 7),
    LT_CASE("index_select/packed window", take, LT_PACKED_WINDOW, LT_DENSE, 2, {19, 40}, 1, 50),
    LT_CASE("index_select/vector", take, LT_DENSE, LT_DENSE, 1, {11}, 0, 300),
    LT_CASE("index_select/middle axis", take, LT_STEPPED, LT_TRANSPOSED, 3, {3, 8, 5}, 1, 4),
    LT_CASE("index_select/bad indices", take, LT_PADDED, LT_PADDED, 2, {5, 19}, 0, 4, true),
    LT_CASE("index_select/bad packed", take, LT_PACKED, LT_DENSE, 2, {5, 19}, 0, 4, true),
    LT_CASE("index_select/empty axis", take, LT_DENSE, LT_DENSE, 2, {0, 3}, 0, 2, true),
    LT_QUICK_CASE("index_put/rows", put, LT_DENSE, LT_PADDED, 2, {10, 37}, 0, 6),
    LT_CASE("index_put/last axis", put, LT_TRANSPOSED, LT_STEPPED, 3, {2, 3, 20}, 2, 7),
    LT_CASE("index_put/bad indices", put, LT_DENSE, LT_DENSE, 2, {7, 5}, 0, 4, true),
    LT_QUICK_CASE("gather/repeats", by_row, LT_DENSE, 3, 9, 300),
    LT_CASE("gather/padded", by_row, LT_PADDED, 5, 301, 7),
    LT_CASE("gather/shared indices", by_row, LT_DENSE, 4, 33, 5, .shared = true),
    LT_CASE("gather/no indices", by_row, LT_DENSE, 2, 5, 0),
    LT_CASE("gather/bad indices", by_row, LT_PADDED, 3, 17, 4, true),
    {0},
};
