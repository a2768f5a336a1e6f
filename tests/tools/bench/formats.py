"""What each 8- and 4-bit format costs a real model, as its weights and as a type on the wire.

Every figure is a mean over the tokens of formats.txt, against the same server in float32. The
stream is the middle block's output. On the wire, the logits are those of a run whose stream has
been replaced with what arrived.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import layertap
import numpy as np

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
WEIGHT_FORMATS = ["mxfp8", "nvfp4", "mxfp4"]
WIRE_TYPES: list[Any] = ["float16", "bfloat16", "fp8_row", "fp8_block", *WEIGHT_FORMATS]
PASSAGES = Path(__file__).with_suffix(".txt").read_text().strip().split("\n\n")
SERVER = Path(__file__).resolve().parents[3] / "build/layertap-server"


class Reading(NamedTuple):
    """A row for each token of every passage."""

    stream: Any
    logits: Any


def middle(model: layertap.Model) -> str:
    return f"layers.{model.description.layers // 2}.layer_output"


def read(model: layertap.Model) -> Reading:
    trace = model.trace(PASSAGES, {"stream": middle(model), "logits": "logits"}, progress=False)
    return Reading(*(np.concatenate([run[name] for run in trace]) for name in Reading._fields))


def read_through(model: layertap.Model, dtype: Any) -> Reading:
    arrived = [model.capture(text, middle(model), dtype=dtype) for text in PASSAGES]
    logits = [
        model.capture(text, "logits", edits={middle(model): "sent"}, sent=stream)
        for text, stream in zip(PASSAGES, arrived, strict=True)
    ]
    return Reading(np.concatenate(arrived), np.concatenate(logits))


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def costs(exact: Reading, got: Reading) -> str:
    pairs = zip(map(log_softmax, exact.logits), map(log_softmax, got.logits), strict=True)
    divergence = np.mean([np.exp(p) @ (p - q) for p, q in pairs])
    agreement = np.mean(exact.logits.argmax(-1) == got.logits.argmax(-1))
    error, size = (np.linalg.norm(x, axis=-1) for x in (got.stream - exact.stream, exact.stream))
    return f"{divergence:.2g} | {agreement:.1%} | {np.mean(error / size):.2%}"


def measure(name: str, program: Path) -> Iterator[str]:
    def serve(**flags: Any) -> layertap.Model:
        return layertap.serve(name, program=program, device="cpu", **flags)

    with serve(dtype="float32") as model:
        exact = read(model)
        yield f"\n{name}: {len(exact.logits)} tokens, stream at {middle(model)}\n"
        yield "| format | of | KL divergence, nats | same likeliest token | error of the stream |"
        yield "|---|---|---|---|---|"
        for dtype in WIRE_TYPES:
            yield f"| {dtype} | the wire | {costs(exact, read_through(model, dtype))} |"
    for dtype in WEIGHT_FORMATS:
        for what, flags in (
            ("all matrices", {"dense_embeddings": False}),
            ("the blocks' matrices", {}),
        ):
            with serve(quantize=dtype, **flags) as model:
                yield f"| {dtype} | {what} | {costs(exact, read(model))} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench formats", description=__doc__)
    parser.add_argument("model", nargs="*", default=MODELS, help="hub ids or folders")
    parser.add_argument("--server", type=Path, default=SERVER, help="the layertap-server to run")
    arguments = parser.parse_args()
    for name in arguments.model:
        for line in measure(name, arguments.server):
            print(line, flush=True)


if __name__ == "__main__":
    main()
