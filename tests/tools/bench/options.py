"""The benchmark's options. This file needs no package, so that help can precede any download."""

import argparse
import os
from pathlib import Path

DESCRIPTION = """\
Times layertap over gRPC beside its peers, in turns, with fresh inputs each round.

The first round warms everybody up and is not counted. Every round's results are checked. A ratio is
the median, over the rounds, of the other's time divided by layertap's in the same round.

With no workload named, it also reports the scaling from one thread to all.

`./dev bench formats [MODEL...]` measures what the 8- and 4-bit formats cost in accuracy instead.
"""
LIBRARIES = ["transformers", "nnsight", "transformer_lens", "sae_lens"]
DEFAULT_WORKLOADS = ["prefill", "decode-1", "decode-16"]
BUILD = Path(__file__).resolve().parents[3] / "build"


def new_parser(epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=DESCRIPTION,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workload", nargs="*", help=f"names, or all; by default {' '.join(DEFAULT_WORKLOADS)}")
    add("--model", default="gpt2", help="a shape or a folder")
    add("--weights", default="float32", choices=["float32", "bfloat16"], help="a shape's type")
    add("--peer", action="append", default=[], choices=LIBRARIES[1:], help="time this one too")
    add("--rounds", type=int, default=5, help="how many are counted; 0 only checks")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for everybody")
    add("--scaling", action="store_true", help="time layertap on 1, 2, 4... threads too")
    add("--build", type=Path, default=BUILD, help="the folder of layertap-server")
    return parser


if __name__ == "__main__":
    new_parser(
        "The first run installs PyTorch. This help then lists the workloads and shapes."
    ).print_help()
