"""Times layertap over gRPC beside its peers. options.py describes the command."""

import argparse
import importlib.metadata
import importlib.util
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import engines
import grpc
import machine
import shapes
import torch
import workloads  # noqa: F401
from harness import WORKLOADS, Bench, Disagreement, Trial, Unsuited
from hooks import keep_freed_memory
from options import DEFAULT_WORKLOADS, LIBRARIES, new_parser

from server import ROOT, ServerFailure

OURS = "layertap"
MIB = 2**20


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:16}{w.summary}" for name, w in sorted(WORKLOADS.items()))
    parser = new_parser(f"workloads:\n{listing}\n\nshapes: {', '.join(shapes.SHAPES)}")
    arguments = parser.parse_args()

    if arguments.workload == ["all"]:
        arguments.workload = list(WORKLOADS)
    for name in arguments.workload:
        if name not in WORKLOADS:
            parser.error(f"there is no workload '{name}'; --help lists them")
    if arguments.model not in shapes.SHAPES and not Path(arguments.model, "config.json").exists():
        parser.error(f"'{arguments.model}' is neither a shape nor a checkpoint's folder")
    for library in arguments.peer:
        if not importlib.util.find_spec(library):
            parser.error(f"{sys.executable} has no {library}; install it there")
    if arguments.rounds < 0 or arguments.threads < 1:
        parser.error("--rounds is at least 0, and --threads at least 1")
    if not arguments.workload:
        arguments.workload, arguments.scaling = DEFAULT_WORKLOADS, True
    arguments.peer = [LIBRARIES[0], *engines.installed(), *arguments.peer]
    return arguments


def play_round(bench: Bench, trial: Trial, libraries: list[str], turn: int) -> dict[str, float]:
    """Runs each contender once, starting with another each round, and checks the results."""
    peers = {name: job for name, job in trial.peers.items() if name.split(",")[0] in libraries}
    contenders = [(OURS, trial.ours), *peers.items(), *trial.yardsticks.items()]
    first = turn % len(contenders)
    seconds, results = {}, {}
    for name, job in contenders[first:] + contenders[:first]:
        machine.wait_until_idle([os.getpid(), *([bench.running.pid] if bench.running else [])])
        start = time.perf_counter()
        results[name] = job()
        seconds[name] = time.perf_counter() - start

    expected = {name: results[name] for name in peers}
    if trial.reference:
        expected["transformers"] = trial.reference()
    for name, result in expected.items():
        try:
            trial.check(results[OURS], result)
        except Disagreement as error:
            raise Disagreement(f"{OURS} and {name} disagree: {error}") from None
    return {name: seconds[name] for name, _ in contenders}


def print_times(trial: Trial, times: dict[str, list[float]]) -> None:
    for name, seconds in times.items():
        median = statistics.median(seconds)
        line = f"  {name:46}{median:9.3f} s"
        if trial.tokens:
            line += f"{trial.tokens / median:10.1f} tokens/s"
        if name != OURS:
            ratios = [theirs / ours for theirs, ours in zip(seconds, times[OURS], strict=True)]
            line += f"  {statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)
    others = [name for name in times if not name.startswith(OURS)]
    if len(others) > 1:
        print(
            f"  the fastest of the others: {min(others, key=lambda n: statistics.median(times[n]))}"
        )


def print_shares(trial: Trial, seconds: float, ceilings: machine.Ceilings | None) -> None:
    for work, unit, ceiling in [
        (trial.flops, "GFLOP/s", ceilings and ceilings.flops),
        (trial.memory_bytes, "GB/s of weights", ceilings and ceilings.memory_bytes),
    ]:
        if work:
            share = (
                f", {work / seconds / ceiling:.0%} of {ceiling / 1e9:.0f}, the ceiling"
                if ceiling
                else ""
            )
            print(f"  {work / seconds / 1e9:.1f} {unit}{share}")


