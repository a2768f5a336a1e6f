"""Hooks a mixture of experts for the reference.

transformers routes and mixes in one call each, with no place for an edit. So each is done again
here, and held against transformers' own result before any edit is applied.
"""

import functools

import torch
from torch.nn import functional


def _ranked(reference, scores, count):
    """The best `count`, noting how near the choice came to a tie."""
    best = scores.detach().topk(min(count + 1, scores.shape[-1]))
    gap = float(-best.values.diff().nan_to_num(neginf=-1.0).max())
    reference.closest_experts = min(reference.closest_experts, gap)
    return best.indices[..., :count]


def _is_sigmoid(router):
    return hasattr(router, "e_score_correction_bias")


def choose(router, top_k, logits, ranked):
    """`ranked(scores, count)` gives the indices of the best."""
    sigmoid = _is_sigmoid(router)
    scores = logits.sigmoid() + router.e_score_correction_bias if sigmoid else logits
    groups = getattr(router, "num_group", None) or 1
    if groups > 1 and getattr(router, "topk_method", "") != "greedy":
        grouped = scores.unflatten(-1, (groups, -1))
        kept = ranked(grouped.topk(1 + sigmoid).values.sum(-1), router.topk_group)
        outside = functional.one_hot(kept, groups).sum(1) == 0
        scores = grouped.masked_fill(outside[..., None], -torch.inf).flatten(1)
    return ranked(scores, top_k)


def weigh(router, logits, chosen):
    weights = (logits.sigmoid() if _is_sigmoid(router) else logits.softmax(-1)).gather(-1, chosen)
    if getattr(router, "norm_topk_prob", not hasattr(router, "topk_method")):
        weights = weights / weights.sum(-1, keepdim=True)
    if hasattr(router, "per_expert_scale"):
        weights = weights * router.per_expert_scale[chosen]
    return weights * getattr(router, "routed_scaling_factor", 1)


def reroute(reference, router, at, out, logits, edited_logits):
    """What the router gives once its logits, choices and weights have been edited."""
    _, weights, chosen = out
    ranked = functools.partial(_ranked, reference)
    own = choose(router, chosen.shape[1], logits, ranked)
    torch.testing.assert_close(own.sort().values, chosen.sort().values)
    torch.testing.assert_close(weigh(router, logits, chosen), weights)
    chosen = choose(router, chosen.shape[1], edited_logits, ranked)
    chosen = reference._tap(f"{at}.expert_indices", chosen[None])[0]
    weights = reference._tap(f"{at}.expert_weights", weigh(router, edited_logits, chosen))
    return edited_logits, weights, chosen


def note_weights(reference, module, standard):
    for name, tensor in module.state_dict(keep_vars=True).items():
        reference.weights[f"{standard}.{name}"] = tensor
        reference.weights[f"{reference._paths[module]}.{name}"] = tensor


def hook_experts(reference, experts, at, output):
    def each(_module, args, out):
        x, chosen, weights = args
        alone = functional.one_hot(torch.arange(chosen.shape[1]))
        parts = torch.stack([experts.forward(x, chosen, weights * only) for only in alone], 1)
        torch.testing.assert_close(parts.sum(1), out)
        return reference._tap(f"{at}.expert_outputs", parts[None])[0].sum(1)

    experts.register_forward_hook(each)
    reference._module(experts, f"{at}.experts", output=output, weights=False)
    note_weights(reference, experts, f"{at}.experts")


def _hook_shared(reference, mlp, shared, at):
    gate, output = getattr(mlp, "shared_expert_gate", None), f"{at}.shared_expert_output"
    reference._module(shared, f"{at}.shared_experts", output=None if gate else output)
    reference._fuse(shared, f"{at}.shared_experts", "gate_up_proj", ["gate_proj", "up_proj"])
    reference._module(shared.down_proj, f"{at}.shared_experts.down_proj")
    if gate is None:
        return
    reference._module(gate, f"{at}.shared_expert_gate")
    seen = {}
    for module in (shared, gate):
        module.register_forward_hook(lambda module, _args, out: seen.update({module: out}))

    def after(_module, _args, out):  # transformers' own output, moved by any edit
        gated = seen[gate].sigmoid() * seen[shared]
        return out + (reference._tap(output, gated) - gated)

    mlp.register_forward_hook(after, prepend=True)


def hook(reference, mlp, at):
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    paths = [f"{at}.router", reference._paths[router]]

    def before(_module, args):
        return reference._tap_all([f"{path}.input" for path in paths], args[0])

    def after(_module, _args, out):
        names = [f"{at}.router_logits", *(f"{path}.output" for path in paths)]
        return reroute(reference, router, at, out, out[0], reference._tap_all(names, out[0]))

    router.register_forward_pre_hook(before)
    router.register_forward_hook(after)
    note_weights(reference, router, f"{at}.router")
    hook_experts(reference, mlp.experts, at, f"{at}.routed_output")
    shared = getattr(mlp, "shared_experts", getattr(mlp, "shared_expert", None))
    if shared is not None:
        _hook_shared(reference, mlp, shared, at)
