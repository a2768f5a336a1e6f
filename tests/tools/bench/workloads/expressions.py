"""Work that expressions do on the server: a lens, steering and adapters for each run, an SAE."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from harness import Bench, Trial, Unsuited, workload
from hooks import after, recording
from safetensors.torch import load_file, save_file
from torch import Tensor

from server import operands, run

from .serving import decoding

RUNS, RANK = 32, 8
FEATURES, KEPT, SAE_TOKENS = 16384, 32, 512


@workload("lens", "the five likeliest tokens after each block, at the last of 15 tokens")
def lens(bench: Bench) -> Trial:
    ids, server, hooked = bench.prompts(1, 15), bench.server(), bench.hooked
    capture = {"path": "layers.*.layer_output[-1]", "expr": "topk(unembed(x), 5)", "name": "top"}

    def unembed(streams: list[Tensor]) -> Tensor:
        last = torch.stack([stream[0, -1] for stream in streams])
        return hooked.head(hooked.final_norm(last)).topk(5).values

    def with_hooks() -> Tensor:
        with recording(list(hooked.blocks)) as streams:
            hooked.forward(ids)
        return unembed(streams)

    return Trial(
        ours=lambda: torch.stack(
            server.trace([run(ids[0])], captures=[capture])[0].values("top.values")
        ),
        peers={"transformers, one batched unembedding": with_hooks},
        flops=bench.flops(15 * bench.blocks, head_rows=bench.blocks),
        memory_bytes=bench.step_bytes,
        cached_tokens=15,
    )


@workload("steer-32", f"{RUNS} runs generate, each with a steering vector of its own")
def steer_each(bench: Bench) -> Trial:
    vectors = torch.randn(RUNS, 1, bench.hidden)
    return decoding(
        bench,
        RUNS,
        lambda: after(bench.hooked.blocks[bench.middle], lambda y: y.add_(vectors)),
        lambda i: {"operands": operands(v=vectors[i, 0])},
        edits=[{"path": f"layers.{bench.middle}.layer_output", "expr": "x + v"}],
    )


@workload("adapt-32", f"{RUNS} runs generate, each with a rank-{RANK} adapter on one projection")
def adapt_each(bench: Bench) -> Trial:
    projection = bench.hooked.down_projections[bench.middle]
    if projection is None:
        raise Unsuited("a mixture of experts has no one down projection")
    a = torch.randn(RUNS, projection.weight.numel() // bench.hidden, RANK) / 8
    b = torch.randn(RUNS, RANK, bench.hidden) / 8
    path = f"layers.{bench.middle}.mlp.down_proj"

    def hook() -> AbstractContextManager[Any]:
        handle: AbstractContextManager[Any] = projection.register_forward_hook(
            lambda _, x, y: y.baddbmm_(x[0] @ a, b)
        )
        return handle

    return decoding(
        bench,
        RUNS,
        hook,
        lambda i: {"operands": operands(a=a[i], b=b[i])},
        edits=[{"path": f"{path}.output", "expr": f"x + {path}.input @ a @ b"}],
    )


@functools.cache
def encoder(hidden: int, store: Path) -> tuple[Path, Tensor, Tensor]:
    file = store / f"sae-{hidden}.safetensors"
    if not file.exists():
        save_file({"w": torch.randn(hidden, FEATURES), "b": torch.randn(FEATURES) / 8}, file)
    tensors = load_file(file)
    return file, tensors["w"].clone(), tensors["b"].clone()


# It reads the embeddings, so that no block's time is counted with the encoder's.
@workload("sae", f"the top {KEPT} of {FEATURES:,} features for each of {SAE_TOKENS} tokens")
def sae(bench: Bench) -> Trial:
    file, w, b = encoder(bench.hidden, bench.store)
    ids, server = bench.prompts(1, SAE_TOKENS), bench.server("--operands", str(file))
    x = bench.hooked.model.get_input_embeddings()(ids[0])
    capture = {"path": "token_embeddings", "expr": f"topk(relu(x @ w + b), {KEPT})", "name": "top"}
    return Trial(
        ours=lambda: server.trace([run(ids[0])], captures=[capture])[0].value("top.values"),
        peers={"transformers": lambda: torch.addmm(b, x, w).relu_().topk(KEPT).values},
        yardsticks={"PyTorch, the bare product": lambda: x @ w},
        tokens=SAE_TOKENS,
        flops=2.0 * SAE_TOKENS * w.numel(),
    )
