"""What a workload is, and what it is given.

A workload is a function, called once a round, that draws fresh inputs and returns a Trial:

    @workload("prefill", "the logits after 512 tokens")
    def prefill(bench: Bench) -> Trial:
        ids = bench.prompts(1, 512)
        server = bench.server()
        return Trial(ours=lambda: server.trace(...), peers={"transformers": lambda: ...})

Only the trial's callables are timed.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from hooks import Hooked
from torch import Tensor

from server import Server

TOLERANCE = 2e-4  # of the largest value; float32 sums in another order differ by about 1e-6


class Unsuited(Exception):
    """The model cannot run this workload."""


class Disagreement(Exception):
    pass


def check_close(ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise Disagreement(f"shapes {tuple(ours.shape)} and {tuple(theirs.shape)}")
    error, scale = (ours - theirs).abs().max(), theirs.abs().max()
    if not error <= TOLERANCE * scale:
        raise Disagreement(f"values of up to {scale:.3g} differ by {error:.3g}")


@dataclass
class Trial:
    ours: Callable[[], Any]
    # These do the same job, and their results are checked. A name starts with the peer's library.
    peers: dict[str, Callable[[], Any]]
    # These do another job, and are only timed.
    yardsticks: dict[str, Callable[[], Any]] = field(default_factory=dict)
    # Gives the right result, untimed, where there is no peer.
    reference: Callable[[], Any] | None = None
    check: Callable[[Any, Any], None] = check_close
    tokens: int = 0  # for a rate
    flops: float = 0  # that the job cannot do without, for a share of the ceiling
    memory_bytes: float = 0  # likewise
    cached_tokens: int = 0  # whose keys and values the server holds at once
    weight_bytes: float = 0  # that the server holds, if not the files' size
    notes: str = ""


class Bench:
    def __init__(self, folder: Path, store: Path, server: Path, threads: int) -> None:
        self.folder = folder
        self.store = store  # for files that later runs can use again
        self.threads = threads
        self.server_command = [str(server), "--model", str(folder), "--device", "cpu"]
        self.server_command += ["--threads", str(threads)]
        self.has_peers = True
        self.running: Server | None = None
        self.other: Server | None = None
        self.companions = ExitStack()  # what a workload runs beside its server, and ends with it
        self.hooked = Hooked(folder)

        config = self.hooked.model.config
        self.blocks: int = config.num_hidden_layers
        self.middle = self.blocks // 2
        self.hidden: int = config.hidden_size
        self.heads: int = getattr(config, "num_attention_heads", None) or config.num_heads
        self.vocabulary: int = config.vocab_size
        self.context: int = config.max_position_embeddings
        kv_width = self.hidden // self.heads * getattr(config, "num_key_value_heads", self.heads)
        self.cache_bytes_per_token: int = 2 * 4 * self.blocks * kv_width
        active = sum(  # that one token goes through
            p[: config.num_experts_per_tok].numel() if ".experts." in name else p.numel()
            for name, p in self.hooked.body.named_parameters()
            if name.startswith((f"{self.hooked.blocks_name}.", "per_layer_model_projection"))
        )
        self.block_weights: int = active // self.blocks
        self.weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        # A step reads every block's weights and the head's.
        parameters = sum(p.numel() for p in self.hooked.model.parameters())
        self.step_bytes: float = self.flops(self.blocks, 1) / 2 * self.weight_bytes / parameters

    def with_threads(self, threads: int) -> "Bench":
        """One with servers of its own, whose trials are only to be run on those."""
        fewer = copy.copy(self)
        fewer.server_command = [*self.server_command, "--threads", str(threads)]
        fewer.running, fewer.other, fewer.companions = None, None, ExitStack()
        fewer.has_peers = False
        return fewer

    def server(self, *flags: str) -> Server:
        """The workload's server, started by its first call."""
        if not self.running:
            self.running = Server([*self.server_command, *flags])
        return self.running

    def other_server(self, folder: Path) -> Server:
        """A second one, on another checkpoint."""
        if not self.other:
            self.other = Server([*self.server_command, "--model", str(folder)])
        return self.other

    def stop_server(self) -> None:
        self.companions.close()
        for server in filter(None, [self.running, self.other]):
            server.close()
        self.running = self.other = None

    def prompts(self, count: int, length: int) -> Tensor:
        if length > self.context:
            raise Unsuited(f"the model's context is {self.context} tokens")
        return torch.randint(self.vocabulary, (count, length))

    def flops(self, block_rows: int, head_rows: int = 0) -> float:
        """Of the products with weights, for rows through one block and rows through the head."""
        return 2.0 * (block_rows * self.block_weights + head_rows * self.hidden * self.vocabulary)

    @functools.cached_property
    def nnsight(self) -> Any:
        from libraries import load_nnsight

        return load_nnsight(self.folder)

    @functools.cached_property
    def lens(self) -> Any:
        from libraries import load_lens

        return load_lens(self.folder)


@dataclass
class Workload:
    summary: str
    draw: Callable[[Bench], Trial]


WORKLOADS: dict[str, Workload] = {}


def workload(name: str, summary: str, **arguments: Any) -> Callable[[Any], Any]:
    """Registers a function under `name`, to be called with `arguments`. It can be stacked."""

    def register(draw: Any) -> Any:
        WORKLOADS[name] = Workload(summary, functools.partial(draw, **arguments))
        return draw

    return register
