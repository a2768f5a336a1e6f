"""Checks the CUDA module's sm_90 machine code, which needs no card, and prints what it counted.

    machine_code.py MODULE [FOLDER...]      cuobjdump is in a FOLDER or on PATH

A kernel on tensor cores, and any attention kernel, must load asynchronously and use no local
memory, which is where registers spill. Exits with 77 if there is nothing to look with or at.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

SKIPPED = 77
FORWARD, BACKWARD = "attend_kernel", "attention_backward_kernel"
# Its weights are 4 or 8 bits in shared memory, and ldmatrix moves 16.
WIDENS_IN_REGISTERS = "multiply_scaled_kernel"
FEWEST_IN_FLIGHT = 4


@dataclass
class Kernel:
    name: str
    registers: int
    instructions: list[str]

    def count(self, *opcodes: str) -> int:
        return sum(each.split(".")[0] in opcodes for each in self.instructions)

    def copies_in_flight(self) -> int:
        """The most 16-byte copies that a thread starts after a wait, and then computes beside."""
        most, started, waited = 0, 0, False
        for each in self.instructions:
            if each.startswith("DEPBAR"):
                started, waited = 0, True
            elif each.startswith("LDGSTS") and ".128" in each:
                started += waited
            elif each.startswith(("HMMA", "FFMA")):
                most = max(most, started)
        return most

    def faults(self) -> Iterator[str]:
        if not self.count("LDGSTS"):
            yield "has no asynchronous load"
        if self.count("HMMA") and not self.count("LDSM") and WIDENS_IN_REGISTERS not in self.name:
            yield "feeds its tensor cores without ldmatrix"
        if self.count("STL", "LDL"):
            yield "uses local memory"
        if FORWARD in self.name and self.copies_in_flight() < FEWEST_IN_FLIGHT:
            yield f"keeps fewer than {FEWEST_IN_FLIGHT} loads in flight"


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_kernels(module: str) -> Iterator[Kernel]:
    listing = output_of("cuobjdump", "-arch", "sm_90", "-res-usage", "-sass", module)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", listing))
    for function in listing.split("Function : ")[1:]:
        symbol = function.split()[0]
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)", function)
        name = output_of("c++filt", "--no-params", symbol).replace("(anonymous namespace)::", "")
        yield Kernel(name.strip(), int(registers[symbol]), opcodes)


def main(module: str, *folders: str) -> int:
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
    if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
        print("skipped: no cuobjdump and nvdisasm")
        return SKIPPED
    if "sm_90" not in output_of("cuobjdump", "--list-elf", module):
        print("skipped: the module has no code for sm_90")
        return SKIPPED
    kernels = [
        kernel
        for kernel in read_kernels(module)
        if kernel.count("HMMA") or FORWARD in kernel.name or BACKWARD in kernel.name
    ]
    print("registers  HMMA  LDSM LDGSTS in flight  local  kernel")
    for kernel in kernels:
        print(
            f"{kernel.registers:9} {kernel.count('HMMA'):5} {kernel.count('LDSM'):5} "
            f"{kernel.count('LDGSTS'):6} {kernel.copies_in_flight():9} "
            f"{kernel.count('STL', 'LDL'):6}  {kernel.name[:100]}"
        )
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in kernel.faults()]
    for name in (FORWARD, BACKWARD):
        if not any(name in kernel.name and kernel.count("HMMA") for kernel in kernels):
            faults.append(f"no {name} uses tensor cores")
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
