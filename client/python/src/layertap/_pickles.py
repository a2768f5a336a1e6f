"""Reads what torch.save wrote, and pickles of NumPy arrays, as data and without PyTorch.

A pickle names the functions that rebuild its objects. Here the few that make tensors are answered
with stand-ins and any other is refused, so nothing that a file names is imported or run. It reads
what engine/files/pytorch.c reads, by the same names, and the two are tested on the same samples.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from ._scaled import NDArray
from ._tensors import Layout, from_bytes

_STORAGE_TYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
_ELEMENT_TYPES = {*_STORAGE_TYPES.values(), "uint16", "uint32", "uint64"}
_OLDER_FORMS_MAGIC = 0x1950A86A20F9469CFC6C
_LONGEST_NAME = 1024
_MOST_EXPANDED = 1 << 24


class _StandIn:
    """A pickle's BUILD would otherwise set any attribute of it, or of its class."""

    def __setstate__(self, state: Any) -> None:
        raise ValueError("it changes an object that has no state")


class _Function(_StandIn):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


class _PassedOver(_StandIn):
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Mapping(dict[Any, Any]):
    """Unlike a dict, it takes the attributes that a state_dict has."""


class _Tensor(_StandIn):
    """A view of a storage, whose bytes may come later in the file."""

    def __init__(self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> None:
        if any(rest[2:]):  # after requires_grad and the hooks
            raise ValueError("a tensor is a negated view; save its resolve_neg()")
        self.key, self.dtype = storage
        self.offset, self.shape, self.strides = offset, shape, strides

    def view(self, elements: NDArray) -> NDArray:
        if math.prod(map(int, self.shape)) > max(elements.size, _MOST_EXPANDED):
            raise ValueError("a tensor is expanded far past its storage")
        size = elements.itemsize  # NumPy checks that the view stays within the storage
        strides = [size * int(stride) for stride in self.strides]
        return np.ndarray(self.shape, elements.dtype, elements, size * int(self.offset), strides)


def _untyped_tensor(storage: Any, *arguments: Any) -> _Tensor:
    offset, shape, strides, requires_grad, hooks, dtype, *rest = arguments
    return _Tensor((storage[0], dtype), offset, shape, strides, requires_grad, hooks, *rest)


class _NumpyType(_StandIn):
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code) if re.fullmatch(r"[fiub]\d", code) else None

    def __setstate__(self, state: Any) -> None:
        if self.dtype is not None:
            self.dtype = self.dtype.newbyteorder(state[1])


class _NumpyArray(_StandIn):
    """`array` stays None unless it holds plain numbers."""

    def __init__(self, *_: Any) -> None:
        self.array: NDArray | None = None

    def __setstate__(self, state: Any) -> None:
        _version, shape, kind, is_fortran, data = state
        self.fill(data, kind, shape, "F" if is_fortran else "C")

    def fill(self, data: bytes, kind: _NumpyType, shape: Any, order: Any) -> _NumpyArray:
        if kind.dtype is not None:
            self.array = np.frombuffer(data, kind.dtype).reshape(shape, order=order).copy()
        return self


def _numpy_scalar(kind: _NumpyType, data: bytes) -> Any:
    return None if kind.dtype is None else np.frombuffer(data, kind.dtype).item()


