"""Writes expected.safetensors: small inputs, and what PyTorch and transformers make of them.

expected.c holds the reference back end against it. Run it again only to add a value.
"""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.llama.modeling_llama import LlamaRMSNorm

UNARY = {
    "identity": torch.clone,
    "negate": torch.neg,
    **{name: getattr(torch, name) for name in ["abs", "sqrt", "exp", "log", "tanh", "sigmoid"]},
    **{name: getattr(functional, name) for name in ["relu", "silu", "hardswish", "gelu"]},
    **{name: getattr(torch, name) for name in ["log1p", "sin", "cos", "floor", "round"]},
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
BINARY = {
    **{name: getattr(torch, name) for name in ["add", "subtract", "multiply", "divide"]},
    **{name: getattr(torch, name) for name in ["maximum", "minimum", "less", "less_equal"]},
    **{name: getattr(torch, name) for name in ["greater", "greater_equal", "not_equal"]},
    "equal": torch.eq,
    "power": torch.pow,
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "bitwise_and": lambda a, b: as_integers(a) & as_integers(b),
    "bitwise_or": lambda a, b: as_integers(a) | as_integers(b),
}


def as_integers(a):
    return torch.where(a.isfinite(), a, 0).int()


def uniform(*arguments):
    """As engine/ops/program.h defines it."""
    state, mask = 0, 2**32 - 1
    for argument in arguments:
        state = (state + argument.contiguous().view(torch.int32).long() + 0x9E3779B9) & mask
        state = ((state ^ state >> 16) * 0x85EBCA6B) & mask
        state = ((state ^ state >> 13) * 0xC2B2AE35) & mask
        state = state ^ state >> 16
    has_nan = sum(argument.isnan() for argument in arguments) > 0
    return torch.where(has_nan, math.nan, ((state >> 9) + 0.5) / 2**23)


def functions():
    a = torch.tensor([0, 1, -1, 0.3, -2.5, 2, 3, -4.7, 95, -120, math.inf, -math.inf, math.nan])
    b, c = a[:, None], a.flip(0)
    return {
        "a": a,
        **{name: function(a.double()).float() for name, function in UNARY.items()},
        **{name: function(a, b).float() for name, function in BINARY.items()},
        "uniform": uniform(a, b, c),
        "multiply_add": a * b + c,
        "where": torch.where(a != 0, b, c),
    }


def layout():
    x, indices = torch.randn(2, 3, 7), torch.tensor([[6, 0, 2], [1, 5, 4], [3, 2, 6]])
    values, spread = torch.randn(3), indices.expand(2, 3, 3)
    return {
        "x": x,
        "indices": indices,
        "values": values,
        "index_select": x.index_select(2, indices[0]),
        "index_put": x.index_copy(2, indices[0], values.expand(2, 3, 3)),
        "gather": x.gather(2, spread),
        "scatter": x.scatter(2, spread, values.expand(2, 3, 3)),
        "concat": torch.cat([x, x[:, 1:]], dim=1),
        "float16": (x * 300).half(),
        "bfloat16": (x * 300).bfloat16(),
        "int32": (x * 300).int(),
    }


def reductions():
    x = torch.randn(2, 3, 4, 5)
    special = torch.tensor(
        [[1, 3, 3, -math.inf], [0, math.nan, 5, 1], [-math.inf] * 4, [math.inf, 0, 1, 2]]
    )
    tensors = {"x": x, "special": special}
    for name, source, axes in [("x", x, [1, 3]), ("special", special, [1])]:
        tensors[f"{name}.sum"] = source.sum(axes, keepdim=True)
        tensors[f"{name}.max"] = source.amax(axes, keepdim=True)
        tensors[f"{name}.min"] = source.amin(axes, keepdim=True)
        tensors[f"{name}.softmax"] = source.softmax(-1)
        tensors[f"{name}.log_softmax"] = source.log_softmax(-1)
        ranked = source.sort(dim=-1, descending=True, stable=True)
        tensors[f"{name}.values"] = ranked.values[..., :3]
        tensors[f"{name}.indices"] = ranked.indices[..., :3]
        tensors[f"{name}.argsort"] = source.argsort(dim=-1, stable=True)
        tensors[f"{name}.cumsum"] = source.cumsum(1)
        tensors[f"{name}.cummax"] = source.cummax(1).values
    tensors["x.argmax"] = x.transpose(1, 2).flatten(2).argmax(2).view(2, 1, 4, 1)
    tensors["special.argmax"] = special.argmax(1, keepdim=True)
    return tensors


def products():
    a, b, bias = torch.randn(5, 7), torch.randn(7, 6), torch.randn(6)
    stack_a, stack_b = torch.randn(3, 5, 7), torch.randn(3, 7, 6)
    activated = functional.gelu(a @ b + bias)
    return {
        "a": a,
        "b": b,
        "bias": bias,
        "stack_a": stack_a,
        "stack_b": stack_b,
        "plain": a @ b,
        "batched": stack_a @ stack_b,
        "crossed": stack_a[:, None] @ stack_b,
        "vector_left": a[0] @ stack_b,
        "vector_right": stack_a @ b[:, 0],
        "dot": a[0] @ b[:, 0],
        "along_m": torch.cat([a[:2] @ stack_b[0], a[2:] @ stack_b[2]]),
        "along_n": torch.cat([stack_a[0] @ b[:, :2], stack_a[2] @ b[:, 2:]], dim=1),
        "along_k": torch.stack([a[:, :2] @ b[:2], a[:, 2:2] @ b[2:2], a[:, 2:] @ b[2:]]),
        "activated": activated,
        "total": 1 + activated.sum(),
        "column_max": activated.amax(0).clamp(min=1),
        "row_min": (a @ b).amin(1, keepdim=True).clamp(max=1),
    }


def routing():
    choices, x, y, weights = torch.randint(4, (5, 3)), *map(torch.randn, [(5, 2), (15, 2), (5, 3)])
    order = choices.flatten().argsort(stable=True)
    return {
        "choices": choices,
        "x": x,
        "y": y,
        "weights": weights,
        "places": order.argsort().view(5, 3),
        "ends": choices.flatten().bincount(minlength=5).cumsum(0),
        "spread": x[order // 3],
        "merged": x.index_add(0, order // 3, y * weights.flatten()[order, None]),
    }


def rms_norm(kind, x, gain):
    module = kind(x.shape[-1], eps=1e-2)
    module.weight.data = gain
    return module(x)


def norms():
    memory, gain, bias = torch.randn(80), torch.randn(5), torch.randn(5)
    x, residual = memory.as_strided((6, 5), (10, 1), 22), torch.randn(6, 5)
    tensors = {
        "memory": memory,
        "gain": gain,
        "bias": bias,
        "residual": residual,
        "rstd": (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt(),
        "sum": x + bias + residual,
        "pre": rms_norm(LlamaRMSNorm, x + bias + residual, gain),
        "then_add": residual + rms_norm(GemmaRMSNorm, x, gain),
        "two_axes": functional.rms_norm(x.view(2, 3, 5), (3, 5), residual[:3], 1e-2),
        "layer": functional.layer_norm(x, (5,), gain, bias, 1e-2),
        "layer_pre": functional.layer_norm(x + residual, (5,), gain, bias, 1e-2),
    }
    for name in ["float32", "float16", "bfloat16"]:
        dtype = getattr(torch, name)
        tensors[f"llama.{name}"] = rms_norm(LlamaRMSNorm, x.to(dtype), gain.to(dtype))
        tensors[f"gemma.{name}"] = rms_norm(GemmaRMSNorm, x.to(dtype), gain.to(dtype))
    return tensors


def attention():
    """19 rows, 4 heads over 2 of 6 elements, 4 of them rotated; a window of 5 and a cap of 2."""
    queries, keys, values = torch.randn(19, 4, 6), torch.randn(19, 2, 6), torch.randn(19, 2, 6)
    frequencies, positions = torch.tensor([1, 0.01]), torch.arange(19)
    angles = (positions[:, None] * frequencies).repeat(1, 2)
    turned, turned_keys = apply_rotary_pos_emb(
        queries, keys, angles.cos() * 1.25, angles.sin() * 1.25, unsqueeze_dim=1
    )
    scores = torch.einsum("rhd,khd->rhk", turned, turned_keys.repeat_interleave(2, 1)) * 0.4
    distance = (positions[:, None] - positions)[:, None]
    scores = (2 * (scores / 2).tanh()).masked_fill((distance < 0) | (distance >= 5), -math.inf)
    by_head = [tensor.transpose(0, 1) for tensor in (turned, turned_keys, values)]
    causal = functional.scaled_dot_product_attention(
        *by_head, is_causal=True, scale=0.4, enable_gqa=True
    )
    return {
        "queries": queries,
        "keys": keys,
        "values": values,
        "frequencies": frequencies,
        "turned": turned,
        "causal": causal.transpose(0, 1),
        "scores": scores,
        "windowed": torch.einsum(
            "rhk,khd->rhd", scores.softmax(-1), values.repeat_interleave(2, 1)
        ),
    }


def sampling():
    """A temperature of 1.5, then top-k of 6, then top-p of 0.8, for 32 even draws."""
    logits, draws = torch.randn(1, 12), (torch.arange(32) + 0.5) / 32
    kept = logits
    for warper in [TemperatureLogitsWarper(1.5), TopKLogitsWarper(6), TopPLogitsWarper(0.8)]:
        kept = warper(None, kept)
    tokens = torch.searchsorted(kept.softmax(-1).cumsum(-1)[0], draws, right=True)
    return {"logits": logits, "tokens": tokens, "logprobs": logits.log_softmax(-1)[0, tokens]}


def main():
    tensors = {}
    for group in [functions, layout, reductions, products, routing, norms, attention, sampling]:
        torch.manual_seed(0)
        for name, tensor in group().items():
            stored = tensor.int() if tensor.dtype == torch.int64 else tensor
            tensors[f"{group.__name__}.{name}"] = stored.detach().contiguous().clone()
    save_file(tensors, Path(__file__).resolve().parents[2] / "engine/ops/expected.safetensors")


if __name__ == "__main__":
    main()
