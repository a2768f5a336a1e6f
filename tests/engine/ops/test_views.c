// Views, and what lt_run does about their bounds and overlaps.
#include "harness.h"
#include "ops/schemas.h"

RIG_SUITE(views);

Test(views, each_selects_what_numpy_does) {
    lt_tensor x = counting(LT_SHAPE(2, 6));
    EXPECT_VALUES(lt_slice(x, 1, 4, 2, -3), 4, 1, 10, 7);
    EXPECT_VALUES(lt_select(x, 1, 2), 2, 8);
    EXPECT_VALUES(lt_select(lt_split_axis(x, 1, 3), 1, 1), 3, 4, 5, 9, 10, 11);
    EXPECT_VALUES(lt_permute(lt_split_axis(x, 1, 3), (int[]){2, 0, 1}), 0, 3, 6, 9, 1, 4, 7, 10, 2,
                  5, 8, 11);
    EXPECT_SHAPE(lt_unsqueeze(lt_transpose(x, 0, 1), 2), "[6, 2, 1]");
    EXPECT_SHAPE(lt_select(lt_select(x, 0, 0), 0, 0), "[]");
    cr_expect(lt_is_contiguous(&x));
    lt_tensor row = lt_slice(x, 0, 1, 1, 5), column = lt_slice(x, 1, 0, 1, 1);
    cr_expect(lt_is_contiguous(&row) && !lt_is_contiguous(&column));
    cr_expect(!lt_try_broadcast(&column, LT_SHAPE(3, 2)) &&
              lt_try_broadcast(&column, LT_SHAPE(2, 2)));
    EXPECT_VALUES(column, 0, 0, 6, 6);
}

Test(views, of_no_tensor_are_no_tensor) {
    lt_tensor view = lt_split_axis(lt_select(lt_slice(LT_NO_TENSOR, 1, 2, 3, 1), 0, 1), 0, 4);
    view = lt_transpose(lt_unsqueeze(view, 0), 0, 1);
    cr_expect(!lt_present(&view) && view.rank == 0 && !lt_try_reshape(&view, LT_SHAPE(1)));
}

static lt_tensor some_view(lt_tensor whole) {
    for (int axis = 0; axis < whole.rank; axis++) {
        int length = (int)whole.shape[axis], start = pick(length), step = 1 + pick(2);
        if (pick(2))
            whole = pick(4) ? lt_slice(whole, axis, start,
                                       1 + pick((length - start + step - 1) / step), step)
                            : lt_slice(whole, axis, start, start / step + 1, -step);
    }
    return pick(3) ? whole : lt_transpose(whole, pick(whole.rank), pick(whole.rank));
}

// Whether each axis of a shape can step evenly through the view's elements, which are its places.
static bool has_strides(lt_tensor view, lt_tensor shape) {
    for (int64_t i = 0; i < lt_elements(&shape); i++) {
        double place = element(view, 0);
        for (int axis = 0; axis < shape.rank; axis++) {
            int64_t index = i / shape.strides[axis] % shape.shape[axis];
            if (index > 0)
                place += (double)index * (element(view, shape.strides[axis]) - element(view, 0));
        }
        if (place != element(view, i))
            return false;
    }
    return true;
}

Test(views, reshape_finds_a_view_exactly_when_there_is_one) {
    lt_tensor whole = counting(LT_SHAPE(4, 3, 6));
    int views = 0, trials = 1500;
    for (int trial = 0; trial < trials; trial++) {
        lt_tensor view = some_view(whole), reshaped = view;
        int64_t shape[4] = {1, 1, 1, 1}, left = lt_elements(&view);
        for (int64_t factor = 2; left > 1; factor++)
            for (; left % factor == 0; left /= factor)
                shape[pick(4)] *= factor;
        bool found = lt_try_reshape(&reshaped, 4, shape);
        cr_assert_eq(found, has_strides(view, lt_view(NULL, LT_F32, 4, shape)), "trial %d", trial);
        cr_assert(!difference_of_values(lt_reshape(ctx, view, 4, shape), view), "trial %d", trial);
        views += found;
    }
    cr_expect(views > trials / 10 && views < trials * 9 / 10);
}

