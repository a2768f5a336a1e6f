// RMSNorm and LayerNorm, over strided views.
#include "ops/schemas.h"

enum { X, GAIN, BIAS, RESIDUAL };
enum { Y, RSTD, SUM };

static lt_code check_strides(const lt_tensor *tensor, const char *what, lt_error *err) {
    if (lt_elements(tensor) == 0)
        return LT_OK;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t stride = tensor->strides[axis];
        if (tensor->shape[axis] == 1)
            continue;
        if (stride <= 0)
            return lt_refuse(err, "%s needs positive strides, and axis %d has %" PRId64, what, axis,
                             stride);
        if (axis == tensor->rank - 1 && stride != 1)
            return lt_refuse(err, "%s needs a last stride of 1, not %" PRId64, what, stride);
    }
    return LT_OK;
}

static lt_code check_form(const lt_call *call, lt_error *err) {
    const lt_norm_attributes *how = call->attributes;
    lt_dtype dtype = call->inputs[X].dtype;
    if (!(how->epsilon > 0 && how->epsilon <= 1))
        return lt_refuse(err, "a norm's epsilon must be in (0, 1], not %g", (double)how->epsilon);
    if (!lt_is_float(dtype))
        return lt_refuse(err, "a norm takes floats, not %s", lt_dtype_name(dtype));
    if (call->op == LT_OP_LAYER_NORM && (how->gemma || how->half_precision))
        return lt_refuse(err, "the Gemma form and half precision are for rms_norm alone");
    if (how->half_precision && dtype != LT_F16)
        return lt_refuse(err, "a norm's half-precision mode is for float16 alone, not %s",
                         lt_dtype_name(dtype));
    return LT_OK;
}

static lt_code check_placement(const lt_call *call, lt_error *err) {
    lt_norm_placement placement = ((const lt_norm_attributes *)call->attributes)->placement;
    const lt_tensor *x = &call->inputs[X], *residual = &call->inputs[RESIDUAL];
    if ((unsigned)placement > LT_NORM_THEN_ADD)
        return lt_refuse(err, "there is no norm placement %d", (int)placement);
    if (call->op == LT_OP_RMS_NORM && lt_present(&call->inputs[BIAS]) && placement != LT_NORM_PRE &&
        placement != LT_NORM_POST)
        return lt_refuse(err, "rms_norm takes a bias only as a pre-norm or a post-norm");
    if (lt_present(residual) != (placement != LT_NORM_PLAIN))
        return lt_refuse(err, "a plain norm takes no residual, and any other needs one");
    if (!lt_present(residual))
        return LT_OK;
    if (residual->dtype != x->dtype)
        return lt_refuse(err, "a norm's residual must be %s, as its input is, not %s",
                         lt_dtype_name(x->dtype), lt_dtype_name(residual->dtype));
    LT_TRY(lt_check_shape(residual, x->rank, x->shape, "a norm's residual", err));
    return check_strides(residual, "a norm's residual", err);
}

static lt_code norm_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_norm_attributes *how = call->attributes;
    const lt_tensor *x = &call->inputs[X];
    LT_TRY(check_form(call, err));
    if (how->axes < 1 || how->axes > x->rank)
        return lt_refuse(err, "cannot norm the last %d axes of the shape %s", how->axes,
                         LT_TEXT(x));
    LT_TRY(check_strides(x, "a norm's input", err));
    LT_TRY(check_placement(call, err));
    int first = x->rank - how->axes;
    for (int i = GAIN; i <= BIAS; i++)
        if (lt_present(&call->inputs[i]))
            LT_TRY(lt_check_shape(&call->inputs[i], how->axes, x->shape + first,
                                  i == GAIN ? "a norm's gain" : "a norm's bias", err));
    outputs[Y] = *x;
    if (how->placement == LT_NORM_PRE)
        outputs[SUM] = *x;
    if (!how->rstd)
        return LT_OK;
    outputs[RSTD] = lt_like(x, LT_F32);
    for (int axis = first; axis < x->rank; axis++)
        outputs[RSTD].shape[axis] = 1;
    if (lt_elements(x) == 0 && lt_elements(&outputs[RSTD]) > 0)
        return lt_refuse(err, "there is no rstd over the empty axes of %s", LT_TEXT(x));
    return LT_OK;
}

static double norm_work(const lt_call *call) {
    return 4 * (double)lt_elements(&call->inputs[X]);
}

static unsigned x_and_gain(unsigned wanted) {
    (void)wanted;
    return 1U << X | 1U << GAIN;
}

enum { ROWS = LT_ANY_FLOAT | LT_POSITIVE_STRIDES, WEIGHT = LT_ANY_FLOAT | LT_CONTIGUOUS };

#define NORM_SCHEMA(constant)                                                                     \
    LT_SCHEMA(constant, .required_inputs = 1, .has_attributes = true,                             \
              .input_policy = {ROWS, WEIGHT, WEIGHT, ROWS},                                       \
              .output_policy = {ROWS | LT_NARROW, LT_CONTIGUOUS, ROWS},                           \
              .aliases = {[X] = 1 << Y, [RESIDUAL] = 1 << Y | 1 << SUM}, .shape_rule = norm_rule, \
              .work = norm_work, .saves = LT_SAVES_INPUTS, .needed_inputs = x_and_gain,           \
              .attribute_bytes = sizeof(lt_norm_attributes), .gradient = lt_norm_gradient,        \
              .expand = lt_expand_norm)
NORM_SCHEMA(RMS_NORM);
NORM_SCHEMA(LAYER_NORM);

static lt_tensor run_norm(lt_context *ctx, lt_op op, lt_norm_arguments *arguments) {
    lt_call call = {op,
                    {arguments->x, arguments->gain, arguments->bias, arguments->residual},
                    {arguments->out, arguments->rstd, arguments->sum},
                    &arguments->how};
    // A gain or a bias may have leading axes of one, as in [1, n].
    for (int i = GAIN; i <= BIAS; i++)
        while (call.inputs[i].rank > lt_max(arguments->how.axes, 1) && call.inputs[i].shape[0] == 1)
            call.inputs[i] = lt_select(call.inputs[i], 0, 0);
    lt_run(ctx, &call);
    arguments->out = call.outputs[Y];
    arguments->rstd = call.outputs[RSTD];
    arguments->sum = call.outputs[SUM];
    return arguments->out;
}

lt_tensor lt_rms_norm(lt_context *ctx, lt_norm_arguments *arguments) {
    return run_norm(ctx, LT_OP_RMS_NORM, arguments);
}

lt_tensor lt_layer_norm(lt_context *ctx, lt_norm_arguments *arguments) {
    return run_norm(ctx, LT_OP_LAYER_NORM, arguments);
}
