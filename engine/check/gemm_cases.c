// Products: plain, batched and grouped, in every stored type, and their epilogues.
#include "check/trial.h"

typedef enum {
    BARE,
    BIAS,         // product + a row
    BIAS_GELU,    // as an MLP's first projection
    RESIDUAL,     // product + bias + what the output holds
    ADDED,        // product + what the output holds
    BROADCASTS,   // a scalar, a row, a column, a whole and a transposed input; three outputs
    FOLD_ROWS,    // the tile itself, and a sum, max and min for each column
    FOLD_COLUMNS, // for each row, and for each batch
    FOLD_ALL,     // for everything, and nothing stored
} epilogue_kind;

typedef struct {
    int64_t m, n, k;
    lt_layout b, a, out;
    epilogue_kind epilogue;
    int64_t batches; // or groups; 0 for a plain product
    lt_grouping along;
    double ends[6];
    int32_t faults;
    bool shared_b; // every batch has the same
    bool hinted;
    int32_t offset_multiple;
} product_setup;

// A card multiplies by a packed 16-bit matrix in that type. We make `a` exact in that type, so that
// the tolerance can be as tight as float32's.
static lt_tensor left_operand(lt_trial *trial, const product_setup *s, lt_dtype dtype) {
    bool batched = s->along == LT_ALONG_N || (s->along == LT_UNGROUPED && s->batches);
    const int64_t shape[] = {batched ? s->batches : 1, s->m, s->k};
    lt_dtype exact = trial->on_cpu || s->b < LT_PACKED ? LT_F32 : dtype;
    return lt_trial_tensor(trial, lt_trial_noise(trial, shape[0] * s->m * s->k, 1, exact), LT_F32,
                           s->a, 2 + batched, shape + !batched);
}

static lt_gemm_arguments operands(lt_trial *trial, const product_setup *s, lt_dtype dtype) {
    bool batched = s->along == LT_ALONG_M || (s->along == LT_UNGROUPED && s->batches);
    const int64_t shape[] = {s->batches, s->k, s->n};
    lt_gemm_arguments gemm = {.a = left_operand(trial, s, dtype),
                              .along = s->along,
                              .offset_multiple = s->offset_multiple};
    gemm.b = lt_trial_random(trial, dtype, s->b, 2 + batched, shape + !batched);
    if (s->shared_b)
        gemm.b.strides[0] = 0;
    if (s->along != LT_UNGROUPED)
        gemm.offsets = lt_trial_tensor(trial, s->ends, LT_I32, LT_DENSE, 1, &s->batches);
    return gemm;
}

static void add_bias(lt_trial *trial, epilogue_kind kind, lt_gemm_arguments *gemm,
                     lt_program *program) {
    const lt_tensor *out = &gemm->outputs[0];
    gemm->inputs[0] = kind == ADDED
                          ? *out
                          : lt_trial_random(trial, LT_F32, LT_DENSE, 1, &out->shape[out->rank - 1]);
    *program = (lt_program){.inputs = kind == RESIDUAL ? 3 : 2, .outputs = 1};
    int result = lt_program_apply(program, LT_FN_ADD, 0, 1, 0);
    if (kind == BIAS_GELU)
        result = lt_program_apply(program, LT_FN_GELU_TANH, result, 0, 0);
    if (kind == RESIDUAL) {
        gemm->inputs[1] = *out;
        result = lt_program_apply(program, LT_FN_ADD, 2, result, 0);
    }
    program->results[0] = (uint8_t)result;
}

