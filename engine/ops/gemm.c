// The matrix product: plain, batched or grouped, with its epilogue.
#include "ops/schemas.h"

enum { OFFSETS = 2, EPILOGUE_INPUTS = LT_GEMM_EPILOGUE_INPUTS }; // places among a call's inputs

static lt_code check_ranks(const lt_tensor *a, const lt_tensor *b, lt_grouping along,
                           lt_error *err) {
    static const char *const forms[] = {
        [LT_UNGROUPED] = "a product takes [M, K] and [K, N], or [L, M, K] and [L, K, N]",
        [LT_ALONG_M] = "a product grouped along m takes [M, K] and [groups, K, N]",
        [LT_ALONG_N] = "a product grouped along n takes [groups, M, K] and [K, N]",
        [LT_ALONG_K] = "a product grouped along k takes [M, K] and [K, N]",
    };
    if ((unsigned)along > LT_ALONG_K)
        return lt_refuse(err, "a product is grouped along m, n or k");
    bool batched = along == LT_UNGROUPED && a->rank == 3;
    if (a->rank != 2 + (batched || along == LT_ALONG_N) ||
        b->rank != 2 + (batched || along == LT_ALONG_M) || (batched && a->shape[0] != b->shape[0]))
        return lt_refuse(err, "%s, not the shapes %s and %s", forms[along], LT_TEXT(a), LT_TEXT(b));
    return LT_OK;
}

static lt_code count_groups(const lt_tensor *offsets, lt_grouping along, lt_gemm_size *size,
                            lt_error *err) {
    if (!lt_present(offsets))
        return lt_refuse(err, "a grouped product needs the offset at which each group ends");
    LT_TRY(lt_check_int32(offsets, "offsets", err));
    LT_TRY(lt_check_rank(offsets, 1, "offsets", err));
    if (along == LT_ALONG_K)
        size->batches = offsets->shape[0];
    if (offsets->shape[0] != size->batches)
        return lt_refuse(err, "there are %" PRId64 " offsets for %" PRId64 " groups",
                         offsets->shape[0], size->batches);
    int64_t length = along == LT_ALONG_M ? size->m : along == LT_ALONG_N ? size->n : size->k;
    if (length > INT32_MAX || (size->batches == 0 && length > 0))
        return lt_refuse(err, "%" PRId64 " int32 offsets cannot end at %" PRId64, size->batches,
                         length);
    return LT_OK;
}

static lt_code measure(const lt_tensor *a, const lt_tensor *b, const lt_tensor *offsets,
                       lt_grouping along, lt_gemm_size *size, lt_error *err) {
    LT_TRY(check_ranks(a, b, along, err));
    *size = (lt_gemm_size){
        .m = a->shape[a->rank - 2],
        .n = b->shape[b->rank - 1],
        .k = a->shape[a->rank - 1],
        .batches = a->rank == 3   ? a->shape[0]
                   : b->rank == 3 ? b->shape[0]
                                  : 1,
    };
    if (b->shape[b->rank - 2] != size->k)
        return lt_refuse(err, "cannot multiply the shapes %s @ %s: the inner sizes differ",
                         LT_TEXT(a), LT_TEXT(b));
    if (along != LT_UNGROUPED)
        return count_groups(offsets, along, size, err);
    if (lt_present(offsets))
        return lt_refuse(err, "offsets need an axis to group along: m, n or k");
    return LT_OK;
}

static lt_tensor product_shape(const lt_tensor *a, lt_grouping along, const lt_gemm_size *size) {
    if (along == LT_ALONG_K || (along == LT_UNGROUPED && a->rank == 3))
        return lt_view(NULL, LT_F32, LT_SHAPE(size->batches, size->m, size->n));
    return lt_view(NULL, LT_F32, LT_SHAPE(size->m, size->n));
}

static lt_code check_transport(const lt_transport *transport, lt_error *err) {
    int bits = transport->copy_bits;
    if ((unsigned)transport->via > LT_TRANSPORT_STAGED)
        return lt_refuse(err, "a transport is direct or staged");
    if (bits != 0 && bits != 32 && bits != 64 && bits != 128)
        return lt_refuse(err, "a transport copies 32, 64 or 128 bits at a time, not %d", bits);
    return LT_OK;
}

static lt_code check_epilogue(const lt_epilogue *epilogue, const lt_tensor *outputs,
                              lt_error *err) {
    LT_TRY(lt_check_program(&epilogue->program, err));
    if (epilogue->program.inputs == 0)
        return lt_refuse(err, "an epilogue's first input is the product, and this has none");
    for (int i = 0; i < epilogue->program.inputs; i++)
        LT_TRY(check_transport(&epilogue->loads[i], err));
    for (int i = 0; i < epilogue->program.outputs; i++) {
        LT_TRY(check_transport(&epilogue->stores[i], err));
        if ((unsigned)epilogue->reductions[i] > LT_MIN)
            return lt_refuse(err, "an epilogue reduces by sum, max or min");
        if (epilogue->reductions[i] != LT_REDUCE_NONE && !lt_present(&outputs[i]))
            return lt_refuse(err, "reduced output %d needs a destination to combine with", i);
    }
    return LT_OK;
}

