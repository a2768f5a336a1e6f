"""Generation that carries a total, is followed, or is sampled many times."""

from typing import Any

import torch
from harness import Bench, Trial, Unsuited, workload
from hooks import after
from torch import Tensor

from server import operands, run

from .serving import PROMPT, STEPS, Generated, check_generated, generated

SAMPLES = 16


@workload("gate-2000", "one run generates 2,000 tokens behind a gate with memory", steps=2000)
@workload("gate-200", "one run generates 200 tokens behind a gate with memory", steps=200)
def gate(bench: Bench, steps: int) -> Trial:
    if PROMPT + steps > bench.context:
        raise Unsuited(f"the model's context is {bench.context} tokens")
    ids, other, server = bench.prompts(1, PROMPT), bench.prompts(1, PROMPT), bench.server()
    v, probe = torch.randn(bench.hidden), torch.randn(bench.hidden)
    expr = "x + v * tanh(cummax(x @ probe, dim=0))[:, None]"
    edits = [{"path": f"layers.{bench.middle}.layer_output", "expr": expr}]
    tokens: list[int] = []

    def ours() -> Tensor:
        requested = [run(ids[0], steps)]
        (result,) = server.trace(requested, edits=edits, operands=operands(v=v, probe=probe))
        tokens[:] = result.tokens
        return torch.tensor(result.logprobs)

    def steer(x: Tensor) -> Tensor:
        return x + v * (x @ probe).cummax(-1).values.tanh()[..., None]

    def reference() -> Tensor:
        new = torch.tensor([tokens])
        with after(bench.hooked.blocks[bench.middle], steer):
            logits = bench.hooked.model(torch.cat([ids, new[:, :-1]], 1)).logits[0, PROMPT - 1 :]
        return logits.log_softmax(-1).gather(1, new.T)[:, 0]

    untapped = {"layertap, untapped": lambda: server.trace([run(other[0], steps)])}
    return Trial(ours, {}, untapped, reference, tokens=steps)


@workload("follow", f"one run generates {STEPS} tokens, guided by a follower's logits")
def follow(bench: Bench) -> Trial:
    pair, others, server = bench.prompts(2, PROMPT), bench.prompts(2, PROMPT), bench.server()
    edits = [{"path": "logits[-1:]", "expr": "x + 0.5 * (x - weak)"}]
    runs = [run(pair[0], STEPS, name="led", edits=edits), run(pair[1], name="weak", follows="led")]

    def reference() -> Generated:
        ids, logprobs = pair, []
        for _ in range(STEPS):
            mine, weak = bench.hooked.model(ids, logits_to_keep=1).logits[:, -1]
            best = (mine + 0.5 * (mine - weak)).log_softmax(-1).max(-1)
            ids = torch.cat([ids, best.indices.expand(2, 1)], 1)
            logprobs.append(best.values)
        return ids[:1, PROMPT:], torch.stack(logprobs)[None]

    plain = {"layertap, two plain runs": lambda: server.trace([run(p, STEPS) for p in others])}
    return Trial(
        lambda: generated(server.trace(runs)[:1]), {}, plain, reference, check_generated, STEPS
    )


@workload("samples", f"{SAMPLES} samples of the token after a 512-token prompt")
def samples(bench: Bench) -> Trial:
    ids, other, server = bench.prompts(1, 512), bench.prompts(1, 512), bench.server()
    tokens: list[int] = []

    def sample(prompt: Tensor, seed: int) -> dict[str, Any]:
        return run(prompt, generation={"max_new_tokens": 1, "temperature": 1, "seed": seed})

    def ours() -> Tensor:
        chosen, logprobs = generated(server.trace([sample(ids[0], i) for i in range(SAMPLES)]))
        tokens[:] = chosen[:, 0].tolist()
        return logprobs[:, 0]

    def reference() -> Tensor:
        return bench.hooked.model(ids, logits_to_keep=1).logits.flatten().log_softmax(-1)[tokens]

    one = {"layertap, one sample": lambda: server.trace([sample(other[0], 0)])}
    return Trial(ours, {}, one, reference)
