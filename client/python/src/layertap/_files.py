"""Reads files of tensors: what the layertap command writes, and operands."""

from __future__ import annotations

import json
import os
import pickle
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import IO, Any

import numpy as np

from ._pickles import read_pickles, read_torch_archive
from ._scaled import NDArray, format_named
from ._tensors import Layout, from_bytes

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I32": "int32"}
_OTHER_TYPES = {"F64": "<f8", "I64": "<i8", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"}
_LENGTH_BYTES = 8
_ZIP = b"PK\x03\x04"
_PICKLE = b"\x80"
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    pickle.UnpicklingError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class Tensors(dict[str, NDArray]):
    """A file's arrays, by name."""

    #: Of the model that they came from. It is empty if the file does not say.
    fingerprint = ""
    #: The texts that a safetensors file keeps beside its tensors.
    metadata: Mapping[str, str] = MappingProxyType({})


def load(path: str | os.PathLike[str]) -> Tensors:
    """The tensors of a .safetensors, .npz or .pt file, whatever its name.

    bfloat16 and the scaled types are widened to float32. Nothing in the file is imported or run.
    """
    with open(path, "rb") as file:
        start = file.read(32)
        file.seek(0)
        try:
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                return Tensors({"": np.load(file, allow_pickle=False)})
            if start.startswith(_ZIP):
                return _read_archive(file)
            # The length of a safetensors header may begin as a pickle does.
            if start.startswith(_PICKLE) and not start[_LENGTH_BYTES:].startswith(b"{"):
                return Tensors(read_pickles(file.read()))
            return _read_safetensors(file)
        except (ValueError, MemoryError, OSError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        except _SIGNS_OF_DAMAGE:
            raise ValueError(
                f"cannot read {path}: it is damaged, or is not a .safetensors, .npz or .pt file"
            ) from None


def _read_archive(file: IO[bytes]) -> Tensors:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            folder, _, member_name = name.partition("/")
            if member_name == "data.pkl":
                return Tensors(read_torch_archive(archive, folder))
        tensors = Tensors()
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise ValueError(f"it holds {name!r:.80}, which is no array of NumPy's")
            with archive.open(name) as member:
                tensors[name.removesuffix(".npy")] = np.load(member, allow_pickle=False)
        return tensors


def _read_safetensors(file: IO[bytes]) -> Tensors:
    size = os.fstat(file.fileno()).st_size
    start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if start > size:
        raise ValueError("it is cut short, or is not a .safetensors, .npz or .pt file")
    header = json.loads(file.read(start - _LENGTH_BYTES))
    notes, tensors = header.pop("__metadata__", None) or {}, Tensors()
    tensors.fingerprint, tensors.metadata = notes.get("fingerprint", ""), notes
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        if not 0 <= first <= end <= size - start:
            raise ValueError(f"it does not hold the bytes of {name!r}")
        file.seek(start + first)
        data = bytearray(file.read(end - first))
        tensors[name] = _array(name, entry, notes.get(f"scaled:{name}"), data)
    return tensors


def _array(name: str, entry: Any, note: str | None, data: bytearray) -> NDArray:
    if note is None and entry["dtype"] in _OTHER_TYPES:
        return np.frombuffer(data, _OTHER_TYPES[entry["dtype"]]).reshape(entry["shape"])
    layout = _layout(name, entry, note)
    if len(data) != layout.nbytes:
        raise ValueError(f"it does not hold the {layout.nbytes} bytes of {name!r}")
    return from_bytes(data, layout)


def _layout(name: str, entry: Any, note: str | None) -> Layout:
    shape = tuple(entry["shape"])
    if note is None:
        if entry["dtype"] not in _TYPES:
            raise ValueError(f"{name!r} is {entry['dtype']}, which NumPy has no type for")
        return Layout(_TYPES[entry["dtype"]], shape)
    dtype, _, columns = note.partition(" ")
    row = (int(columns),)
    if entry["dtype"] != "U8" or shape[-1] != format_named(dtype).nbytes(row, "in_rows"):
        raise ValueError(f"{name!r} is not the {note!r} that its metadata says")
    return Layout(dtype, shape[:-1] + row)
