"""Writes expected.json: requests that take gradients, and what PyTorch's autograd answers.

Every request has the prompt below, and the operands `v` [hidden] and `w` [8192], which are the
fixtures' operand. Run it with PyTorch and transformers 5.17 or later.
"""

import json
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[2]
FOLDER = TESTS / "engine/runtime/gradients"
FIXTURES = TESTS / "fixtures"
sys.path.insert(0, str(TESTS / "tools/generators/models"))

from generate import SHORT_PROMPT, operand  # noqa: E402
from reference import Reference  # noqa: E402

FAMILIES = ["llama", "gpt2", "gpt_neox", "gemma2", "olmo", "olmo2", "qwen3", "vaultgemma"]
MIXTURES = ["olmoe", "mixtral", "qwen3_moe"]
METRIC = "log_softmax(logits[-1])[5] - logits[3, 9]"
STREAM = "layers.0.layer_output"
SCORES = "layers.1.self_attn.attention_scores"
PATTERN = "layers.1.self_attn.attention_probabilities"


def gradient(scalar, at):
    (found,) = torch.autograd.grad(scalar, at, create_graph=True, allow_unused=True)
    return found


class Request:
    """`edits` maps a value to (index, expression, a function of its rows and of the request)."""

    def __init__(self, fixture, edits=None, metric=(METRIC, None), first=None):
        self.reference = Reference(FIXTURES / fixture)
        self.reference.model.requires_grad_(True)
        self.v = operand(self.reference.model.config.hidden_size).requires_grad_()
        edits = edits or {}
        if first:
            first(self)
        self.values = self.reference(
            SHORT_PROMPT,
            {path: lambda x, _, edit=edit[2]: edit(x, self) for path, edit in edits.items()},
        )
        logits = self.values["logits"]
        self.m = metric[1](self) if metric[1] else logits[-1].log_softmax(-1)[5] - logits[3, 9]
        self.json = {
            "fixture": fixture,
            "edits": [[path + index, expr] for path, (index, expr, _) in edits.items()],
            "metric": metric[0],
            "captures": [],
        }

    def earlier(self, path):
        return self.reference._values[path]

    def expect(self, path, expr, want):
        """Keeps one number for each index of the first axis, or of its first eight."""
        rows = want.detach().reshape(len(want), -1)[:8]
        width = rows.shape[1]
        numbers = [float(f"{number:.7g}") for number in rows @ operand(width)]
        expr = f"reshape({expr}, [-1, {width}])[:8] @ w[:{width}]"
        self.json["captures"].append([path, expr, numbers])
        return self

    def at(self, *paths):
        for path in paths:
            self.expect(path, "grad(m)", gradient(self.m, self.values[path]))
        return self

    def at_v(self):
        return self.expect("", "grad(m, v)", gradient(self.m, self.v))

    def twice(self, first, second):
        inner = gradient(self.m, self.values[first])
        want = gradient((inner * inner).sum(), self.values[second])
        return self.expect(second, f"grad(sum(grad(m, {first}) ** 2))", want)


def every_value(fixture):
    request = Request(fixture)
    for path, value in request.values.items():
        standard = path.startswith(("layers.0.", "token_", "final_", "lm_head", "logits"))
        # The hooks see these in pieces, or have the same value under a standard name.
        fused = "qkv_proj" in path or "gate_up_proj" in path
        again = path.endswith((".input", ".output")) and "proj" not in path and "head" not in path
        if standard and not fused and not again and gradient(request.m, value) is not None:
            request.at(path)
    projected = gradient(request.m, request.values["layers.0.self_attn.o_proj.output"])
    request.expect("layers.0.self_attn.attention_head_contributions[:, 1]", "grad(m)", projected)
    return request.twice(STREAM, STREAM).twice("layers.1.mlp.mlp_neurons", "token_embeddings")


