"""Times the CPU back end from one thread to all, since a GPU's host has many cores."""

import os
import sys
from contextlib import ExitStack

import wire
import workloads as w
from benchmark import TOLERANCE, logits_of, typical_error
from models import Verdicts, as_batch, random_ids
from shapes import SMALL

DECODED = 16  # runs at once


def thread_counts():
    """Every server holds the weights, so the counts go up by fours."""
    cores = len(os.sched_getaffinity(0))
    return sorted({*(4**power for power in range(6) if 4**power < cores), -(-cores // 2), cores})


def patching(server):
    def prepare():
        prompts = [random_ids(w.SHORT_PROMPT, SMALL.vocab) for _ in range(2)]
        return w.sending(server, w.patching_runs(SMALL, *prompts))

    return prepare


def time_jobs(servers):
    """Each job's seconds on each server. The servers take turns."""

    def decoding(runs):
        return w.step_seconds(*(w.decoding(s, SMALL, [w.SHORT_PROMPT] * runs) for s in servers))

    return {
        f"prefill {w.CONTEXT}": w.best_seconds(
            *(w.prefilling(s, SMALL, w.CONTEXT) for s in servers)
        ),
        "decode 1 run": decoding(1),
        f"decode {DECODED} runs": decoding(DECODED),
        "patch the stream": w.best_seconds(*map(patching, servers)),
    }


def main():
    verdicts, counts, model = Verdicts(), thread_counts(), SMALL.model()
    folder, ids = SMALL.checkpoint(model), random_ids(w.SHORT_PROMPT, SMALL.vocab)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(wire.Server(folder, "--device", "cpu", "--threads", str(count)))
            for count in counts
        ]
        first, *others = (logits_of(server, SMALL, ids) for server in servers)
        expected = model.float()(as_batch(ids)).logits[0, -5:]
        verdicts.note("logits, on one thread", typical_error(first, expected), TOLERANCE)
        verdicts.note("counts that give other bits", sum(not first.equal(x) for x in others), 0)
        seconds = time_jobs(servers)
    print(f"\n{'times as fast as one thread, on':32}" + "".join(f"{n:8}" for n in counts[1:]))
    for name, (one, *more) in seconds.items():
        print(f"{name:20}{1e3 * one:9.1f} ms" + "".join(f"{one / each:8.2f}" for each in more))
    return verdicts.failures > 0


if __name__ == "__main__":
    sys.exit(main())
