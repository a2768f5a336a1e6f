"""Times the CPU back end from one thread to all, since a GPU's host has many cores."""

import re
import sys
from contextlib import ExitStack

import wire
import workloads as w
from benchmark import TOLERANCE, logits_of, typical_error
from models import Verdicts, as_batch, random_ids
from shapes import SMALL

DECODED = 16  # runs at once


def on_threads(folder, count, *flags):
    return wire.Server(folder, "--device", "cpu", "--threads", str(count), *flags)


def thread_counts(folder):
    """Every server holds the weights, so the counts go up by fours."""
    with wire.Server(folder, "--device", "cpu") as server:  # It knows a container's quota.
        cores = int(re.search(r"(\d+) thread", server.opening_log)[1])
    return sorted({*(4**power for power in range(6) if 4**power < cores), -(-cores // 2), cores})


def count_differing(servers):
    """How many give other logits than the first, for one long run and for an odd batch."""
    requests = [
        [
            wire.run(random_ids(length, SMALL.vocab), ["logits[-4:]"], generate=4)
            for _ in range(runs)
        ]
        for runs, length in [(1, w.PROMPT // 2), (13, w.SHORT_PROMPT)]
    ]
    first, *others = ([server.trace(*runs) for runs in requests] for server in servers)
    return sum(results != first for results in others)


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
    verdicts, model = Verdicts(), SMALL.model()
    folder, ids = SMALL.checkpoint(model), random_ids(w.SHORT_PROMPT, SMALL.vocab)
    counts = thread_counts(folder)
    with ExitStack() as stack:
        narrow = [
            stack.enter_context(on_threads(folder, count, "--quantize", "mxfp4"))
            for count in (1, counts[-1])
        ]
        verdicts.note("all threads give other bits in MXFP4", count_differing(narrow), 0)
    with ExitStack() as stack:
        servers = [stack.enter_context(on_threads(folder, count)) for count in counts]
        first = logits_of(servers[0], SMALL, ids)
        expected = model.float()(as_batch(ids)).logits[0, -5:]
        verdicts.note("logits, on one thread", typical_error(first, expected), TOLERANCE)
        verdicts.note("counts that give other bits", count_differing(servers), 0)
        seconds = time_jobs(servers)
    print(f"\n{'times as fast as one thread, on':32}" + "".join(f"{n:8}" for n in counts[1:]))
    for name, (one, *more) in seconds.items():
        print(f"{name:20}{1e3 * one:9.1f} ms" + "".join(f"{one / each:8.2f}" for each in more))
    return verdicts.failures > 0


if __name__ == "__main__":
    sys.exit(main())
