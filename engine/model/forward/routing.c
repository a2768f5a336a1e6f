#include "model/forward/routing.h"

#include "model/forward/sublayer.h"

#include <math.h>

// Gives the scores, with minus infinity outside each row's best groups. A group counts for its best
// expert, or under sigmoid routing for the sum of its best two.
static lt_tensor keep_best_groups(const lt_cursor *at, lt_tensor scores) {
    lt_context *ctx = at->ctx;
    const int64_t rows = scores.shape[0], groups = at->a->expert_groups;
    if (groups == 0 || lt_failed(ctx))
        return scores;
    const lt_tensor grouped = lt_split_axis(scores, 1, scores.shape[1] / groups);
    lt_tensor best, chosen;
    lt_topk(ctx, grouped, at->a->sigmoid_routing ? 2 : 1, &best, &chosen);
    best = lt_reshape(ctx, lt_reduce(ctx, LT_SUM, best, 1U << 2), LT_SHAPE(rows, groups));
    lt_topk(ctx, best, at->a->chosen_groups, &best, &chosen);
    const lt_tensor mask = lt_scatter(ctx, lt_full(ctx, -INFINITY, LT_SHAPE(rows, groups)), chosen,
                                      lt_full(ctx, 0, LT_SHAPE(1)));
    const lt_tensor kept =
        lt_binary(ctx, LT_FN_ADD, grouped, lt_reshape(ctx, mask, LT_SHAPE(rows, groups, 1)));
    return lt_reshape(ctx, kept, 2, scores.shape);
}

// A tap sees the choices as floats, like any other rows.
static lt_tensor choose_experts(const lt_cursor *at, lt_tensor logits) {
    lt_tensor scores = logits, best, chosen;
    if (at->a->sigmoid_routing)
        scores = lt_binary(at->ctx, LT_FN_ADD, lt_unary(at->ctx, LT_FN_SIGMOID, logits),
                           parameters(at, LT_SELECTION_BIAS)->weight);
    lt_topk(at->ctx, keep_best_groups(at, scores), at->block->mlp.top_k, &best, &chosen);
    if (!tapped(at, LT_AT_EXPERT_INDICES))
        return chosen;
    const lt_tensor numbers = lt_clone(at->ctx, chosen, LT_F32);
    tap(at, LT_AT_EXPERT_INDICES, numbers);
    return lt_clone(at->ctx, numbers, LT_I32);
}

static lt_tensor sigmoid_weights(const lt_cursor *at, lt_tensor logits, lt_tensor chosen) {
    lt_context *ctx = at->ctx;
    const lt_tensor weights = lt_unary(ctx, LT_FN_SIGMOID, lt_gather(ctx, logits, chosen));
    if (!at->a->renormalised)
        return weights;
    const lt_tensor sum = lt_reduce(ctx, LT_SUM, weights, 1U << 1);
    return lt_binary(ctx, LT_FN_DIVIDE, weights, lt_with_number(ctx, LT_FN_ADD, sum, 1e-20F, sum));
}

// Renormalising is a softmax over the chosen alone, which holds however unlikely a forced one is.
static lt_tensor softmax_weights(const lt_cursor *at, lt_tensor logits, lt_tensor chosen) {
    lt_context *ctx = at->ctx;
    const lt_softmax_attributes plain = {0};
    return at->a->renormalised
               ? lt_softmax(ctx, lt_gather(ctx, logits, chosen), plain, LT_NO_TENSOR)
               : lt_gather(ctx, lt_softmax(ctx, logits, plain, LT_NO_TENSOR), chosen);
}

lt_routes lt_route(const lt_cursor *at, lt_tensor x) {
    const lt_tensor logits =
        lt_project_then(at, LT_ROUTER, tap_branch(at, LT_AT_ROUTER_INPUT, x), &(lt_finish){0});
    const lt_tensor chosen = choose_experts(at, logits);
    const lt_tensor weights = at->a->sigmoid_routing ? sigmoid_weights(at, logits, chosen)
                                                     : softmax_weights(at, logits, chosen);
    if (at->a->routed_scale != 0 && at->a->routed_scale != 1)
        lt_with_number(at->ctx, LT_FN_MULTIPLY, weights, (float)at->a->routed_scale, weights);
    if (has(at, LT_EXPERT_SCALES))
        lt_apply(at->ctx, LT_FN_MULTIPLY,
                 (lt_tensor[]){
                     weights, lt_gather(at->ctx, parameters(at, LT_EXPERT_SCALES)->weight, chosen)},
                 weights);
    tap(at, LT_AT_EXPERT_WEIGHTS, weights);
    return (lt_routes){chosen, weights};
}
