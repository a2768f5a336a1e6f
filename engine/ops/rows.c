// The ops that treat each of a step's rows as its own table entry says.
#include "ops/schemas.h"

#include <stdalign.h>

static lt_code row_ops_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *value = &call->outputs[0], *starts = &call->inputs[0];
    LT_TRY(lt_check_rank(value, 2, "the value that ops run on", err));
    LT_TRY(lt_check_int32(starts, "the ops' starts", err));
    LT_TRY(lt_check_shape(starts, LT_SHAPE(value->shape[0] + 1), "the ops' starts", err));
    outputs[0] = lt_like(value, LT_F32);
    return lt_check_table(&call->inputs[1], -1, sizeof(lt_row_op), alignof(lt_row_op),
                          "the table of ops", err);
}

LT_SCHEMA(ROW_OPS, .required_inputs = 2, .input_policy = {LT_TABLE, LT_TABLE},
          .output_policy = {LT_UPDATED}, .shape_rule = row_ops_rule);

void lt_row_ops(lt_context *ctx, lt_tensor value, lt_tensor starts, lt_tensor ops) {
    lt_run(ctx, &(lt_call){LT_OP_ROW_OPS, {starts, ops}, {value}});
}

static lt_code sample_rule(const lt_call *call, lt_tensor *outputs, lt_error *err) {
    const lt_tensor *logits = &call->inputs[0];
    LT_TRY(lt_check_rank(logits, 2, "logits", err));
    if (logits->shape[1] < 1 || logits->shape[1] > INT32_MAX)
        return lt_refuse(err, "cannot sample from logits of shape %s", LT_TEXT(logits));
    outputs[0] = lt_view(NULL, LT_I32, 1, logits->shape);
    outputs[1] = lt_view(NULL, LT_F32, 1, logits->shape);
    return lt_check_table(&call->inputs[1], logits->shape[0], sizeof(lt_sampling),
                          alignof(lt_sampling), "the table of sampling settings", err);
}

LT_SCHEMA(SAMPLE, .required_inputs = 2, .input_policy = {0, LT_TABLE}, .shape_rule = sample_rule);

void lt_sample(lt_context *ctx, lt_tensor logits, lt_tensor settings, lt_tensor tokens,
               lt_tensor logprobs) {
    lt_run(ctx, &(lt_call){LT_OP_SAMPLE, {logits, settings}, {tokens, logprobs}});
}
