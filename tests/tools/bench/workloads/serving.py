"""What any engine does: read prompts, generate, start. And the same with taps attached."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import engines
import torch
from harness import Bench, Disagreement, Trial, check_close, workload
from hooks import after, recording
from torch import Tensor

from server import Result, operands, run

PROMPT, STEPS = 8, 64  # of each run that generates
Generated = tuple[Tensor, Tensor]  # tokens and their log-probabilities, [runs, steps]


@workload("prefill-8192", "the last logits of an 8,192-token prompt", length=8192)
@workload("prefill-4096", "the last logits of a 4,096-token prompt", length=4096)
@workload("prefill-2048", "the last logits of a 2,048-token prompt", length=2048)
@workload("prefill", "the last logits of a 512-token prompt", length=512)
def prefill(bench: Bench, length: int) -> Trial:
    ids, server, model = bench.prompts(1, length), bench.server(), bench.hooked.model
    return Trial(
        ours=lambda: server.trace([run(ids[0])], captures=[{"path": "logits[-1]"}])[0].value(),
        peers={
            "transformers": lambda: model(ids, use_cache=False, logits_to_keep=1).logits.flatten(),
            **engines.openvino(bench, ids),
        },
        yardsticks=engines.llama_cpp(bench, ids, steps=1),
        tokens=length,
        # Of the last block, only the last row is needed whole.
        flops=bench.flops(length * (bench.blocks - 1) + 1, head_rows=1),
        cached_tokens=length,
    )


def generated(results: list[Result]) -> Generated:
    return torch.tensor([r.tokens for r in results]), torch.tensor([r.logprobs for r in results])


def check_generated(ours: Generated, theirs: Generated) -> None:
    """Two runs may part where two tokens tie to within rounding; they are compared up to there."""
    parted = (ours[0] != theirs[0]).int()
    comparable = parted.cumsum(1) - parted == 0
    if comparable.float().mean() < 0.5:
        raise Disagreement("most tokens differ")
    check_close(ours[1][comparable], theirs[1][comparable])


def decoding(
    bench: Bench,
    runs: int,
    hook: Callable[[], AbstractContextManager[Any]] = nullcontext,
    run_fields: Callable[[int], dict[str, Any]] = lambda _: {},
    **taps: Any,
) -> Trial:
    """Generation under `hook` and under `taps`, a request's fields that do the same."""
    ids, others, server = bench.prompts(runs, PROMPT), bench.prompts(runs, PROMPT), bench.server()

    def ours() -> Generated:
        requested = [run(prompt, STEPS, **run_fields(i)) for i, prompt in enumerate(ids)]
        return generated(server.trace(requested, **taps))

    def peer() -> Generated:
        with hook():
            return bench.hooked.generate(ids, STEPS)

    def untapped() -> Generated:
        return generated(server.trace([run(prompt, STEPS) for prompt in others]))

    rows = runs * (PROMPT + STEPS - 1)
    return Trial(
        ours=ours,
        peers={"transformers": peer},
        yardsticks={"layertap, untapped": untapped} if taps else {},
        check=check_generated,
        tokens=runs * STEPS,
        flops=bench.flops(rows * bench.blocks, head_rows=runs * STEPS),
        memory_bytes=STEPS * bench.step_bytes,
        cached_tokens=rows,
    )


@workload("decode-16", f"16 runs generate {STEPS} tokens each", runs=16)
@workload("decode-1", f"one run generates {STEPS} tokens", runs=1)
def decode(bench: Bench, runs: int) -> Trial:
    trial = decoding(bench, runs)
    trial.yardsticks |= engines.llama_cpp(bench, bench.prompts(runs, PROMPT), STEPS)
    return trial


@workload("decode-capture", "decode-1, capturing every block's output")
def decode_capture(bench: Bench) -> Trial:
    blocks = list(bench.hooked.blocks)
    return decoding(
        bench, 1, lambda: recording(blocks), captures=[{"path": "layers.*.layer_output"}]
    )


@workload("decode-steer", "decode-1, adding a vector after the middle block")
def decode_steer(bench: Bench) -> Trial:
    v = torch.randn(bench.hidden)
    return decoding(
        bench,
        1,
        lambda: after(bench.hooked.blocks[bench.middle], lambda y: y.add_(v)),
        edits=[{"path": f"layers.{bench.middle}.layer_output", "expr": "x + v"}],
        operands=operands(v=v),
    )


@workload("start", "from starting a process to its first logits")
def start(bench: Bench) -> Trial:
    ids = bench.prompts(1, PROMPT)[0]
    bench.stop_server()

    def ours() -> Tensor:
        return bench.server().trace([run(ids)], captures=[{"path": "logits[-1]"}])[0].value()[:100]

    def peer() -> Tensor:
        script = Path(__file__).parents[1] / "first_result.py"
        command = [sys.executable, str(script), str(bench.folder), *map(str, ids.tolist())]
        environment = os.environ | {"OMP_NUM_THREADS": str(bench.threads)}
        peak, *logits = subprocess.check_output(command, env=environment).split()
        trial.notes = f"transformers' peak memory: {int(peak) / 2**20:.0f} MiB"
        return torch.tensor(list(map(float, logits)))

    trial = Trial(ours, {"transformers": peer}, cached_tokens=PROMPT)
    return trial
