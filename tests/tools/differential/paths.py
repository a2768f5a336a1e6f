"""What a path's spelling says."""

import re


def block_of(path):
    found = re.search(r"(?:layers|blocks|\bh)\.(\d+)", path)
    return int(found[1]) if found else None


def is_pattern(path):
    return path.endswith(("scores", "probabilities"))


def is_state(path):
    return path.endswith(("state_input", "state_output"))
