"""A layertap server of the benchmark's own, and a bare gRPC client of it."""

import functools
import importlib
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[3]


@functools.cache
def messages() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["protoc", f"--python_out={folder}", "trace.proto"],
            cwd=ROOT / "proto/layertap/v1",
            check=True,
        )
        sys.path.insert(0, folder)
        try:
            return importlib.import_module("trace_pb2")
        finally:
            sys.path.remove(folder)


def run(prompt: Tensor, generate: int = 0, **fields: Any) -> dict[str, Any]:
    """A Run message. `fields` are its other fields, with messages as dicts."""
    if generate:
        fields["generation"] = {"max_new_tokens": generate, "ignore_eos": True}
    return {"tokens": {"ids": prompt.tolist()}, **fields}


def operands(**tensors: Tensor) -> dict[str, Any]:
    pb = messages()
    return {
        name: pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=tensor.shape, data=tensor.numpy().tobytes())
        for name, tensor in tensors.items()
    }


@dataclass
class Result:
    """What came back for one run."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pieces: dict[tuple[str, str], list[Any]] = field(default_factory=lambda: defaultdict(list))

    def values(self, name: str | None = None) -> list[Tensor]:
        """The captures of that name, or all of them, in the order of the blocks."""
        keys = [key for key in self.pieces if name in (None, key[0])]
        return [join(self.pieces[key]) for key in sorted(keys, key=lambda k: (len(k[1]), k[1]))]

    def value(self, name: str | None = None) -> Tensor:
        (only,) = self.values(name)
        return only


def join(pieces: Sequence[Any]) -> Tensor:
    dtype = torch.int32 if pieces[-1].dtype == messages().DTYPE_INT32 else torch.float32
    data = bytearray().join(piece.data for piece in pieces)
    return torch.frombuffer(data, dtype=dtype).reshape(tuple(pieces[-1].shape))


class ServerFailure(Exception):
    pass


class Server:
    def __init__(self, command: Sequence[str]) -> None:
        pb = messages()
        flags = ["--listen", "127.0.0.1:0", "--log", "off", "--exit-with-stdin"]
        self.process = subprocess.Popen(
            [*command, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self.process.pid
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line.startswith("listening on "):
            raise ServerFailure(f"the server ended with code {self.process.wait()}")
        self.address = line.split()[-1]
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.call = self.channel.unary_stream(
            "/layertap.v1.TraceService/Trace",
            pb.TraceRequest.SerializeToString,
            pb.TraceResponse.FromString,
        )

    def close(self) -> None:
        self.channel.close()
        self.process.communicate()

    def trace(self, runs: Sequence[dict[str, Any]], **fields: Any) -> list[Result]:
        results = [Result() for _ in runs]
        for response in self.call(messages().TraceRequest(runs=runs, **fields)):
            for event in response.events:
                kind, result = event.WhichOneof("kind"), results[event.run]
                if kind == "value":
                    result.pieces[event.value.name, event.value.path].append(event.value.tensor)
                elif kind == "token":
                    result.tokens.append(event.token.id)
                    result.logprobs.append(event.token.logprob)
                elif kind == "finish" and event.finish.error:
                    raise ServerFailure(f"run {event.run} failed: {event.finish.error}")
        return results