static lt_code gemm_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_gemm_attributes *how = call->attributes;
    const lt_tensor *inputs = call->inputs;
    lt_gemm_size size;
    LT_TRY(measure(&inputs[0], &inputs[1], &inputs[OFFSETS], how->along, &size, err));
    if (how->epilogue)
        LT_TRY(check_epilogue(how->epilogue, call->outputs, err));
    outputs[0] = product_shape(&inputs[0], how->along, &size);
    int further = how->epilogue ? how->epilogue->program.inputs - 1 : 0;
    for (int i = 0; i < LT_PROGRAM_INPUTS - 1; i++) {
        const lt_tensor *input = &inputs[EPILOGUE_INPUTS + i];
        if (lt_present(input) != (i < further))
            return lt_refuse(err, "the epilogue takes %d inputs after the product", further);
        if (i < further)
            LT_TRY(lt_check_shape(input, outputs[0].rank, outputs[0].shape, "an epilogue's input",
                                  err));
    }
    for (int i = 1; how->epilogue && i < how->epilogue->program.outputs; i++)
        outputs[i] = outputs[0];
    return LT_OK;
}

static bool is_reduced(const lt_epilogue *epilogue, int output) {
    return epilogue && output < epilogue->program.outputs &&
           epilogue->reductions[output] != LT_REDUCE_NONE;
}

static unsigned gemm_policy(const lt_call *call, int output) {
    const lt_gemm_attributes *how = call->attributes;
    return is_reduced(how->epilogue, output) && lt_present(&call->outputs[output])
               ? LT_UPDATED | LT_FOLDED | LT_ANY_STRIDES
               : LT_NARROW;
}

static double gemm_work(const lt_call *call) {
    const lt_gemm_attributes *how = call->attributes;
    const lt_tensor *a = &call->inputs[0], *product = &call->outputs[0];
    double elements = (double)lt_elements(product);
    double sums = how->along == LT_ALONG_K ? elements / (double)product->shape[0] : elements;
    double epilogue = how->epilogue ? how->epilogue->program.length : 0;
    return 2 * sums * (double)a->shape[a->rank - 1] + elements * (1 + epilogue);
}

// Each operand's gradient is a product with the other.
static unsigned other_operands(unsigned wanted) {
    return (wanted & 1) << 1 | (wanted >> 1 & 1) | 1U << OFFSETS;
}

LT_SCHEMA(GEMM, .required_inputs = 2, .has_attributes = true,
          .input_policy = {LT_ANY_STRIDES | LT_NARROW,
                           LT_ANY_FLOAT | LT_ANY_STRIDES | LT_ANY_PACKING, LT_TABLE, LT_ANY_STRIDES,
                           LT_ANY_STRIDES, LT_ANY_STRIDES, LT_ANY_STRIDES, LT_ANY_STRIDES},
          .extra_policy = gemm_policy, .aliases = {0, 0, 0, 0xf, 0xf, 0xf, 0xf, 0xf},
          .shape_rule = gemm_rule, .work = gemm_work, .saves = LT_SAVES_INPUTS,
          .needed_inputs = other_operands, .attribute_bytes = sizeof(lt_gemm_attributes),
          .gradient = lt_gemm_gradient, .expand = lt_expand_gemm);

lt_code lt_gemm_problem_size(const lt_gemm_arguments *arguments, lt_gemm_size *size,
                             lt_error *err) {
    return measure(&arguments->a, &arguments->b, &arguments->offsets, arguments->along, size, err);
}

// Gives the epilogue's inputs and reduced outputs the product's shape.
static void broadcast_epilogue(lt_context *ctx, const lt_gemm_arguments *arguments, lt_call *call) {
    lt_gemm_size size;
    if (lt_failed(ctx) || lt_gemm_problem_size(arguments, &size, &ctx->error) != LT_OK)
        return;
    lt_tensor product = product_shape(&arguments->a, arguments->along, &size);
    for (int i = EPILOGUE_INPUTS; i < LT_MAX_INPUTS; i++)
        if (lt_present(&call->inputs[i]))
            lt_broadcast_to(ctx, &call->inputs[i], &product);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++) {
        lt_tensor *out = &call->outputs[i];
        if (is_reduced(arguments->epilogue, i) && lt_present(out) &&
            !lt_try_broadcast(out, product.rank, product.shape))
            lt_context_refuse(ctx,
                              "cannot reduce a product of shape %s onto %s: give the destination "
                              "a one for each axis that it folds",
                              LT_TEXT(&product), LT_TEXT(out));
    }
}

lt_tensor lt_gemm(lt_context *ctx, lt_gemm_arguments *arguments) {
    lt_gemm_attributes how = {.along = arguments->along,
                              .epilogue = arguments->epilogue,
                              .offset_multiple = arguments->offset_multiple};
    lt_call call = {
        LT_OP_GEMM, {arguments->a, arguments->b, arguments->offsets}, .attributes = &how};
    memcpy(&call.inputs[EPILOGUE_INPUTS], arguments->inputs, sizeof arguments->inputs);
    memcpy(call.outputs, arguments->outputs, sizeof call.outputs);
    if (how.epilogue)
        broadcast_epilogue(ctx, arguments, &call);
    lt_run(ctx, &call);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        if (lt_failed(ctx) || !lt_present(&arguments->outputs[i]))
            arguments->outputs[i] = call.outputs[i];
    return arguments->outputs[0];
}
