"""Gives each run of a call its Generation."""

from __future__ import annotations

import operator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ._runs import Generation, Prompts, Run, as_runs

_SEEDS = 2**64
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_FIELDS = [each.name for each in fields(Generation)]


def _mix(number: int) -> int:
    """SplitMix64's finaliser."""
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % _SEEDS
    number = (number ^ number >> 27) * 0x94D049BB133111EB % _SEEDS
    return number ^ number >> 31


def seed_of_prompt(seed: int, number: int) -> int:
    """As the command has it. With `seed + number`, neighbouring seeds would share their samples."""
    seed = operator.index(seed) % _SEEDS
    return _mix((_mix(seed) + number * _GOLDEN_GAMMA) % _SEEDS) if number else seed


def _stated(generation: Generation | None) -> dict[str, Any]:
    values = {name: getattr(generation, name, None) for name in _FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def generating(prompts: Prompts, max_new_tokens: int | None, keywords: dict[str, Any]) -> list[Run]:
    """Takes Generation's fields out of `keywords`. They fill in what a Run's own leaves unset."""
    taken = {name: keywords.pop(name) for name in _FIELDS if name in keywords}
    of_call = _stated(Generation(max_new_tokens, **taken))
    runs, overridden = [], set(of_call)
    for number, run in enumerate(as_runs(prompts)):
        own, merged = _stated(run.generation), dict(of_call)
        overridden = {
            name for name in overridden & own.keys() if not np.array_equal(own[name], of_call[name])
        }
        if "seed" in merged:
            merged["seed"] = seed_of_prompt(merged["seed"], number)
        runs.append(replace(run, generation=Generation(**merged | own)))
    if runs and overridden:
        raise ValueError(
            f"{min(overridden)} would reach no run, since each one's Generation has another"
        )
    return runs
