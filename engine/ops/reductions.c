// Reductions, running totals, softmax and top-k.
#include "ops/schemas.h"

#include <math.h>

static lt_code reduce_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    static const char *const names[] = {"", "sum", "max", "min", "argmax"};
    const lt_reduce_attributes *how = call->attributes;
    const lt_tensor *source = &call->inputs[0];
    LT_TRY(lt_check_rank(source, 3, "what is reduced", err));
    if (how->reduction < LT_SUM || how->reduction > LT_ARGMAX)
        return lt_refuse(err, "there is no reduction %d", (int)how->reduction);
    bool argmax = how->reduction == LT_ARGMAX;
    if (argmax && how->onto)
        return lt_refuse(err, "an argmax cannot be folded onto an earlier one");
    if (argmax && source->shape[1] > INT32_MAX)
        return lt_refuse(err, "an argmax over %" PRId64 " elements does not fit int32",
                         source->shape[1]);
    if (source->shape[1] == 0 && how->reduction != LT_SUM && !how->onto)
        return lt_refuse(err, "cannot take the %s over an empty axis", names[how->reduction]);
    outputs[0] =
        lt_view(NULL, argmax ? LT_I32 : LT_F32, LT_SHAPE(source->shape[0], source->shape[2]));
    return LT_OK;
}

static unsigned reduce_policy(const lt_call *call, int output) {
    return output == 0 && ((const lt_reduce_attributes *)call->attributes)->onto ? LT_UPDATED : 0;
}

LT_SCHEMA(REDUCE, .required_inputs = 1, .has_attributes = true, .input_policy = {LT_CONTIGUOUS},
          .output_policy = {LT_CONTIGUOUS}, .extra_policy = reduce_policy,
          .shape_rule = reduce_rule, .saves = LT_SAVES_INPUTS | LT_SAVES_OUTPUTS,
          .attribute_bytes = sizeof(lt_reduce_attributes), .gradient = lt_reduce_gradient,
          .expand = lt_expand_reduce);

// The source as [outer, n, inner]. Kept axes that lie between reduced ones join the outer ones.
static lt_tensor around_axes(lt_context *ctx, lt_tensor source, unsigned axes) {
    int last = 0, order[LT_MAX_RANK] = {0}, placed = 0;
    for (int axis = 0; axis < source.rank; axis++)
        if (axes >> axis & 1)
            last = axis;
    int64_t sizes[3] = {1, 1, 1};
    for (int part = 0; part < 3; part++)
        for (int axis = 0; axis < source.rank; axis++)
            if (part == (axes >> axis & 1 ? 1 : axis < last ? 0 : 2)) {
                order[placed++] = axis;
                sizes[part] = lt_times(sizes[part], source.shape[axis]);
            }
    return lt_reshape(ctx, lt_contiguous(ctx, lt_permute(source, order), LT_F32), 3, sizes);
}

lt_tensor lt_reduce(lt_context *ctx, lt_reduction reduction, lt_tensor source, unsigned axes) {
    if (!lt_usable(ctx, &source) ||
        (axes >> source.rank && !lt_has_axis(ctx, &source, 31 - __builtin_clz(axes))))
        return LT_NO_TENSOR;
    lt_reduce_attributes how = {reduction};
    lt_call call = {LT_OP_REDUCE, {around_axes(ctx, source, axes)}, .attributes = &how};
    for (int axis = 0; axis < source.rank; axis++)
        if (axes >> axis & 1)
            source.shape[axis] = 1;
    return lt_reshape(ctx, lt_result(ctx, &call), source.rank, source.shape);
}

void lt_reduce_onto(lt_context *ctx, lt_reduction reduction, lt_tensor total, lt_tensor source,
                    int axis) {
    if (!lt_has_axis(ctx, &source, axis) || !lt_usable(ctx, &total))
        return;
    lt_tensor folded = lt_slice(source, axis, 0, 1, 1);
    if (lt_check_shape(&total, folded.rank, folded.shape, "the total", &ctx->error) != LT_OK)
        return;
    lt_reduce_attributes how = {reduction, .onto = true};
    lt_tensor items = around_axes(ctx, source, 1U << axis);
    lt_tensor dense = lt_contiguous(ctx, total, total.dtype);
    lt_tensor matrix = lt_reshape(ctx, dense, LT_SHAPE(items.shape[0], items.shape[2]));
    lt_run(ctx, &(lt_call){LT_OP_REDUCE, {items}, {matrix}, &how});
    if (!lt_is_contiguous(&total) || lt_is_packed(&total))
        lt_copy(ctx, total, dense);
}

