"""Draws span(), role(), first() and last(), and resolves them by the tokenizers library."""

import functools
import json
import re

from checkpoints import TOKENIZER
from dice import Dice

ROLES = ["user", "assistant"]
WORDS = ["the", "The", "tower", "in", "is", "Paris", "Mary", "and", "é", "東京", "\\", "\n", "'"]
STREAM = "layers.{}.layer_output"


def overlapping(run, start, end):
    offsets = TOKENIZER.encode(run["text"]).offsets
    return [at for at, (first, last) in enumerate(offsets) if first < end and last > start]


def span(run, _rows, text, number=-1):
    if number < 0:  # They are counted from the end.
        end = len(run["text"]) - occurrences(run["text"][::-1], text[::-1])[-1 - number]
        return overlapping(run, end - len(text), end)
    start = occurrences(run["text"], text)[number]
    return overlapping(run, start, start + len(text))


def occurrences(whole, text):
    return [match.start() for match in re.finditer(re.escape(text), whole)]


def role(run, rows, name, number=None):
    """No drawn chat leaves its last message open."""
    found = [overlapping(run, **m["content"]) for m in run["messages"] if m["role"] == name]
    if name == "assistant" and "generation" in run:
        found.append(list(range(len(prompt_ids(run)), rows)))
    return sorted(
        {at for message in (found if number is None else [found[number]]) for at in message}
    )


FINDERS = {"span": span, "role": role}


def prompt_ids(run):
    return run["tokens"]["ids"] if "tokens" in run else _encode(run["text"])


@functools.cache
def _encode(text):
    return TOKENIZER.encode(text).ids


class Texts(Dice):
    """Chats made of the same turns. They are equally long and often start alike, so that one index
    finds other rows in each, and the engine is tempted to share what it must not."""

    def request(self):
        rng = self.rng
        turns = [" ".join(rng.sample(WORDS, rng.randint(1, 3))) for _ in range(4)]
        generation = {"max_new_tokens": self.pick([1, 2, 5]), "ignore_eos": True}
        self.words = " ".join(turns).split(" ")
        self.generates = self.chance(0.4, "generation")
        runs = []
        for number in range(self.pick([2, 3, 6])):
            kept = rng.randrange(len(turns) + 1)
            run = self.chat(turns[:kept] + rng.sample(turns[kept:], len(turns) - kept))
            run |= {"name": f"r{number}", "text_operands": {"subject": self.pick(self.words)}}
            runs.append(run | ({"generation": generation} if self.generates else {}))
        edits = [self.edit(f"e{number}") for number in range(self.pick([0, 1, 2]))]
        for run in runs[1:]:
            if self.chance(0.4, "cross"):
                path = STREAM.format(rng.randrange(3))
                run["edits"] = [{"path": f"{path}[{self.one()}]", "expr": "r0"}]
        captures = [{"path": "logits[-1:]"}, *(self.capture() for _ in range(2))]
        return {
            "runs": runs,
            "edits": edits,
            "captures": [{"name": f"c{number}", **each} for number, each in enumerate(captures)],
            "operands": self.operands,
        }

    def chat(self, turns):
        text, messages, roles = ">", [], self.pick([ROLES * 2, ROLES[::-1] * 2])
        for name, turn in zip(roles, turns, strict=True):
            content = {"start": len(text) + 1, "end": len(text) + 1 + len(turn)}
            messages.append({"role": name, "content": content})
            text += f":{turn};"
        return {"text": text, "messages": messages}

    def several(self, prompt_only=False):
        word = self.pick([json.dumps(self.pick(self.words), ensure_ascii=False)] * 3 + ["subject"])
        found = [f"span({word})", f"span({word}, 0)", 'role("user")', 'role("user", -1)']
        found += ['role("assistant", 0)'] + ['role("assistant")'] * 2 * (not prompt_only)
        return self.pick(found)

    def one(self):
        return (
            f"{self.pick(['first', 'last'])}({self.several(True)}){self.pick(['', ' + 1', ' - 1'])}"
        )

    def rows(self):
        several = self.several()
        return self.pick([several, several, f"{several} - 1", self.one(), f"{self.one()}:"])

    def place(self):
        """A path with its index, and whether that is a stream."""
        pattern = f"layers.{self.rng.randrange(4)}.self_attn.attention_probabilities"
        if pattern in self.shapes and self.chance(0.3):
            return f"{pattern}[{self.rows()}, {self.pick([':', '1'])}, {self.several(True)}]", False
        columns = self.pick(["", "", ", [5, 0, 2]"])
        return f"{STREAM.format(self.rng.randrange(4))}[{self.rows()}{columns}]", not columns

    def edit(self, name):
        path, is_stream = self.place()
        found = ["x * 0.5", "0.25", f"x * (1 + ({self.one()}) / 32)"]
        found += [f"x + {self.operand([self.hidden])}"] * 2 * is_stream
        return {"path": path, "expr": self.pick(found), "name": name}

    def capture(self):
        path, _ = self.place()
        found = ["x", "positions"]
        if self.chance(0.5, "gradients"):
            found = [f"grad(sum(logits[{self.rows()}, 5]) + logits[-1, 7])"]
        return {"path": path, "expr": self.pick(found)}
