// Each wrong call gets a message that names its cause.
#include "harness.h"

RIG_SUITE(refusals);

#define X(...) counting(LT_SHAPE(__VA_ARGS__))

Test(refusals, shapes) {
    lt_tensor x = X(2, 64), values, indices;
    EXPECT_REFUSED(lt_binary(ctx, LT_FN_ADD, x, X(5)), "cannot broadcast [2, 64] with [5]");
    EXPECT_REFUSED(lt_copy(ctx, X(64), x), "cannot broadcast [2, 64] to the shape [64]");
    EXPECT_REFUSED(lt_matmul(ctx, x, x), "[2, 64] @ [2, 64]: the inner sizes differ");
    EXPECT_REFUSED(lt_matmul(ctx, X(2, 1, 3), X(3, 3, 1)), "leading axes do not broadcast");
    EXPECT_REFUSED(lt_matmul(ctx, x, counting(0, NULL)), "for a scalar, use *");
    EXPECT_REFUSED(lt_reshape(ctx, x, LT_SHAPE(3, 5)), "cannot reshape [2, 64] to [3, 5]");
    EXPECT_REFUSED(lt_reshape(ctx, x, LT_SHAPE(-2, -64)), "negative");
    EXPECT_REFUSED(lt_reshape(ctx, x, LT_SHAPE(2, 2, 2, 2, 2, 2, 2)), "at most 6 axes");
    EXPECT_REFUSED(lt_concat(ctx, (lt_tensor[]){x, X(3, 5)}, 2, 0), "[2, 64] and [3, 5]");
    EXPECT_REFUSED(lt_concat(ctx, (lt_tensor[]){x, X(2)}, 2, 1), "[2, 64] and [2]");
    EXPECT_REFUSED(lt_concat(ctx, &x, 0, 0), "at least one");
    EXPECT_REFUSED(lt_reduce(ctx, LT_SUM, x, 4), "[2, 64] has no axis 2");
    EXPECT_REFUSED(lt_reduce_onto(ctx, LT_SUM, X(64), x, 0), "shape [1, 64], not [64]");
    EXPECT_REFUSED(lt_reduce_onto(ctx, LT_ARGMAX, X(1, 64), x, 0), "argmax");
    EXPECT_REFUSED(lt_topk(ctx, x, 65, &values, &indices), "k = 65 from a last axis of 64");
    EXPECT_REFUSED(lt_topk(ctx, counting(0, NULL), 1, &values, &indices), "a scalar");
    EXPECT_REFUSED(lt_softmax(ctx, x, (lt_softmax_attributes){0}, X(64, 2)), "not [64, 2]");
    EXPECT_REFUSED(lt_gather(ctx, x, X(2, 3)), "indices must be int32, not float32");
    EXPECT_REFUSED(lt_gather(ctx, x, lt_unsqueeze(INTS(1, 2, 3), 1)), "with indices [3, 1]");
    EXPECT_REFUSED(lt_scatter(ctx, x, INTS(1, 2), X(3)), "cannot broadcast [3]");
    EXPECT_REFUSED(lt_index_select(ctx, x, 2, INTS(0)), "has no axis 2");
    EXPECT_REFUSED(lt_index_put(ctx, x, 0, INTS(0), x), "to the shape [1, 64]");
}

Test(refusals, tensors_that_an_op_cannot_use) {
    lt_tensor x = X(2, 3), bytes = lt_empty(ctx, LT_BYTE, LT_SHAPE(3)), stretched = X(3);
    cr_assert(lt_try_broadcast(&stretched, 2, x.shape));
    EXPECT_REFUSED(lt_copy(ctx, stretched, x), "broadcast view");
    EXPECT_REFUSED(lt_copy(ctx, packed_copy(x, LT_F32), x), "packed");
    EXPECT_REFUSED(lt_unary(ctx, LT_FN_ABS, bytes), "not bytes");
    EXPECT_REFUSED(lt_clone(ctx, bytes, LT_F32), "cannot convert byte to float32");
    EXPECT_REFUSED(lt_unary(ctx, LT_FN_ABS, SHAPED(3)), "without memory");
    EXPECT_REFUSED(lt_unary(ctx, LT_FN_ABS, LT_NO_TENSOR), "abs lacks input 0");
    EXPECT_REFUSED(lt_unary(ctx, LT_FN_ADD, x), "add takes 2 arguments");
    EXPECT_REFUSED(lt_gate(ctx, LT_FN_WHERE, x, x, LT_NO_TENSOR), "where takes 3 arguments");
    EXPECT_REFUSED(lt_index_put(ctx, INTS(1), 0, INTS(0), X(1)), "updates a float32 tensor");
    EXPECT_REFUSED(lt_run(ctx, &(lt_call){LT_OP_SOFTMAX, {x}}), "lacks its attributes");
    EXPECT_REFUSED(lt_run(ctx, &(lt_call){LT_OP_COPY, {x}, {x, x}}), "has no output 1");
}