def print_memory(bench: Bench, trial: Trial) -> None:
    assert bench.running
    peak = machine.peak_memory(bench.running.pid) / MIB
    weights = (trial.weight_bytes or bench.weight_bytes) / MIB
    cache = trial.cached_tokens * bench.cache_bytes_per_token / MIB
    one_round = f", one round's keys and values {cache:.0f}" if cache else ""
    print(f"  peak memory {peak:.0f} MiB (weights {weights:.0f}{one_round})")


@contextmanager
def with_fewer_threads(bench: Bench, wanted: bool) -> Iterator[dict[str, Bench]]:
    """A bench for each power of two below the number of threads, by its name as a peer."""
    counts = [2**power for power in range((bench.threads - 1).bit_length()) if wanted]
    fewer = {f"{OURS}, {n} thread{'s' * (n > 1)}": bench.with_threads(n) for n in counts}
    try:
        yield fewer
    finally:
        for each in fewer.values():
            each.stop_server()


def draw(name: str, bench: Bench, turn: int) -> Trial:
    torch.manual_seed(turn)
    return WORKLOADS[name].draw(bench)


def measure(
    bench: Bench, name: str, arguments: argparse.Namespace, ceilings: machine.Ceilings | None
) -> None:
    times = defaultdict(list)
    with with_fewer_threads(bench, arguments.scaling) as fewer:
        for turn in range(arguments.rounds + 1):
            trial = draw(name, bench, turn)
            trial.peers |= {label: draw(name, each, turn).ours for label, each in fewer.items()}
            seconds = play_round(bench, trial, [OURS, *arguments.peer], turn)
            for contender in seconds if turn else []:
                times[contender].append(seconds[contender])
    if times:
        print_times(trial, times)
        if ceilings:
            ceilings.include(
                machine.measure_ceilings(arguments.build / "bench-kernels", bench.threads)
            )
        print_shares(trial, statistics.median(times[OURS]), ceilings)
    else:
        print("  the results agree")
    print_memory(bench, trial)
    if trial.notes:
        print(f"  {trial.notes}")


def introduce(arguments: argparse.Namespace, ceilings: machine.Ceilings | None) -> None:
    libraries = [engines.DISTRIBUTIONS.get(name, name) for name in ["torch", *arguments.peer]]
    print(f"{machine.processor()}, {arguments.threads} threads")
    if ceilings:
        print(
            f"ceilings: {ceilings.flops / 1e9:.0f} GFLOP/s, {ceilings.memory_bytes / 1e9:.1f} GB/s"
        )
    print("peers:", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries))
    weights = f" with random {arguments.weights} weights" * (arguments.model in shapes.SHAPES)
    print(f"model: {arguments.model}{weights}; medians of {arguments.rounds} rounds")


def main() -> int:
    arguments = parse_arguments()
    keep_freed_memory()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    store = ROOT / ".tools/bench-models"
    store.mkdir(parents=True, exist_ok=True)
    folder = Path(arguments.model)
    if arguments.model in shapes.SHAPES:
        folder = shapes.checkpoint(arguments.model, arguments.weights, store)
    ceilings = None
    if arguments.rounds:
        ceilings = machine.measure_ceilings(arguments.build / "bench-kernels", arguments.threads)
    bench = Bench(folder, store, arguments.build / "layertap-server", arguments.threads)
    introduce(arguments, ceilings)

    failed = False
    for name in arguments.workload:
        print(f"\n{name}: {WORKLOADS[name].summary}", flush=True)
        try:
            with torch.inference_mode():
                measure(bench, name, arguments, ceilings)
        except Unsuited as reason:
            print(f"  skipped: {reason}")
        except (Disagreement, ServerFailure, grpc.RpcError) as error:
            print(f"  FAILED: {error.details() if isinstance(error, grpc.RpcError) else error}")
            failed = True
        finally:
            bench.stop_server()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
