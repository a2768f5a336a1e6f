"""Reads what torch.save wrote, as data and without PyTorch.

A pickle names the functions that rebuild its objects. Here the few that make tensors are answered
with stand-ins and any other is refused, so nothing that a file names is imported or run.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from ._scaled import NDArray
from ._tensors import Layout, from_bytes

_STORAGES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
_LONGEST_NAME = 1024
_MOST_EXPANDED = 1 << 24


class _OrderedDict(dict[Any, Any]):
    """Unlike a dict, it takes the attributes that a state_dict has."""


class _Function:
    """Unlike a function, it has no attribute that a pickle could set."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, _: Any) -> None:
        raise ValueError("it changes a function")


def _tensor(storage: NDArray, offset: int, shape: Any, strides: Any, *rest: Any) -> NDArray:
    _requires_grad, _hooks, *lazy_operations = rest
    if any(lazy_operations):
        raise ValueError("a tensor is a negated view; save its resolve_neg()")
    if math.prod(map(int, shape)) > max(storage.size, _MOST_EXPANDED):
        raise ValueError("a tensor is expanded far past its storage")
    size = storage.itemsize  # NumPy checks that the view stays within the storage
    return np.ndarray(shape, storage.dtype, storage, offset * size, [size * s for s in strides])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": lambda _: None,
    "torch.device": lambda *_: None,
}


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, folder: str, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._archive, self._folder = archive, folder
        self._storages: dict[str, NDArray] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if function := _FUNCTIONS.get(f"{module}.{name}"):
            return _Function(function)
        raise ValueError(
            f"it needs {f'{module}.{name}'!r:.100}, and only tensors, dicts and lists are read"
        )

    def persistent_load(self, pid: Any) -> NDArray:
        _, dtype, key, _device, count = pid
        if dtype not in _STORAGES.values():
            raise ValueError("a storage has no known type")
        if key not in self._storages:
            data = bytearray(self._archive.read(f"{self._folder}data/{key}"))
            is_plain = dtype != "bfloat16"
            self._storages[key] = (
                np.frombuffer(data, dtype)
                if is_plain
                else from_bytes(data, Layout(dtype, (count,)))
            )
        return self._storages[key]


def read_torch_file(archive: zipfile.ZipFile, pickle_name: str) -> dict[str, NDArray]:
    """A tensor is named by its keys and indices, as in "state.layers.3", and a lone one is ""."""
    folder, data = pickle_name.removesuffix("data.pkl"), archive.read(pickle_name)
    if (
        f"{folder}byteorder" in archive.namelist()
        and archive.read(f"{folder}byteorder") != b"little"
    ):
        raise ValueError("it is big-endian")
    # The unpickler would allocate whatever a length or a memo's index asks for.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and (argument or 0) > len(data):
            raise ValueError("its pickle is damaged")
    tensors: dict[str, NDArray] = {}
    waiting, visits = [("", _Reader(archive, folder, data).load())], 0
    while waiting:
        name, item = waiting.pop()
        visits += 1
        if visits + len(waiting) > len(data) or len(name) > _LONGEST_NAME:
            raise ValueError("its lists and dicts hold each other, or nest too deeply")
        if isinstance(item, np.ndarray):
            if name in tensors:
                raise ValueError(f"two tensors are named {name!r}")
            tensors[name] = item
        elif isinstance(item, dict | list | tuple):
            members = list(item.items() if isinstance(item, dict) else enumerate(item))
            waiting += [
                (f"{name}.{key}" if name else f"{key}", each) for key, each in members[::-1]
            ]
    return tensors
