"""Hooks a gated delta net or a Mamba 2 mixer.

transformers calls functions for the convolution and the scan, which `stand_ins` replaces. Its scan
works in chunks and has no state at each position, so ours goes a position at a time, and is held
against the one that it replaces whenever no state is edited.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Tap = Callable[[str, Tensor], Tensor]
STATES = ("state_input", "state_output", "state", "states")


def hook(reference: Any, mixer: Any, at: str) -> None:
    native, heads = reference._paths[mixer], len(mixer.A_log)
    mixer.at, mixer.tap = at, lambda name, tensor: reference._tap(f"{at}.{name}", tensor)
    mixer.register_forward_pre_hook(lambda module, _: setattr(reference, "recurring", module))
    if hasattr(mixer, "in_proj"):
        reference._module(mixer.in_proj, f"{at}.in_proj")
    elif hasattr(mixer, "in_proj_qkv"):
        reference._fuse(mixer, at, "qkvz_proj", ["in_proj_qkv", "in_proj_z"])
        reference._fuse(mixer, at, "ba_proj", ["in_proj_b", "in_proj_a"])
    else:
        _hook_grouped_projections(reference, mixer, at)
    reference._module(mixer.out_proj, f"{at}.out_proj")
    for name, parameter in mixer.named_parameters():
        if "_proj" not in name:
            reference.weights[f"{at}.{name}"] = reference.weights[f"{native}.{name}"] = parameter

    def tap_norm(leaf: str, x: Tensor) -> Tensor:  # A delta net's has a row for each head.
        rows = x.unflatten(0, (1, -1, heads)) if x.dim() == 2 else x
        return reference._tap_all([f"{at}.norm.{leaf}", f"{native}.norm.{leaf}"], rows).view(
            x.shape
        )

    def contributions(projection: Any, args: tuple[Tensor]) -> None:
        by_head = (each.unflatten(-1, (heads, -1)) for each in (args[0], projection.weight))
        mixer.tap("attention_head_contributions", torch.einsum("bthd,ohd->btho", *by_head))

    mixer.norm.register_forward_pre_hook(lambda _, args: (tap_norm("input", args[0]), args[1]))
    mixer.norm.register_forward_hook(lambda _, _args, out: tap_norm("output", out))
    mixer.out_proj.register_forward_pre_hook(contributions)
    reference.read_only.add(f"{at}.attention_head_contributions")


def _hook_grouped_projections(reference: Any, mixer: Any, at: str) -> None:
    """Qwen3-Next's. transformers itself says where each part's rows are."""
    rows = [
        torch.arange(p.out_features)[None, None] for p in (mixer.in_proj_qkvz, mixer.in_proj_ba)
    ]
    q, k, v, z, b, a = (part.flatten() for part in mixer.fix_query_key_value_ordering(*rows))
    parts = {"in_proj_qkv": torch.cat([q, k, v]), "in_proj_z": z}
    _hook_grouped(reference, mixer.in_proj_qkvz, at, "qkvz_proj", parts)
    _hook_grouped(reference, mixer.in_proj_ba, at, "ba_proj", {"in_proj_b": b, "in_proj_a": a})


def _hook_grouped(reference: Any, fused: Any, at: str, name: str, parts: dict[str, Tensor]) -> None:
    native, order = reference._paths[fused], torch.cat(list(parts.values()))

    def after(_module: Any, args: tuple[Tensor], out: Tensor) -> Tensor:
        x = reference._tap_all([f"{native}.input", f"{at}.{name}.input"], args[0])
        for part, rows in parts.items():
            moved = reference._tap(f"{at}.{part}.input", x) - args[0]
            out[..., rows] += functional.linear(moved, fused.weight[rows])
        out[..., order] = reference._tap(f"{at}.{name}.output", out[..., order])
        for part, rows in parts.items():
            out[..., rows] = reference._tap(f"{at}.{part}.output", out[..., rows])
        return reference._tap(f"{native}.output", out)

    fused.register_forward_hook(after)
    reference.weights[f"{native}.weight"] = fused.weight
    for part, rows in {**parts, name: order}.items():
        reference.weights[f"{at}.{part}.weight"] = fused.weight[rows]


def _scan(reference: Any, inputs: list[Tensor], delta_rule: bool) -> Tensor:
    """Takes the queries, keys, values, decays and betas, each with every head."""
    at, (queries, keys, values, decays, betas) = reference.recurring.at, (x[0] for x in inputs)
    state = torch.zeros(*keys.shape[1:], values.shape[-1])
    seen = {name: torch.zeros(len(keys), len(state), state[0].numel()) for name in STATES}

    def tap(name: str, position: int, matrices: Tensor) -> Tensor:
        rows = seen[name].clone()  # An edit takes all the rows, and only this one is kept.
        rows[position] = matrices.flatten(1)
        edit = reference._edits.get(f"{at}.{name}")
        seen[name][position] = (edit(rows, 0) if edit else rows)[position]
        return seen[name][position].view(matrices.shape).clone()

    outputs = []
    for t, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        state = tap(STATES[0], t, state) * decays[t].exp()[:, None, None]
        news = value - torch.einsum("hk,hkv->hv", key, state) if delta_rule else value
        state = state + torch.einsum("hk,hv,h->hkv", key, news, betas[t])
        for name in STATES[1:]:
            state = tap(name, t, state)
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    reference._values.update({f"{at}.{name}": rows for name, rows in seen.items()})
    return torch.stack(outputs)[None]


def stand_ins(reference: Any) -> dict[str, Callable[..., Any]]:
    """By the name of the function that each replaces, in the model's own module."""
    modeling = sys.modules[type(reference.model).__module__]
    real = vars(modeling).copy()

    def tap(name: str, tensor: Tensor) -> Tensor:
        return reference.recurring.tap(name, tensor)

    def is_edited(*names: str) -> bool:
        return any(f"{reference.recurring.at}.{name}" in reference._edits for name in names)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor, activation: str, **_: Any) -> Tensor:
        def tap_rows(leaf: str, channels_first: Tensor) -> Tensor:
            places = reference.recurring.at, reference._paths[reference.recurring]
            paths = [f"{place}.conv1d.{leaf}" for place in places]
            return reference._tap_all(paths, channels_first.mT).mT

        y = real["causal_conv1d_fn"](tap_rows("input", x), weight, bias)
        return real["ACT2FN"][activation](tap_rows("output", y))

    def delta_net(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **how: Any) -> Any:
        group = v.shape[2] // reference.recurring.num_k_heads
        q = tap("attention_queries", q[:, :, ::group]).repeat_interleave(group, 2)
        k = tap("attention_keys", k[:, :, ::group]).repeat_interleave(group, 2)
        v, beta, g = tap("attention_values", v), tap("betas", beta), tap("decays", g)
        unit = real["l2norm"]
        out = _scan(reference, [unit(q) * q.shape[-1] ** -0.5, unit(k), v, g, beta], True)
        if not is_edited(*STATES):
            theirs, _ = real["torch_chunk_gated_delta_rule"](q, k, v, g=g, beta=beta, **how)
            torch.testing.assert_close(out, theirs)
        return tap("attention_head_outputs", out), None

    def mamba(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **how: Any) -> Tensor:
        c, b, x = tap("attention_queries", c), tap("attention_keys", b), tap("attention_values", x)
        steps = tap("betas", functional.softplus(dt + how["dt_bias"]).clamp(*how["dt_limit"]))
        q, k = (each.repeat_interleave(len(a) // b.shape[2], 2) for each in (c, b))
        out = _scan(reference, [q, k, x, tap("decays", a * steps), steps], False)
        out = out + how["D"][:, None] * x
        if not is_edited(*STATES, "betas", "decays"):
            torch.testing.assert_close(out, real["mamba2_chunk_scan"](x, dt, a, b, c, **how))
        return tap("attention_head_outputs", out)

    ours = {
        "causal_conv1d_fn": convolve,
        "torch_chunk_gated_delta_rule": delta_net,
        "mamba2_chunk_scan": mamba,
    }
    return {name: function for name, function in ours.items() if name in real}
