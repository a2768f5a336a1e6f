"""Decoding under --quantize, beside layertap on the same weights dequantised.

PyTorch dequantises them, into the checkpoint's own type, which holds an MX format's values exactly.
So the two servers must agree to the bit.
"""

import shutil
from pathlib import Path

import engines
import torch
from harness import Bench, Disagreement, Trial, workload
from rounding import round_weights
from transformers import AutoModelForCausalLM

from server import Server, run

from .serving import PROMPT, STEPS, Generated, generated

BITS = {"mxfp8": 8.25, "mxfp4": 4.25}
LLAMA_CPP_TYPES = {"mxfp8": "Q8_0", "mxfp4": "Q4_0"}  # its own, of 8.5 and 4.5 bits


def dequantised(bench: Bench, form: str) -> Path:
    folder = bench.store / f"{bench.folder.resolve().name}-{form}"
    if not folder.exists():
        print(f"  writing the dequantised weights to {folder}", flush=True)
        model = AutoModelForCausalLM.from_pretrained(bench.folder, dtype="auto")
        round_weights(model, form)
        draft = folder.with_name(f"{folder.name}.incomplete")
        shutil.rmtree(draft, ignore_errors=True)
        model.save_pretrained(draft)
        draft.rename(folder)
    return folder


def check_same(ours: Generated, theirs: Generated) -> None:
    if not all(map(torch.equal, ours, theirs)):
        raise Disagreement("the tokens or their log-probabilities differ")


@workload("decode-mxfp8", "decode-1 under --quantize mxfp8", form="mxfp8")
@workload("decode-mxfp4", "decode-1 under --quantize mxfp4", form="mxfp4")
def decode(bench: Bench, form: str) -> Trial:
    ids = bench.prompts(1, PROMPT)[0]
    wide = bench.other_server(dequantised(bench, form))
    narrow = bench.server("--quantize", form, "--dense-embeddings=false")

    def generate(server: Server) -> Generated:
        return generated(server.trace([run(ids, STEPS)]))

    parameters = sum(p.numel() for p in bench.hooked.model.parameters())
    return Trial(
        ours=lambda: generate(narrow),
        peers={"layertap, dequantised": lambda: generate(wide)},
        yardsticks=engines.llama_cpp(bench, ids[None], STEPS, LLAMA_CPP_TYPES[form]),
        check=check_same,
        tokens=STEPS,
        memory_bytes=STEPS * bench.flops(bench.blocks, 1) / 2 * BITS[form] / 8,
        cached_tokens=PROMPT + STEPS - 1,
        weight_bytes=parameters * BITS[form] / 8,
    )
