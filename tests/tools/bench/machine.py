"""What the benchmark needs to know about the computer and its processes."""

import json
import platform
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


@dataclass
class Ceilings:
    flops: float  # a second, in registers
    memory_bytes: float  # read a second

    def include(self, other: "Ceilings | None") -> None:
        """A shared machine's speed drifts, and one slow moment would flatter every share."""
        if other:
            self.flops = max(self.flops, other.flops)
            self.memory_bytes = max(self.memory_bytes, other.memory_bytes)


def measure_ceilings(program: Path, threads: int) -> Ceilings | None:
    if not program.exists():
        return None
    command = [str(program), "--ceilings", "--json", "--threads", str(threads)]
    measured = json.loads(subprocess.check_output(command))
    return Ceilings(measured["flops"], measured["bytes_per_second"])


def peak_memory(pid: int) -> int:
    """The most bytes that a process has had resident, mapped files included."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def busy_ticks(pid: int) -> int:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def wait_until_idle(pids: Sequence[int]) -> None:
    """Thread pools spin for a while after their work, and would slow whoever is timed next."""
    for _ in range(100):
        ticks = sum(map(busy_ticks, pids))
        time.sleep(0.03)
        if sum(map(busy_ticks, pids)) == ticks:
            return
    raise RuntimeError("a thread pool never sleeps; unset OMP_WAIT_POLICY and KMP_BLOCKTIME")
