// Ops that wait, and products that are cut.
#include "harness.h"

#include "cpu/cpu.h"
#include "ops/queue.h"

RIG_SUITE(queue);

enum { LONG = 700, SHORT = 20, FORMS = 6 };

static lt_tensor wavy(int rank, const int64_t *shape) {
    return lt_unary(ctx, LT_FN_LOG,
                    lt_with_number(ctx, LT_FN_ADD, counting(rank, shape), 2, LT_NO_TENSOR));
}

// Each has an epilogue that adds to its output in place.
static lt_gemm_arguments product(int form) {
    const lt_tensor tall = wavy(LT_SHAPE(LONG, SHORT)), square = wavy(LT_SHAPE(SHORT, SHORT));
    const lt_tensor wide = lt_transpose(packed_copy(tall, LT_F32), 0, 1);
    const lt_tensor two = wavy(LT_SHAPE(2, LONG, SHORT)), ends = INTS(7, SHORT);
    const lt_gemm_arguments forms[FORMS] = {
        {tall, square},
        {square, wide},
        {two, wavy(LT_SHAPE(2, SHORT, SHORT))},
        {square, lt_transpose(two, 1, 2), .along = LT_ALONG_M, .offsets = ends},
        {two, square, .along = LT_ALONG_N, .offsets = ends},
        {square, wide, .along = LT_ALONG_K, .offsets = ends},
    };
    lt_gemm_arguments arguments = forms[form];
    arguments.inputs[0] = arguments.outputs[0] =
        lt_gemm(ctx, &(lt_gemm_arguments){arguments.a, arguments.b, .along = arguments.along,
                                          .offsets = arguments.offsets});
    return arguments;
}

static lt_tensor multiply_and_add(lt_gemm_arguments arguments) {
    lt_epilogue epilogue = {{.inputs = 2, .outputs = 1}};
    epilogue.program.results[0] = (uint8_t)lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
    arguments.epilogue = &epilogue;
    return lt_gemm(ctx, &arguments);
}

Test(queue, cuts_a_large_product_into_pieces_with_the_same_bits) {
    rig_close();
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){.threads = 1}, &ctx->backend, &ctx->error), LT_OK);
    for (int form = 0; form < FORMS; form++) {
        const lt_tensor want = multiply_and_add(product(form));
        const lt_gemm_arguments arguments = product(form);
        lt_queue queue = {.piece_work = 1000};
        lt_queue_resume(ctx, &queue, INFINITY);
        const double before = ctx->work;
        const lt_tensor got = multiply_and_add(arguments);
        cr_expect_eq(ctx->work, before);
        int pieces = 0;
        while (lt_queue_step(ctx))
            pieces++;
        ctx->queue = NULL;
        cr_expect_eq(pieces, (LONG + 127) / 128, "form %d", form);
        EXPECT_SAME(got, want);
    }
}

Test(queue, keeps_what_waits_alive_and_in_order_until_it_is_read) {
    lt_queue queue = {0};
    const lt_tensor total = FLOATS(1, 2);
    lt_queue_resume(ctx, &queue, 0);
    const lt_scope scope = lt_scope_open(ctx);
    lt_apply(ctx, LT_FN_MULTIPLY, (lt_tensor[3]){total, lt_full(ctx, 3, LT_SHAPE(2))}, total);
    lt_scope_close(ctx, scope);
    lt_queue_resume(ctx, &queue, INFINITY);
    lt_with_number(ctx, LT_FN_ADD, total, 1, total);
    cr_expect_eq(((const float *)lt_data(&total))[1], 2);
    float read[2];
    lt_download(ctx, read, total);
    cr_expect(read[0] == 4 && read[1] == 7);
    lt_queue_resume(ctx, &queue, 0);
    lt_with_number(ctx, LT_FN_ADD, total, 1, total);
    lt_queue_clear(&queue);
    cr_expect(!lt_queue_step(ctx));
    EXPECT_VALUES(total, 4, 7);
    ctx->queue = NULL;
}
