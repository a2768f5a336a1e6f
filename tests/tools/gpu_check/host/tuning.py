"""Times each candidate in the back end's tuning table, and prints the best.

The table is tuning.h, copied from the source. Models have four blocks, so that servers start soon.
"""

import math
import re
import sys
from dataclasses import replace

import programs
import torch
import wire
import workloads as w
from models import REHEARSAL, random_ids
from shapes import BIASED, DENSE, MIXTURE

FP8 = ["--quantize", "mxfp8"]


def decoding(*batches):
    """Each batch is a count of runs, or a list of their contexts."""

    def measure(server, shape):
        contexts = [
            each if isinstance(each, list) else [w.CONTEXT] * min(each, 2 * w.RUNS)
            for each in batches
        ]
        return w.step_seconds(*(w.decoding(server, shape, each) for each in contexts))

    return measure


def prefilling(*lengths):
    return lambda server, shape: w.best_seconds(*(w.prefilling(server, shape, n) for n in lengths))


def gradients(server, shape):
    def request(pairs, length):
        prompts = [[random_ids(length, shape.vocab) for _ in range(pairs)] for _ in range(2)]
        return w.sending(server, w.attribution_runs(*prompts))

    return w.best_seconds(lambda: request(w.PAIRS, w.SHORT_PROMPT), lambda: request(1, w.PROMPT))


LONG = [w.LONG_CONTEXT // 4]
# By its name in the table: a shape, flags, and what gives the times of sizes around the cut-off.
WORKLOADS = {
    "decode": (DENSE, [], decoding(1, w.RUNS)),
    "long decode": (DENSE, [], decoding(1, w.RUNS, LONG, LONG + [w.CONTEXT] * (w.RUNS - 1))),
    "prefill": (DENSE, [], prefilling(w.PROMPT, w.LONG_PROMPT)),
    "biased prefill": (BIASED, [], prefilling(w.PROMPT // 8, w.PROMPT)),
    "gradients": (DENSE, [], gradients),
    "mixture": (MIXTURE, [], decoding(1, 4, 16, 64)),
    "quantised decode": (DENSE, FP8, decoding(8, 24, 48, 96)),
    "quantised prefill": (DENSE, FP8, prefilling(w.PROMPT // 8, w.PROMPT)),
    "invariant": (
        DENSE,
        ["--batch-invariant"],
        prefilling(*(w.PROMPT * n // 40 for n in (1, 2, 4, 8))),
    ),
}


def read_table():
    text = (programs.HERE / "tuning.h").read_text()
    rows = re.findall(r'^ +X\((\w+), (\d+), "([\w ]+)", ([\d, ]+)\)', text, re.MULTILINE)
    if len(rows) != len(re.findall(r"^ +X\(", text, re.MULTILINE)):
        raise RuntimeError("a row of tuning.h is not in the form that its comment gives")
    return [(name, usual, workload, values.split(", ")) for name, usual, workload, values in rows]


def sweep(name, usual, workload, candidates):
    """The best candidate: the one with the least product of its times."""
    shape, flags, measure = WORKLOADS[workload]
    shape = replace(shape, blocks=min(shape.blocks, 4))
    folder, scores = shape.checkpoint(), {}
    torch.cuda.empty_cache()
    for value in [candidates[0], candidates[-1]] if REHEARSAL else candidates:
        with wire.Server(folder, *flags, tuning=f"{name}={value}") as server:
            times = measure(server, shape)
        scores[value] = math.prod(times)
        listed = " ".join(f"{1e3 * each:9.3f}" for each in times)
        print(f"{name:24}{value:>6}{'*' if value == usual else ' '} {listed}")
    return min(scores, key=scores.get)


def main():
    print("Milliseconds at each size of the workload. The default has a star.")
    best = [f"{row[0]}={sweep(*row)}" for row in read_table()]
    print(f"\nThe best: LAYERTAP_CUDA_TUNING={','.join(best)}")


if __name__ == "__main__":
    sys.exit(main())
