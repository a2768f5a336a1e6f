"""Taps a mixture of experts in a TappedModel: its router, each expert's output, and the sums."""

import functools

from checkpoints import mixtures


class NearTie(Exception):
    """Rounding could choose other experts, so there is no right answer."""


def refuse_near_ties(scores, count):
    top = scores.detach().topk(min(count + 1, scores.shape[-1])).values
    if (top[..., count - 1 : count] - top[..., count:] < 1e-5 * top.abs().max()).any():
        raise NearTie


def _ranked(scores, count):
    refuse_near_ties(scores.nan_to_num(neginf=-30) + 1, count)  # ties at 0 too
    return scores.topk(count).indices


def _route(model, at, router, logits, top_k):
    logits = model.tap(f"{at}.router_logits", logits)
    chosen = model.tap(f"{at}.expert_indices", mixtures.choose(router, top_k, logits, _ranked))
    return logits, model.tap(f"{at}.expert_weights", mixtures.weigh(router, logits, chosen)), chosen


def _tap_experts(model, at, experts):
    own = experts.forward

    def forward(x, chosen, weights):  # Each choice goes through as a row of its own.
        rows = x.repeat_interleave(chosen.shape[1], 0)
        each = own(rows, chosen.reshape(-1, 1), weights.reshape(-1, 1))
        return model.tap(f"{at}.expert_outputs", each.unflatten(0, chosen.shape)).sum(1)

    experts.forward = forward


def _mix_with_gated_shared(model, at, mlp, x):
    _, weights, chosen = mlp.gate(x[0])
    routed = mlp.experts(x[0], chosen, weights)
    shared = mlp.shared_expert_gate(x[0]).sigmoid() * mlp.shared_expert(x[0])
    return (routed + model.tap(f"{at}.shared_expert_output", shared))[None]


def tap_mixture(model, at, mlp):
    (mlp.router if hasattr(mlp, "router") else mlp.gate).register_forward_hook(
        lambda router, _args, out: _route(model, at, router, out[0], out[2].shape[1])
    )
    _tap_experts(model, at, mlp.experts)
    model.after(mlp.experts, f"{at}.routed_output")
    if hasattr(mlp, "shared_expert_gate"):
        mlp.forward = functools.partial(_mix_with_gated_shared, model, at, mlp)
    elif hasattr(mlp, "shared_experts"):
        model.after(mlp.shared_experts, f"{at}.shared_expert_output")


def tap_mixture_beside_mlp(model, at, block):
    """Gemma 4's, whose router gives probabilities and keeps its logits to itself."""
    logits = []
    block.router.proj.register_forward_hook(lambda _module, _args, out: logits.append(out))
    block.router.register_forward_hook(
        lambda router, _args, out: _route(model, at, router, logits.pop(), out[2].shape[1])
    )
    _tap_experts(model, at, block.experts)
    model.after(block.post_feedforward_layernorm_2, f"{at}.routed_output")
    model.after(block.post_feedforward_layernorm_1, f"{at}.shared_expert_output")
