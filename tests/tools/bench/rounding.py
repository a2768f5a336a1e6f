"""What --quantize does to a model's weights, in PyTorch: each is quantised and dequantised."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

ROWS_AT_ONCE = 256  # so that the temporaries stay in cache
NEVER_QUANTISED = (
    "wpe.weight",
    "_bias",
    "mlp.gate.weight",
    "router.weight",
    "router.proj.weight",
    "shared_expert_gate.weight",
)


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_e2m1(x: Tensor) -> Tensor:
    size = x.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def round_rows(rows: Tensor, form: str, outer: Tensor) -> Tensor:
    size, columns = 16 if form == "nvfp4" else 32, rows.shape[-1]
    blocks = pad(rows, (0, -columns % size)).unflatten(-1, (-1, size))
    top, narrow = (448, to_e4m3) if form == "mxfp8" else (6, to_e2m1)
    scale = blocks.abs().amax(-1, keepdim=True) / top
    if form == "nvfp4":
        scale = to_e4m3((scale / outer).clamp(min=2**-6)) * outer
    else:
        scale = scale.double().log2().ceil().clamp(min=-127).exp2().float()
    return (narrow(blocks / scale) * scale).flatten(-2)[..., :columns]


def round_tensor(weight: Tensor, form: str) -> None:
    """In place, with blocks along the last axis."""
    outer = torch.maximum(weight.max(), -weight.min()).float() / (448 * 6)
    for rows in weight.split(ROWS_AT_ONCE, -2):
        rows.copy_(round_rows(rows.float(), form, outer))


def round_weights(model: Any, form: str, dense_embeddings: bool = False) -> None:
    embeddings = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    for name, weight in model.named_parameters():
        if weight.dim() < 2 or name.endswith(NEVER_QUANTISED):
            continue
        if model.config.model_type == "gpt2" and ".c_" in name:  # stored [in, out]
            round_tensor(weight.data.T, form)
        elif model.config.model_type == "gpt_oss" and ".experts." in name:  # likewise
            round_tensor(weight.data.mT, form)
        elif not (dense_embeddings and any(weight is each for each in embeddings)):
            round_tensor(weight.data, form)
