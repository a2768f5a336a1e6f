// What the functions add to the kernels: broadcasting, types, destinations and empty tensors.
#include "harness.h"

RIG_SUITE(functions);

Test(functions, integers_are_widened_by_arithmetic_and_kept_by_selections) {
    lt_tensor ids = INTS(16777217, 5, -3);
    EXPECT_SAME(lt_with_number(ctx, LT_FN_DIVIDE, INTS(5, -3), 2, LT_NO_TENSOR),
                FLOATS(2.5F, -1.5F));
    EXPECT_SAME(lt_binary(ctx, LT_FN_EQUAL, ids, FLOATS(5)), FLOATS(0, 1, 0));
    EXPECT_SAME(lt_matmul(ctx, INTS(1, 2), lt_unsqueeze(INTS(3, 4), 1)), FLOATS(11));
    EXPECT_SAME(lt_gather(ctx, ids, INTS(0, 2)), INTS(16777217, -3));
    EXPECT_SAME(lt_index_select(ctx, ids, 0, INTS(0)), INTS(16777217));
    EXPECT_SAME(lt_concat(ctx, (lt_tensor[]){ids, INTS(7)}, 2, 0), INTS(16777217, 5, -3, 7));
    EXPECT_SAME(lt_concat(ctx, (lt_tensor[]){INTS(7), FLOATS(0.5F)}, 2, 0), FLOATS(7, 0.5F));
    EXPECT_SAME(lt_gather(ctx, lt_clone(ctx, FLOATS(1, 2), LT_BF16), INTS(1)), FLOATS(2));
}

Test(functions, a_destination_may_have_any_strides_and_type) {
    lt_tensor x = counting(LT_SHAPE(2, 3, 4)), eye = lt_split_axis(FLOATS(1, 0, 0, 1), 0, 2);
    lt_tensor outs[] = {lt_transpose(counting(LT_SHAPE(4, 3, 2)), 0, 2),
                        lt_transpose(counting(LT_SHAPE(3, 2, 4)), 0, 1),
                        lt_slice(counting(LT_SHAPE(2, 3, 4)), 1, 2, 3, -1)};
    lt_softmax_attributes how = {0};
    for (int i = 0; i < LT_COUNT(outs); i++) {
        lt_softmax(ctx, x, how, outs[i]);
        EXPECT_SAME(outs[i], lt_softmax(ctx, x, how, LT_NO_TENSOR));
        lt_gate(ctx, LT_FN_IDENTITY, x, FLOATS(1), outs[i]);
        EXPECT_SAME(outs[i], x);
        lt_rms_norm(ctx, &(lt_norm_arguments){{1, 1}, x, .out = outs[i]});
        EXPECT_SAME(outs[i], lt_rms_norm(ctx, &(lt_norm_arguments){{1, 1}, x}));
    }
    lt_tensor out = counting(LT_SHAPE(2, 2)), half = lt_empty(ctx, LT_F16, LT_SHAPE(2));
    lt_gemm(ctx, &(lt_gemm_arguments){eye, counting(LT_SHAPE(2, 2)),
                                      .outputs = {lt_transpose(out, 0, 1)}});
    EXPECT_VALUES(out, 0, 2, 1, 3);
    lt_reduce_onto(ctx, LT_SUM, lt_slice(out, 1, 0, 1, 1), counting(LT_SHAPE(2, 3)), 1);
    EXPECT_VALUES(out, 3, 2, 13, 3);
    EXPECT_VALUES(lt_with_number(ctx, LT_FN_ADD, FLOATS(2048), 1, half), 2048, 2048);
}

