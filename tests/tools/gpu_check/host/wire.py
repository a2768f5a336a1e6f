"""A server process, and requests in the Python client's messages, encoded before they are timed."""

import http.client
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field

import grpc
import programs
import torch

# Last, so that the host's own protobuf is used where it has one.
sys.path.append(str(programs.HERE / "python"))
from layertap._wire import DTYPES, TraceRequest, TraceResponse


def tap(path, expr="", name=""):
    return {"path": path, "expr": expr, "name": name}


def run(ids, captures=(), edits=(), vector=None, generate=0, name="", sources=None):
    """An encoded request of one run; several join into one by concatenation.

    A capture is a path, or like an edit a `tap`'s arguments. `v` is the vector.
    """
    fields = {
        "name": name,
        "tokens": {"ids": ids},
        "edits": [tap(*edit) for edit in edits],
        "captures": [tap(each) if isinstance(each, str) else tap(*each) for each in captures],
        "sources": sources or {},
    }
    if generate:
        fields["generation"] = {"max_new_tokens": generate, "ignore_eos": True}
    request = TraceRequest(runs=[fields])
    if vector is not None:
        operand = request.runs[0].operands["v"]
        operand.dtype, operand.data = DTYPES["float32"], vector.float().cpu().numpy().tobytes()
        operand.shape.append(len(vector))
    return request.SerializeToString()


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    data: dict = field(default_factory=lambda: defaultdict(bytearray))

    def rows(self, key, width, dtype=torch.float32):
        """`key` is a value's path, or its name if it has no path."""
        return torch.frombuffer(self.data[key], dtype=dtype).reshape(-1, width)


def decode(responses):
    """Each run's result."""
    results = defaultdict(Result)
    for response in map(TraceResponse.FromString, responses):
        for event in response.events:
            if event.value.tensor.data:
                key = event.value.path or event.value.name
                results[event.run].data[key] += event.value.tensor.data
            elif event.HasField("token"):
                results[event.run].tokens.append(event.token.id)
            elif event.finish.reason == event.finish.REASON_ERROR:
                raise RuntimeError(event.finish.error)
    return results


class Server:
    """Leaving it fails if cuBLAS refused a product, or a graph could not be recorded."""

    def __init__(self, folder, *flags, tuning=""):
        command = [programs.SERVER, "--model", folder, "--device", "cuda", "--exit-with-stdin"]
        command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", *flags]
        with tempfile.NamedTemporaryFile("a") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**programs.environment(), "LAYERTAP_CUDA_TUNING": tuning},
            )
            line = self.process.stdout.readline()
            self.log = open(log.name)  # noqa: SIM115
        if not line.startswith("listening on "):
            status = self.process.wait()
            raise RuntimeError(f"the server ended with status {status}: {self.log.read()}")
        self.opening_log = self.log.read()
        self.metrics = re.search(r'"metrics": ?"([^"]+)"', self.opening_log)[1]
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(line.split()[-1], options)
        self.call = self.channel.unary_stream("/layertap.v1.TraceService/Trace")

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        slow = [] if failure else self.slow_paths()
        self.channel.close()
        self.process.stdin.close()
        if self.process.wait() != 0:
            print(self.log.read()[-2000:])
        self.log.close()
        if slow:
            raise RuntimeError(f"the server took slow paths: {', '.join(slow)}")

    def slow_paths(self):
        connection = http.client.HTTPConnection(self.metrics)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        connection.close()
        counts = re.findall(r'slow_paths_total{cause="(\w+)"} (\d+)', text)
        if not counts:
            raise RuntimeError("the server's metrics do not count its slow paths")
        return [f"{cause} {count} times" for cause, count in counts if count != "0"]

    def responses(self, runs):
        """As they came, so that a timing need not include Python's decoding."""
        return list(self.call(b"".join(runs)))

    def trace(self, *runs):
        return decode(self.responses(runs))
