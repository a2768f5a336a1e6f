"""Arrays that draw themselves in a notebook."""

from __future__ import annotations

import itertools
import math
from pathlib import Path

import numpy as np

from ._security import File
from ._svg import Axis, HeatMap, Panel, Scale, spelt
from ._tensors import Array, NDArray
from ._tokens import Tokens

_MOST_CELLS_IN_A_NOTEBOOK = 1 << 16
_MOST_CELLS = 1 << 20


class Picture(Array):
    """An Array with a heat map. NumPy's copies and views have no labels, and so no picture."""

    def svg(self) -> str:
        """The heat map, with each cell's value on hover."""
        self._check_labels()
        if self.size > _MOST_CELLS:
            raise ValueError(f"{self.size} cells are too many to draw; the most is {_MOST_CELLS}")
        return self._heat_map().svg(self.fingerprint)

    def save(self, file: File) -> None:
        """Writes the picture as .svg, or as an .html page that needs no other file."""
        path = Path(file)
        starts = {
            ".svg": "",
            ".html": '<!doctype html><meta charset="utf-8"><title>layertap</title>',
        }
        if path.suffix.lower() not in starts:
            raise ValueError(f"{path} must end in .svg or .html; numpy.save writes the numbers")
        path.write_text(starts[path.suffix.lower()] + self.svg() + "\n", encoding="utf-8")

    def _repr_html_(self) -> str | None:
        if self.tokens is None:
            return None
        if self.size > _MOST_CELLS_IN_A_NOTEBOOK:
            return (
                f"<p>{list(self.shape)} is too large to show here: choose less, or save() it.</p>"
            )
        # The classes keep MathJax away from tokens with dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="overflow:auto">{self.svg()}</div>'
        )

    def _check_labels(self) -> None:
        if self.tokens is None:
            raise ValueError("this is NumPy's copy or view of a result, and has no labels")

    def _heat_map(self) -> HeatMap:
        raise NotImplementedError


def _token_axis(title: str, tokens: Tokens, positions: range | list[int]) -> Axis:
    return Axis(title, [f"{spelt(tokens[position])} {position}" for position in positions])


class Lens(Picture):
    """Probabilities by [layer, position], of the tokens in `ids` and `predictions`."""

    ids: NDArray
    predictions: list[list[str]]

    def _heat_map(self) -> HeatMap:
        layers, positions = self.shape
        words = [[spelt(piece) for piece in row] for row in self.predictions]
        return HeatMap(
            ["Logit lens", "the next token by each block's output, and its probability"],
            Axis("layer", [str(layer) for layer in range(layers)]),
            _token_axis("position", self.tokens, range(positions)),
            [Panel("", np.asarray(self), words)],
            Scale(),
        )


class Patterns(Picture):
    """Attention's probabilities by [layer, head, query, key], for `layers` and `heads`."""

    layers: list[int]
    heads: list[int]

    def _heat_map(self) -> HeatMap:
        return HeatMap(
            ["Attention", "the probability with which each query looks at each key"],
            _token_axis("query", self.tokens, range(self.shape[2])),
            _token_axis("key", self.tokens, range(self.shape[2])),
            [
                Panel(f"layer {layer}, head {head}", self[row, column])
                for row, layer in enumerate(self.layers)
                for column, head in enumerate(self.heads)
            ],
            Scale(),
            causal=True,
        )


class Grid(Picture):
    """A patching sweep. `axes` has each axis's name and numbers.

    `clean` and `corrupt` are the metric without a patch.
    """

    axes: dict[str, list[int]]
    path: str
    clean: float
    corrupt: float
    raw: bool

    def top(self, count: int = 5) -> list[tuple[tuple[int, ...], float]]:
        """The cells where the patch moves the metric most, either way, with their values."""
        self._check_labels()
        cells = list(itertools.product(*self.axes.values()))
        values = np.asarray(self).ravel()
        order = np.argsort(-np.abs(values - self._centre()), kind="stable")[:count]
        return [(cells[index], float(values[index])) for index in order]

    def _centre(self) -> float:
        return self.corrupt if self.raw and math.isfinite(self.corrupt) else 0.0

    def _heat_map(self) -> HeatMap:
        axes = [
            _token_axis(name, self.tokens, numbers)
            if name == "position"
            else Axis(name, [str(number) for number in numbers])
            for name, numbers in self.axes.items()
        ]
        *outer, rows, columns = [Axis("", [""])] * (2 - len(axes)) + axes
        titles = [
            ", ".join(f"{axis.title} {label}" for axis, label in zip(outer, labels, strict=True))
            for labels in itertools.product(*(axis.labels for axis in outer))
        ]
        values = np.asarray(self).reshape(len(titles), len(rows.labels), len(columns.labels))
        reach = np.abs(values[np.isfinite(values)] - self._centre()).max(initial=0)
        quantity = "the metric" if self.raw else "the share of the metric that a patch restores"
        return HeatMap(
            [
                f"Patching {self.path}",
                f"{quantity} (clean {self.clean:.3g}, corrupt {self.corrupt:.3g})",
            ],
            rows,
            columns,
            list(map(Panel, titles, values)),
            Scale(self._centre(), float(reach) or 1.0, signed=True),
        )
