"""Writes tests/client/studies.json: the cases that the command's and Python's studies share.

    python tests/tools/generators/studies.py

Each case asks both clients for one study of the gpt2 fixture. Its values come from transformers
with hooks, and its colours from the palette's stops.
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

TESTS = Path(__file__).resolve().parents[2]
CLEAN, CORRUPT = [17, 40, 203, 9], [17, 41, 203, 9]
METRIC = "logits[-1, 7] - logits[-1, 9]"
POSITIVE = [(250, 250, 250), (168, 205, 232), (58, 131, 196), (10, 52, 112)]
NEGATIVE = [(250, 250, 250), (250, 196, 146), (224, 108, 36), (128, 44, 6)]

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(TESTS / "fixtures/gpt2", attn_implementation="eager")
blocks = model.eval().transformer.h


def run(ids, module=None, side="output", change=None):
    """The metric, and the module's input or output, which `change` may write into."""
    seen = []

    def visit(value):
        value = (value[0] if isinstance(value, tuple) else value)[0]
        if change:
            change(value)
        seen.append(value.clone())

    hook = module and (
        module.register_forward_pre_hook(lambda _, given: visit(given))
        if side == "input"
        else module.register_forward_hook(lambda _, __, made: visit(made))
    )
    logits = model(torch.tensor([ids])).logits[0, -1]
    if hook:
        hook.remove()
    return float(logits[7] - logits[9]), seen[0] if seen else None


def colours(shares):
    """Red, green and blue for each share, from -1 to 1, of the scale's reach."""
    return [
        round(float(np.interp(abs(share), np.linspace(0, 1, 4), channel)))
        for share in np.ravel(shares)
        for channel in zip(*(NEGATIVE if share < 0 else POSITIVE), strict=True)
    ]


def case(call, flags, prompts, options, values, shares):
    ids = " ".join(f"--ids {','.join(map(str, prompt))}" for prompt in prompts)
    return {
        "command": f"{call} {ids} {flags}".strip(),
        "python": {"call": call, "prompts": prompts, "options": options},
        "shape": list(np.shape(values)),
        "values": [float(f"{value:.6g}") for value in np.ravel(values)],
        "colours": colours(shares),
    }


def lens_cases():
    streams = torch.stack([run(CLEAN, block)[1] for block in blocks])
    odds = model.lm_head(model.transformer.ln_f(streams)).softmax(-1).numpy()
    yield case("lens", "", [CLEAN], {}, odds.max(-1), odds.max(-1))
    target = int(odds[-1, -1].argmax())
    chosen = odds[..., target]
    yield case("lens", f"--target '#{target}'", [CLEAN], {"target": target}, chosen, chosen)


def attention_case():
    patterns = torch.cat(model(torch.tensor([CLEAN]), output_attentions=True).attentions)
    chosen = patterns[[1, 3]][:, [2, 0]].numpy()
    drawn = chosen[..., np.tri(len(CLEAN), dtype=bool)]
    options = {"layers": [1, 3], "heads": [2, 0]}
    return case("attention", "-l 1,3 --heads 2,0", [CLEAN], options, chosen, drawn)


def patch_case(over, path, module_of, side, raw=False):
    width = model.config.n_embd // model.config.n_head
    by_head = [np.s_[:, head * width : (head + 1) * width] for head in range(model.config.n_head)]

    def cell(module, index):
        clean = run(CLEAN, module, side)[1]
        return run(CORRUPT, module, side, lambda value: value[index].copy_(clean[index]))[0]

    indices = by_head if over == "heads" else range(len(CLEAN))
    metrics = np.array([[cell(module_of(block), index) for index in indices] for block in blocks])
    moved, gap = metrics - run(CORRUPT)[0], run(CLEAN)[0] - run(CORRUPT)[0]
    values, signed = (metrics, moved) if raw else (moved / gap, moved / gap)
    return case(
        "patch",
        f"--answer '#7' --wrong '#9' --over {over}{' --raw' * raw}",
        [CLEAN, CORRUPT],
        {"path": f"layers.{{layer}}.{path}", "metric": METRIC, "raw": raw},
        values,
        signed / np.abs(signed).max(),
    )


cases = [
    *lens_cases(),
    attention_case(),
    patch_case("stream", "layer_input[{position}]", lambda block: block, "input"),
    patch_case(
        "heads",
        "self_attn.attention_head_outputs[:, {head}]",
        lambda block: block.attn.c_proj,
        "input",
    ),
    patch_case(
        "attention", "self_attn.attention_output[{position}]", lambda block: block.attn, "output"
    ),
    patch_case("mlps", "mlp.mlp_output[{position}]", lambda block: block.mlp, "output", raw=True),
]
(TESTS / "client/studies.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