static void add_broadcasts(lt_trial *trial, lt_gemm_arguments *gemm, lt_program *program) {
    const lt_tensor *out = &gemm->outputs[0];
    int64_t m = out->shape[out->rank - 2], n = out->shape[out->rank - 1];
    gemm->inputs[0] = lt_trial_random(trial, LT_F32, LT_DENSE, 0, NULL);
    gemm->inputs[1] = lt_trial_random(trial, LT_F32, LT_PADDED, LT_SHAPE(n));
    gemm->inputs[2] = lt_trial_random(trial, LT_F32, LT_PADDED, LT_SHAPE(m, 1));
    gemm->inputs[3] = lt_trial_random(trial, LT_F32, LT_PADDED, out->rank, out->shape);
    gemm->inputs[4] = lt_trial_random(trial, LT_F32, LT_TRANSPOSED, LT_SHAPE(m, n));
    gemm->outputs[1] = lt_trial_blank(trial, LT_F32, LT_PADDED, out->rank, out->shape);
    gemm->outputs[2] = lt_trial_blank(trial, LT_F32, LT_DENSE, out->rank, out->shape);
    *program = (lt_program){.inputs = 6, .outputs = 3};
    int scaled = lt_program_apply(program, LT_FN_MULTIPLY_ADD, 0, 1, 2);
    int mixed = lt_program_apply(program, LT_FN_MULTIPLY_ADD, 4, 3, scaled);
    int floor = lt_program_apply(program, LT_FN_MULTIPLY, 5, lt_program_constant(program, 2), 0);
    program->results[0] = (uint8_t)lt_program_apply(program, LT_FN_MAXIMUM, mixed, floor, 0);
    program->results[1] = (uint8_t)lt_program_apply(program, LT_FN_SIGMOID, scaled, 0, 0);
}

// Each destination starts with noise, which the kernel must combine its results with.
static void add_folds(lt_trial *trial, epilogue_kind kind, lt_gemm_arguments *gemm,
                      lt_epilogue *epilogue) {
    lt_tensor kept = gemm->outputs[0];
    for (int axis = 0; axis < kept.rank; axis++)
        if (kind == FOLD_ALL || (kind == FOLD_COLUMNS) == (axis == kept.rank - 1))
            kept.shape[axis] = 1;
    int stored = kind != FOLD_ALL;
    epilogue->program = (lt_program){.inputs = 1, .outputs = (uint8_t)(stored + 3)};
    int negated = lt_program_apply(&epilogue->program, LT_FN_NEGATE, 0, 0, 0);
    for (int i = 0; i < 3; i++) {
        epilogue->reductions[stored + i] = LT_SUM + i;
        epilogue->program.results[stored + i] = (uint8_t)(i == 1 ? negated : 0);
        gemm->outputs[stored + i] =
            lt_trial_random(trial, LT_F32, i ? LT_PADDED : LT_DENSE, kept.rank, kept.shape);
    }
}

static void add_hints(lt_epilogue *epilogue) {
    for (int i = 0; i < LT_PROGRAM_INPUTS; i++)
        epilogue->loads[i] = epilogue->stores[i % LT_PROGRAM_OUTPUTS] =
            (lt_transport){i % 2 ? LT_TRANSPORT_DIRECT : LT_TRANSPORT_STAGED, 128 >> i % 3};
}

// Adds the outputs and the epilogue. Returns the product's elements.
static int64_t complete(lt_trial *trial, const product_setup *s, lt_gemm_arguments *gemm,
                        lt_epilogue *epilogue) {
    bool batched = s->batches && (s->along == LT_UNGROUPED || s->along == LT_ALONG_K);
    const int64_t shape[] = {batched ? s->batches : 1, s->m, s->n};
    int64_t count = shape[0] * s->m * s->n;
    bool holds = s->epilogue == RESIDUAL || s->epilogue == ADDED;
    double *held = holds ? lt_trial_noise(trial, count, 1, LT_F32) : NULL;
    gemm->outputs[0] = lt_trial_tensor(trial, held, LT_F32, s->out, 2 + batched, shape + !batched);
    *epilogue = (lt_epilogue){0};
    gemm->epilogue = s->epilogue == BARE ? NULL : epilogue;
    if (s->epilogue >= FOLD_ROWS)
        add_folds(trial, s->epilogue, gemm, epilogue);
    else if (s->epilogue == BROADCASTS)
        add_broadcasts(trial, gemm, &epilogue->program);
    else if (s->epilogue != BARE)
        add_bias(trial, s->epilogue, gemm, &epilogue->program);
    if (s->hinted)
        add_hints(epilogue);
    return count;
}

