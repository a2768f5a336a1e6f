"""Operands that have a value for each prompt."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from typing import Any

from ._runs import Run


class PerPrompt:
    """An operand with one value for each prompt, in order: numbers, texts or tensors.

    `values` is a list, or a tensor whose first axis is the prompts. Under `loss` it takes a
    gradient like any other operand.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        is_ordered = isinstance(values, Iterable) and not isinstance(values, Mapping | Set)
        if not is_ordered or isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0:
            raise TypeError(
                f"PerPrompt takes a list with a value for each prompt, not {values!r:.60}"
            )
        # A tensor is split anew by each call, since an optimiser changes it in between.
        self.values: Any = values if isinstance(values, Sized) else list(values)

    def __repr__(self) -> str:
        return f"<PerPrompt of {len(self.values)} values>"


def with_own_values(
    runs: Iterable[Run], count: int | None, operands: Mapping[str, PerPrompt]
) -> Iterator[Run]:
    """Each run with its values among its operands. `count` is the runs', if that is known."""
    columns = {name: list(operand.values) for name, operand in operands.items()}
    if count is not None:
        _check_count(columns, count)
    count = 0
    for count, run in enumerate(runs, 1):
        for name, values in columns.items():
            if name in run.operands:
                raise ValueError(f"the operand {name!r} is both a PerPrompt and a Run's own")
            if count > len(values):
                raise ValueError(f"{name!r} has {len(values)} values, and there are more prompts")
        own = {name: values[count - 1] for name, values in columns.items()}
        yield replace(run, operands={**run.operands, **own}) if own else run
    _check_count(columns, count)


def _check_count(columns: Mapping[str, Sized], count: int) -> None:
    for name, values in columns.items():
        if len(values) != count:
            raise ValueError(f"{name!r} has {len(values)} values, and there are {count} prompts")
