"""What OpenAI's API costs: streams through the gateway, beside the same calls over gRPC."""

import functools
import http.client
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import Bench, Disagreement, Trial, workload
from torch import Tensor

from server import ROOT, Server, ServerFailure, run

from .serving import PROMPT, STEPS

STREAMS = 16
# A shape has no tokenizer, so its chunks have no text, and this capture says what was generated.
GENERATED = "input_ids[prompt:]"


@functools.cache
def gateway_address(bench: Bench, server: Server) -> str:
    command = [sys.executable, "-m", "layertap.gateway", f"--server={server.address}"]
    command += ["--listen=127.0.0.1:0", "--allow-unauthenticated", "--name=bench"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python/src")}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    bench.companions.enter_context(process)
    bench.companions.callback(process.terminate)
    assert process.stdout
    line: str = process.stdout.readline()
    if not line.startswith("listening on "):
        raise ServerFailure(f"the gateway ended with code {process.wait()}")
    return line.split()[-1]


def stream_completion(address: str, prompt: Tensor) -> Tensor:
    body = {"model": "bench", "prompt": prompt.tolist(), "max_tokens": STEPS, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "layertap": {"captures": {"ids": GENERATED}}}
    connection = http.client.HTTPConnection(address)
    try:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        lines = [line.removeprefix(b"data: ") for line in connection.getresponse() if line.strip()]
    finally:
        connection.close()
    if lines.pop().strip() != b"[DONE]":
        raise ServerFailure("the gateway's stream did not come to its end")
    chunks = [json.loads(line) for line in lines]
    return torch.tensor(chunks[-1]["choices"][0]["layertap"]["ids"])


def at_once(call: Callable[[Tensor], Tensor], prompts: Tensor) -> Tensor:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return torch.stack(list(pool.map(call, prompts)))


def check_same(ours: Tensor, theirs: Tensor) -> None:
    if ours.tolist() != theirs.tolist():
        raise Disagreement("the tokens differ")


@workload("gateway", f"{STREAMS} streams of {STEPS} tokens through OpenAI's API, beside plain gRPC")
def gateway(bench: Bench) -> Trial:
    ids, others = bench.prompts(STREAMS, PROMPT), bench.prompts(STREAMS, PROMPT)
    server = bench.server()
    over_http = functools.partial(stream_completion, gateway_address(bench, server))

    def over_grpc(prompt: Tensor) -> Tensor:
        return server.trace([run(prompt, STEPS)], captures=[{"path": GENERATED}])[0].value()

    return Trial(
        ours=lambda: at_once(over_http, ids),
        peers={},
        yardsticks={"layertap, plain gRPC": lambda: at_once(over_grpc, others)},
        reference=lambda: at_once(over_grpc, ids),
        check=check_same,
        tokens=STREAMS * STEPS,
        cached_tokens=STREAMS * (PROMPT + STEPS - 1),
    )