static lt_code cumulate_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_cumulate_attributes *how = call->attributes;
    const lt_tensor *source = &call->inputs[0], *cuts = &call->inputs[1];
    LT_TRY(lt_check_rank(source, 3, "what is cumulated", err));
    if (how->reduction != LT_SUM &&
        (how->reduction != LT_MAX || how->backwards || lt_present(cuts)))
        return lt_refuse(err, "a running total is a sum, or a maximum that goes forwards uncut");
    outputs[0] = lt_like(source, LT_F32);
    return lt_present(cuts) ? lt_check_shape(cuts, 3, source->shape, "the cuts", err) : LT_OK;
}

LT_SCHEMA(CUMULATE, .required_inputs = 1, .has_attributes = true,
          .input_policy = {LT_CONTIGUOUS, LT_CONTIGUOUS}, .output_policy = {LT_CONTIGUOUS},
          .shape_rule = cumulate_rule, .saves = LT_SAVES_INPUTS | LT_SAVES_OUTPUTS,
          .attribute_bytes = sizeof(lt_cumulate_attributes), .gradient = lt_cumulate_gradient);

lt_tensor lt_cumulate(lt_context *ctx, lt_tensor source, int axis, lt_cumulate_attributes how) {
    if (!lt_has_axis(ctx, &source, axis))
        return LT_NO_TENSOR;
    lt_call call = {LT_OP_CUMULATE, {around_axes(ctx, source, 1U << axis)}, .attributes = &how};
    return lt_reshape(ctx, lt_result(ctx, &call), source.rank, source.shape);
}

static lt_code softmax_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *source = &call->inputs[0], *sinks = &call->inputs[1];
    outputs[0] = lt_like(source, LT_F32);
    LT_TRY(lt_check_rank(source, 2, "a softmax's input", err));
    if (!lt_present(sinks))
        return LT_OK;
    if (((const lt_softmax_attributes *)call->attributes)->log)
        return lt_refuse(err, "a softmax's logarithm takes no sinks");
    if (source->shape[0] > 0 && lt_elements(sinks) == 0)
        return lt_refuse(err, "a softmax's sinks cannot be empty");
    return lt_check_rank(sinks, 1, "the sinks", err);
}

LT_SCHEMA(SOFTMAX, .required_inputs = 1, .has_attributes = true, .aliases = {1},
          .shape_rule = softmax_rule, .saves = LT_SAVES_OUTPUTS,
          .attribute_bytes = sizeof(lt_softmax_attributes), .gradient = lt_softmax_gradient);

lt_tensor lt_softmax(lt_context *ctx, lt_tensor source, lt_softmax_attributes how, lt_tensor out) {
    lt_call call = {LT_OP_SOFTMAX, {lt_as_rows(ctx, source)}, .attributes = &how};
    return lt_result_by_rows(ctx, &call, &source, out);
}

static lt_code topk_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *source = &call->inputs[0];
    int64_t k = ((const lt_topk_attributes *)call->attributes)->k;
    LT_TRY(lt_check_rank(source, 2, "a topk's input", err));
    if (k < 0 || k > source->shape[1])
        return lt_refuse(err, "topk cannot take k = %" PRId64 " from a last axis of %" PRId64, k,
                         source->shape[1]);
    if (source->shape[1] > INT32_MAX)
        return lt_refuse(err, "topk's indices into %" PRId64 " elements do not fit int32",
                         source->shape[1]);
    outputs[0] = lt_view(NULL, LT_F32, LT_SHAPE(source->shape[0], k));
    outputs[1] = lt_like(&outputs[0], LT_I32);
    return LT_OK;
}

// The work of a heap of k entries, at its worst.
static double topk_work(const lt_call *call) {
    return (double)lt_elements(&call->inputs[0]) * (1 + log2((double)call->outputs[0].shape[1]));
}

LT_SCHEMA(TOPK, .required_inputs = 1, .has_attributes = true, .shape_rule = topk_rule,
          .work = topk_work, .saves = LT_SAVES_OUTPUTS,
          .attribute_bytes = sizeof(lt_topk_attributes), .gradient = lt_topk_gradient);

void lt_topk(lt_context *ctx, lt_tensor source, int64_t k, lt_tensor *values, lt_tensor *indices) {
    lt_ranked(ctx, source, (lt_topk_attributes){k}, values, indices);
}

void lt_ranked(lt_context *ctx, lt_tensor source, lt_topk_attributes how, lt_tensor *values,
               lt_tensor *indices) {
    lt_call call = {LT_OP_TOPK, {lt_as_rows(ctx, source)}, .attributes = &how};
    lt_run(ctx, &call);
    if (!lt_failed(ctx))
        source.shape[source.rank - 1] = how.k;
    *values = lt_reshape(ctx, call.outputs[0], source.rank, source.shape);
    *indices = lt_reshape(ctx, call.outputs[1], source.rank, source.shape);
}