// The tolerance of a product. One chain of k roundings, each of a sum near sqrt(k) / 3, is off by a
// tenth of it, and TF32 by ten times it or more. The tolerances of summed products add up.
static lt_tolerance sums_of(int64_t k, int64_t summed) {
    return (lt_tolerance){(2e-7 * (double)k + 2e-6) * (sqrt((double)summed) + (double)summed / 50),
                          1e-5};
}

static void product(lt_trial *trial, const void *setup) {
    const product_setup *s = setup;
    trial->faults = s->faults;
    for (lt_dtype dtype = LT_F32; dtype <= LT_BF16; dtype++) {
        lt_epilogue epilogue;
        lt_gemm_arguments gemm = operands(trial, s, dtype);
        int64_t count = complete(trial, s, &gemm, &epilogue);
        lt_gemm(&trial->ctx, &gemm);
        for (int i = 0; i < lt_max(epilogue.program.outputs, 1); i++) {
            int64_t summed =
                epilogue.reductions[i] == LT_SUM ? count / lt_elements(&gemm.outputs[i]) : 1;
            lt_trial_expect(trial, lt_dtype_name(dtype), gemm.outputs[i], sums_of(s->k, summed));
        }
    }
}

static void many_experts(lt_trial *trial, const void *setup) {
    (void)setup;
    enum { EXPERTS = 70, ROWS = 6, DEPTH = 8 };
    static const int chosen[ROWS] = {3, 32, 35, 35, 64, 69};
    double ends[EXPERTS] = {0};
    for (int expert = 0; expert < EXPERTS; expert++)
        for (int row = 0; row < ROWS; row++)
            ends[expert] += chosen[row] <= expert;
    lt_gemm_arguments gemm = {
        lt_trial_random(trial, LT_F32, LT_DENSE, LT_SHAPE(ROWS, DEPTH)),
        lt_trial_random(trial, LT_F32, LT_PACKED_TRANSPOSED, LT_SHAPE(EXPERTS, DEPTH, 3)),
        .along = LT_ALONG_M,
        .offsets = lt_trial_tensor(trial, ends, LT_I32, LT_DENSE, LT_SHAPE(EXPERTS))};
    lt_trial_expect(trial, "the product", lt_gemm(&trial->ctx, &gemm), sums_of(DEPTH, 1));
}

static lt_tensor bare(lt_trial *trial, lt_tensor a, lt_tensor b) {
    return lt_gemm(&trial->ctx, &(lt_gemm_arguments){a, b});
}

typedef product_setup fusion_setup, subsets_setup, storage_setup, groups_setup, folds_setup;

// An epilogue has the bits of a map after the product, and no hint changes them.
static void fusion(lt_trial *trial, const void *setup) {
    lt_epilogue epilogue;
    lt_gemm_arguments gemm = operands(trial, setup, LT_BF16);
    complete(trial, setup, &gemm, &epilogue);
    lt_tensor inputs[LT_PROGRAM_INPUTS] = {bare(trial, gemm.a, gemm.b)};
    lt_tensor unfused[LT_PROGRAM_OUTPUTS] = {0};
    memcpy(inputs + 1, gemm.inputs, sizeof gemm.inputs);
    lt_run_program(&trial->ctx, &epilogue.program, inputs, unfused);
    lt_gemm(&trial->ctx, &gemm);
    for (int i = 0; i < epilogue.program.outputs; i++) {
        lt_trial_ignore(trial, gemm.outputs[i]);
        if (trial->keeps_bits) // cuBLAS may choose another algorithm for another output
            lt_trial_same(trial, "the fused output", gemm.outputs[i], unfused[i]);
    }
}

