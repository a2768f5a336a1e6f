"""Draws requests of random expressions over a value and operands, and of their gradients."""

import math

import torch
from dice import Dice


class Formulas(Dice):
    def request(self):
        count = self.pick([1, 2, 5, 9, 19])
        run = {
            "name": "r0",
            "tokens": {"ids": [self.rng.randrange(1, 300) for _ in range(count)]},
            "captures": [],
        }
        for number in range(4):
            width, terms, statements = self.pick([1, 3, 8, 17, self.hidden]), [], []
            sizes = [self.pick([1, 2, 3, 4, 9, 33]) for _ in range(self.rng.randint(0, 4))]
            first = self.operand(sizes)
            terms = [("x", [count, width]), (first, sizes)]
            if self.chance(0.1, "vocabulary"):
                statements.append(f"noisy = x + randn_like(x, {self.rng.randrange(99)})")
                terms.append(("noisy", [count, width]))
            for step in range(self.rng.randint(1, 7)):
                text, shape = self.operation(
                    *self.pick([terms[-1], terms[-1], self.pick(terms)]), terms
                )
                if math.prod(shape) < 30000 and len(shape) <= 4:
                    statements.append(f"t{step} = {text}")
                    terms.append((f"t{step}", shape))
            result = terms[-1][0]
            if self.chance(0.5, "gradients"):
                scalar, by = (
                    f"sum(tanh({result}) * {self.operand(terms[-1][1])})",
                    self.pick(["", f", {first}"]),
                )
                if self.chance(0.3, "nested"):
                    scalar = f"sum(grad({scalar}{self.pick(['', f', {first}'])}) ** 2)"
                result = f"grad({scalar}{by})"
            path = f"layers.1.layer_output[:, :{width}]"
            run["captures"].append(
                {"name": f"c{number}", "path": path, "expr": "; ".join([*statements, result])}
            )
        return {"runs": [run], "operands": self.operands}

    def operation(self, a, shape, terms):
        rng, rank = self.rng, len(shape)
        fitting = [
            name
            for name, other in terms
            if other == shape[rank - len(other) :] and len(other) <= rank
        ]
        b = self.pick(
            [
                *fitting,
                self.operand([self.pick([size, 1]) for size in shape[rng.randint(0, rank) :]]),
                "0.7",
            ]
        )
        unary = self.pick(
            ["relu", "tanh", "sigmoid", "silu", "hardswish", "gelu", "abs", "identity"]
        )
        texts = [
            f"{unary}({a})",
            f"{a} {self.pick('+-*')} {b}",
            f"{b} - {a} / (1 + {b} * {b})",
            f"-{a} ** 2",
        ]
        texts += [
            f"(1.5 + tanh({a})) ** {b}",
            f"log(1 + {a} * {a}) * sqrt(2 + tanh({b}))",
            f"exp(tanh({a}))",
        ]
        texts += [
            f"where({a} {self.pick(['>', '<='])} 0.1, {b}, {a})",
            f"multiply_add({a}, {b}, {a})",
        ]
        texts += [
            f"{self.pick(['maximum', 'minimum'])}({a}, {b})",
            f"({a} > 0.2) * {b}",
            f"2 ** tanh({a})",
        ]
        found = [(self.pick(texts), shape) for _ in range(5)]
        if rank:
            axis, order, last = rng.randrange(rank), rng.sample(range(rank), rank), shape[-1]
            axes, keep, k = (
                sorted(order[: rng.randint(1, rank)]),
                self.chance(0.5),
                rng.randint(1, last),
            )
            left = [
                1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes
            ]
            name, one, step = (
                self.pick(["sum", "mean", "max", "min"]),
                rng.randrange(shape[axis]),
                rng.randint(1, 3),
            )
            before, wide = ":, " * axis, self.pick([1, 4, 19])
            some = [rng.randrange(-shape[axis], shape[axis]) for _ in range(3)]

            def resized(*size):
                return [*shape[:axis], *size, *shape[axis + 1 :]]

            found += [(f"{name}({a}, dim={axes}, keepdim={keep})", left), (f"{name}({a})", [])]
            found += [(f"norm({a} + 3, dim={axes}, keepdim={keep})", left)]
            found += [(f"norm({a} * 0, dim={axes}, keepdim={keep})", left)]
            found += [
                (f"permute({a}, {order})", [shape[i] for i in order]),
                (f"reshape({a}, [-1])", [math.prod(shape)]),
            ]
            found += [
                (f"reshape({a}, {shape[::-1]})", shape[::-1]),
                (f"{a}[{before}{one}]", resized()),
            ]
            found += [(f"{a}[{before}{one}::{step}]", resized(len(range(one, shape[axis], step))))]
            found += [(f"{a}[{before}{self.pick([some, self.integers(some)])}]", resized(3))]
            found += [(f"{a}[{before}None]", resized(1, shape[axis]))]
            found += [
                (
                    f"concat([{a}, {self.operand(resized(2))}, {a}], dim={axis})",
                    resized(2 * shape[axis] + 2),
                )
            ]
            found += [(f"{self.pick(['softmax', 'log_softmax'])}({a}, dim={axis})", shape)]
            found += [
                (f"rms_norm({a}, {self.operand(shape[axis:])}, eps=0.01, form='gemma')", shape)
            ]
            found += [(f"topk({a}, {k}).values", [*shape[:-1], k])]
            read = self.integers([rng.randrange(last) for _ in range(4)])
            written = self.integers(rng.sample(range(last), k))
            found += [(f"gather({a}, {read})", [*shape[:-1], 4])]
            found += [(f"scatter({a}, {written}, {self.operand([k])})", shape)]
            found += [(f"{a} @ {self.operand([last, wide], last**-0.5)}", [*shape[:-1], wide])] * 2
            found += [(f"{a} @ {self.operand([last])}", shape[:-1])]
        if rank > 1:
            rows, swap = shape[-2], [*range(rank - 2), rank - 1, rank - 2]
            found += [(f"{self.operand([wide, rows])} @ {a}", [*shape[:-2], wide, last])]
            found += [(f"tanh({a} @ permute({a}, {swap}))", [*shape[:-1], rows])]
            offset = rng.randrange(-rows + 1, last)
            size = min(rows + min(offset, 0), last - max(offset, 0))
            found += [(f"diagonal({a}, {offset}, {rank - 2}, {rank - 1})", [*shape[:-2], size])]
        if rank == 2:
            by_m, by_k = ([*sorted(rng.randint(0, size) for _ in range(2)), size] for size in shape)
            found += [
                (
                    f"grouped_matmul({a}, {self.operand([3, last, wide])}, {by_m}, along='m')",
                    [rows, wide],
                )
            ]
            found += [
                (
                    f"grouped_matmul({a}, {self.operand([last, wide])}, {by_k}, along='k')",
                    [3, rows, wide],
                )
            ]
            found += [
                (
                    f"grouped_matmul({self.operand([3, wide, rows])}, {a}, {by_k}, along='n')",
                    [wide, last],
                )
            ]
        if self.chance(0.5, "vocabulary"):
            found = self.elementwise(a, b, shape) + (self.along_axes(a, shape) if rank else [])
        return self.pick(found)

    def elementwise(self, a, b, shape):
        """Each keeps its jumps away from 0, and from where tanh saturates."""
        small = f"tanh({a})"
        texts = [
            f"softplus({a}) + softplus({a}, beta=3, threshold=2)",
            f"log1p({a} * {a}) * sin({small} * 9) + cos({small} + {b})",
            f"floor(2.5 * {small} + 0.2) * {a} + round(2.3 * {small}) + sign({a} - 0.1)",
            f"({small} + 0.15) % -0.7 + ({small} + 0.15) // 0.7 * {a}",
            f"{a}.clamp(-0.3, 0.8) + gelu({a}, approximate='tanh') + zeros_like({a})",
            f"{a} * (({a} > 0.1) & ~({a} > 0.9) | ({a} < -0.4))",
        ]
        return [(text, shape) for text in texts] + [(f"stack([{a}, {small}], dim=-1)", [*shape, 2])]

    def along_axes(self, a, shape):
        rng, rank, last = self.rng, len(shape), shape[-1]
        axis, other = rng.randrange(rank), rng.randrange(rank)
        size, left = shape[axis], shape[:axis] + shape[axis + 1 :]
        # Rounding must not decide an order, nor be all that a spread measures.
        spread, v = f"(tanh({a}) + {self.operand(shape)})", self.operand([last])
        k, flag = rng.randint(1, size), self.chance(0.5)
        classes = self.integers(torch.randint(last, shape[:-1], generator=self.generator()))
        swapped = [shape[{axis: other, other: axis}.get(i, i)] for i in range(rank)]
        same = [
            f"cumsum({a}, dim={axis})",
            f"cummax({spread}, dim={axis})",
            f"sort({spread}, dim={axis}, descending={flag}).values",
            f"{a} + argsort({spread}, dim={axis}) % 3 + argmin({spread}, dim={axis}, keepdim=True)",
            f"normalize({spread} + 4, p={self.pick([1, 2, 3])}, dim={axis})",
            f"layer_norm({spread}, [{last}], {v}, {v}, eps=0.1)",
            f"{a}.roll({rng.randint(-5, 5)}, {axis})",
            f"{a} + one_hot({classes}, {last}) + (arange({last}) & 5 | ~arange({last}) // 2)",
            f"{a} * isin(arange({last}), [0, 2, 7])",
            f"{a} + any({a} > 0.5, dim={axis}, keepdim=True) - all({a} > -0.5)",
        ]
        reduced = [
            f"{a}.logsumexp({axis})",
            f"{spread}.{self.pick(['std', 'var'])}({axis}, correction={int(size > 2)})"
            if size > 1
            else f"{a}.sum({axis})",
            f"median({spread}, dim={axis}) + median({spread})",
            f"norm({spread} + 4, p={self.pick([1, 3, 'inf', -1])}, dim={axis})",
            f"cosine_similarity({spread} + 1, {self.operand(shape)}, dim={axis})"
            if size > 1
            else f"{a}.mean({axis})",
        ]
        found = [(text, shape) for text in same] + [(text, left) for text in reduced]
        found += [(f"entropy({spread}) + kl({spread}, {v})", shape[:-1])]
        found += [
            (f"cross_entropy({spread}, {classes}, label_smoothing={self.pick([0, 0.1])})", [])
        ]
        found += [(f"transpose({a}, {axis}, {other})", swapped)]
        found += [
            (
                f"topk({spread}, {k}, dim={axis}, largest={flag}).values",
                [*shape[:axis], k, *shape[axis + 1 :]],
            )
        ]
        found += [self.einsum(a, shape), self.einsum(a, shape)]
        if rank == 1:
            return [*found, (f"outer({a}, {v})", [last, last])]
        lists = [[rng.randrange(-length, length) for _ in range(3)] for length in (shape[0], last)]
        found += [(f"{a}[{lists[0]}, ..., {self.integers(lists[1])}]", [3, *shape[1:-1]])]
        return [*found, (f"tril({a}, {rng.randint(-2, 2)})", shape)]

    def einsum(self, a, shape):
        rng = self.rng
        lengths = dict(zip("abcd", shape, strict=False)) | {"y": 2, "z": 3}
        factors = ["abcd"[: len(shape)]]
        factors += [
            "".join(rng.sample(list(lengths), rng.randint(1, 3))) for _ in range(rng.randint(0, 2))
        ]
        used = sorted(set("".join(factors)))
        result = rng.sample(used, rng.randint(0, min(len(used), 3)))
        others = [
            self.operand([lengths[letter] for letter in factor], 0.5) for factor in factors[1:]
        ]
        equation = f"{','.join(factors)}->{''.join(result)}"
        return f"einsum('{equation}', {', '.join([a, *others])})", [
            lengths[letter] for letter in result
        ]
