"""Draws generations that look back, stop on a condition, are followed, or have penalties."""

from checkpoints import LAYERS
from taps import Taps


class Memory(Taps):
    feeds_back = False  # whether an edit of the run at hand reads a later value of earlier rows

    def request(self):
        self.stem, runs = self.rng.choices(range(1, 300), k=20), []
        self.earlier = self.others = []
        for number in range(self.pick([1, 1, 2, 3, 7])):
            runs += self.leader_and_followers(f"r{number}", runs)
        self.rng.shuffle(runs)
        return {"runs": runs, "operands": self.operands}

    def new_run(self, name):
        ids = self.stem[: self.pick([1, 2, 5, 5, 5, 15, 20])]
        if self.chance(0.4):
            ids[self.rng.randrange(len(ids))] = self.rng.randrange(1, 300)
        return {"name": name, "tokens": {"ids": ids}, "edits": [], "captures": []}

    def leader_and_followers(self, name, earlier):
        self.run = run = self.new_run(name)
        followers = [self.follower(f"f{name}_{i}", name) for i in range(self.pick([0, 0, 1, 2]))]
        self.names, self.feeds_back = [follower["name"] for follower in followers], False
        run["generation"] = self.generation()
        run["edits"] = [self.edit(f"e{i}") for i in range(self.pick([0, 1, 1, 2, 3]))]
        if earlier and not followers and self.chance(0.4):  # Equal edits may not share rows.
            twin = self.pick([each for each in earlier if "generation" in each])
            if not any(each.get("follows") == twin["name"] for each in earlier):
                run["edits"], self.feeds_back = twin["edits"], True
        captures = [self.capture() for _ in range(self.pick([0, 1, 2, 3]))]
        if not self.feeds_back and self.chance(0.5, "gradients"):
            row = self.pick(
                ["logits[-1:, 5]", "layers.2.layer_output[-1:, 3]", self.total("[-1:]")]
            )
            scalar = f"sum(tanh({row}))"
            captures.append({"path": f"{self.stream()}", "expr": f"grad({scalar})"})
        run["captures"] = [{"name": f"c{i}", **capture} for i, capture in enumerate(captures)]
        return [*followers, run]

    def follower(self, name, leader):
        run = {**self.new_run(name), "follows": leader}
        if self.chance(0.4):
            expr = self.pick(["x * 0.5", "softmax(x) + x", "x + tanh(cumsum(x, dim=0))"])
            run["edits"].append({"path": f"{self.stream()}[-1:]", "expr": expr})
        if self.chance(0.3):
            path = self.pick(["generated_ids", "input_ids", self.stream(), "logits[-1:, :4]"])
            run["captures"].append({"name": "own", "path": path})
        return run

    def generation(self):
        rng, count = self.rng, self.pick([1, 2, 4, 9, 18])
        found = {"max_new_tokens": count, "ignore_eos": True}
        if self.chance(0.35):
            found["forced_tokens"] = {"ids": rng.choices(range(1, 9), k=rng.randint(1, count))}
        if self.chance(0.3):
            found.update(temperature=0.9, min_p=self.pick([0.05, 0.6]), seed=rng.getrandbits(30))
        if self.chance(0.4):
            favoured = rng.sample([*self.stem[:2], 3, 4, 5], 3)
            biases = {token: rng.uniform(2, 7) for token in favoured}
            found["logit_bias"] = [{"token": t, "bias": bias} for t, bias in biases.items()]
            if self.chance(0.3):
                found["stop_tokens"] = favoured[:1]
        for name, values in [
            ("repetition_penalty", [0.7, 1.6]),
            ("frequency_penalty", [-0.4, 0.9]),
            ("presence_penalty", [-1.0, 1.5]),
        ]:
            if self.chance(0.25):
                found[name] = self.pick(values)
        if self.chance(0.45):
            found["stop_when"] = self.condition()
        return found

    def stream(self, first=0, end=LAYERS):
        return f"layers.{self.rng.randrange(first, end)}.layer_output"

    def probe(self, value):
        return f"tanh({value} @ {self.operand([self.hidden], self.hidden**-0.5)})"

    def total(self, index, end=LAYERS):
        function = self.pick(["cumsum", "cummax"])
        return f"{function}({self.probe(self.stream(end=end) + index)}, dim=0)"

    def back(self):
        return self.pick(
            ["positions - 1", "positions - 1", "positions // 2", "clamp(positions - 3, 0)"]
        )

    def condition(self):
        found = [
            f"{self.probe(self.stream() + '[-1:]')} > 0.5",
            f"abs({self.total('[-1:]')}) > 0.9",
            f"{self.probe(f'{self.stream()}[{self.back()}]')} > 0.5",
            "generated_ids % 4 == 1",
            "generated_ids > input_ids[positions - 1] + 40",
            "positions > prompt + 1",
        ]
        found += [f"kl(logits[-1:], {name}.logits[-1:]) > 0.3" for name in self.names]
        return self.pick(found)

    def edit(self, name):
        block = self.rng.randrange(1, LAYERS)
        index = self.pick(["[:]", "[:]", "[-1:]", "[prompt:]", "[::2]"])
        path, v = f"layers.{block}.layer_output", self.operand([self.hidden], 0.5)
        before = self.stream(end=block)
        found = [
            f"x + {self.total(index, block)}[:, None] * {v}",
            f"x + 0.2 * tanh({self.pick(['cumsum', 'cummax'])}(x, dim=0))",
            f"x + cumsum(input_ids{index} % 2, dim=0)[:, None] * {v} / 9",
            f"x + (input_ids[{self.back()}] % 3)[:, None] * {v}",
            f"x + tanh({before}[{self.back()}])",
            f"x + mean({before}[clamp(positions[:, None] - arange(3), 0)], dim=1)",
            f"x + {before}[input_ids{index} % (positions + 1)]",
        ]
        if self.chance(0.15):
            index, self.feeds_back = "[prompt:]", True
            found = [
                f"x + tanh({self.stream(block)}[{self.pick(['positions - 1', 'positions // 2'])}])"
            ]
        elif self.names and self.chance(0.6):
            other, index = self.pick(self.names), self.pick(["[-1:]", "[prompt:]"])
            found = [other, f"x + 0.5 * (x - {other})", f"x + tanh({other}.{self.stream()}{index})"]
            found += [
                f"x + {other}.{path}[-1]",
                f"x + ({other}.input_ids{index} % 2)[:, None] * {v}",
            ]
            if self.chance(0.3):
                path, found = "logits", found[:2]
        return {"path": path + index, "expr": self.pick(found), "name": name}

    def capture(self):
        index = self.pick(["[:]", "[-1:]", "[prompt:]"])
        found = [
            {"path": "generated_ids"},
            {"expr": "gather(log_softmax(logits[-1:]), generated_ids[:, None])"},
            {"expr": self.total(index)},
            {"path": self.stream() + index, "expr": "cumsum(x.T, dim=1)"},
            {"path": self.stream() + index, "expr": f"x - {self.stream()}[{self.back()}]"},
            {"path": f"logits{index}", "expr": f"logits[{self.back()}, 5:8]"},
            {"path": self.stream() + index, "expr": "x - mean(x, dim=0)"},
            {"expr": f"input_ids[{self.back()}]"},
        ]
        for name in self.names:
            found += [{"path": "logits[-1:]", "expr": f"kl(x, {name})"}] * 2
            found += [{"expr": f"{name}.{self.stream()}{index}"}, {"expr": f"{name}.generated_ids"}]
        return self.pick(found)
