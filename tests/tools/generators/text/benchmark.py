"""Times opening and encoding beside the `tokenizers` library, on one thread.

./dev build text_for_python
python tests/tools/generators/text/benchmark.py FOLDER
python tests/tools/generators/text/benchmark.py --make-large FOLDER   # one of Gemma 3's size
"""

import argparse
import json
import random
import string
import subprocess
import sys
import time
from pathlib import Path

from compare import corpus
from families import FAMILIES, MARK, added, build
from ours import Ours
from tokenizers import Tokenizer

OPENERS = {
    "ours": Ours,
    "library": lambda folder: Tokenizer.from_file(str(folder / "tokenizer.json")),
}


def make_large(folder):
    """262,144 tokens of random letters, 6,400 of them added, and every merge that makes one."""
    chance = random.Random(0)
    extra = [added(f"<unused{index}>", False, normalized=False) for index in range(6400)]
    family = {**FAMILIES["gemma"], "added": FAMILIES["gemma"]["added"] + extra}
    tokens = [MARK, *string.ascii_lowercase]
    known = set(tokens)
    while len(tokens) < 262144 - 256 - len(family["added"]):
        left, right = (tokens[int(len(tokens) ** chance.random()) - 1] for _ in range(2))
        if len(left + right) <= 10 and left + right not in known:
            tokens.append(left + right)
            known.add(left + right)
    cuts = ([token[:at], token[at:]] for token in tokens for at in range(1, len(token)))
    merges = [cut for cut in cuts if known.issuperset(cut)][:515000]
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(build(family, tokens, merges), indent=2, ensure_ascii=False)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    print(f"{len(merges)} merges, {len(text.encode()) / 1e6:.0f} MB")


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure_opening(who, folder):
    before, start = resident_mib("VmRSS"), time.perf_counter()
    tokenizer = OPENERS[who](folder)
    seconds = time.perf_counter() - start
    peak, kept = resident_mib("VmHWM") - before, resident_mib("VmRSS") - before
    print(f"open, {who}: {seconds:.3f} s, {peak:.0f} MiB at the peak, {kept:.0f} MiB kept")
    del tokenizer


def measure_encoding(folder):
    ours, theirs = (opener(folder) for opener in OPENERS.values())
    encoders = [ours.encode, lambda text: theirs.encode(text, add_special_tokens=False).ids]
    texts = {
        "mixed text": "".join(corpus(1)),
        "one word": "".join(random.Random(0).choices(string.ascii_lowercase, k=10**6)),
    }
    for name, text in texts.items():
        if encoders[0](text) != encoders[1](text):
            sys.exit(f"the ids of {name} differ")
        best = [float("inf")] * 2
        for index in (0, 1, 0, 1):
            start = time.perf_counter()
            encoders[index](text)
            best[index] = min(best[index], time.perf_counter() - start)
        print(
            f"1 MB, {name}: {best[0]:.3f} s, the library {best[1]:.3f} s ({best[1] / best[0]:.1f}x)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make-large", action="store_true")
    parser.add_argument("--open-only", choices=OPENERS, help="in a process of its own, for memory")
    arguments = parser.parse_args()
    if arguments.make_large:
        make_large(arguments.folder)
    elif arguments.open_only:
        measure_opening(arguments.open_only, arguments.folder)
    else:
        for who in OPENERS:
            command = [sys.executable, __file__, "--open-only", who, arguments.folder]
            subprocess.run(command, check=True)
        measure_encoding(arguments.folder)


if __name__ == "__main__":
    main()
