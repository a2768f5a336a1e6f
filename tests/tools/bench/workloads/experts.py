"""What routing costs: a mixture of experts beside a dense model with as many active weights."""

import functools
from pathlib import Path

import shapes
from harness import Bench, Trial, Unsuited, workload

from server import Server, run
from workloads.serving import PROMPT, STEPS, decoding, prefill

TWIN = "layertap, dense with as many active weights"


@functools.cache
def dense_twin(bench: Bench) -> Server:
    """It lasts as long as the benchmark does."""
    shape, _, dtype = bench.folder.name.rpartition("-")
    if f"{shape}-as-dense" not in shapes.SHAPES:
        raise Unsuited("it needs a mixture's shape, such as --model mixture")
    folder = shapes.checkpoint(f"{shape}-as-dense", dtype, bench.store)
    return Server([str(folder) if Path(a) == bench.folder else a for a in bench.server_command])


@workload("experts-decode", "decode-1 on a mixture, beside a dense model")
def experts_decode(bench: Bench) -> Trial:
    twin, ids, trial = dense_twin(bench), bench.prompts(1, PROMPT)[0], decoding(bench, 1)
    trial.yardsticks[TWIN] = lambda: twin.trace([run(ids, STEPS)])
    return trial


@workload("experts-prefill", "prefill on a mixture, beside a dense model")
def experts_prefill(bench: Bench) -> Trial:
    twin, ids = dense_twin(bench), bench.prompts(1, 512)[0]
    trial: Trial = prefill(bench, 512)
    trial.yardsticks[TWIN] = lambda: twin.trace([run(ids)], captures=[{"path": "logits[-1]"}])
    return trial
