#include "properties.h"

static lt_tensor transposed(lt_tensor matrix) {
    return lt_transpose(matrix, 0, 1);
}

// The same matrix, stored by columns.
static lt_tensor by_columns(trial *t, lt_tensor matrix, lt_dtype dtype) {
    return transposed(lt_clone(t->ctx, transposed(matrix), dtype));
}

static lt_tensor product(lt_context *ctx, lt_tensor a, lt_tensor b) {
    return lt_gemm(ctx, &(lt_gemm_arguments){.a = a, .b = b});
}

// One size at a time goes past a block's, which keeps the products small.
static lt_gemm_size pick_size(trial *t) {
    lt_gemm_size size = {pick(t, 1, 18), pick(t, 1, 70), pick(t, 1, 40)};
    if (t->round % 16 == 0) // enough rows that b is packed for them
        size.m = pick(t, 792, 820), size.k = pick(t, 1, 280);
    else if (t->round % 4 == 0)
        size.m = pick(t, 30, 300);
    else if (t->round % 4 == 1)
        size.n = pick(t, 130, 600), size.m = pick(t, 1, t->round % 8 == 1 ? 4 : 18);
    else if (t->round % 4 == 2)
        size.k = pick(t, 250, 560);
    else
        size = (lt_gemm_size){pick(t, 1, 50), pick(t, 60, 140), pick(t, 257, 280)};
    return size;
}

void products_ignore_layout_and_batch(trial *t) {
    lt_context *ctx = t->ctx;
    lt_gemm_size size = pick_size(t);
    lt_dtype dtype = pick_float_type(t);
    lt_tensor a = noise(t, 1, LT_SHAPE(size.m, size.k));
    lt_tensor b = lt_clone(ctx, noise(t, 1, LT_SHAPE(size.k, size.n)), dtype);
    lt_tensor whole = product(t->alone, a, lt_clone(ctx, b, LT_F32));
    lt_tensor weights = transposed(packed(t, transposed(b), dtype, pick(t, 0, 1) * pick(t, 0, 70)));

    expect_same_bits(t, "plain", product(ctx, a, b), whole);
    expect_same_bits(t, "by columns",
                     product(ctx, by_columns(t, a, LT_F32), by_columns(t, b, dtype)), whole);
    expect_same_bits(t, "packed", product(ctx, a, weights), whole);
    expect_same_bits(t, "packed the other way",
                     product(ctx, a, packed(t, b, dtype, pick(t, 0, 40))), whole);

    int64_t row = pick(t, 0, size.m - 1), rows = pick(t, 1, lt_min(size.m - row, 5));
    lt_tensor few = lt_slice(a, 0, row, rows, 1), theirs = lt_slice(whole, 0, row, rows, 1);
    expect_close(t, "reference", theirs, product(t->reference, few, b), 2e-5F);
    expect_same_bits(t, "some rows", product(ctx, few, weights), theirs);
    int64_t column = pick(t, 0, size.n - 1);
    expect_same_bits(t, "one column", product(ctx, a, lt_slice(weights, 1, column, 1, 1)),
                     lt_slice(whole, 1, column, 1, 1));
    expect_same_bits(t, "columns backwards",
                     product(ctx, few, lt_slice(weights, 1, column, column / 2 + 1, -2)),
                     lt_slice(theirs, 1, column, column / 2 + 1, -2));
}

void groups_are_separate_products(trial *t) {
    lt_context *ctx = t->ctx;
    lt_grouping along = t->round % 4;
    int64_t groups = pick(t, 1, 9), m = pick(t, 1, 40), n = pick(t, 1, 90);
    int64_t k = pick(t, 1, along == LT_ALONG_K ? 600 : 60);
    bool several_a = along == LT_UNGROUPED || along == LT_ALONG_N;
    bool several_b = along == LT_UNGROUPED || along == LT_ALONG_M;
    lt_tensor a = several_a ? noise(t, 1, LT_SHAPE(groups, m, k)) : noise(t, 1, LT_SHAPE(m, k));
    lt_tensor b = noise(t, 1, LT_SHAPE(several_b ? groups * n : n, k));
    b = packed(t, b, pick_float_type(t), 0);
    b = several_b ? lt_transpose(lt_split_axis(b, 0, n), 1, 2) : transposed(b);

    int64_t length = along == LT_ALONG_M ? m : along == LT_ALONG_N ? n : k;
    int32_t ends[10] = {0};
    for (int64_t group = 1; group <= groups; group++)
        ends[group] = (int32_t)pick(t, group < groups ? ends[group - 1] : length, length);
    lt_gemm_arguments call = {a, b, .along = along};
    if (along != LT_UNGROUPED)
        call.offsets = lt_upload(ctx, ends + 1, LT_I32, LT_SHAPE(groups));
    lt_tensor all = lt_gemm(ctx, &call);

    for (int64_t group = 0; group < groups && !lt_failed(ctx); group++) {
        int64_t first = ends[group], count = ends[group + 1] - first;
        lt_tensor left =
            several_a ? lt_select(a, 0, group) : lt_slice(a, along == LT_ALONG_K, first, count, 1);
        lt_tensor right =
            several_b ? lt_select(b, 0, group) : lt_slice(b, along == LT_ALONG_N, first, count, 1);
        lt_tensor part = all.rank == 3 ? lt_select(all, 0, group)
                                       : lt_slice(all, along == LT_ALONG_N, first, count, 1);
        expect_same_bits(t, "a group", part, product(t->alone, left, lt_clone(ctx, right, LT_F32)));
    }
}