Test(refusals, programs) {
    lt_tensor x = X(3), out = LT_NO_TENSOR;
    lt_program program = {.inputs = 1, .outputs = 1, .results = {LT_PROGRAM_INPUTS}};
    EXPECT_REFUSED(lt_run_program(ctx, &program, &x, &out), "never computed");
    lt_program_apply(&program, LT_FN_ADD, 0, 1, 0);
    EXPECT_REFUSED(lt_run_program(ctx, &program, &x, &out), "cannot read register 1");
    program.code[0].arguments[1] = LT_PROGRAM_INPUTS;
    EXPECT_REFUSED(lt_run_program(ctx, &program, &x, &out), "cannot read register 6");
    program.code[0].function = 200;
    EXPECT_REFUSED(lt_run_program(ctx, &program, &x, &out), "no known function");
    program.outputs = 0;
    EXPECT_REFUSED(lt_run_program(ctx, &program, &x, &out), "1 to 4 outputs");
}

#define RMS(...) lt_rms_norm(ctx, &(lt_norm_arguments){__VA_ARGS__})

Test(refusals, norms) {
    const lt_norm_attributes plain = {1e-5F, 1}, pre = {1e-5F, 1, LT_NORM_PRE};
    lt_tensor x = X(6, 5), stretched = X(5), past = {X(76).buffer, LT_F32, 2, 22, {6, 5}, {10, 1}};
    cr_assert(lt_try_broadcast(&stretched, 2, x.shape));
    EXPECT_REFUSED(RMS(plain, past), "outside its buffer of 76 elements");
    past.offset = -1;
    EXPECT_REFUSED(RMS(plain, past), "outside its buffer");
    EXPECT_REFUSED(RMS(plain, stretched), "positive strides, and axis 0 has 0");
    EXPECT_REFUSED(RMS(plain, lt_slice(x, 0, 5, 6, -1)), "positive strides, and axis 0 has -5");
    EXPECT_REFUSED(RMS(plain, lt_transpose(x, 0, 1)), "a last stride of 1, not 5");
    const float epsilons[] = {0, -1e-5F, 1.5F, NAN};
    for (int i = 0; i < LT_COUNT(epsilons); i++)
        EXPECT_REFUSED(RMS({epsilons[i], 1}, x), "epsilon must be in (0, 1]");
    EXPECT_REFUSED(RMS({1, 1, .half_precision = true}, x), "float16 alone, not float32");
    EXPECT_REFUSED(RMS({1, 1, .half_precision = true}, lt_clone(ctx, x, LT_BF16)), "not bfloat16");
    EXPECT_REFUSED(RMS(plain, INTS(1)), "floats, not int32");
    EXPECT_REFUSED(RMS({1, 3}, x), "last 3 axes of the shape [6, 5]");
    EXPECT_REFUSED(RMS(plain, x, X(6)), "gain must have the shape [5], not [6]");
    EXPECT_REFUSED(RMS({1, 2}, x, X(5)), "gain must have the shape [6, 5]");
    EXPECT_REFUSED(RMS(plain, x, .bias = X(5)), "a bias only as a pre-norm or a post-norm");
    EXPECT_REFUSED(RMS(plain, x, .residual = x), "takes no residual");
    EXPECT_REFUSED(RMS(pre, x), "needs one");
    EXPECT_REFUSED(RMS(pre, x, .residual = X(5)), "residual must have the shape [6, 5]");
    EXPECT_REFUSED(RMS(pre, x, .residual = lt_clone(ctx, x, LT_F16)), "must be float32");
    EXPECT_REFUSED(RMS({1, 1, .rstd = true}, X(2, 0)), "no rstd");
    EXPECT_REFUSED(lt_layer_norm(ctx, &(lt_norm_arguments){{1, 1, .gemma = true}, x}), "rms_norm");
}

#define GEMM(...) lt_gemm(ctx, &(lt_gemm_arguments){__VA_ARGS__})