def mixture(fixture):
    mlp = "layers.0.mlp"
    logits, chances = f"{mlp}.router_logits", f"{mlp}.expert_weights"
    request = weights(
        fixture, [f"{mlp}.router.weight", f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj"]
    )
    request.at("token_embeddings", f"{mlp}_input", f"{mlp}.router.input", f"{mlp}.experts.input")
    request.at(logits, chances, f"{mlp}.mlp_output")
    return request.twice(logits, logits).twice(chances, "token_embeddings").twice(STREAM, chances)


def rerouted():
    mlp = "layers.0.mlp"
    edits = {
        f"{mlp}.router_logits": ("", "x + v[:5]", lambda x, r: x + r.v[:5]),
        f"{mlp}.expert_indices": ("", "abs(x - 1)", lambda x, _: (x - 1).abs()),
        f"{mlp}.expert_weights": (
            "[2:, 1]",
            "x * x + v[3]",
            replace((slice(2, None), 1), square_plus),
        ),
    }
    return Request("olmoe", edits).at("token_embeddings", f"{mlp}.router_logits").at_v()


def weights(fixture, names, edits=None):
    request = Request(fixture, edits)
    for name in names:
        weight = request.reference.weights[name]
        request.expect("", f"grad(m, {name})", gradient(request.m, weight))
    return request


def replace(index, new):
    def edit(x, request):
        y = x.clone()
        y[index] = new(x[index], request)
        return y

    return edit


def through_edits(fixture):
    rows, source = [6, 1, 2], "layers.0.mlp_input"
    request = Request(
        fixture,
        {
            STREAM: ("", "x + tanh(x * v)", lambda x, r: x + torch.tanh(x * r.v)),
            "layers.1.layer_input": (
                f"{[rows]}",
                f"x - mean(x, dim=0) * v + {source}[2]",
                replace(rows, lambda x, r: x - x.mean(0) * r.v + r.earlier(source)[2]),
            ),
            SCORES: ("[:, 0]", "x + v[:8]", replace((slice(None), 0), shifted)),
            PATTERN: ("[2:, 1]", "x * x + v[3]", replace((slice(2, None), 1), square_plus)),
            "layers.1.mlp.mlp_neurons": ("[-1, [7, 0, 2]]", "0", replace((-1, [7, 0, 2]), zero)),
            "layers.1.mlp.mlp_output": ("", "detach(x) * x", lambda x, _: x.detach() * x),
        },
    )
    request.at("token_embeddings", source, STREAM, SCORES, PATTERN, "layers.1.mlp.mlp_neurons")
    at_stream = gradient(request.m, request.values[STREAM])
    request.expect(f"{STREAM}[[5, 0, 1], 2:9]", "grad(m)", at_stream[[5, 0, 1], 2:9])
    at_v = gradient(request.m, request.v)
    request.expect("", "grad(sum(grad(m, v) * v), v)", gradient(at_v @ request.v, request.v))
    return request.at_v()


def shifted(x, request):
    return x + request.v[:8]


def square_plus(x, request):
    return x * x + request.v[3]


def zero(x, _request):
    return torch.zeros_like(x)


def inner_metric():
    def metric(request):
        stream, later = request.values[STREAM], request.values["layers.2.layer_mid"]
        best = (later[[1, 4, 6]] * request.v).topk(3).values.sum()
        return best + (stream @ request.v).relu().max() + request.values[PATTERN][-1, 2, 3]

    text = f"sum(topk(layers.2.layer_mid[[1, 4, 6]] * v, 3).values) + max(relu({STREAM} @ v))"
    request = Request("llama", metric=(f"{text} + {PATTERN}[-1, 2, 3]", metric))
    return request.at("token_embeddings", STREAM, PATTERN, "layers.2.layer_mid").at_v()


def through_the_prompt(fixture):
    """Edits of the three generated rows read later values of the prompt, which is run first."""
    length, far, near = len(SHORT_PROMPT) - 3, "layers.2.layer_mid", "layers.1.mlp.mlp_output"
    generated, prompt = slice(length, None), {}

    def steer(x, request):
        return x * (1 + request.v / 8)

    def run_prompt(request):
        edits = {"token_embeddings": lambda x, _: steer(x, request)}
        prompt.update(request.reference(SHORT_PROMPT[:length], edits))

    edits = {
        "token_embeddings": ("", "x * (1 + v / 8)", steer),
        STREAM: (
            "[prompt:]",
            f"x + tanh({far}[-1] * x)",
            replace(generated, lambda x, _: x + torch.tanh(prompt[far][-1] * x)),
        ),
        "layers.1.layer_mid": (
            "[prompt:]",
            f"x + mean({near}[:prompt], dim=0)",
            replace(generated, lambda x, _: x + prompt[near].mean(0)),
        ),
    }
    last = "layers.1.layer_output"
    metric = (f"sum({last}[7] ** 2)", lambda r: (r.values[last][7] ** 2).sum())
    request = Request(fixture, edits, metric, run_prompt)
    request.json["generated_rows"] = 3

    def at(scalar, path):
        total = torch.zeros_like(request.values[path])
        for values in (request.values, prompt):
            if (found := gradient(scalar, values[path])) is not None:
                total = total + torch.nn.functional.pad(found, (0, 0, 0, len(total) - len(found)))
        return total

    for path in ("token_embeddings", STREAM, near):
        request.expect(path, "grad(m)", at(request.m, path))
    request.expect(far, "grad(2 * m)", at(2 * request.m, far))  # in a pass that has no earlier one
    twice = at((at(request.m, STREAM) ** 2).sum(), STREAM)
    return request.expect(STREAM, "grad(sum(grad(m) ** 2))", twice).at_v()


def through_unembed(fixture, names):
    """An edit has the last norm and the head, so their weights count long before the last block."""

    def lens(x, request):
        head = request.reference.model.get_output_embeddings()
        rows = torch.nn.functional.linear(request.reference.final_norm.forward(x), head.weight)
        return x + rows[:, : x.shape[1]] / 2

    hidden = Reference(FIXTURES / fixture).model.config.hidden_size
    return weights(fixture, names, {STREAM: ("", f"x + unembed(x)[:, :{hidden}] / 2", lens)})


def norm_of_zeros():
    """Some rows of what is normed are zeros, and so is all of the second."""

    def metric(request):
        rows = request.values[STREAM] * (torch.arange(len(SHORT_PROMPT)) > 2)[:, None] * request.v
        return rows.norm(dim=1).sum() + (request.v - request.v.detach()).norm()

    rows = f"{STREAM} * (positions > 2)[:, None] * v"
    text = f"sum(norm({rows}, dim=1)) + norm(v - detach(v))"
    return Request("llama", metric=(text, metric)).at("token_embeddings", STREAM).at_v()


def after_a_softmax():
    """The inner gradient goes back over the softmax that made the outer one's value."""
    request = Request("mixtral").twice("token_embeddings", PATTERN)
    return request.twice("token_embeddings", "layers.0.mlp.expert_weights")


def third_order():
    request = Request("llama")
    want, expr = request.m, "m"
    for _ in range(3):
        found = gradient(want, request.values["layers.2.layer_output"])
        want, expr = (found * request.v).sum(), f"sum(grad({expr}) * v)"
    return request.expect("layers.2.layer_output", expr[4:-5], found)


def main():
    llama = ["embed_tokens", "layers.1.self_attn.k_proj", "layers.2.mlp_norm", "norm"]
    requests = [
        *map(every_value, FAMILIES),
        weights("llama", [f"{name}.weight" for name in llama]),
        weights("gpt2", ["transformer.h.1.mlp.c_fc.weight", "layers.0.self_attn.o_proj.bias"]),
        weights("gemma2", ["layers.1.mlp.down_proj.weight"]),
        through_edits("llama"),
        through_edits("gemma2"),
        inner_metric(),
        third_order(),
        *map(mixture, MIXTURES),
        rerouted(),
        through_the_prompt("llama"),
        after_a_softmax(),
        # Each alone, since an earlier target would have the edit replayed anyway.
        through_unembed("llama", ["norm.weight"]),
        through_unembed("gpt_neox", ["norm.bias"]),
        through_unembed("olmo2", ["lm_head.weight"]),
        norm_of_zeros(),
    ]
    text = json.dumps({"prompt": SHORT_PROMPT, "requests": [request.json for request in requests]})
    (FOLDER / "expected.json").write_text(text.replace("]], [", "]],\n[") + "\n")


if __name__ == "__main__":
    main()