def _mapping(items: Any = None) -> _Mapping:
    return _Mapping(items if isinstance(items, dict | list) else ())


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _Tensor,
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type": lambda make, _, arguments, __: make(*arguments),
    "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, __: make(*arguments),
    "numpy.core.multiarray._reconstruct": _NumpyArray,
    "numpy.core.numeric._frombuffer": lambda *arguments: _NumpyArray().fill(*arguments),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.dtype": _NumpyType,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "builtins.bytes": lambda: b"",
    "builtins.dict": _mapping,
    "collections.Counter": _mapping,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": _mapping,
}
_PASSED_OVER = {
    "builtins.list",
    "builtins.set",
    "numpy.ndarray",
    "torch.Size",
    "torch.Tensor",
    "torch.device",
    "torch.nn.parameter.Parameter",
    "torch.torch_version.TorchVersion",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.storage_types: dict[str, str] = {}  # by key

    def find_class(self, module: str, name: str) -> Any:
        given = f"{module}.{name}"
        known = given.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if module == "torch" and name in _ELEMENT_TYPES:
            return name
        if known in _FUNCTIONS:
            return _Function(_FUNCTIONS[known])
        if known in _PASSED_OVER:
            return _PassedOver
        if known in _STORAGE_TYPES:
            return _STORAGE_TYPES[known]
        raise ValueError(f"it needs {given!r:.100}, and only tensors, dicts and lists are read")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, key, _device, _count, *view = pid
        if any(view):
            raise ValueError("it has views of storages, as PyTorch before 0.4 wrote")
        self.storage_types[key] = dtype
        return key, dtype


class _Pickle:
    """The next one in a stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        start = stream.tell()
        # The unpickler would allocate whatever a length or a memo's index asks for.
        operations = pickletools.genops(stream)
        places = [place or 0 for opcode, place, _ in operations if opcode.name.endswith("PUT")]
        self._bytes = stream.tell() - start
        if max(places, default=0) > self._bytes:
            raise ValueError("its pickle is damaged")
        stream.seek(start)
        unpickler = _Unpickler(stream.read(self._bytes))
        self.root, self.storage_types = unpickler.load(), unpickler.storage_types

    def tensors(self, storages: Mapping[str, bytes]) -> dict[str, NDArray]:
        """Each is named by its keys and indices, as in "state.layers.3", and a lone one is ""."""
        found: dict[str, NDArray] = {}
        elements: dict[tuple[str, str], NDArray] = {}
        for name, item in self._leaves():
            if isinstance(item, _Tensor):
                storage = item.key, item.dtype
                if storage not in elements:
                    elements[storage] = _elements(storages[item.key], item.dtype)
                array = item.view(elements[storage])
            elif isinstance(item, _NumpyArray) and item.array is not None:
                array = item.array
            else:
                continue
            if name in found:
                raise ValueError(f"two tensors are named {name!r}")
            found[name] = array
        return found

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        waiting, visits = [("", self.root)], 0
        while waiting:
            name, item = waiting.pop()
            visits += 1
            if visits + len(waiting) > self._bytes or len(name) > _LONGEST_NAME:
                raise ValueError("its lists and dicts hold each other, or nest too deeply")
            if isinstance(item, dict | list | tuple):
                members = list(item.items() if isinstance(item, dict) else enumerate(item))
                waiting += [(_name_within(name, key), each) for key, each in reversed(members)]
            else:
                yield name, item


def _name_within(outer: str, key: Any) -> str:
    parts = key if isinstance(key, tuple) else (key,)
    own = ".".join(str(part) if isinstance(part, str | int | float) else "?" for part in parts)
    return f"{outer}.{own}" if outer else own


def _element_bytes(dtype: str) -> int:
    if dtype not in _ELEMENT_TYPES:
        raise ValueError("a tensor has no known type")
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def _elements(data: bytes, dtype: str) -> NDArray:
    count = len(data) // _element_bytes(dtype)
    if dtype == "bfloat16":
        return from_bytes(data, Layout(dtype, (count,)))
    return np.frombuffer(bytearray(data), np.dtype(dtype).newbyteorder("<"))


def read_torch_archive(archive: zipfile.ZipFile, folder: str) -> dict[str, NDArray]:
    order = f"{folder}/byteorder"
    if order in archive.namelist() and archive.read(order) != b"little":
        raise ValueError("it is big-endian")
    saved = _Pickle(io.BytesIO(archive.read(f"{folder}/data.pkl")))
    return saved.tensors({key: archive.read(f"{folder}/data/{key}") for key in saved.storage_types})


def read_pickles(data: bytes) -> dict[str, NDArray]:
    """A plain pickle, or the five and then the storages that PyTorch wrote before it used zip."""
    stream = io.BytesIO(data)
    first = _Pickle(stream)
    if first.root != _OLDER_FORMS_MAGIC:
        return first.tensors({})
    _version, machine, saved, keys = (_Pickle(stream) for _ in range(4))
    if not machine.root["little_endian"]:
        raise ValueError("it is big-endian")
    storages = {}
    for key in keys.root:
        size = int.from_bytes(stream.read(8), "little") * _element_bytes(saved.storage_types[key])
        storages[key] = stream.read(size)
        if len(storages[key]) != size:
            raise ValueError("it is cut short")
    return saved.tensors(storages)
