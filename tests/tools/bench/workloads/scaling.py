"""Whether one large request costs more than ten that are a tenth of its size.

Little is computed for each run, so that planning shows. A ratio of 1 or more is linear or better.
"""

from typing import Any

import torch
from harness import Bench, Trial, workload
from hooks import recording
from torch import Tensor

from server import operands, run

RUNS, LENGTH = 2000, 2


@workload("scale-operands", f"{RUNS:,} short runs, each with an operand", with_operands=True)
@workload("scale-runs", f"{RUNS:,} short runs that are read in block 0", with_operands=False)
def scale(bench: Bench, with_operands: bool) -> Trial:
    ids, others = bench.prompts(2 * RUNS, LENGTH).split(RUNS)
    vectors = torch.randn(RUNS, bench.hidden)
    server, hooked = bench.server(), bench.hooked

    def capture(i: int) -> dict[str, Any]:
        return {"path": "layers.0.layer_input[-1]", "expr": f"x @ v{i}" if with_operands else ""}

    def ours(prompts: Tensor) -> Tensor:
        named = {f"v{i}": vectors[i] for i in range(len(prompts) if with_operands else 0)}
        runs = [run(prompt, captures=[capture(i)]) for i, prompt in enumerate(prompts)]
        return torch.stack([r.value() for r in server.trace(runs, operands=operands(**named))])

    def peer() -> Tensor:
        with recording([hooked.final_norm], inputs=True) as streams:
            hooked.forward(ids, stop=0)
        return (streams[0][:, -1] * vectors).sum(-1) if with_operands else streams[0][:, -1]

    return Trial(
        ours=lambda: ours(ids),
        peers={},
        reference=peer,
        yardsticks={"layertap, in ten requests": lambda: [ours(part) for part in others.chunk(10)]},
    )
