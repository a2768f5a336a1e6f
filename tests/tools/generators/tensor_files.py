"""Writes tests/engine/files/samples: tensors in each way that PyTorch and NumPy save them.

expected.safetensors has every tensor of every sample, as FILE:NAME, in the type that an operand
would have. Run this with PyTorch, NumPy and safetensors installed.
"""

import argparse
import collections
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).resolve().parents[2] / "engine/files/samples"


def named(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        yield name, torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    elif isinstance(value, torch.Tensor):
        yield name, value.detach()
    elif isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            parts = key if isinstance(key, tuple) else (key,)
            yield from named(inner, ".".join(map(str, (name, *parts) if name else parts)))


def as_operand(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.float64, torch.bool):
        tensor = tensor.float()
    elif not tensor.is_floating_point():
        tensor = tensor.int()
    return tensor.clone(memory_format=torch.contiguous_format)


def arrays() -> dict[str, Any]:
    cube = np.arange(24.0).reshape(2, 3, 4) / 7 - 1
    return {
        "W_enc": cube.astype("float32"),
        "fortran": np.asfortranarray(cube),
        "big_endian": cube.T.astype(">f4"),
        "half": cube[0].astype("float16"),
        "ids": np.array([-3, 70000]),
        "mask": np.array([True, False]),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "float32"),
    }


def training_state() -> dict[Any, Any]:
    cube, tagged = torch.randn(3, 4, 5), torch.randn(2)
    tagged.note = "an attribute"  # type: ignore[attr-defined]
    return {
        "model": torch.nn.Linear(3, 2).to(torch.bfloat16).state_dict(),
        "views": [cube, cube[1], cube.permute(2, 0, 1), cube[:, 1:3, ::2], cube[2, 3, 4]],
        "expanded": torch.randn(3).half().expand(2, 3),
        "layers": {7: torch.nn.Parameter(torch.randn(2)), np.int64(9): cube.double().mT},
        (3, "mlp"): (torch.tensor([-1, 300], dtype=torch.int16), torch.tensor([True, False])),
        "tagged": tagged,
        "empty": torch.zeros(0, 2),
        "by_default": collections.defaultdict(list, a=[torch.arange(3)]),
        "numpy": arrays(),
        "notes": [1, -(2**40), 2**80, 0.5, "text", b"bytes", None, {1, 2}, np.float32(2)],
        "settings": [torch.float16, torch.device("cpu"), torch.Size([2]), torch.__version__],
    }


def main() -> None:
    torch.manual_seed(0)
    state, bare = training_state(), torch.randn(2, 4, 6).double()[1, :, 2]
    unsigned = [torch.tensor([1, 60000], dtype=torch.uint16)]
    saved = {"state.pt": state, "older.pt": state, "protocol5.pth": state}
    torch.save(state, FOLDER / "state.pt")
    torch.save(state, FOLDER / "older.pt", _use_new_zipfile_serialization=False)
    torch.save(state, FOLDER / "protocol5.pth", pickle_protocol=5)
    torch.save(bare, FOLDER / "bare.pt")
    torch.save(unsigned, FOLDER / "untyped.pt")
    with (
        zipfile.ZipFile(FOLDER / "state.pt") as plain,
        zipfile.ZipFile(FOLDER / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for member in plain.namelist():
            deflated.writestr(member, plain.read(member))
    np.savez(FOLDER / "stored.npz", **arrays(), labels=np.array(["a", "b"]))
    np.savez_compressed(FOLDER / "deflated.npz", **arrays())
    with mock.patch("zipfile.ZIP64_LIMIT", 4):  # as if every size and offset were past 4 GiB
        np.savez(FOLDER / "zip64.npz", **arrays())
    np.save(FOLDER / "bare.npy", arrays()["fortran"])
    (FOLDER / "arrays.pkl").write_bytes(pickle.dumps(arrays(), protocol=4))
    everything: dict[str, Any] = {
        **saved,
        "deflated.pt": state,
        "bare.pt": bare,
        "untyped.pt": unsigned,
        "bare.npy": arrays()["fortran"],
        **dict.fromkeys(["stored.npz", "deflated.npz", "zip64.npz", "arrays.pkl"], arrays()),
    }
    expected = {
        f"{file}:{name}": as_operand(tensor)
        for file, value in everything.items()
        for name, tensor in named(value)
    }
    save_file(expected, FOLDER / "expected.safetensors")

    torch.save(torch.nn.Linear(1, 1), FOLDER / "module.pt")
    torch.save({"args": argparse.Namespace()}, FOLDER / "namespace.pt", pickle_protocol=4)
    torch.save(torch.eye(2).to_sparse(), FOLDER / "sparse.pt")
    torch.save(torch._neg_view(torch.ones(1)), FOLDER / "negated.pt")
    torch.save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, FOLDER / "twice.pt")
    np.savez(FOLDER / "large.npz", ids=np.array([2**31]), reals=np.array([1e39]))


if __name__ == "__main__":
    main()
