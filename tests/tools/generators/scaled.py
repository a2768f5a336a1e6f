"""Writes scaled.safetensors: what ml_dtypes and torchao make of the 8- and 4-bit formats.

scaled.c and the Python client's tests hold the codecs against it. It needs torch, torchao,
ml_dtypes and safetensors. Run it again only to add a value.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import quant_primitives

ELEMENTS = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 256),
    "e2m1": (ml_dtypes.float4_e2m1fn, 16),
    "e8m0": (ml_dtypes.float8_e8m0fnu, 256),
}
ROWS, COLUMNS, FEW_ROWS, DECODED_ROWS = 130, 135, 4, 4


def elements():
    """Each code's value; then codes for each value, each midpoint, and their neighbours."""
    for name, (dtype, count) in ELEMENTS.items():
        values = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)
        yield f"{name}.values", values
        if name == "e8m0":
            continue
        sizes = np.unique(np.abs(values[np.isfinite(values)]))
        marks = np.concatenate(
            [sizes, (sizes[1:] + sizes[:-1]) / 2, sizes[-1:] * 1.1, [1e-40, 3e38]]
        )
        marks = marks.astype(np.float32)
        probes = np.concatenate([np.nextafter(marks, -np.inf), marks, np.nextafter(marks, np.inf)])
        probes = np.concatenate([probes, -probes])
        yield f"{name}.probes", probes
        yield f"{name}.codes", probes.clip(-sizes[-1], sizes[-1]).astype(dtype).view(np.uint8)


def padded(x, rows, columns):
    """torchao takes whole blocks only, and zeros move no scale."""
    return pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))


def mx(x, element):
    quantised = MXTensor.to_mx(padded(x, 1, 32), element, 32, ScaleCalculationMode.RCEIL)
    return quantised.qdata, quantised.scale, None, quantised.dequantize(torch.float32)


def nvfp4(x):
    outer = per_tensor_amax_to_scale(x.abs().max())
    quantised = NVFP4Tensor.to_nvfp4(padded(x, 1, 16), per_tensor_scale=outer)
    return quantised.qdata, quantised.scale, outer, quantised.dequantize(torch.float32)


def fp8(x, *block):
    x = padded(x, *block)
    scales = quant_primitives._choose_scale_float8(x, list(block))
    codes = quant_primitives._quantize_affine_float8(x, scales)
    return codes, scales, None, quant_primitives._dequantize_affine_float8(codes, scales)


FORMATS = {
    "mxfp8": lambda x: mx(x, torch.float8_e4m3fn),
    "mxfp4": lambda x: mx(x, torch.float4_e2m1fn_x2),
    "nvfp4": nvfp4,
    "fp8_tensor": lambda x: fp8(x, *x.shape),
    "fp8_row": lambda x: fp8(x, 1, x.shape[1]),
    "fp8_block": lambda x: fp8(x, 128, 128),
}


def encode(name, x, swizzled=False):
    """The bytes as trace.proto lays them out, and their values."""
    codes, scales, outer, values = FORMATS[name](x)
    codes = codes.view(torch.uint8)[: len(x), : (COLUMNS + 1) // 2 if "4" in name else COLUMNS]
    scales = to_blocked(scales.view(torch.uint8)) if swizzled else scales
    parts = [part.flatten() for part in (codes, scales, outer) if part is not None]
    return torch.cat([part.view(torch.uint8) for part in parts]), values[: len(x), :COLUMNS]


def tensors():
    """A case is of x's first `rows` rows, and `values` are the last of those, decoded."""
    x = torch.randn(ROWS, COLUMNS) * 2.0 ** torch.randint(-6, 7, (ROWS, 1))
    x *= 2.0 ** torch.randint(-3, 4, (COLUMNS // 9,)).repeat_interleave(9)
    x[1, 40] = 3000  # as the stream's outliers are
    x[2, 32:64] = 0
    yield "x", x
    for name in FORMATS:
        rows = [encode(name, row[None]) for row in x[:FEW_ROWS]]
        cases = {
            "in_rows": (FEW_ROWS, *map(torch.cat, zip(*rows, strict=True))),
            "plain": (count := ROWS if name == "fp8_block" else FEW_ROWS, *encode(name, x[:count])),
        }
        if not name.startswith("fp8"):
            count = ROWS if name == "nvfp4" else FEW_ROWS
            cases["swizzled"] = (count, *encode(name, x[:count], swizzled=True))
        for layout, (count, data, values) in cases.items():
            yield f"{name}.{layout}.rows", torch.tensor(count, dtype=torch.int32)
            yield f"{name}.{layout}.data", data
            yield f"{name}.{layout}.values", values[-DECODED_ROWS:]
    yield "swizzle", to_blocked(1 + torch.arange(130 * 5, dtype=torch.int32).reshape(130, 5))


def main():
    torch.manual_seed(0)
    found = {name: torch.as_tensor(value).clone() for name, value in [*elements(), *tensors()]}
    stored = {name: tensor.contiguous() for name, tensor in found.items()}
    save_file(stored, Path(__file__).resolve().parents[2] / "engine/base/scaled.safetensors")


if __name__ == "__main__":
    main()
