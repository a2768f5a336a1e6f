#include "model/forward/mlp.h"

#include "model/forward/experts.h"
#include "model/forward/sublayer.h"

lt_tensor lt_narrow_mlp_input(const lt_cursor *at) {
    if (has(at, LT_EXPERTS))
        return LT_NO_TENSOR;
    return lt_narrow_input(at, has(at, LT_GATE_UP_PROJ) ? LT_GATE_UP_PROJ : LT_UP_PROJ,
                           LT_AT_MLP_NORM_OUTPUT, LT_AT_UP_INPUT);
}

// [rows, hidden] to [rows, width].
static lt_tensor neurons(const lt_cursor *at, lt_tensor x) {
    lt_tensor active = lt_narrow_input(at, LT_DOWN_PROJ, LT_AT_UP_OUTPUT, LT_AT_NEURONS);
    if (has(at, LT_GATE_UP_PROJ)) {
        lt_tensor parts[LT_MOST_PARTS] = {0};
        lt_project_fused(at, LT_GATE_UP_PROJ, x, LT_NO_TENSOR, parts);
        const lt_tensor gate = parts[0], up = parts[1];
        active = lt_gate(at->ctx, at->a->activation, gate, up, lt_present(&active) ? active : gate);
    } else {
        active = lt_project_then(at, LT_UP_PROJ, tap_branch(at, LT_AT_UP_INPUT, x),
                                 &(lt_finish){.activation = at->a->activation, .out = active});
    }
    tap(at, LT_AT_NEURONS, active);
    return active;
}

void lt_feed_forward(const lt_cursor *at, lt_tensor normed, const lt_finish *sum) {
    const lt_tensor x = lt_sublayer_input(at, LT_MLP_NORM, LT_MLP, normed);
    const lt_ending end = {LT_DOWN_PROJ, LT_MLP, LT_MLP_POST_NORM};
    if (!has(at, LT_EXPERTS))
        lt_project_and_end(at, end, neurons(at, x), sum);
    else if (lt_ends_plainly(at, end) && !at->a->parallel)
        lt_mix_experts(at, x, sum->out);
    else
        lt_end_sublayer(at, end, lt_mix_experts(at, x, LT_NO_TENSOR), sum);
}
