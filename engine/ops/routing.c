// The ops that take rows to the groups that they chose, and back. Spreading and merging are each
// other's transposes, so their gradients need no other op that moves rows.
#include "ops/schemas.h"

enum { ROWS, PLACES, WEIGHTS, ADDEND }; // among a call's inputs

static lt_code check_choices(const lt_tensor *choices, const char *what, lt_error *err) {
    LT_TRY(lt_check_int32(choices, what, err));
    LT_TRY(lt_check_rank(choices, 2, what, err));
    if (lt_elements(choices) > INT32_MAX)
        return lt_refuse(err, "int32 cannot count %s of shape %s", what, LT_TEXT(choices));
    return LT_OK;
}

static lt_code sort_choices_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const int64_t groups = ((const lt_sort_attributes *)call->attributes)->groups;
    LT_TRY(check_choices(&call->inputs[0], "choices", err));
    if (groups < 1 || lt_elements(&call->inputs[0]) == 0)
        return lt_refuse(err, "cannot sort choices of shape %s into %" PRId64 " groups",
                         LT_TEXT(&call->inputs[0]), groups);
    outputs[0] = call->inputs[0];
    outputs[1] = lt_view(NULL, LT_I32, LT_SHAPE(groups));
    return LT_OK;
}

LT_SCHEMA(SORT_CHOICES, .required_inputs = 1, .has_attributes = true, .input_policy = {LT_TABLE},
          .output_policy = {LT_TABLE, LT_TABLE}, .shape_rule = sort_choices_rule,
          .attribute_bytes = sizeof(lt_sort_attributes));

lt_sorted_choices lt_sort_choices(lt_context *ctx, lt_tensor choices, int32_t groups) {
    lt_call call = {LT_OP_SORT_CHOICES, {choices}, .attributes = &(lt_sort_attributes){groups}};
    lt_run(ctx, &call);
    return (lt_sorted_choices){call.outputs[0], call.outputs[1]};
}

static lt_code spread_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *rows = &call->inputs[ROWS], *places = &call->inputs[PLACES];
    LT_TRY(check_choices(places, "places", err));
    LT_TRY(lt_check_shape(rows, LT_SHAPE(places->shape[0], rows->shape[1]), "the rows", err));
    outputs[0] = lt_view(NULL, LT_F32, LT_SHAPE(lt_elements(places), rows->shape[1]));
    return LT_OK;
}

static void spread_gradient(lt_context *ctx, const lt_call *call, lt_gradients *gradients) {
    gradients->inputs[ROWS] = lt_merge(
        ctx, &(lt_merge_arguments){.rows = gradients->outputs[0], .places = call->inputs[PLACES]});
}

LT_SCHEMA(SPREAD, .required_inputs = 2, .input_policy = {0, LT_TABLE}, .shape_rule = spread_rule,
          .saves = LT_SAVES_INPUTS | LT_NOT_THE_FIRST, .gradient = spread_gradient);

lt_tensor lt_spread(lt_context *ctx, lt_tensor rows, lt_tensor places) {
    return lt_result(ctx, &(lt_call){LT_OP_SPREAD, {rows, places}});
}

static lt_code merge_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *rows = &call->inputs[ROWS], *places = &call->inputs[PLACES];
    LT_TRY(check_choices(places, "places", err));
    LT_TRY(lt_check_shape(rows, LT_SHAPE(lt_elements(places), rows->shape[1]), "the rows", err));
    outputs[0] = lt_view(NULL, LT_F32, LT_SHAPE(places->shape[0], rows->shape[1]));
    if (lt_present(&call->inputs[WEIGHTS]))
        LT_TRY(lt_check_shape(&call->inputs[WEIGHTS], 2, places->shape, "the weights", err));
    if (lt_present(&call->inputs[ADDEND]))
        LT_TRY(lt_check_shape(&call->inputs[ADDEND], 2, outputs[0].shape, "the addend", err));
    return LT_OK;
}

static lt_tensor as_column(lt_context *ctx, lt_tensor tensor) {
    return lt_reshape(ctx, tensor, LT_SHAPE(lt_elements(&tensor), 1));
}

// Treating each choice as a row of its own, a spread puts the weights in sorted order and a merge
// puts them back.
static void merge_gradient(lt_context *ctx, const lt_call *call, lt_gradients *gradients) {
    const lt_tensor places = call->inputs[PLACES], weights = call->inputs[WEIGHTS];
    const lt_tensor g = lt_spread(ctx, gradients->outputs[0], places);
    gradients->inputs[ADDEND] = gradients->outputs[0];
    gradients->inputs[ROWS] = g;
    if (lt_wants(gradients, ROWS) && lt_present(&weights))
        gradients->inputs[ROWS] =
            lt_binary(ctx, LT_FN_MULTIPLY, g,
                      lt_spread(ctx, as_column(ctx, weights), as_column(ctx, places)));
    if (!lt_wants(gradients, WEIGHTS))
        return;
    const lt_tensor products = lt_binary(ctx, LT_FN_MULTIPLY, g, call->inputs[ROWS]);
    const lt_merge_arguments unsorting = {.rows = lt_reduce(ctx, LT_SUM, products, 1U << 1),
                                          .places = as_column(ctx, places)};
    gradients->inputs[WEIGHTS] = lt_reshape(ctx, lt_merge(ctx, &unsorting), 2, places.shape);
}

LT_SCHEMA(MERGE, .required_inputs = 2, .input_policy = {0, LT_TABLE}, .aliases = {[ADDEND] = 1},
          .shape_rule = merge_rule, .saves = LT_SAVES_INPUTS, .gradient = merge_gradient);

lt_tensor lt_merge(lt_context *ctx, const lt_merge_arguments *arguments) {
    return lt_result(
        ctx, &(lt_call){LT_OP_MERGE,
                        {arguments->rows, arguments->places, arguments->weights, arguments->addend},
                        {arguments->out}});
}
