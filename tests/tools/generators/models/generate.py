"""Writes the fixtures: `python generate.py [NAME...]`. Their README says what they hold."""

import contextlib
import json
import re
import sys
from pathlib import Path

import checkpoints
import configs
import torch
import transformers
from reference import Reference
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parents[3] / "fixtures"
PROMPT = "When Mary and John went to the store, John gave"
SHORT_PROMPT = [7, 31, 2, 44, 19, 7, 26, 13]
EDITED_ROWS = slice(3, 6)
NEW_TOKENS = 10


class UnfitError(Exception):
    """The weights give a near-tie, or results too alike to tell anything."""


def operand(count, first=0):
    return (torch.arange(first, first + count) * 37 % 17 - 8) / 8


def edit(rows, column):
    if not rows.is_floating_point():
        rows[EDITED_ROWS] = (rows[EDITED_ROWS] - 1).abs()
        return rows
    shape = rows.shape[1:]
    rows[EDITED_ROWS] = rows[EDITED_ROWS] * 0.5 + operand(shape.numel(), column).view(shape)
    return rows


def fingerprint(weight):
    return float(
        weight.flatten().double() @ (torch.arange(weight.numel()) * 89 % 251 - 125.0).double()
    )


def greedy(reference, prompt, edits):
    """The new tokens, and the logits that they were chosen from."""
    tokens = []
    for _ in range(NEW_TOKENS):
        logits = reference([*prompt, *tokens], edits)["logits"]
        best = logits[-1].topk(2)
        if best.values[0] - best.values[1] < 0.01:
            raise UnfitError
        tokens.append(int(best.indices[0]))
    if len(set(tokens)) < 4 or reference.model.config.eos_token_id in tokens:
        raise UnfitError
    return tokens, logits[len(prompt) - 1 :]


class Store:
    """Keeps each distinct tensor once."""

    def __init__(self):
        self.tensors, self._keys = {}, {}

    def key(self, tensor):
        tensor = (tensor if tensor.is_floating_point() else tensor.int()).contiguous().clone()
        key = self._keys.setdefault((tensor.shape, tensor.numpy().tobytes()), str(len(self._keys)))
        self.tensors[key] = tensor
        return key


def edited_logits(reference, prompt, plain):
    block = len(reference.blocks) // 2 - 1
    for path in plain:
        in_block = re.search(r"\.(\d+)\.", path)
        if path not in reference.read_only and (not in_block or int(in_block[1]) == block):
            yield path, reference(prompt, {path: edit})["logits"][[EDITED_ROWS.stop - 1, -1]]


def write_expected(name, folder):
    reference, store, index = Reference(folder), Store(), {"prompt": SHORT_PROMPT}
    if name in checkpoints.WITH_TOKENIZER:
        ids = checkpoints.tokenizer(reference.model.config.vocab_size).encode(PROMPT).ids
        index = {"text": PROMPT, "prompt": ids}
    prompt = index["prompt"]
    plain = reference(prompt)

    def steer(rows, _column):
        rows[len(prompt) - 1 :] += operand(rows.shape[1])
        return rows

    others = {}
    for run, edits in {"greedy": {}, "steered": {"layers.1.layer_output": steer}}.items():
        index[run], others[f"{run}.logits"] = greedy(reference, prompt, edits)
    if index["greedy"] == index["steered"]:
        raise UnfitError
    edits = dict(edited_logits(reference, prompt, plain))
    edited_row = plain["logits"][EDITED_ROWS.stop - 1]
    if reference.closest_experts < 1e-4 or any(
        torch.allclose(rows[0], edited_row, atol=1e-4) for rows in edits.values()
    ):
        raise UnfitError
    for section, tensors in {"values": plain, "edits": edits, "generated": others}.items():
        index[section] = {path: store.key(tensor) for path, tensor in tensors.items()}
    index["weights"] = {
        path: [round(fingerprint(weight), 6), *weight.shape]
        for path, weight in reference.weights.items()
    }
    (folder / "expected.json").write_text(json.dumps(index, separators=(",", ":")) + "\n")
    save_file(store.tensors, folder / "expected.safetensors")


def write(name):
    for seed in range(100):
        checkpoints.write(name, FIXTURES / name, seed)
        with contextlib.suppress(UnfitError):
            return write_expected(name, FIXTURES / name)
    raise UnfitError(name)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for fixture in sys.argv[1:] or [*checkpoints.SPECS, "configs"]:
        if fixture == "configs":
            configs.write(FIXTURES / "configs.json")
            configs.write_defaults(FIXTURES / "defaults.json")
        else:
            write(fixture)
        print(fixture)