// Large enough for the threads to share many groups at once. Even rounds have more groups than one
// wave takes, and odd ones more rows, with a group that goes alone. The experts' rows overlap.
void experts_are_separate_products(trial *t) {
    enum { MOST_GROUPS = 80 };
    const bool many = t->round % 2 == 0;
    const int64_t groups = many ? MOST_GROUPS : 5, n = many ? pick(t, 260, 280) : pick(t, 9, 20);
    const int64_t k = many ? 1600 : 16000;
    int32_t ends[MOST_GROUPS + 1] = {0};
    for (int64_t group = 0; group < groups; group++) {
        int64_t rows = many ? pick(t, 0, 9) > 0 : group == 1 ? 140 : pick(t, 40, 50);
        ends[group + 1] = ends[group] + (int32_t)rows;
    }
    lt_tensor a = noise(t, 1, LT_SHAPE(ends[groups], k));
    lt_tensor b = packed(t, noise(t, 1, LT_SHAPE(n + groups, k)), pick_float_type(t), 0);
    b = lt_unsqueeze(transposed(lt_slice(b, 0, 0, n, 1)), 0);
    b.shape[0] = groups;
    b.strides[0] = k;
    lt_tensor offsets = lt_upload(t->ctx, ends + 1, LT_I32, LT_SHAPE(groups));
    lt_tensor all =
        lt_gemm(t->ctx, &(lt_gemm_arguments){a, b, .along = LT_ALONG_M, .offsets = offsets});
    for (int64_t group = 0; group < groups && !lt_failed(t->ctx); group++) {
        int64_t first = ends[group], count = ends[group + 1] - first;
        expect_same_bits(
            t, "an expert", lt_slice(all, 0, first, count, 1),
            product(t->alone, lt_slice(a, 0, first, count, 1), lt_select(b, 0, group)));
    }
}

void epilogues_are_maps_and_reductions(trial *t) {
    lt_context *ctx = t->ctx;
    lt_gemm_size size = pick_size(t);
    lt_reduction reduction = LT_SUM + t->round % 3;
    float start = reduction == LT_SUM ? 0 : reduction == LT_MAX ? -INFINITY : INFINITY;
    lt_epilogue epilogue = {{.inputs = 3, .outputs = 4}, {0, reduction, reduction, reduction}};
    lt_program *program = &epilogue.program;
    int biased = lt_program_apply(program, LT_FN_ADD, 0, 1, 0);
    int activated = lt_program_apply(program, LT_FN_GELU_TANH, biased, 0, 0);
    memset(program->results, lt_program_apply(program, LT_FN_MULTIPLY, activated, 2, 0), 4);

    lt_gemm_arguments calls[2] = {{.epilogue = &epilogue}};
    calls[0].a = noise(t, 1, LT_SHAPE(size.m, size.k));
    calls[0].b = transposed(packed(t, noise(t, 1, LT_SHAPE(size.n, size.k)), LT_F32, 0));
    calls[0].inputs[0] = noise(t, 1, LT_SHAPE(size.n));
    calls[0].inputs[1] = noise(t, 1, LT_SHAPE(size.m, 1));
    calls[1] = calls[0];
    for (int i = 0; i < 2; i++) {
        calls[i].outputs[1] = lt_full(ctx, start, LT_SHAPE(size.m, 1));
        calls[i].outputs[2] = lt_full(ctx, start, LT_SHAPE(1, size.n));
        calls[i].outputs[3] = lt_full(ctx, start, LT_SHAPE(1, 1));
        lt_gemm(i ? t->alone : ctx, &calls[i]);
    }

    const lt_tensor *fused = calls[0].outputs, *inputs = calls[0].inputs;
    lt_tensor steps = lt_binary(ctx, LT_FN_ADD, product(ctx, calls[0].a, calls[0].b), inputs[0]);
    steps = lt_binary(ctx, LT_FN_MULTIPLY, lt_unary(ctx, LT_FN_GELU_TANH, steps), inputs[1]);
    expect_same_bits(t, "the map", fused[0], steps);
    expect_same_bits(t, "over columns", fused[1], lt_reduce(ctx, reduction, steps, 2));
    lt_tensor total = lt_full(ctx, start, LT_SHAPE(1, size.n));
    lt_reduce_onto(ctx, reduction, total, steps, 0);
    expect_same_bits(t, "over rows", fused[2], total);
    expect_same_bits(t, "over both", fused[3], calls[1].outputs[3]);
    expect_close(t, "reference", fused[3], lt_reduce(t->reference, reduction, steps, 3), 1e-3F);
}

