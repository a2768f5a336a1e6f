"""Sweeps and harvests, in which most of a forward pass is not needed."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from harness import Bench, Disagreement, Trial, check_close, workload
from hooks import Routing, after, before, recording
from torch import Tensor

from server import run

LENGTH, FIRST_DIFFERENCE = 15, 2


@dataclass
class Pair:
    """Two prompts, and two tokens whose difference in logits is the metric."""

    clean: Tensor
    corrupt: Tensor
    answers: list[int]

    def metric(self, logits: Tensor) -> Tensor:
        return logits[..., -1, self.answers[0]] - logits[..., -1, self.answers[1]]


def draw_pair(bench: Bench) -> Pair:
    clean, corrupt = bench.prompts(2, LENGTH)
    corrupt[:FIRST_DIFFERENCE] = clean[:FIRST_DIFFERENCE]
    return Pair(clean[None], corrupt[None], torch.randperm(bench.vocabulary)[:2].tolist())


def two_logits(bench: Bench, pair: Pair, normed: Tensor) -> Tensor:
    right, wrong = bench.hooked.head.weight[pair.answers]
    return normed[:, -1] @ (right - wrong)


def sweep(bench: Bench, pair: Pair, path: str, cells: int) -> Callable[[], Tensor]:
    """Ours: a run for each block and cell, whose numbers fill in `path`."""
    server = bench.server()
    metric = {"expr": "logits[-1, {}] - logits[-1, {}]".format(*pair.answers), "name": "metric"}

    def ours() -> Tensor:
        runs = [
            run(pair.corrupt[0], edits=[{"path": where, "expr": "clean"}], captures=[metric])
            for block in range(bench.blocks)
            for where in (path.format(block, cell) for cell in range(cells))
        ]
        results = server.trace([run(pair.clean[0], name="clean"), *runs])[1:]
        return torch.stack([result.value() for result in results]).view(bench.blocks, cells)

    return ours


@dataclass
class Site:
    """Where hooks patch, for one kind of sweep."""

    cells: int
    # For each block, the module whose input is patched.
    modules: list[Any]
    # Makes row i of a batch of `cells` inputs take cell i from the clean input.
    patch: Callable[[Tensor, Tensor], None]
    # How many blocks after block b the patch first matters.
    delay: int

    def record(self, bench: Bench, pair: Pair) -> list[Tensor]:
        with recording(self.modules, inputs=True) as clean:
            bench.hooked.forward(pair.clean)
        return clean


def fully_batched(bench: Bench, pair: Pair, site: Site) -> Tensor:
    def patch(block: int, source: Tensor, x: Tensor) -> None:
        site.patch(x[block * site.cells : (block + 1) * site.cells], source)

    with ExitStack() as hooks:
        for block, source in enumerate(site.record(bench, pair)):
            hooks.enter_context(
                before(site.modules[block], functools.partial(patch, block, source))
            )
        normed = bench.hooked.forward(pair.corrupt.expand(bench.blocks * site.cells, -1))
    return two_logits(bench, pair, normed).view(bench.blocks, site.cells)


def from_edited_block(bench: Bench, pair: Pair, site: Site) -> Tensor:
    hooked, clean = bench.hooked, site.record(bench, pair)
    with recording([*hooked.blocks, hooked.final_norm], inputs=True) as streams:
        hooked.forward(pair.corrupt)
    rows = []
    for block, source in enumerate(clean):
        first = block + site.delay
        with before(site.modules[block], functools.partial(lambda s, x: site.patch(x, s), source)):
            normed = hooked.resume(streams[first].repeat(site.cells, 1, 1), first)
        rows.append(two_logits(bench, pair, normed))
    return torch.stack(rows)


def check_sweep(bench: Bench, pair: Pair, site: Site, ours: Tensor, theirs: Tensor) -> None:
    """Where two experts tie to within rounding, either is right, so that cell is left out."""
    try:
        check_close(ours, theirs)
    except Disagreement:
        with Routing(theirs.numel() * LENGTH) as routing:
            fully_batched(bench, pair, site)
        certain = ~routing.tied.view(*theirs.shape, LENGTH).any(-1)
        if certain.float().mean() < 0.9:
            raise
        check_close(ours[certain], theirs[certain])


def with_nnsight(bench: Bench, pair: Pair, site: Site) -> Tensor:
    """One batched trace for each block, with the logits of the last position alone."""
    model = bench.nnsight
    names = {module: name for name, module in bench.hooked.model.named_modules()}
    envoys = [model.get(names[module]) for module in site.modules]
    clean, rows = [], []
    with model.trace(pair.clean, use_cache=False, logits_to_keep=1):
        for envoy in envoys:
            clean.append(envoy.input)
    batch = pair.corrupt.expand(site.cells, -1)
    for envoy, source in zip(envoys, clean, strict=True):
        with model.trace(batch, use_cache=False, logits_to_keep=1):
            site.patch(envoy.input, source)
            rows.append(pair.metric(model.output.logits))
    return torch.stack(rows)


def with_lens(bench: Bench, pair: Pair, activation: str, setter: str, axis: str) -> Tensor:
    """The function behind its get_act_patch_... helpers, which makes one pass for each patch."""
    from transformer_lens import patching

    _, cache = bench.lens.run_with_cache(pair.clean)
    return patching.generic_activation_patch(
        bench.lens,
        pair.corrupt,
        cache,
        lambda logits: pair.metric(logits[0]),
        patch_setter=getattr(patching, setter),
        activation_name=activation,
        index_axis_names=("layer", axis),
    )


def peers(bench: Bench, pair: Pair, site: Site, *lens: str) -> dict[str, Callable[[], Tensor]]:
    resumed = {"transformers, from the edited block": lambda: from_edited_block(bench, pair, site)}
    return {
        "transformers, fully batched hooks": lambda: fully_batched(bench, pair, site),
        **(resumed if bench.hooked.can_resume else {}),
        "nnsight": lambda: with_nnsight(bench, pair, site),
        "transformer_lens": lambda: with_lens(bench, pair, *lens),
    }


@workload("patch-stream", f"patch the stream after each block at each of {LENGTH} positions")
def patch_stream(bench: Bench) -> Trial:
    pair, hooked = draw_pair(bench), bench.hooked

    def patch(x: Tensor, source: Tensor) -> None:
        x.diagonal(0, 0, 1).copy_(source[0].T)

    site = Site(LENGTH, [*hooked.blocks[1:], hooked.final_norm], patch, delay=1)
    changed = LENGTH - FIRST_DIFFERENCE
    rows = changed * (changed + 1) // 2 * sum(range(bench.blocks - 1))
    return Trial(
        ours=sweep(bench, pair, "layers.{}.layer_output[{}]", LENGTH),
        peers=peers(bench, pair, site, "resid_post", "layer_pos_patch_setter", "pos"),
        check=functools.partial(check_sweep, bench, pair, site),
        flops=bench.flops(rows + (LENGTH + changed) * bench.blocks),
    )


@workload("patch-heads", "patch each head of each block")
def patch_heads(bench: Bench) -> Trial:
    pair, heads = draw_pair(bench), bench.heads

    def patch(x: Tensor, source: Tensor) -> None:
        by_head = source.view(LENGTH, heads, -1).permute(0, 2, 1)
        x.view(heads, LENGTH, heads, -1).diagonal(0, 0, 2).copy_(by_head)

    site = Site(heads, bench.hooked.out_projections, patch, delay=0)
    changed = LENGTH - FIRST_DIFFERENCE
    rows = changed * heads * sum(range(bench.blocks))
    return Trial(
        ours=sweep(bench, pair, "layers.{}.self_attn.attention_head_outputs[:, {}]", heads),
        peers=peers(bench, pair, site, "z", "layer_head_vector_patch_setter", "head"),
        flops=bench.flops(rows + (LENGTH + changed) * bench.blocks),
    )


def attribution(bench: Bench, count: int) -> Trial:
    """Of `count` pairs, with the first one's answers. It gives [block, pair, position]."""
    pairs, server, hooked = [draw_pair(bench) for _ in range(count)], bench.server(), bench.hooked
    cleans = torch.cat([pair.clean for pair in pairs])
    corrupts = torch.cat([pair.corrupt for pair in pairs])
    metric = "logits[-1, {}] - logits[-1, {}]".format(*pairs[0].answers)
    captures = [
        {"path": "layers.*.layer_output", "expr": f"sum((clean - x) * grad({metric}), dim=-1)"}
    ]

    def ours() -> Tensor:
        runs = [run(ids, name=f"clean{i}") for i, ids in enumerate(cleans)] + [
            run(ids, captures=captures, sources={"clean": f"clean{i}"})
            for i, ids in enumerate(corrupts)
        ]
        return torch.stack([torch.stack(each.values()) for each in server.trace(runs)[count:]], 1)

    def autograd() -> Tensor:
        with recording(list(hooked.blocks)) as clean:
            hooked.forward(cleans)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            after(hooked.blocks[0], lambda y: y.requires_grad_()),
            recording(list(hooked.blocks)) as streams,
        ):
            difference = two_logits(bench, pairs[0], hooked.forward(corrupts.clone())).sum()
            slopes = torch.autograd.grad(difference, streams)
        return ((torch.stack(clean) - torch.stack(streams)) * torch.stack(slopes)).sum(-1)

    rows = (2 * LENGTH - FIRST_DIFFERENCE) * bench.blocks + LENGTH * (bench.blocks - 1)
    peers = {"transformers, autograd": autograd}
    return Trial(ours=ours, peers=peers, flops=bench.flops(count * rows))