Test(functions, empty_tensors_work) {
    lt_tensor none = counting(LT_SHAPE(0, 3)), flat = counting(LT_SHAPE(2, 0)), values, indices;
    lt_tensor no_indices = lt_empty(ctx, LT_I32, LT_SHAPE(0)), x = counting(LT_SHAPE(1, 3));
    EXPECT_SHAPE(lt_binary(ctx, LT_FN_ADD, none, x), "[0, 3]");
    EXPECT_VALUES(lt_reduce(ctx, LT_SUM, none, 1), 0, 0, 0);
    EXPECT_VALUES(lt_reduce(ctx, LT_SUM, SHAPED(2, 0), 3), 0);
    EXPECT_SHAPE(lt_reduce(ctx, LT_MAX, none, 2), "[0, 1]");
    EXPECT_VALUES(lt_matmul(ctx, flat, none), 0, 0, 0, 0, 0, 0);
    EXPECT_SHAPE(lt_matmul(ctx, none, FLOATS(1, 2, 3)), "[0]");
    EXPECT_SHAPE(lt_softmax(ctx, flat, (lt_softmax_attributes){0}, LT_NO_TENSOR), "[2, 0]");
    EXPECT_SHAPE(lt_rms_norm(ctx, &(lt_norm_arguments){{1, 1}, flat}), "[2, 0]");
    EXPECT_SHAPE(lt_index_select(ctx, x, 1, no_indices), "[1, 0]");
    EXPECT_SHAPE(lt_gather(ctx, x, no_indices), "[1, 0]");
    EXPECT_SHAPE(lt_reshape(ctx, none, LT_SHAPE(5, 0)), "[5, 0]");
    EXPECT_SAME(lt_concat(ctx, (lt_tensor[]){none, x, none}, 3, 0), x);
    EXPECT_SAME(lt_scatter(ctx, x, no_indices, FLOATS(9)), x);
    lt_topk(ctx, x, 0, &values, &indices);
    EXPECT_SHAPE(indices, "[1, 0]");
    lt_index_put(ctx, x, 0, no_indices, FLOATS(9));
    lt_reduce_onto(ctx, LT_MAX, x, none, 0);
    EXPECT_VALUES(x, 0, 1, 2);
    for (lt_reduction reduction = LT_MAX; reduction <= LT_ARGMAX; reduction++)
        EXPECT_REFUSED(lt_reduce(ctx, reduction, none, 1), "empty");
}

Test(functions, an_empty_product_goes_through_its_epilogue) {
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 1}};
    epilogue.program.results[0] = (uint8_t)lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
    lt_gemm_arguments gemm = {
        counting(LT_SHAPE(2, 0)), counting(LT_SHAPE(0, 2)), .epilogue = &epilogue, {FLOATS(5, 6)}};
    EXPECT_VALUES(lt_gemm(ctx, &gemm), 5, 6, 5, 6);
    epilogue.reductions[0] = LT_SUM;
    gemm.outputs[0] = FLOATS(100);
    EXPECT_VALUES(lt_gemm(ctx, &gemm), 122);
}

// Leading axes of 1 to 3, or of 1 where they are to broadcast, stored in any order.
static lt_tensor some_stack(const int64_t *leading, int64_t rows, int64_t columns, bool packed) {
    int64_t shape[5] = {0, 0, 0, rows, columns};
    for (int axis = 0; axis < 3; axis++)
        shape[axis] = pick(3) ? leading[axis] : 1;
    int swapped = pick(3);
    lt_tensor stored = lt_transpose(lt_view(NULL, LT_F32, 5, shape), 0, swapped);
    lt_tensor matrix = counting(LT_SHAPE(lt_elements(&stored) / columns, columns));
    matrix = packed ? packed_copy(matrix, LT_F16) : matrix;
    lt_tensor stack = lt_transpose(lt_reshape(ctx, matrix, 5, stored.shape), 0, swapped);
    while (stack.rank > 2 && stack.shape[0] == 1 && pick(2))
        stack = lt_select(stack, 0, 0);
    return stack;
}

static lt_kernel *plain_gemm;
static int products, packed_products;

static lt_code counted_gemm(lt_backend *backend, const lt_call *call, lt_error *err) {
    products++;
    packed_products += lt_is_packed(&call->inputs[1]);
    return plain_gemm(backend, call, err);
}

static void count_products(void) {
    plain_gemm = ctx->backend->kernels[LT_OP_GEMM];
    ctx->backend->kernels[LT_OP_GEMM] = counted_gemm;
}