Test(refusals, products) {
    lt_tensor a = X(2, 3), b = X(3, 4), bs = X(2, 3, 4);
    EXPECT_REFUSED(GEMM(a, a), "[2, 3] @ [2, 3]: the inner sizes differ");
    EXPECT_REFUSED(GEMM(a, bs), "or [L, M, K] and [L, K, N], not the shapes [2, 3] and [2, 3, 4]");
    EXPECT_REFUSED(GEMM(X(3, 2, 3), bs), "[L, M, K]");
    EXPECT_REFUSED(GEMM(a, b, .outputs = {a}), "shape [2, 4], not [2, 3]");
    EXPECT_REFUSED(GEMM(a, b, .offsets = INTS(2)), "an axis to group along");
    EXPECT_REFUSED(GEMM(a, b, .along = LT_ALONG_M, INTS(2)), "[groups, K, N]");
    EXPECT_REFUSED(GEMM(a, bs, .along = LT_ALONG_N, INTS(2)), "[groups, M, K]");
    EXPECT_REFUSED(GEMM(a, bs, .along = LT_ALONG_K, INTS(2)), "along k");
    EXPECT_REFUSED(GEMM(a, bs, .along = LT_ALONG_M), "needs the offset");
    EXPECT_REFUSED(GEMM(a, bs, .along = LT_ALONG_M, INTS(2)), "1 offsets for 2 groups");
    EXPECT_REFUSED(GEMM(a, bs, .along = LT_ALONG_M, X(2)), "offsets must be int32");
    EXPECT_REFUSED(GEMM(a, b, .along = LT_ALONG_K, lt_slice(INTS(1), 0, 0, 0, 1)), "end at 3");
}

Test(refusals, epilogues) {
    lt_tensor a = X(2, 3), b = X(3, 4);
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 1}};
    EXPECT_REFUSED(GEMM(a, b, .inputs = {X(4)}), "takes 0 inputs");
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue), "takes 1 inputs");
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue, {X(2)}), "[2] to the shape [2, 4]");
    epilogue = (lt_epilogue){{.inputs = 1, .outputs = 1}, {LT_MAX}};
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue), "needs a destination");
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue, .outputs = {X(2)}), "a one for each axis");
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue, .outputs = {INTS(0)}), "float32");
    epilogue.reductions[0] = LT_ARGMAX;
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue, .outputs = {X(4)}), "sum, max or min");
    epilogue.loads[0].copy_bits = 48;
    EXPECT_REFUSED(GEMM(a, b, .epilogue = &epilogue), "32, 64 or 128 bits");
}

Test(refusals, attention_and_rows) {
    lt_key_row rows[] = {{(int32_t[]){0, 1}, 0}, {(int32_t[]){0, 1}, 1}};
    lt_tensor table = lt_upload(ctx, rows, LT_BYTE, LT_SHAPE(sizeof rows));
    lt_attending at = {table,
                       X(1, 2, LT_PAGE_SLOTS, 4 + 4),
                       {.form = {.scale = 1}, .heads = 4, .host_rows = rows}};
    lt_tensor queries = X(2, 4, 4), keys = X(2, 2, 4), none = LT_NO_TENSOR;
    EXPECT_REFUSED(lt_attention(ctx, &at, X(3, 4, 4), none), "2 entries for 3 rows");
    EXPECT_REFUSED(lt_attention(ctx, &at, X(2, 4, 5), none), "shape [2, 4, 4], not [2, 4, 5]");
    EXPECT_REFUSED(lt_attention(ctx, &at, X(2, 5, 4), none), "not among the 4");
    EXPECT_REFUSED(lt_attention_scores(ctx, &at, queries, 1), "cannot hold position 1");
    EXPECT_REFUSED(lt_attention_mix(ctx, &at, X(2, 4, 1), none), "cannot hold position 1");
    EXPECT_REFUSED(lt_cache_write(ctx, &at, queries, keys, none, none), "keys must have the shape");
    EXPECT_REFUSED(lt_cache_write(ctx, &at, keys, keys, X(2), none), "together");
    EXPECT_REFUSED(lt_cache_write(ctx, &at, keys, keys, X(3), queries), "too many");
    EXPECT_REFUSED(lt_rotary(ctx, queries, INTS(0), X(2), at.how.rotary, none),
                   "positions must have");
    at.terms.sinks = X(3);
    EXPECT_REFUSED(lt_attention(ctx, &at, queries, none), "the sinks must have the shape [4]");
    at.terms = (lt_head_terms){.slopes = X(4)};
    at.how.form.soft_cap = 2;
    EXPECT_REFUSED(lt_attention(ctx, &at, queries, none), "not both");
    at.how.heads = 5;
    EXPECT_REFUSED(lt_attention(ctx, &at, queries, none), "evenly");
    at.cache = lt_clone(ctx, at.cache, LT_BF16);
    EXPECT_REFUSED(lt_attention(ctx, &at, queries, none), "cache type");
    at.cache = keys;
    EXPECT_REFUSED(lt_attention(ctx, &at, queries, none),
                   "[pages, kv_heads, 16, key_dim + value_dim]");
    EXPECT_REFUSED(lt_row_ops(ctx, X(2, 4), INTS(0, 0), table), "shape [3], not [2]");
    EXPECT_REFUSED(lt_sample(ctx, X(2, 4), table, none, none), "56-byte entries");
}