// Such an epilogue is applied to each tile, unless its strides rule that out.
void chains_of_steps_are_maps(trial *t) {
    lt_context *ctx = t->ctx;
    const int64_t m = pick(t, 33, t->round % 4 ? 80 : 300), n = pick(t, 1, 100);
    const int64_t k = t->round % 3 ? pick(t, 1, 40) : 4 * pick(t, 60, 80);
    const lt_dtype dtype = t->round % 2 ? pick_float_type(t) : LT_F32;
    const lt_tensor b = noise(t, 1, LT_SHAPE(k, n));
    lt_epilogue epilogue = {{.inputs = 1, .outputs = 1}};
    lt_gemm_arguments call = {noise(t, 1, LT_SHAPE(m, k)), .epilogue = &epilogue};
    call.b = t->round % 5 ? transposed(packed(t, transposed(b), dtype, t->round % 7 ? 0 : 3))
                          : packed(t, b, dtype, 0);
    // A few rows at a time are finished by the interpreter.
    lt_tensor steps = lt_empty(ctx, LT_F32, LT_SHAPE(m, n));
    for (int64_t row = 0; row < m; row += 4)
        lt_copy(ctx, lt_slice(steps, 0, row, lt_min(4, m - row), 1),
                product(t->alone, lt_slice(call.a, 0, row, lt_min(4, m - row), 1), call.b));

    lt_program *program = &epilogue.program;
    for (int64_t left = pick(t, 0, 3); left > 0; left--) {
        const int64_t kind = pick(t, 0, 7);
        if (kind < 2) {
            const lt_function function = kind ? LT_FN_GELU_TANH : LT_FN_RELU;
            program->results[0] =
                (uint8_t)lt_program_apply(program, function, program->results[0], 0, 0);
            steps = lt_unary(ctx, function, steps);
            continue;
        }
        const lt_tensor addend = noise(t, 1, LT_SHAPE(kind < 5 ? 1 : m, kind < 7 ? n : 1));
        steps = lt_binary(ctx, LT_FN_ADD, steps, addend);
        call.inputs[program->inputs - 1] = addend;
        program->results[0] = (uint8_t)lt_program_apply(program, LT_FN_ADD, program->results[0],
                                                        program->inputs++, 0);
        if (kind == 6) // as a residual stream is updated
            call.outputs[0] = addend;
    }
    expect_same_bits(t, "the chain", lt_gemm(ctx, &call), steps);
}

// In four pieces, in any order, from a source at an odd address.
void packing_keeps_every_element(trial *t) {
    lt_context *ctx = t->ctx;
    int64_t rows = pick(t, 1, 150), columns = pick(t, 1, 150);
    lt_dtype from = pick_float_type(t), to = pick_float_type(t);
    lt_tensor source = noise(t, 1, LT_SHAPE(rows, columns));
    source = t->round % 2 ? by_columns(t, source, from) : lt_clone(ctx, source, from);
    lt_tensor file = lt_empty(ctx, LT_BYTE, LT_SHAPE(lt_bytes(&source) + 1));
    lt_tensor matrix = lt_empty_packed(ctx, to, rows, columns);
    if (lt_failed(ctx))
        return;
    const char *start = memcpy((char *)lt_data(&file) + 1, lt_data(&source), lt_bytes(&source));
    int64_t row_cuts[] = {0, pick(t, 0, rows), rows};
    int64_t column_cuts[] = {0, pick(t, 0, columns), columns}, order = pick(t, 0, 3);
    for (int64_t piece = 0; piece < 4; piece++) {
        const int64_t *row = row_cuts + (piece ^ order) / 2;
        const int64_t *column = column_cuts + (piece ^ order) % 2, *strides = source.strides;
        int64_t offset = (row[0] * strides[0] + column[0] * strides[1]) * lt_dtype_bytes(from);
        lt_host_matrix part = {start + offset, from,       row[1] - row[0], column[1] - column[0],
                               strides[0],     strides[1], row[0],          column[0]};
        ctx->backend->pack(ctx->backend, &matrix, &part, &ctx->error);
    }
    lt_tensor expected = lt_clone(t->reference, source, to);
    expect_same_bits(t, "by rows", matrix, expected);
    expect_same_bits(t, "by columns", transposed(matrix), transposed(expected));
}