Test(functions, matmul_broadcasts_and_never_unpacks) {
    count_products();
    for (int trial = 0; trial < 300; trial++) {
        const int64_t leading[] = {1 + pick(3), 1 + pick(3), 1 + pick(3)};
        bool packed = trial % 2;
        lt_tensor a = some_stack(leading, 2, 3, false), b = some_stack(leading, 3, 4, packed);
        products = packed_products = 0;
        lt_tensor got = lt_matmul(ctx, a, b);
        cr_assert(packed ? products > 0 && packed_products == products : products == 1);
        lt_tensor terms =
            lt_binary(ctx, LT_FN_MULTIPLY, lt_unsqueeze(a, a.rank), lt_unsqueeze(b, b.rank - 2));
        lt_tensor want = lt_reduce(ctx, LT_SUM, terms, 1U << (terms.rank - 2));
        const char *problem = difference(got, lt_select(want, want.rank - 2, 0), 0);
        cr_assert(!problem && lt_is_contiguous(&got), "trial %d: %s", trial, problem);
    }
}

Test(functions, a_weight_is_read_where_it_lies) {
    lt_tensor weight = packed_copy(counting(LT_SHAPE(50, 4)), LT_BF16), ids = INTS(49, 1);
    lt_tensor x = counting(LT_SHAPE(2, 3, 4));
    count_products();
    ctx->allocated = 0;
    EXPECT_SHAPE(lt_matmul(ctx, x, lt_transpose(weight, 0, 1)), "[2, 3, 50]");
    cr_expect(products == 1 && ctx->allocated == 2 * 3 * 50 * 4);
    ctx->allocated = 0;
    lt_tensor rows = lt_index_select(ctx, weight, 0, ids);
    cr_expect_eq(ctx->allocated, 2 * 4 * 4);
    EXPECT_VALUES(rows, 196, 197, 198, 199, 4, 5, 6, 7);
}

Test(functions, a_broadcast_input_is_widened_once) {
    lt_tensor x = counting(LT_SHAPE(100, 3)), bias = lt_clone(ctx, FLOATS(1, 2, 3), LT_BF16);
    ctx->allocated = 0;
    lt_apply(ctx, LT_FN_ADD, (lt_tensor[]){x, bias}, x);
    cr_expect(ctx->allocated == 3 * 4 && element(x, 299) == 302);
}

Test(functions, a_problem_size_counts_batches_or_groups) {
    lt_gemm_size size;
    lt_gemm_arguments gemm = {SHAPED(4, 2, 3), SHAPED(4, 3, 5)};
    cr_assert_eq(lt_gemm_problem_size(&gemm, &size, &ctx->error), LT_OK);
    cr_expect(size.m == 2 && size.n == 5 && size.k == 3 && size.batches == 4);
    gemm = (lt_gemm_arguments){SHAPED(2, 3), SHAPED(3, 5), .along = LT_ALONG_K, INTS(1, 3)};
    cr_assert_eq(lt_gemm_problem_size(&gemm, &size, &ctx->error), LT_OK);
    cr_expect(size.m == 2 && size.n == 5 && size.k == 3 && size.batches == 2);
}

Test(functions, a_full_program_says_so) {
    lt_program program = {.inputs = 1};
    for (int i = 0; i < LT_PROGRAM_INSTRUCTIONS; i++)
        cr_assert_eq(lt_program_constant(&program, 1), LT_PROGRAM_INPUTS + i);
    cr_expect_eq(lt_program_apply(&program, LT_FN_ABS, 0, 0, 0), -1);
    program.length = 0;
    cr_expect(lt_program_apply(&program, LT_FN_ADD, 0, -1, 0) == -1 && program.length == 0);
}

Test(functions, every_op_has_a_schema) {
    for (lt_op op = 0; op < LT_OP_COUNT; op++) {
        const lt_schema *schema = lt_op_schema(op);
        cr_expect(schema->shape_rule);
        cr_expect(schema->compose || schema->kernel == (op < LT_KERNEL_COUNT ? op : LT_OP_MAP));
        for (lt_op other = 0; other < op; other++)
            cr_expect_str_neq(schema->name, lt_op_schema(other)->name);
    }
    cr_expect_str_eq(lt_op_schema(LT_OP_RMS_NORM)->name, "rms_norm");
    cr_expect_eq(lt_op_schema(LT_OP_FUNCTIONS + LT_FN_ADD)->saves, 0);
    cr_expect_eq(lt_op_schema(LT_OP_FUNCTIONS + LT_FN_EXP)->saves, LT_SAVES_OUTPUTS);
    cr_expect_eq(lt_op_schema(LT_OP_FUNCTIONS + LT_FN_WHERE)->saves, LT_SAVES_INPUTS);
}
