"""What is timed, as requests to a server. Each time is the best of a few after a warm-up.

A decoding step's time is that of a request that generates many tokens less that of one that
generates a single token, with the prompts in the prefix cache, so no prompt counts in it.
"""

import time

import torch
import wire
from models import REHEARSAL, random_ids

ROUNDS = 1 if REHEARSAL else 3
RUNS, CONTEXT, LONG_CONTEXT, STEPS = (5, 18, 150, 3) if REHEARSAL else (64, 512, 32768, 64)
PROMPT, LONG_PROMPT = (40, 100) if REHEARSAL else (2048, 16384)
PAIRS, SHORT_PROMPT = (3, 4) if REHEARSAL else (32, 16)
METRIC = ("", "logits[-1, 5] - logits[-1, 9]", "metric")
EVERY_BLOCK = "layers.*.layer_output"

# A run's captures and edits while it decodes.
TAPS = {
    "untapped": {},
    "capturing every block": {"captures": [f"{EVERY_BLOCK}[-1:]"]},
    # Python's gRPC may not keep up with whole rows. This saves them all too, but sends little.
    "capturing every block's norm": {"captures": [(f"{EVERY_BLOCK}[-1:]", "norm(x, dim=-1)")]},
    "steering": {"edits": [("layers.1.layer_output[-1:]", "x + v")]},
    "projecting out at every block": {
        "edits": [(f"{EVERY_BLOCK}[-1:]", "x - (x @ v)[..., None] * v")]
    },
}


def best_seconds(*cases):
    """Each case's. A case prepares its work and gives it as a function. They take turns."""
    times = [[] for _ in cases]
    for _ in range(1 + ROUNDS):
        for taken, prepare in zip(times, cases, strict=True):
            work = prepare()
            start = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [min(taken[1:]) for taken in times]


def step_seconds(*generators):
    """Of each one's decoding. It takes a count of tokens, and gives the work."""
    cases = [lambda g=g, new=new: g(new) for g in generators for new in (1, 1 + STEPS)]
    times = best_seconds(*cases)
    return [
        max(long - short, 1e-9) / STEPS for short, long in zip(times[::2], times[1::2], strict=True)
    ]


def sending(server, runs):
    return lambda: server.responses(runs)


def decoding(server, shape, contexts, taps="untapped"):
    """For step_seconds."""
    prompts = [random_ids(length, shape.vocab) for length in contexts]
    options = [dict(TAPS[taps]) for _ in contexts]
    for each in options:
        if "edits" in each:
            each["vector"] = torch.nn.functional.normalize(torch.randn(shape.hidden), dim=0)

    def runs(new):
        return [
            wire.run(ids, generate=new, **each) for ids, each in zip(prompts, options, strict=True)
        ]

    results = server.trace(*runs(2))
    if any(len(results[i].tokens) != 2 for i in range(len(prompts))):
        raise RuntimeError("a run generated the wrong number of tokens")
    return lambda new: sending(server, runs(new))


def prefilling(server, shape, length):
    """For best_seconds. The prompt is new every time, so that no cache can help."""
    return lambda: sending(server, [wire.run(random_ids(length, shape.vocab), ["logits[-1]"])])


def experts_read(server, shape, runs):
    """How many of a block's experts a step of that many runs reads, on average."""
    path = "layers.*.mlp.expert_indices"
    prompts = [random_ids(CONTEXT, shape.vocab) for _ in range(runs)]
    results = server.trace(*(wire.run(ids, [f"{path}[-1]"]) for ids in prompts)).values()
    counts = []
    for block in range(shape.blocks):
        key = path.replace("*", str(block))
        counts.append(len(torch.cat([each.rows(key, 1, torch.int32) for each in results]).unique()))
    return sum(counts) / len(counts)


def patching_runs(shape, clean, corrupt):
    """The corrupt prompt once for each block and position, with the clean one's stream there."""
    return [wire.run(clean, name="clean")] + [
        wire.run(corrupt, [METRIC], [(f"layers.{block}.layer_output[{position}]", "clean")])
        for block in range(shape.blocks)
        for position in range(len(corrupt))
    ]


def patching_grid(results):
    return torch.cat([results[i].rows("metric", 1)[0] for i in sorted(results) if i > 0])


def attribution_runs(cleans, corrupts):
    effect = (EVERY_BLOCK, "sum((clean - x) * grad(metric), dim=-1)", "effect")
    return [wire.run(ids, name=f"clean{i}") for i, ids in enumerate(cleans)] + [
        wire.run(ids, [METRIC, effect], sources={"clean": f"clean{i}"})
        for i, ids in enumerate(corrupts)
    ]


def attribution_grid(results, shape, pairs):
    """[block, pair, position]"""
    paths = [EVERY_BLOCK.replace("*", str(block)) for block in range(shape.blocks)]
    return torch.stack(
        [
            torch.stack([results[pairs + i].rows(path, 1)[:, 0] for i in range(pairs)])
            for path in paths
        ]
    )
