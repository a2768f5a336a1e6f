"""Holds the server to transformers in float32, on small models with real head widths.

compare.py values     runs of several lengths share steps, and each is steered while it generates
compare.py gradients  several runs' gradients at once, against autograd
compare.py bits       with --batch-invariant, a run has the same bits in a crowd as alone
compare.py newest     all three, on Qwen3.5, Gemma 4 and gpt-oss
"""

import sys
import tempfile
from contextlib import contextmanager

import torch
import wire
from models import (
    DEVICE,
    REHEARSAL,
    Verdicts,
    as_batch,
    hooked,
    random_ids,
    random_model,
    row_errors,
)

WIDTH, VOCAB, LENGTHS, NEW = (
    (64, 331, [1, 9, 70], 6) if REHEARSAL else (512, 5003, [1, 9, 130, 700], 24)
)
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 1e-4, F16: 1e-2, BF16: 6e-2}
PATH, BLOCK = "layers.1.layer_output", 1

LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH * 3 // 2,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": {"vocab_size": VOCAB, "n_embd": WIDTH, "n_head": 8, "n_layer": 3},
    "gemma2": {
        **LLAMA,
        "head_dim": 256,
        "sliding_window": 50,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "qwen3": {**LLAMA, "num_attention_heads": 12, "head_dim": 64},
    "qwen3_moe": {
        **LLAMA,
        "head_dim": 64,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": WIDTH // 2,
    },
    "qwen3_5_text": {
        **LLAMA,
        "head_dim": 256,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma4_text": {
        **LLAMA,
        "num_hidden_layers": 4,
        "head_dim": 256,
        "sliding_window": 50,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gpt_oss": {**LLAMA, "head_dim": 64, "sliding_window": 50, "num_local_experts": 16},
}


def put_on_four_bit_grid(weight):
    """Both MX formats hold such values exactly, so quantising them changes nothing."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    scale = 2 ** (weight.std() / 2).log2().round()
    nearest = (weight.abs()[..., None] / scale - grid).abs().argmin(-1)
    weight.copy_(grid[nearest] * scale * weight.sign())


@contextmanager
def served(family, dtype, flags):
    """A float32 model and a server with the very same weights."""
    model = random_model(family, CONFIGS[family], F32, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if family == "gemma4_text" and "q_norm" in name:  # Its scores have no other scale.
            parameter *= len(parameter) ** -0.5
        if "--quantize" in flags and parameter.dim() > 1:
            put_on_four_bit_grid(parameter)
        parameter.copy_(parameter.to(dtype))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with wire.Server(folder, "--dtype", str(dtype).removeprefix("torch."), *flags) as server:
            yield model, server


def summed_up(errors, family, dtype):
    """The worst row's. In 16 bits a mixture rightly sends a few near-ties to other experts."""
    errors = torch.cat(errors)
    rounds_choices = family in ("qwen3_moe", "gpt_oss") and dtype != F32
    return float(
        errors.quantile(0.75) if rounds_choices and errors.isfinite().all() else errors.max()
    )


def steered_pass(model, ids, prompt_length, vector):
    """The steered block's output, and the logits."""
    kept = []

    def steer(block, stream):
        if block == BLOCK:
            stream[0, prompt_length - 1 :] += vector.to(DEVICE)
            kept.append(stream[0].clone())

    with hooked(model, steer):
        logits = model(as_batch(ids)).logits[0]
    return kept[0], logits


def values_error(family, dtype, flags):
    prompts = [random_ids(length, VOCAB) for length in LENGTHS]
    vectors = torch.randn(len(prompts), WIDTH)
    runs = [
        wire.run(ids, [PATH, "logits"], [(f"{PATH}[-1:]", "x + v")], v, NEW)
        for ids, v in zip(prompts, vectors, strict=True)
    ]
    with served(family, dtype, flags) as (model, server):
        results = server.trace(*runs)
    errors = []
    for i, (ids, vector) in enumerate(zip(prompts, vectors, strict=True)):
        stream, logits = steered_pass(model, ids + results[i].tokens[:-1], len(ids), vector)
        got = results[i].rows("logits", VOCAB)
        if got[len(ids) - 1 :].argmax(-1).tolist() != results[i].tokens:
            raise RuntimeError(f"run {i}'s tokens are not the largest of its own logits")
        errors += [row_errors(results[i].rows(PATH, WIDTH), stream), row_errors(got, logits)]
    return summed_up(errors, family, dtype)


def autograd_at_first_block(model, ids):
    kept = []
    embeddings = model.get_input_embeddings()
    with (
        embeddings.register_forward_hook(lambda *call: call[2].requires_grad_()),
        hooked(model, lambda _, stream: kept.append(stream)),
    ):
        logits = model(as_batch(ids), use_cache=False).logits[0]
    return torch.autograd.grad(logits[:, 5].sum() - logits[:, 9].sum(), kept[0])[0][0]


def gradients_error(family, dtype, flags):
    """The scalar is far too small for float16 to hold its gradients as they are."""
    prompts = [random_ids(length, VOCAB) for length in LENGTHS]
    gradient = "1e9 * grad(1e-9 * (sum(logits[:, 5]) - sum(logits[:, 9])))"
    capture = ("layers.0.layer_output", gradient, "gradient")
    with served(family, dtype, flags) as (model, server):
        results = server.trace(*(wire.run(ids, [capture]) for ids in prompts))
    errors = [
        row_errors(results[i].rows(capture[0], WIDTH), autograd_at_first_block(model, ids))
        for i, ids in enumerate(prompts)
    ]
    return summed_up(errors, family, dtype)


def differing_share(family, dtype, flags):
    """Of a run's logits: generated alone, generated in a crowd, and read as one prompt."""
    ids = random_ids(LENGTHS[-1], VOCAB)
    subject = wire.run(ids, ["logits"], generate=NEW)
    crowd = [wire.run(random_ids(1 + 5 * n, VOCAB), generate=NEW) for n in range(3 * NEW)]
    flags = [*flags, "--batch-invariant", "--prefix-cache-bytes", "0"]
    with served(family, dtype, flags) as (_, server):
        alone = server.trace(subject)[0]
        crowded = server.trace(*crowd, subject)[len(crowd)]
        read = server.trace(wire.run(ids + alone.tokens[:-1], ["logits"]))[0]
    want, *others = (each.rows("logits", VOCAB) for each in (alone, crowded, read))
    return max(float((got != want).float().mean()) for got in others)


MXFP8, MXFP4 = ["--quantize", "mxfp8"], ["--quantize", "mxfp4"]
CHECKS = {
    "values": (
        values_error,
        [
            ("llama", BF16, []),
            ("llama", F32, []),
            ("llama", F16, []),
            ("qwen3_moe", F32, []),
            ("qwen3_moe", BF16, []),
            ("llama", BF16, MXFP8),
            ("llama", F16, MXFP4),
            ("qwen3_moe", BF16, MXFP8),
            ("gpt2", BF16, []),
            ("gemma2", F32, []),
            ("gemma2", BF16, []),
            ("qwen3", BF16, ["--batch-invariant"]),
        ],
    ),
    "gradients": (
        gradients_error,
        [
            ("llama", BF16, []),
            ("llama", F16, []),
            ("gpt2", F32, []),
            ("gemma2", BF16, []),
            ("qwen3_moe", F32, []),
            ("llama", BF16, MXFP8),
        ],
    ),
    "bits": (
        differing_share,
        [("llama", BF16, []), ("gpt2", F32, []), ("qwen3_moe", F16, []), ("llama", BF16, MXFP8)],
    ),
}
NEWEST = [
    (kind, family, dtype, [])
    for kind, dtype in [("values", F32), ("values", BF16), ("gradients", F32), ("bits", BF16)]
    for family in ("qwen3_5_text", "gemma4_text", "gpt_oss")
]


def main():
    stage, verdicts = sys.argv[1], Verdicts()
    cases = NEWEST if stage == "newest" else [(stage, *case) for case in CHECKS[stage][1]]
    for kind, family, dtype, flags in cases:
        # A gradient is rounded on the way there and on the way back.
        tolerance = {"values": 1, "gradients": 2, "bits": 0}[kind] * TOLERANCES[dtype]
        # transformers' own delta net in float32 is 1e-4 from its float64 one.
        tolerance *= 10 if family == "qwen3_5_text" and dtype == F32 else 1
        name = " ".join([kind, family, str(dtype).removeprefix("torch."), *flags])
        verdicts.check(name, tolerance, CHECKS[kind][0], family, dtype, flags)
    return verdicts.failures > 0


if __name__ == "__main__":
    sys.exit(main())