static void subsets(lt_trial *trial, const void *setup) {
    static const int64_t slices[][3] = {{0, 1, 1}, {5, 2, 1}, {3, 7, 1}, {1, 17, 1}, {20, 6, -3}};
    if (!trial->keeps_bits)
        return;
    lt_gemm_arguments gemm = operands(trial, setup, LT_BF16);
    lt_tensor whole = lt_gemm(&trial->ctx, &gemm);
    for (int i = 0; i < LT_COUNT(slices); i++) {
        const int64_t *cut = slices[i];
        lt_trial_same(trial, "some rows",
                      bare(trial, lt_slice(gemm.a, 0, cut[0], cut[1], cut[2]), gemm.b),
                      lt_slice(whole, 0, cut[0], cut[1], cut[2]));
        lt_trial_same(trial, "some columns",
                      bare(trial, gemm.a, lt_slice(gemm.b, 1, cut[0], cut[1], cut[2])),
                      lt_slice(whole, 1, cut[0], cut[1], cut[2]));
    }
}

// The product has the same bits for b in every layout and type, and for a in every layout.
static void storage(lt_trial *trial, const void *setup) {
    const storage_setup *s = setup;
    if (!trial->on_cpu)
        return;
    double *a = lt_trial_noise(trial, s->m * s->k, 1, LT_F32);
    double *b = lt_trial_noise(trial, s->k * s->n, 1, LT_F32);
    for (int64_t i = 0; i < s->k * s->n; i++)
        b[i] = round(b[i] * 128) / 128; // exact in both 16-bit types
    lt_tensor first = LT_NO_TENSOR;
    for (lt_layout layout = LT_DENSE; layout <= LT_PACKED_WINDOW; layout++)
        for (lt_dtype dtype = LT_F32; dtype <= LT_BF16; dtype++) {
            lt_tensor left = lt_trial_tensor(trial, a, LT_F32, (layout + dtype) % LT_PACKED,
                                             LT_SHAPE(s->m, s->k));
            lt_tensor out =
                bare(trial, left, lt_trial_tensor(trial, b, dtype, layout, LT_SHAPE(s->k, s->n)));
            first = lt_present(&first) ? first : out;
            lt_trial_same(trial, lt_dtype_name(dtype), out, first);
        }
}

// Each group has the bits of its own plain product.
static void groups(lt_trial *trial, const void *setup) {
    const groups_setup *s = setup;
    if (!trial->keeps_bits)
        return;
    lt_gemm_arguments gemm = operands(trial, s, LT_F32);
    lt_tensor whole = lt_gemm(&trial->ctx, &gemm);
    for (int64_t group = 0, start = 0; group < s->batches; start = (int64_t)s->ends[group++]) {
        int64_t count = (int64_t)s->ends[group] - start;
        lt_tensor a = s->along == LT_ALONG_N
                          ? lt_select(gemm.a, 0, group)
                          : lt_slice(gemm.a, s->along == LT_ALONG_K, start, count, 1);
        lt_tensor b = s->along == LT_ALONG_M
                          ? lt_select(gemm.b, 0, group)
                          : lt_slice(gemm.b, s->along == LT_ALONG_N, start, count, 1);
        lt_tensor part = s->along == LT_ALONG_K
                             ? lt_select(whole, 0, group)
                             : lt_slice(whole, s->along == LT_ALONG_N, start, count, 1);
        lt_trial_same(trial, "a group", part, bare(trial, a, b));
    }
}

static lt_tensor summed(lt_trial *trial, lt_tensor a, lt_tensor b, int kept_axis) {
    lt_epilogue epilogue = {{.inputs = 1, .outputs = 1}, {LT_SUM}};
    lt_tensor total = lt_full(&trial->ctx, 0.25F,
                              LT_SHAPE(kept_axis ? 1 : a.shape[0], kept_axis ? b.shape[1] : 1));
    return lt_gemm(&trial->ctx,
                   &(lt_gemm_arguments){a, b, .epilogue = &epilogue, .outputs = {total}});
}

