"""A patching sweep, written as two traces: the plain runs, and then one run for each cell."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ._expressions import Expression, source_of
from ._options import Options
from ._pictures import Grid
from ._results import Result
from ._runs import Capture, Edit, Prompts, Run, as_captures, as_edits, as_runs
from ._studies import blocks_and_sizes, chosen_numbers

if TYPE_CHECKING:
    from ._model import Model

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_CLEAN = "clean"


def patch(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    path: str,
    metric: str | Sequence[str],
    expr: Expression,
    over: Mapping[str, Iterable[int]],
    raw: bool,
    options: Options,
) -> Grid:
    cleans, corrupts = list(as_runs(clean)), list(as_runs(corrupt))
    metrics = [metric] * len(cleans) if isinstance(metric, str) else list(metric)
    if not len(cleans) == len(corrupts) == len(metrics):
        raise ValueError(
            f"there are {len(cleans)} clean prompts, {len(corrupts)} corrupt ones and "
            f"{len(metrics)} metrics, and they must pair up"
        )
    if _CLEAN in options.sources or any(_CLEAN in run.sources for run in corrupts):
        raise ValueError(f"in a patch, {_CLEAN!r} is the clean run; name that source otherwise")
    own: list[Edit | Capture] = [Edit(_PLACEHOLDER.sub("0", path), expr)]
    own += [Capture(expr=each) for each in metrics]
    options = options.settled(cleans + corrupts, own)
    options.check_captures_are_read("patch", cleans + corrupts, own)
    # A PerPrompt has a value for each pair.
    cleans, _ = options.for_runs(cleans)
    corrupts, options = options.for_runs(corrupts)

    measured = list(map(_measured, cleans + corrupts, metrics * 2))
    plain = model._trace(measured, replace(options, progress=False))
    plain_cleans, plain_corrupts = plain[: len(cleans)], plain[len(cleans) :]
    axes = _axes(model, path, over, {len(result.prompt) for result in plain})
    are_equal = all(map(_are_equal, cleans, corrupts, plain_cleans, plain_corrupts))
    if are_equal and source_of(expr).strip() == _CLEAN:
        raise ValueError(
            "the clean and the corrupt run are equal, so no patch changes anything; edits= applies "
            "to both, so corrupt one alone with Run(edits=)"
        )
    high, low = (float(np.mean(_metrics(half))) for half in (plain_cleans, plain_corrupts))
    if not raw and (high == low or not math.isfinite(high - low)):
        raise ValueError(
            f"the metric is {high:g} on the clean prompt and {low:g} on the corrupt one, so there "
            "is no share to restore; change them, or pass raw=True"
        )

    paths = [
        _filled(path, dict(zip(axes, cell, strict=True)))
        for cell in itertools.product(*axes.values())
    ]
    sources = [_as_source(run, options) for run in cleans]
    runs = [
        replace(
            run,
            edits=[*as_edits(run.edits), Edit(cell, expr)],
            sources={**run.sources, _CLEAN: source},
        )
        for source, run in zip(sources, measured[len(cleans) :], strict=True)
        for cell in paths
    ]
    shape = [len(cleans), *map(len, axes.values())]
    values = np.reshape(_metrics(model._trace(runs, options)), shape).mean(axis=0)
    return Grid._of(
        np.asarray(values if raw else (values - low) / (high - low), np.float32),
        tokens=plain_corrupts[0].prompt
        if min(axes.get("position", [0])) < 0
        else plain_corrupts[0].tokens,
        fingerprint=plain.fingerprint,
        axes=axes,
        path=path,
        clean=high,
        corrupt=low,
        raw=raw,
    )


def _as_source(clean: Run, options: Options) -> Run:
    """The call's edits are part of the model under study, so the clean run keeps them."""
    return replace(
        clean,
        edits=[*options.edits, *as_edits(clean.edits)],
        captures=[*options.captures, *as_captures(clean.captures)],
        sources={**options.sources, **clean.sources},
    )


def _are_equal(clean: Run, corrupt: Run, of_clean: Result, of_corrupt: Result) -> bool:
    return (
        of_clean.tokens == of_corrupt.tokens
        and clean.edits == corrupt.edits
        and _hold_the_same(clean.operands, corrupt.operands)
        and _hold_the_same(clean.sources, corrupt.sources)
    )


def _hold_the_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(one[name] is other[name] for name in one)


def _filled(path: str, cell: Mapping[str, int]) -> str:
    return _PLACEHOLDER.sub(lambda found: str(cell[found[1]]), path)


def _measured(run: Run, metric: str) -> Run:
    captures = [*as_captures(run.captures), Capture(expr=metric, name="metric")]
    return replace(run, name="", captures=captures)


def _metrics(results: Iterable[Result]) -> list[float]:
    numbers = []
    for result in results:
        if "metric" not in result or result["metric"].size != 1:
            raise ValueError(f"the metric must be one number, and gave {result!r}")
        numbers.append(float(result["metric"].item()))
    return numbers


def _axes(
    model: Model, path: str, over: Mapping[str, Iterable[int]], lengths: set[int]
) -> dict[str, list[int]]:
    names = list(dict.fromkeys(_PLACEHOLDER.findall(path)))
    for name in over.keys() - names:
        raise ValueError(f"over has {name!r}, and the path has no {{{name}}}")
    blocks, sizes = blocks_and_sizes(model, path, over.get("layer"), "layer")
    counts = {"head": sizes["heads"], "kv_head": sizes["kv_heads"]}
    axes = {}
    for name in names:
        if name == "position":
            axes[name] = _positions(over.get(name), sorted(lengths))
        elif name == "layer":
            axes[name] = blocks
        elif name in counts:
            axes[name] = chosen_numbers(name, over.get(name), counts[name])
        else:
            axes[name] = [operator.index(number) for number in over.get(name, ())]
        if not axes[name]:
            raise ValueError(f"say what {{{name}}} ranges over, as in over={{{name!r}: range(8)}}")
    return axes


def _positions(chosen: int | Iterable[int] | None, lengths: list[int]) -> list[int]:
    """Prompts of several lengths line up at their ends, where negative positions count from."""
    if len(lengths) == 1:
        return chosen_numbers("position", chosen, lengths[0])
    given = chosen if isinstance(chosen, Iterable) else [] if chosen is None else [chosen]
    numbers = [operator.index(number) for number in given]
    if not numbers or not all(-lengths[0] <= number < 0 for number in numbers):
        raise ValueError(
            f"to sweep {{position}} the prompts must line up, and they have {lengths} tokens, "
            f"which tokenize() shows; to count from their ends, give over={{'position': "
            f"range(-{lengths[0]}, 0)}} or a part of that"
        )
    return numbers
