"""The logit lens, attention patterns and patching sweeps, each written as a trace."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ._pictures import Grid, Lens, Patterns
from ._results import Result
from ._runs import (
    Capture,
    Edit,
    Expression,
    Prompt,
    Prompts,
    Run,
    as_captures,
    as_edits,
    as_runs,
    is_one,
    words_in,
)

if TYPE_CHECKING:
    from ._model import Model

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def _only(prompt: Prompt) -> Prompt:
    if not is_one(prompt):
        raise TypeError("a picture is of one prompt; capture() takes several")
    return prompt


def lens(model: Model, prompt: Prompt, target: str | int | None, options: dict[str, Any]) -> Lens:
    path = "layers.*.layer_output"
    if target is None:
        top = model.capture(_only(prompt), path, "topk(softmax(unembed(x)), 1)", **options)
        values, ids, tokens = top.values[..., 0], top.indices[..., 0], top.values.tokens
    else:
        chosen = (
            model.tokenize(target, continuation=True).ids
            if isinstance(target, str)
            else [operator.index(target)]
        )
        if len(chosen) != 1:
            raise ValueError(f"the target must be one token, and {target!r} is {len(chosen)}")
        expr = f"softmax(unembed(x))[:, {chosen[0]}]"
        values = model.capture(_only(prompt), path, expr, **options)
        ids, tokens = np.full(values.shape, chosen[0], np.int32), values.tokens
    distinct = np.unique(ids).tolist()
    has_text = tokens.pieces[0] != f"#{tokens.ids[0]}"
    names = model.tokenize(distinct).pieces if has_text else [f"#{id_}" for id_ in distinct]
    pieces = dict(zip(distinct, names, strict=True))
    predictions = [[pieces[id_] for id_ in row] for row in ids.tolist()]
    return Lens._of(values, tokens=tokens, ids=ids, predictions=predictions)


def _numbers(axis: str, chosen: int | Iterable[int] | None, count: int) -> list[int]:
    if chosen is None:
        return list(range(count))
    numbers = [operator.index(n) for n in (chosen if isinstance(chosen, Iterable) else [chosen])]
    if not numbers or not all(-count <= number < count for number in numbers):
        raise ValueError(f"{axis} must be some of 0 to {count - 1}, and not {numbers}")
    return [number % count for number in numbers]


def attention(
    model: Model,
    prompt: Prompt,
    layers: int | Iterable[int] | None,
    heads: int | Iterable[int] | None,
    options: dict[str, Any],
) -> Patterns:
    layers = _numbers("layers", layers, model.description.layers)
    heads = _numbers("heads", heads, model.description.heads)
    paths = [f"layers.{layer}.self_attn.attention_probabilities[:, {heads}]" for layer in layers]
    result = model.trace(_only(prompt), list(dict.fromkeys(paths)), **options)[0]
    values = np.stack([result[path] for path in paths]).transpose(0, 2, 1, 3)
    return Patterns._of(values, tokens=result.tokens, layers=layers, heads=heads)


def patch(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    path: str,
    metric: str | Sequence[str],
    expr: Expression,
    over: Mapping[str, Iterable[int]],
    raw: bool,
    options: dict[str, Any],
) -> Grid:
    cleans, corrupts = list(as_runs(clean)), list(as_runs(corrupt))
    metrics = [metric] * len(cleans) if isinstance(metric, str) else list(metric)
    if not len(cleans) == len(corrupts) == len(metrics):
        raise ValueError(
            f"there are {len(cleans)} clean prompts, {len(corrupts)} corrupt ones and "
            f"{len(metrics)} metrics, and they must pair up"
        )
    cleans = list(map(_measured, cleans, metrics))
    corrupts = list(map(_measured, corrupts, metrics))
    # The call's edits are part of the model under study, so the clean runs get them too.
    common = as_edits(options.pop("edits", ()))
    cleans = [replace(run, edits=[*common, *as_edits(run.edits)]) for run in cleans]
    corrupts = [replace(run, edits=[*common, *as_edits(run.edits)]) for run in corrupts]

    for name in words_in([Edit(path, expr)], ()) & options.keys():  # the plain runs do not name it
        options["operands"] = {**options.get("operands", {}), name: options.pop(name)}
    plain = model.trace(cleans + corrupts, **options | {"progress": False})
    plain_cleans, plain_corrupts = plain[: len(cleans)], plain[len(cleans) :]
    axes = _axes(model, path, over, plain_cleans, plain_corrupts)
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
    runs = [
        replace(
            run,
            edits=[*as_edits(run.edits), Edit(cell, expr)],
            sources={**run.sources, "clean": source},
        )
        for source, run in zip(cleans, corrupts, strict=True)
        for cell in paths
    ]
    shape = [len(numbers) for numbers in axes.values()]
    values = np.reshape(_metrics(model.trace(runs, **options)), [len(cleans), *shape]).mean(axis=0)
    return Grid._of(
        np.asarray(values if raw else (values - low) / (high - low), np.float32),
        tokens=plain_corrupts[0].tokens,
        axes=axes,
        path=path,
        clean=high,
        corrupt=low,
        raw=raw,
    )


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
    model: Model,
    path: str,
    over: Mapping[str, Iterable[int]],
    cleans: Sequence[Result],
    corrupts: Sequence[Result],
) -> dict[str, list[int]]:
    names = list(dict.fromkeys(_PLACEHOLDER.findall(path)))
    for name in over.keys() - names:
        raise ValueError(f"over has {name!r}, and the path has no {{{name}}}")
    about = model.description
    counts = {"layer": about.layers, "head": about.heads, "kv_head": about.kv_heads}
    if "position" in names:
        lengths = sorted({len(result.prompt) for result in (*cleans, *corrupts)})
        if len(lengths) > 1:
            raise ValueError(
                f"to sweep {{position}} the prompts must line up, and they have {lengths} tokens; "
                "tokenize() shows them"
            )
        counts["position"] = lengths[0]
    axes = {}
    for name in names:
        if name in counts:
            axes[name] = _numbers(name, over.get(name), counts[name])
        elif name in over:
            axes[name] = [operator.index(number) for number in over[name]]
        else:
            raise ValueError(f"say what {{{name}}} ranges over, as in over={{{name!r}: range(8)}}")
    return axes
