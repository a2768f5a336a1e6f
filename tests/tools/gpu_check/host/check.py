"""Checks and times layertap on this host's GPU, and writes report.md.

Each stage is a process of its own with a time limit, so the rest go on after a failure.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import programs

SECONDS = 470
VERDICTS = {0: "passed", programs.SKIPPED: "skipped"}
# Our kernels are in unnamed namespaces. cuBLAS's are left out of the search for races.
OUR_KERNELS = ["--kernel-name", "kns=_GLOBAL__N_"]


def sanitized(tool, options, *arguments):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    checks = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10", *options]
    return [sanitizer or "compute-sanitizer", *checks, programs.OP_CASES, *arguments]


def script(name, *arguments):
    return [sys.executable, programs.HERE / name, *arguments]


# Each stage's command and its most seconds, the most telling first. A group fits in SECONDS.
GROUPS = {
    "first": {
        "main-job": (script("main_job.py"), 60),
        "self-test": ([programs.SERVER, "--device", "cuda", "--self-test"], 30),
        "values": (script("compare.py", "values"), 90),
        "gradients": (script("compare.py", "gradients"), 60),
        "op-cases": ([programs.OP_CASES], 90),
        "bits": (script("compare.py", "bits"), 50),
        "dense": (script("benchmark.py", "dense"), SECONDS),
    },
    "second": {
        "newest": (script("compare.py", "newest"), 120),
        "adapters": (script("adapters.py"), 60),
        "studies": (script("benchmark.py", "studies"), 240),
        "variants": (script("benchmark.py", "variants"), SECONDS),
    },
    "mixture": {"mixture": (script("benchmark.py", "mixture"), SECONDS)},
    "cards": {"cards": (script("cards.py"), SECONDS)},
    "threads": {"threads": (script("threads.py"), SECONDS)},
    "tuning": {"tuning": (script("tuning.py"), SECONDS)},
    "sanitizers": {
        "memcheck": (sanitized("memcheck", ["--report-api-errors", "no"]), 300),
        "racecheck": (sanitized("racecheck", OUR_KERNELS, "--quick"), SECONDS),
    },
}
STAGES = {name: stage for group in GROUPS.values() for name, stage in group.items()}


def run_stage(command, seconds):
    """Gives the verdict and the output. Nothing that the stage started or wrote outlives it."""
    if seconds < 1:
        return "FAILED: no time was left", ""
    if not shutil.which(command[0]):
        return f"skipped: there is no {command[0]}", ""
    environment = dict(os.environ) if command[0] == sys.executable else programs.environment()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        environment.update(TMPDIR=scratch, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
        environment["LAYERTAP_GPU_CHECK_DEADLINE"] = str(time.monotonic() + seconds)
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            verdict = VERDICTS.get(status, f"FAILED: exit status {status}")
        except subprocess.TimeoutExpired:
            verdict = f"FAILED: stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return verdict, log.read().decode(errors="replace")


def run_group(name, rehearsal):
    """Gives each stage's result. One named alone, or rehearsed, has a group's whole time."""
    deadline = time.monotonic() + SECONDS
    for stage in GROUPS.get(name, [name]):
        (command, seconds), start = STAGES[stage], time.monotonic()
        seconds = SECONDS if stage == name or rehearsal else min(seconds, deadline - start)
        verdict, output = run_stage(command, seconds)
        yield stage, verdict, time.monotonic() - start, output


def describe_host(rehearsal):
    if rehearsal:
        return "A rehearsal on the CUDA emulator, at toy sizes. No figure here is a GPU's."
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    verdict, output = run_stage(query, 10)
    return f"GPU, memory and driver: {output.strip() or verdict}"


def write_report(path, host, results):
    revision = (programs.HERE / "revision").read_text().strip()
    lines = [
        f"# GPU check of layertap {revision}",
        "",
        host,
        "",
        "| stage | result | seconds |",
        "|---|---|---|",
    ]
    lines += [f"| {name} | {verdict} | {seconds:.0f} |" for name, verdict, seconds, _ in results]
    for name, _, _, output in results:
        if output.strip():
            lines += ["", f"## {name}", "", "```", output.rstrip(), "```"]
    path.write_text("\n".join(lines) + "\n")


def main():
    listed = "\n".join(f"  {name:12}{' '.join(stages)}" for name, stages in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog=f"groups, each of eight minutes at most:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="of a group or a stage; by default the first group"
    )
    parser.add_argument(
        "--report", type=Path, default=programs.HERE / "report.md", help="where it goes"
    )
    parser.add_argument(
        "--rehearsal", action="store_true", help="every group at toy sizes, with PyTorch on the CPU"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *STAGES}:
        parser.error(f"there is no group or stage {min(unknown)}; see --help")
    names = options.names or (list(GROUPS) if options.rehearsal else ["first"])
    os.environ["LAYERTAP_GPU_CHECK_REHEARSAL"] = "1" if options.rehearsal else ""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    host, results = describe_host(options.rehearsal), []
    try:
        write_report(options.report, host, results)
    except OSError as error:
        parser.error(f"cannot write {options.report} ({error.strerror}); give another --report")
    print(host, flush=True)
    with tempfile.TemporaryDirectory() as checkpoints:
        os.environ["LAYERTAP_GPU_CHECK_CHECKPOINTS"] = checkpoints
        for name in names:
            for result in run_group(name, options.rehearsal):
                results.append(result)
                print(f"{result[0]:14} {result[1]}", flush=True)
                write_report(options.report, host, results)
    print(f"The report is {options.report}")
    return any(verdict.startswith("FAILED") for _, verdict, _, _ in results)


if __name__ == "__main__":
    sys.exit(main())
