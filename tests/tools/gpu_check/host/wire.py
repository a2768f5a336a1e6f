"""A server process, and the little of trace.proto that the checks use.

Messages are encoded by hand, because a GPU host need not have protobuf.
"""

import http.client
import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field

import grpc
import programs
import torch

FLOAT32, REASON_ERROR = 1, 5


def varint(number):
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def message(*fields):
    """Each field is its number, and an integer, a string or bytes."""
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def read_varint(data, at):
    number = shift = 0
    while data[at] > 127:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return number | data[at] << shift, at + 1


def parse(data):
    """The values of each field, by its number."""
    fields, at, data = defaultdict(list), 0, memoryview(data)
    while at < len(data):
        key, at = read_varint(data, at)
        if key & 7 == 0:
            value, at = read_varint(data, at)
        else:
            size, at = read_varint(data, at) if key & 7 == 2 else (8 if key & 7 == 1 else 4, at)
            value, at = data[at : at + size], at + size
        fields[key >> 3].append(value)
    return fields


def tap(path, expr="", name=""):
    return message((1, path), (2, expr), (3, name))


def run(ids, captures=(), edits=(), vector=None, generate=0, name="", sources=None):
    """One run. A capture is a path, or like an edit a `tap`'s arguments. `v` is the vector."""
    fields = [(1, name), (3, message((1, b"".join(map(varint, ids)))))]
    fields += [(5, tap(*edit)) for edit in edits]
    fields += [(6, tap(each) if isinstance(each, str) else tap(*each)) for each in captures]
    if generate:
        fields.append((7, message((1, generate), (6, 1))))
    if vector is not None:
        data = struct.pack(f"<{len(vector)}f", *vector.tolist())
        operand = message((1, FLOAT32), (2, len(vector)), (3, data))
        fields.append((8, message((1, "v"), (2, operand))))
    fields += [(9, message((1, alias), (2, other))) for alias, other in (sources or {}).items()]
    return message(*fields)


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    data: dict = field(default_factory=lambda: defaultdict(bytearray))

    def rows(self, key, width, dtype=torch.float32):
        """`key` is a value's path, or its name if it has no path."""
        return torch.frombuffer(self.data[key], dtype=dtype).reshape(-1, width)


def decode(responses):
    """Each run's result, and the rows that entered a block."""
    results, block_rows = defaultdict(Result), 0
    for event in (parse(event) for response in responses for event in parse(response)[1]):
        for usage in map(parse, event[6]):
            block_rows = sum(usage[1])
        for value in map(parse, event[3]):
            for data in parse(value[3][0])[3]:
                key = b"".join(value[2]) or b"".join(value[1])
                results[sum(event[1])].data[key.decode()] += data
        for token in map(parse, event[4]):
            results[sum(event[1])].tokens.append(sum(token[1]))
        for finish in map(parse, event[5]):
            if sum(finish[1]) == REASON_ERROR:
                raise RuntimeError(bytes(finish[2][0]).decode())
    return results, block_rows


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
        self.metrics = re.search(r'"metrics": ?"([^"]+)"', self.log.read())[1]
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
        return list(self.call(message(*[(1, each) for each in runs])))

    def trace(self, *runs):
        return decode(self.responses(runs))[0]