// A row's sum does not depend on the other rows, nor a column's on the other columns.
static void folds(lt_trial *trial, const void *setup) {
    if (!trial->keeps_bits)
        return;
    lt_gemm_arguments gemm = operands(trial, setup, LT_F32);
    lt_trial_same(trial, "some rows' sums", summed(trial, lt_slice(gemm.a, 0, 3, 2, 1), gemm.b, 0),
                  lt_slice(summed(trial, gemm.a, gemm.b, 0), 0, 3, 2, 1));
    lt_trial_same(trial, "some columns' sums",
                  summed(trial, gemm.a, lt_slice(gemm.b, 1, 3, 2, 1), 1),
                  lt_slice(summed(trial, gemm.a, gemm.b, 1), 1, 3, 2, 1));
}

#define WEIGHT LT_PACKED_TRANSPOSED

const lt_op_case lt_gemm_cases[] = {
    LT_QUICK_CASE("gemm/weight", product, 19, 80, 64, WEIGHT),
    LT_QUICK_CASE("gemm/one row", product, 1, 67, 131, WEIGHT),
    LT_CASE("gemm/one element", product, 1, 1, 1, WEIGHT),
    LT_CASE("gemm/few rows", product, 5, 200, 530, WEIGHT, LT_SPACED, LT_SPACED),
    LT_CASE("gemm/ragged", product, 37, 53, 29, WEIGHT, LT_PADDED, LT_PADDED),
    LT_CASE("gemm/large", product, 133, 141, 270, WEIGHT),
    LT_CASE("gemm/deep", product, 7, 18, 2101, WEIGHT),
    LT_CASE("gemm/aligned part of a weight", product, 9, 70, 40, LT_PACKED_ALIGNED),
    LT_CASE("gemm/window of a weight", product, 9, 35, 43, LT_PACKED_WINDOW),
    LT_CASE("gemm/one column of a weight", product, 3, 1, 300, LT_PACKED_WINDOW),
    LT_CASE("gemm/weight backward", product, 9, 35, 83, LT_PACKED),
    LT_QUICK_CASE("gemm/operand", product, 7, 33, 45, LT_DENSE),
    LT_CASE("gemm/transposed", product, 21, 18, 37, LT_TRANSPOSED, LT_TRANSPOSED, LT_PADDED),
    LT_CASE("gemm/stepped", product, 6, 19, 23, LT_STEPPED, LT_STEPPED),
    LT_CASE("gemm/outer product", product, 17, 19, 1, LT_PADDED, LT_PADDED),
    LT_CASE("gemm/nothing to sum", product, 3, 20, 0),
    LT_CASE("gemm/nothing to sum, with a bias", product, 3, 20, 0, .epilogue = BIAS_GELU),
    LT_QUICK_CASE("gemm/batched", product, 5, 18, 21, LT_DENSE, .batches = 3),
    LT_CASE("gemm/batched views", product, 4, 7, 33, LT_TRANSPOSED, LT_STEPPED, LT_PADDED, BIAS, 3),
    LT_CASE("gemm/batched weights", product, 3, 20, 24, WEIGHT, .batches = 4),
    LT_CASE("gemm/one b for a batch", product, 3, 20, 9, WEIGHT, .batches = 3, .shared_b = true),
    LT_CASE("gemm/bias", product, 2, 96, 32, WEIGHT, .epilogue = BIAS),
    LT_QUICK_CASE("gemm/bias and gelu", product, 7, 50, 33, WEIGHT, .epilogue = BIAS_GELU),
    LT_QUICK_CASE("gemm/residual", product, 8, 48, 40, WEIGHT, .epilogue = RESIDUAL),
    LT_CASE("gemm/deep residual", product, 13, 35, 1100, WEIGHT, .out = LT_PADDED, RESIDUAL),
    LT_QUICK_CASE("gemm/added", product, 8, 48, 40, WEIGHT, .epilogue = ADDED),
    LT_CASE("gemm/added in groups", product, 9, 21, 40, WEIGHT, .out = LT_PADDED, ADDED, 2,
            LT_ALONG_M, {2, 9}),
    LT_CASE("gemm/broadcasts", product, 14, 37, 20, LT_DENSE, .epilogue = BROADCASTS),
    LT_CASE("gemm/batched broadcasts", product, 3, 18, 5, .epilogue = BROADCASTS, 2),
    LT_CASE("gemm/hints", product, 23, 37, 20, WEIGHT, .epilogue = BROADCASTS, .hinted = true),
    LT_QUICK_CASE("gemm/fold rows", product, 37, 35, 12, WEIGHT, .epilogue = FOLD_ROWS),
    LT_CASE("gemm/fold many rows", product, 300, 70, 40, WEIGHT, .epilogue = FOLD_ROWS),
    LT_CASE("gemm/fold columns", product, 9, 1100, 70, WEIGHT, .epilogue = FOLD_COLUMNS),
    LT_CASE("gemm/fold all", product, 70, 150, 70, LT_DENSE, .epilogue = FOLD_ALL),
    LT_CASE("gemm/fold batches' rows", product, 5, 19, 7, .epilogue = FOLD_ROWS, 3),
    LT_CASE("gemm/fold batches' columns", product, 5, 19, 7, .epilogue = FOLD_COLUMNS, 3),
    LT_CASE("gemm/fold nothing summed", product, 5, 19, 0, .epilogue = FOLD_ALL),
    LT_QUICK_CASE("gemm/along m", product, 23, 18, 20, .batches = 5, LT_ALONG_M, {0, 1, 1, 16, 23}),
    LT_QUICK_CASE("gemm/experts", product, 40, 64, 33, WEIGHT, .epilogue = BIAS_GELU, 4, LT_ALONG_M,
                  {7, 7, 40, 40}),
    LT_QUICK_CASE("gemm/experts decoding", product, 5, 18, 264, WEIGHT, .batches = 4, LT_ALONG_M,
                  {1, 1, 4, 5}),
    LT_CASE("gemm/experts decoding, added", product, 3, 33, 8, WEIGHT, LT_SPACED, LT_PADDED, ADDED,
            6, LT_ALONG_M, {0, 0, 2, 2, 3, 3}),
    LT_CASE("gemm/experts decoding, offsets fall", product, 6, 5, 16, WEIGHT, .batches = 4,
            LT_ALONG_M, {-2, 4, 1, 6}, LT_FAULT_OFFSETS),
    LT_CASE("gemm/experts decoding, offsets stop short", product, 6, 5, 16, WEIGHT, .batches = 2,
            LT_ALONG_M, {2, 4}, LT_FAULT_OFFSETS),
    {"gemm/more experts than a warp has lanes", false, many_experts},
    LT_CASE("gemm/along m, tall groups", product, 200, 70, 9, WEIGHT, .batches = 4, LT_ALONG_M,
            {65, 65, 193, 200}),
    LT_CASE("gemm/along m, broadcasts", product, 11, 19, 6, LT_TRANSPOSED, LT_PADDED, LT_PADDED,
            BROADCASTS, 3, LT_ALONG_M, {4, 4, 11}),
    LT_CASE("gemm/along m, folded", product, 11, 19, 6, .epilogue = FOLD_ROWS, 3, LT_ALONG_M,
            {4, 4, 11}),
    LT_QUICK_CASE("gemm/along n", product, 5, 41, 20, .batches = 5, LT_ALONG_N, {0, 3, 3, 37, 41}),
    LT_CASE("gemm/along n, packed", product, 7, 90, 19, WEIGHT, .epilogue = BROADCASTS, 4,
            LT_ALONG_N, {17, 17, 90, 90}),
    LT_CASE("gemm/along n, folded", product, 7, 30, 9, .epilogue = FOLD_COLUMNS, 3, LT_ALONG_N,
            {17, 17, 30}),
    LT_QUICK_CASE("gemm/along k", product, 5, 19, 50, .batches = 5, LT_ALONG_K, {0, 1, 1, 34, 50}),
    LT_CASE("gemm/heads' contributions", product, 7, 48, 48, WEIGHT, .batches = 3, LT_ALONG_K,
            {16, 32, 48}, .offset_multiple = 16),
    LT_CASE("gemm/along k, whole pieces and none", product, 9, 21, 88, WEIGHT, .batches = 4,
            LT_ALONG_K, {8, 8, 80, 88}, .offset_multiple = 8),
    LT_QUICK_CASE("gemm/experts with many rows", product, 150, 72, 72, WEIGHT, .batches = 4,
                  LT_ALONG_M, {3, 3, 140, 150}),
    LT_QUICK_CASE("gemm/experts backward", product, 40, 24, 16, LT_PACKED, .batches = 3, LT_ALONG_M,
                  {0, 33, 40}),
    LT_CASE("gemm/large tiles", product, 300, 136, 72, WEIGHT, .epilogue = ADDED, 2, LT_ALONG_M,
            {131, 300}),
    LT_CASE("gemm/strips of a wide weight", product, 3, 4200, 16, WEIGHT, .batches = 2, LT_ALONG_N,
            {2100, 4200}),
    LT_QUICK_CASE("gemm/transports", product, 35, 72, 8, .epilogue = BROADCASTS, .hinted = true),
    LT_CASE("gemm/along k, broadcasts", product, 4, 21, 30, WEIGHT, LT_PADDED, LT_PADDED,
            BROADCASTS, 4, LT_ALONG_K, {9, 9, 30, 30}),
    LT_CASE("gemm/along k, folded", product, 4, 21, 30, .epilogue = FOLD_ALL, 3, LT_ALONG_K,
            {9, 9, 30}),
    LT_CASE("gemm/offsets fall", product, 12, 7, 5, .batches = 4, LT_ALONG_M, {-2, 8, 3, 12},
            LT_FAULT_OFFSETS),
    LT_CASE("gemm/offsets overshoot", product, 3, 12, 5, .batches = 3, LT_ALONG_N, {5, 1e9, 1e9},
            LT_FAULT_OFFSETS),
    LT_CASE("gemm/offsets stop short", product, 3, 7, 12, .batches = 2, LT_ALONG_K, {5, 9},
            LT_FAULT_OFFSETS),
    LT_CASE("gemm/bits when fused", fusion, 23, 37, 300, WEIGHT, .epilogue = BROADCASTS,
            .hinted = true),
    LT_CASE("gemm/bits with a bias", fusion, 7, 50, 33, WEIGHT, .epilogue = BIAS_GELU),
    LT_CASE("gemm/bits with a residual", fusion, 7, 50, 600, WEIGHT, .epilogue = RESIDUAL),
    LT_CASE("gemm/bits of parts of a weight", subsets, 40, 70, 600, WEIGHT),
    LT_CASE("gemm/bits of parts of an operand", subsets, 25, 37, 300, LT_DENSE),
    LT_CASE("gemm/bits in any storage", storage, 7, 19, 290),
    LT_CASE("gemm/bits in any storage, of more rows", storage, 41, 11, 40),
    LT_CASE("gemm/bits of parts of a weight backward", subsets, 70, 270, 270, LT_PACKED),
    LT_CASE("gemm/bits backward along k", groups, 9, 19, 400, LT_PACKED, .batches = 2, LT_ALONG_K,
            {101, 400}),
    LT_CASE("gemm/bits along m", groups, 20, 19, 290, .batches = 3, LT_ALONG_M, {1, 1, 20}),
    LT_CASE("gemm/bits along n", groups, 7, 40, 290, WEIGHT, .batches = 2, LT_ALONG_N, {19, 40}),
    LT_CASE("gemm/bits along k", groups, 7, 19, 700, WEIGHT, .batches = 2, LT_ALONG_K, {101, 700}),
    LT_CASE("gemm/bits of sums", folds, 150, 300, 30, WEIGHT),
    {0},
};
