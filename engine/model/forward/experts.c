#include "model/forward/experts.h"

#include "model/forward/sublayer.h"

// Gives int32 [rows, top_k]. A tap sees them as floats, like any other rows.
static lt_tensor choose_experts(const lt_cursor *at, lt_tensor logits) {
    lt_tensor best, chosen;
    lt_topk(at->ctx, logits, at->block->mlp.top_k, &best, &chosen);
    if (!tapped(at, LT_AT_EXPERT_INDICES))
        return chosen;
    const lt_tensor numbers = lt_clone(at->ctx, chosen, LT_F32);
    tap(at, LT_AT_EXPERT_INDICES, numbers);
    return lt_clone(at->ctx, numbers, LT_I32);
}

// Renormalising is a softmax over the chosen alone, which holds however unlikely a forced one is.
static lt_tensor weigh_experts(const lt_cursor *at, lt_tensor logits, lt_tensor chosen) {
    lt_context *ctx = at->ctx;
    const lt_softmax_attributes plain = {0};
    const lt_tensor weights =
        at->a->renormalised ? lt_softmax(ctx, lt_gather(ctx, logits, chosen), plain, LT_NO_TENSOR)
                            : lt_gather(ctx, lt_softmax(ctx, logits, plain, LT_NO_TENSOR), chosen);
    tap(at, LT_AT_EXPERT_WEIGHTS, weights);
    return weights;
}

// Rows that are sorted by expert, each through its own expert's projection.
static lt_tensor project_by_expert(const lt_cursor *at, lt_module stack, lt_tensor rows,
                                   lt_tensor ends, lt_tensor out) {
    const lt_tensor matrices = lt_split_axis(parameters(at, stack)->weight, 0,
                                             lt_axis_size(at->block, facts(at, stack).out));
    return lt_gemm(at->ctx, &(lt_gemm_arguments){.a = rows,
                                                 .b = lt_transpose(matrices, 1, 2),
                                                 .along = LT_ALONG_M,
                                                 .offsets = ends,
                                                 .outputs = {out}});
}

lt_tensor lt_mix_experts(const lt_cursor *at, lt_tensor x, lt_tensor onto) {
    lt_context *ctx = at->ctx;
    const lt_tensor logits =
        lt_project_then(at, LT_ROUTER, tap_branch(at, LT_AT_ROUTER_INPUT, x), &(lt_finish){0});
    const lt_tensor chosen = choose_experts(at, logits);
    const lt_tensor weights = weigh_experts(at, logits, chosen);
    const lt_sorted_choices sorted = lt_sort_choices(ctx, chosen, at->block->mlp.experts);

    // [rows * top_k, hidden]: the experts' inputs, and then their outputs.
    const lt_tensor rows = lt_spread(ctx, tap_branch(at, LT_AT_EXPERTS_INPUT, x), sorted.places);
    const lt_tensor both =
        project_by_expert(at, LT_EXPERTS_GATE_UP, rows, sorted.ends, LT_NO_TENSOR);
    const int64_t width = at->block->mlp.expert_width;
    const lt_tensor gate = lt_slice(both, 1, 0, width, 1), up = lt_slice(both, 1, width, width, 1);
    project_by_expert(at, LT_EXPERTS_DOWN, lt_gate(ctx, at->a->activation, gate, up, gate),
                      sorted.ends, rows);
    return lt_merge(ctx, &(lt_merge_arguments){rows, sorted.places, weights, onto, onto});
}
