"""A metric whose gradients a server works out, in PyTorch's graph. Only this needs PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ._expressions import Expression
from ._options import Options, with_sources
from ._runs import Capture, Prompts, Run, as_captures, as_runs
from ._tensors import Operand

if TYPE_CHECKING:
    from ._model import Model

_METRIC = "loss_"


class _Gradients:
    """A reduced capture for each tensor that trains. Runs that share one share its capture."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}  # by the name of its capture
        self._captures: dict[tuple[str, int], Capture] = {}

    def captures_for(self, operands: Mapping[str, Any]) -> list[Capture]:
        return [self._capture(name, tensor) for name, tensor in _trained(operands).items()]

    def _capture(self, operand: str, tensor: Any) -> Capture:
        key = operand, id(tensor)
        if key not in self._captures:
            name, expr = f"{_METRIC}{len(self.tensors)}", f"grad({_METRIC}, {operand})"
            self._captures[key] = Capture(expr=expr, name=name, reduce="sum")
            self.tensors[name] = tensor
        return self._captures[key]


def loss(model: Model, prompts: Prompts, metric: Expression, options: Options) -> Any:
    runs = list(as_runs(prompts))
    options = options.capturing("loss", runs, [Capture(expr=metric, name=_METRIC)])
    runs, options = options.for_runs(runs)
    _check_sources(runs, options)
    gradients = _Gradients()
    captures = options.captures + gradients.captures_for(options.operands)
    runs = [
        replace(run, captures=as_captures(run.captures) + gradients.captures_for(run.operands))
        for run in runs
    ]
    trace = model._trace(runs, replace(options, captures=captures))
    if any(_METRIC not in result or result[_METRIC].size != 1 for result in trace):
        raise ValueError("a loss's metric must be a scalar; index it or sum it")
    mean = sum(result[_METRIC].item() for result in trace) / len(trace)
    means = [trace.reduced[name] / len(trace) for name in gradients.tensors]
    return _attach(mean, list(gradients.tensors.values()), means)


def _trained(operands: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors among them, or inside an Operand, that require a gradient."""
    tensors = {
        name: given._trained_tensor(name) if isinstance(given, Operand) else given
        for name, given in operands.items()
    }
    return {name: each for name, each in tensors.items() if getattr(each, "requires_grad", False)}


def _check_sources(runs: Sequence[Run], options: Options) -> None:
    sources = [*options.sources.values(), *(each for run in runs for each in run.sources.values())]
    for source in with_sources(sources):
        for name in _trained(source.operands):
            raise ValueError(
                f"a source is a constant, so its operand {name!r} can get no gradient; detach it"
            )


def _attach(value: float, operands: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """A scalar tensor whose `backward` gives each operand its gradient."""
    torch = importlib.import_module("torch")
    found = [torch.tensor(g).to(operand) for operand, g in zip(operands, gradients, strict=True)]
    device = operands[0].device if operands else "cpu"

    def forward(_context: Any, *_operands: Any) -> Any:
        return torch.tensor(value, dtype=torch.float32, device=device)

    def backward(_context: Any, outer: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a remote loss is differentiable once; nest grad() in its metric")
        return tuple(gradient * outer.to(gradient) for gradient in found)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("RemoteLoss", (torch.autograd.Function,), methods)
    return function.apply(*operands)