@workload("attribute", f"attribution patching of the stream, at each of {LENGTH} positions")
def attribute(bench: Bench) -> Trial:
    return attribution(bench, 1)


@workload("attribute-32", "the same for 32 pairs, which autograd takes as one batch")
def attribute_32(bench: Bench) -> Trial:
    return attribution(bench, 32)


@workload("harvest", "read the middle block's output for 64 prompts of 8 to 128 tokens")
def harvest(bench: Bench) -> Trial:
    lengths = torch.linspace(8, 128, 64).int()[torch.randperm(64)].tolist()
    prompts = [bench.prompts(1, length)[0] for length in lengths]
    server, hooked, block = bench.server(), bench.hooked, bench.middle

    def ours() -> Tensor:
        capture = {"path": f"layers.{block}.layer_output"}
        results = server.trace([run(prompt) for prompt in prompts], captures=[capture])
        return torch.cat([result.value() for result in results])

    def sorted_batches() -> Tensor:
        found: dict[int, Tensor] = {}
        for batch in torch.tensor(lengths).argsort().split(8):
            # Padding on the right needs no mask.
            ids = torch.nn.utils.rnn.pad_sequence([prompts[i] for i in batch], batch_first=True)
            with recording([hooked.blocks[block]]) as streams:
                hooked.forward(ids, stop=block + 1)
            found |= dict(zip(batch.tolist(), streams[0], strict=True))
        return torch.cat([found[i][:length] for i, length in enumerate(lengths)])

    return Trial(
        ours=ours,
        peers={"transformers, sorted batches that stop early": sorted_batches},
        tokens=sum(lengths),
        flops=bench.flops(sum(lengths) * (block + 1)),
    )