Test(views, an_overlap_is_never_missed) {
    lt_tensor whole = counting(LT_SHAPE(4, 3, 6));
    int apart = 0;
    for (int trial = 0; trial < 3000; trial++) {
        lt_tensor a = some_view(whole), b = some_view(whole);
        bool in_a[72] = {0}, shared = false;
        for (int64_t i = 0; i < lt_elements(&a); i++)
            in_a[(int)element(a, i)] = true;
        for (int64_t i = 0; i < lt_elements(&b); i++)
            shared |= in_a[(int)element(b, i)];
        cr_assert(lt_may_overlap(&a, &b) || !shared, "trial %d", trial);
        apart += !lt_may_overlap(&a, &b);
    }
    cr_expect_gt(apart, 300);
}

Test(views, an_input_that_overlaps_its_output_is_read_first) {
    lt_tensor x = counting(LT_SHAPE(5));
    lt_copy(ctx, lt_slice(x, 0, 1, 4, 1), lt_slice(x, 0, 0, 4, 1));
    EXPECT_VALUES(x, 0, 0, 1, 2, 3);
    x = counting(LT_SHAPE(2, 2));
    lt_copy(ctx, x, lt_transpose(x, 0, 1));
    EXPECT_VALUES(x, 0, 2, 1, 3);
    lt_apply(ctx, LT_FN_SUBTRACT, (lt_tensor[]){x, lt_select(x, 0, 0)}, x);
    EXPECT_VALUES(x, 0, 0, 1, 1);
    x = counting(LT_SHAPE(2, 2));
    lt_gemm(ctx, &(lt_gemm_arguments){x, x, .outputs = {x}});
    EXPECT_VALUES(x, 2, 3, 6, 11);
}

Test(views, parts_of_a_fused_projection_are_used_where_they_lie) {
    lt_tensor qkv = counting(LT_SHAPE(3, 4, 24)), gain = FLOATS(1, 1, 1, 1, 1, 1, 1, 1);
    lt_tensor queries = lt_slice(qkv, 2, 0, 8, 1), keys = lt_slice(qkv, 2, 8, 8, 1);
    double before = ctx->allocated;
    lt_rms_norm(ctx, &(lt_norm_arguments){{1e-6F, 1}, queries, gain, .out = queries});
    lt_gate(ctx, LT_FN_RELU, queries, keys, keys);
    lt_copy(ctx, lt_slice(qkv, 1, 0, 2, 1), lt_slice(qkv, 1, 2, 2, 1));
    cr_expect(!lt_failed(ctx) && ctx->allocated == before);
    cr_expect_lt(element(qkv, 7), 2);
}

Test(views, must_lie_inside_their_buffer) {
    lt_tensor x = counting(LT_SHAPE(3, 4)), weight = packed_copy(x, LT_BF16);
    lt_tensor huge_stride = x, wider = lt_clone(ctx, x, LT_F16);
    huge_stride.strides[0] = INT64_MAX;
    wider.dtype = LT_F32;
    lt_tensor outside[] = {lt_slice(x, 0, 1, 3, 1),
                           lt_slice(x, 1, 1, 4, 1),
                           lt_slice(x, 0, 1, 3, -1),
                           lt_select(x, 0, INT64_MAX / 8),
                           lt_slice(weight, 1, 1, 4, 1),
                           huge_stride,
                           wider};
    for (int i = 0; i < LT_COUNT(outside); i++) {
        EXPECT_REFUSED(lt_unary(ctx, LT_FN_RELU, outside[i]), "outside its buffer");
        EXPECT_REFUSED(lt_copy(ctx, outside[i], FLOATS(1)), "outside its buffer");
        EXPECT_REFUSED(lt_download(ctx, (float[12]){0}, outside[i]), "outside its buffer");
    }
}
