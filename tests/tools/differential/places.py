"""Draws paths, wildcards and indices."""

import re

from checkpoints import LAYERS
from dice import Dice
from paths import is_pattern


class Places(Dice):
    focus = ()  # paths that are drawn often, so that a request's taps meet

    @staticmethod
    def prompt(run):
        return len(run["tokens"]["ids"])

    def sure_rows(self, run):
        generation = run.get("generation", {"max_new_tokens": 1})
        may_stop = "stop" in generation or not generation.get("ignore_eos", True)
        return self.prompt(run) + (0 if may_stop else generation["max_new_tokens"] - 1)

    def path(self, integers=False):
        if self.focus and self.chance(0.35):
            return self.pick(self.focus)
        kinds = {
            "modules": lambda path: path.endswith((".input", ".output")),
            "heads": lambda path: path.endswith("_inputs"),
            "routing": lambda path: re.search(r"expert_|route", path),
        }
        paths = [
            p
            for p in self.shapes
            if not any(test(p) for name, test in kinds.items() if name in self.without)
        ]
        paths += [
            p
            for p in paths
            if not p.startswith(("layers", "model", "transformer", "gpt_neox", "backbone"))
        ] * 2
        paths += [p for p in paths if kinds["routing"](p) or p.endswith("layer_output")]
        paths += [p for p in paths if re.search(r"(linear_attn\.|per_layer_)\w+$", p)]
        return self.pick([p for p in paths if integers or not p.endswith("indices")])

    def wildcard(self, path):
        if not path.startswith("layers.") or path.endswith("_inputs") or not self.chance(0.25):
            return path
        general = re.sub(r"^layers\.\d", "layers.{}", path)
        if any(self.shapes.get(general.format(i)) != self.shapes[path] for i in range(LAYERS)):
            return path
        return general.replace(".{}", self.pick([".*", ".*", "[1:3]", "[[0, 3]]", "[1::2]"]))

    def rows(self, run, prompt_only=False, written=False):
        """An index of the token axis, and whether it keeps that axis."""
        prompt, rng = self.prompt(run), self.rng
        reach = prompt if prompt_only else self.sure_rows(run)
        one, start = rng.randrange(reach), rng.randrange(prompt)
        if self.chance(0.3):
            return self.pick(["-1", str(one), str(start - prompt), self.integers(one)]), False
        some = rng.sample(range(reach), min(reach, 3))
        found = [
            ":prompt",
            f"{start}:{rng.randint(start + 1, max(reach, start + 1))}",
            str(sorted(some)),
            str(some),
        ]
        if not written:  # An edit may not name a place twice.
            found += [str([one, start, one]), str([-1, 0])]
            found += ["::-1"] * ("generation" not in run)
        if not prompt_only:
            found += [
                ":",
                ":",
                ":",
                "-1:",
                "-1:",
                f"{start}:",
                f"{start}::2",
                f"-{start + 1}:{prompt + 2}",
            ]
            found += ["prompt:"] * 2 * ("generation" in run)
        return self.pick(found), True

    def index(self, path, run, prompt_only=False, written=False):
        """A path's index, whether it keeps the token axis, and the shape after that axis.

        The length of the keys is given as None.
        """
        rows, kept = self.rows(run, prompt_only, written)
        items, shape, listed = [rows], [], "[" in rows
        has_two_axes = len(self.shapes[path]) == 2 and not is_pattern(path)
        if has_two_axes and not listed and self.chance(0.1, "vocabulary"):
            heads, width = self.shapes[path]
            places = self.rng.sample(range(heads * width), 3)
            lists = [place // width for place in places], [place % width for place in places]
            return f"[{rows}, {lists[0]}, {lists[1]}]", kept, [3]
        for axis, size in enumerate(self.shapes[path]):
            one, kind = self.rng.randrange(size), self.pick(["all"] * 7 + ["one", "slice", "list"])
            if is_pattern(path) and axis == 1:
                one = self.rng.randrange(self.prompt(run))
                item, size = self.pick(
                    [(":", [None])] * 4 + [("-1", []), (str(one), []), (f":{one + 1}", [one + 1])]
                )
            elif kind == "one":
                item, size = str(self.pick([one, one - size])), []
            elif kind == "slice":
                step = self.pick([1, 1, 3])
                item, size = f"{one}::{step}", [len(range(one, size, step))]
            elif kind == "list" and not listed:
                listed, some = True, self.rng.sample(range(size), min(size, 3))
                item, size = self.pick([str(some), self.integers(some)]), [len(some)]
            else:
                item, size = ":", [size]
            items.append(item)
            shape += size
        return f"[{', '.join(items)}]", kept, shape
