"""The language's functions against PyTorch's, which evaluates the very same text."""

import json
import math

import layertap
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import FIXTURE, STREAM
from layertap import Capture, Edit, Run

IDS = [5, 9, 2, 7, 11, 3]
HEADS = "layers.1.self_attn.attention_head_outputs"
INF = math.inf


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


OPERANDS = {
    "v": noise(32),
    "w": noise(4, 8, 3),
    "ties": torch.tensor([[1.0, 3, 3, 0, 3, -2], [2, 2, 2, 2, 2, 2], [0.5, -1.5, 2.5, -1, 1, -1]]),
    "marked": torch.tensor(
        [[1, 7, -INF, INF, 7, 0], [-INF] * 6, [0, -INF, 3, -INF, 100, -100], [INF, 1] * 3]
    ),
    "n": torch.tensor([7, -7, 0, 12, -1, 5]),
}


def categorical(logits):
    return torch.distributions.Categorical(logits=logits, validate_args=False)


def values_alone(function):
    def call(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return result if isinstance(result, torch.Tensor) else result.values

    return call


PYTORCH = {
    **vars(torch),
    **{name: getattr(F, name) for name in ["softplus", "gelu", "layer_norm", "one_hot"]},
    "normalize": lambda a, p=2, dim=-1, eps=1e-12: F.normalize(a, p, dim, eps),
    "cosine_similarity": lambda a, b, dim=-1, eps=1e-8: F.cosine_similarity(a, b, dim, eps),
    "cross_entropy": F.cross_entropy,
    "entropy": lambda logits: categorical(logits).entropy(),
    "kl": lambda p, q: torch.distributions.kl_divergence(categorical(p), categorical(q)),
    "cummax": values_alone(torch.cummax),
    "median": values_alone(torch.median),
    "sort": lambda a, dim=-1, descending=False: a.sort(dim=dim, descending=descending, stable=True),
    "argsort": lambda a, dim=-1, descending=False: a.argsort(
        dim=dim, descending=descending, stable=True
    ),
    "inf": INF,
}

# Of x, and differentiable twice. None depends on how many rows x has, if that is at least three.
SMOOTH = """
softplus(x * 30) + softplus(x, 2, 1) + log1p(x * x) + sin(x * 50) * cos(v + x)
gelu(x, approximate="tanh") + clamp(x, v - 1, v) + x.clamp(max=0.3) * sign(x)
x % 0.3 + v % (-2 - x * x) + x * floor(x) + x * round(x * 3) + x * round(x, decimals=1)
x.where((x > 0) & ~(v > 0) | (x < -1), v * x)
cosine_similarity(x, v) + cosine_similarity(x, v, eps=10) + cosine_similarity(x, x[:, :1] + 9)
cosine_similarity(x, v, 0) + normalize(x) + normalize(x, 1, 0) + normalize(x, eps=50)
layer_norm(x, [32], v, v * v, 0.1) + layer_norm(x.reshape(-1, 4, 8), [4, 8]).reshape(-1, 32)
logsumexp(x * 40, 0) + logsumexp(x, -1, keepdim=True) + logsumexp(x, [0, 1])
x.std() + x.var(0) + x.std(-1, False, True) + var(x, dim=0, correction=2) + x.var(False)
var(x @ x.T) + (x @ x.T).mean()
norm(x, 3, 0) + norm(x, p=inf, dim=-1, keepdim=True) + norm(x, -inf)
norm(x, 1, -1) / 10 + norm(x, 0) / 100
norm(x * x + 1, -1.5, 1) + norm(x, "fro")
entropy(x * 3) + kl(x, v) + kl(v, x * x)
cross_entropy(x, input_ids) + cross_entropy(x, input_ids, reduction="none")
cross_entropy(x, input_ids, v * v, ignore_index=9, label_smoothing=0.2)
cross_entropy(x, x.softmax(0), v * v, label_smoothing=0.1)
cross_entropy(x, x * x, reduction="sum") + cross_entropy(x[0], n[0])
cumsum(x, 0) * cumsum(x, 1) + cummax(x, 0) * cummax(x, -1)
sort(x).values * v + sort(x, 0, True).values + x * argsort(x, 0) + x * x.argmin(0)
topk(x, 3, largest=False).values + topk(x, 2, dim=0).values.sum() * topk(x, 3, 1, False).indices
median(x) + median(x, 0) + median(x, 1, keepdim=True)
roll(x, 1, 0) * roll(x, -35, 1) + roll(x, [7, 2], [0, 1]) + roll(x, 40)
tril(x, 1) * v + tril(x @ x.T, -1) @ x + tril(x.T, 2).T
stack([x, x * x, x * v], dim=1).transpose(0, 2) * arange(3.0)[:, None]
outer(x[:, 0], v) + zeros_like(x) + x * one_hot(input_ids, 32) + x * isin(input_ids, n)[:, None]
x[[0, 2, 2], [5, -1, 5]] + x[arange(3), n[:3]] + x[1, n[3]]
x.reshape(-1, 4, 8)[:, [3, 0], [1, 7]] + x.reshape(-1, 4, 8)[[0, 1], :, [2, 3]].sum()
x[positions, input_ids] * x[positions[:, None], n].sum(1)
einsum("th,sh,h->ts", x, x, v) + einsum("th,th->t", x, x) + einsum("th,h", x, v)
einsum("thd,hdo->ot", x.reshape(-1, 4, 8), w) + einsum("th,ts->", x, x) / 100
einsum("thd,hdo->oth", x.reshape(-1, 4, 8), w) + einsum("hhi->h", w[:, :4])
einsum("...d,...do->...o", x.reshape(-1, 4, 8), w)
einsum("tk,tk->t", [x, x[:, :1]])
einsum("ta,sb->tbsa", x[:, :2], x[:, :3])
einsum("tab,tac->", x.reshape(-1, 4, 8), x.reshape(-1, 4, 8)[..., :3])
""".strip().splitlines()

# PyTorch says who gets the gradient of a tie or a corner.
TIED = """
cummax(ties, 1) + cummax(ties, 0)
sort(ties).values + sort(ties, descending=True).values * 2
median(ties) + median(ties, 1)
clamp(ties, -1, 2) + sign(ties) + round(ties) + floor(ties)
ties.std(1) + norm(ties, 1, 1) + norm(ties, inf, 1) + norm(ties, 0.5, 1)
ties % 2 + ties % -2
""".strip().splitlines()

EXACT = (
    """
sort(odd).values; sort(odd).indices; argsort(odd, descending=True); argsort(ties); argsort(n)
topk(odd, 5, largest=False).values; argmin(odd, 1); argmin(ties, 1); ties.argmin()
median(odd, 1); median(odd); median(odd, 0); median(n); cummax(odd, 1)
cumsum(odd, 1); cumsum(n > 0, 0); zeros_like(odd)
sign(odd); floor(odd); round(odd); round(n * 5.0, decimals=-1); softplus(odd); log1p(odd); sin(odd)
clamp(odd, -1, 1); clamp(ties[0], odd); clamp(ties, 2, 1); clamp(n, max=3); tril(odd)
logsumexp(odd, 1); var(odd, 1); std(v[:1])
entropy(odd[2, :4]); kl(odd[2], v[:6]); kl(v[:6], odd[2])
odd % 3; 3 % odd; odd // 3; ties // -0.7; ties // 0; n % 5; n % -5; n // 5; n // -5; v[n % 3]
n & 6; n | -4; ~n; 3 & 5 | 8; ~3; -7 // 2; -7 % 2; v[7 // 2]; n + 1 & 3 == 0; -n % 5 * 2
((n > 0) + (n > 5)) & (n < 9); ~((n > 0) + (n > 5)); (n > 0) & True; ~sign(n); (n > 0) & n
any(odd, 1); all(odd, 1); any(n[:0]); all(n[:0]); ~any(ties > 2.7, 0, True); all(ties)
isin(n, ties); isin(n, 5, invert=True); isin(n, n[:0]); isin(odd, odd)
arange(5); arange(2, -3, -2); arange(0, 1, 0.3); arange(0); one_hot(n % 4, 5); roll(n, 2)
normalize(v * 0); cosine_similarity(v * 0, v); softplus(v * 30 - 50) * 1e20; w.permute(2, 0, 1)
w[[0, 1], [2], [1, -1]]; w[1, [2, 3], [0, 1]]; w[[0, 1], None, [2, 3]]; einsum("i,i", n, n)
""".strip()
    .replace("\n", "; ")
    .split("; ")
)


def pytorch(text, **names):
    return eval(text, dict(PYTORCH), {**OPERANDS, **names})


def assert_same(got, want, text):
    want = torch.as_tensor(want).detach().double().numpy()
    assert got.shape == want.shape, text
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5 * largest, err_msg=text)


def slope(scalar, at):
    return torch.autograd.grad(scalar, at, create_graph=True)[0]


@pytest.fixture(scope="module")
def stream(model):
    return model.capture(IDS, STREAM).torch().double()


@pytest.fixture(autouse=True)
def doubles(monkeypatch):
    for name, value in OPERANDS.items():
        monkeypatch.setitem(OPERANDS, name, value.double() if value.is_floating_point() else value)


def results(model, run, path, texts, **options):
    captures = [Capture(path, text, name=f"c{i}") for i, text in enumerate(texts)]
    result = model.trace([run], captures, operands=OPERANDS, **options)[0]
    return [result[capture.name] for capture in captures]


def compare_with_two_gradients(model, run, text):
    first = f"grad(sum(sin(0.1 * ({text}))))"
    texts = ["x", "input_ids", text, first, f"grad(sum({first} * v))"]
    x, ids, *got = results(model, run, STREAM, texts)
    x = torch.tensor(x).double().requires_grad_()
    want = [pytorch(text, x=x, input_ids=torch.tensor(ids).long(), positions=torch.arange(len(x)))]
    want.append(slope((0.1 * want[0]).sin().sum(), x))
    want.append(slope((want[1] * OPERANDS["v"]).sum(), x))
    for each in zip(got, want, texts[2:], strict=True):
        assert_same(*each)
    return len(x)


@pytest.mark.parametrize("text", SMOOTH)
def test_a_function_and_two_gradients(model, text):
    compare_with_two_gradients(model, Run(IDS), text)


@pytest.mark.parametrize("text", SMOOTH)
def test_a_run_that_stops_early_has_fewer_rows(model, text):
    eos = json.loads((FIXTURE / "config.json").read_text())["eos_token_id"]
    generation = layertap.Generation(max_new_tokens=6, forced=[8, 20])
    run = Run(IDS[:3], generation=generation, edits={f"logits[4, {eos}]": "1000"})
    assert compare_with_two_gradients(model, run, text) == 5


@pytest.mark.parametrize("text", TIED)
def test_the_gradient_at_a_tie(model, text):
    scalar = f"sum(cumsum(reshape({text}, [-1]), 0))"
    (got,) = results(model, Run(IDS), "", [f"grad({scalar}, ties)"])
    ties = OPERANDS["ties"].clone().requires_grad_()
    assert_same(got, slope(pytorch(scalar, ties=ties), ties), text)


@pytest.mark.parametrize("text", EXACT)
def test_nan_ties_and_integers(model, text):
    odd = "where(marked == 7, inf - inf, marked)"  # An operand may not hold NaN.
    (got,) = results(model, Run(IDS), "", [f"odd = {odd}; {text}"])
    assert_same(got, pytorch(text, odd=pytorch(odd)), text)


def test_operands_may_be_named_like_functions_and_keywords(model, stream):
    text = "x * std + round * p + std(x) + norm(x, p=p, dim=dim)"
    got = model.capture(IDS, STREAM, text, std=0.5, round=3, p=1, dim=0)
    assert_same(got, stream * 0.5 + 3 + stream.std() + stream.abs().sum(0), text)


@pytest.mark.parametrize(
    "index",
    [
        "[[4, 0, 4], [1, 2, 3]]",
        "[:, [3, 0, 3], [7, 1, 2]]",
        "[[5, 1, 2], :, [0, 0, 6]]",
        "[[1, 3], 2, [4, 0]]",
        "[[0, 5, 2], [3, 0, 1], [1]]",
        "[-1, [0, 1], [1, 0]]",
        "[:, [0, 1], [0, 1]]",
    ],
)
def test_paired_lists_in_a_path(model, index):
    whole = model.capture(IDS, HEADS).torch()
    want = eval(f"whole{index}")
    assert_same(model.capture(IDS, HEADS + index), want, index)
    slopes = model.capture(IDS, HEADS, "grad(logits[-1, 5])").torch()
    assert slopes.any()
    assert_same(
        model.capture(IDS, HEADS + index, "grad(logits[-1, 5])"), eval(f"slopes{index}"), index
    )
    added = noise(*want.shape)
    exec(f"whole{index} = 2 * want + added")
    edits = {HEADS + index: "2 * x + added"}
    assert_same(model.capture(IDS, HEADS, edits=edits, added=added), whole, index)
    after = model.capture(IDS, HEADS + index, "grad(logits[-1, 5])", edits=edits, added=added)
    got = model.capture(IDS, expr="grad(logits[-1, 5], added)", edits=edits, added=added)
    assert_same(got, after.torch(), index)


def test_edits_that_pair_the_same_places_otherwise_share_no_rows(model):
    edits = [{f"{HEADS}[:, [0, 1], {dims}]": "9"} for dims in ([0, 1], [1, 0])]
    together = model.capture([Run(IDS, edits=each) for each in edits], "logits")
    for got, each in zip(together, edits, strict=True):
        np.testing.assert_array_equal(got, model.capture(IDS, "logits", edits=each))
    assert not np.allclose(*together)


def test_a_range_of_blocks_is_stacked(model, expected):
    ids, added = expected.ids, expected.blocks("mlp.mlp_output")
    text = "sum(stack(layers[:layer].mlp.mlp_output), dim=0)"
    want = np.concatenate([0 * added[:1], added.cumsum(0)[:-1]])
    assert_same(model.capture(ids, "layers.*.layer_input", text), want, text)
    empty = model.capture(ids, expr="stack(layers[:0].layer_output, dim=1)")
    assert empty.shape == (len(ids), 0, 32)
    text = "stack(other.layers[[3, 1]].mlp.mlp_output[-1], dim=-1)"
    assert_same(model.capture(IDS, expr=text, sources={"other": ids}), added[[3, 1], -1].T, text)

    edits = {"layers[:2].layer_input": "x + sum(stack(layers[:layer].mlp.mlp_output), dim=0)"}
    got = model.capture(ids, "layers.1.layer_input", edits=edits)
    assert_same(got, expected["layers.1.layer_input"] + added[0], "the edit")
    options = {"captures": {"l": "logits"}, "ignore_eos": True}
    by_hand = {"layers.1.layer_input": "x + layers.0.mlp.mlp_output"}
    want = model.generate(ids, 4, edits=by_hand, **options)["l"]
    assert_same(model.generate(ids, 4, edits=edits, **options)["l"], want, "generating")


def test_noise_is_normal_and_independent(model):
    ids = list(range(1, 41))
    first, second = (model.capture(ids, "logits", f"randn_like(x, {seed})") for seed in (0, 1))
    values = first.torch().flatten().double().sort().values
    ranks = (torch.arange(len(values)) + 0.5) / len(values)
    # The Kolmogorov-Smirnov statistic, at a level of 0.001.
    assert (torch.special.ndtr(values) - ranks).abs().max() < 1.95 / len(values) ** 0.5
    pairs = [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    pairs.append(model.capture(ids, "layers[:2].mlp.mlp_neurons", "randn_like(x, 0)"))
    for a, b in pairs:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / a.size**0.5


@pytest.mark.parametrize(
    ("path", "index"),
    [
        (STREAM, "[[4, 1], 3:9]"),
        (HEADS, "[2, [3, 0, 1], 5]"),
        (HEADS, "[1:, 2]"),
        ("logits", "[-1, 7]"),
    ],
)
def test_noise_depends_on_an_elements_place_alone(model, path, index):
    whole = model.capture(IDS, path, "randn_like(x, 3)").torch()
    want = eval(f"whole{index}").numpy()
    np.testing.assert_array_equal(model.capture(IDS[::-1], path + index, "randn_like(x, 3)"), want)
    written = model.capture(IDS, path + index, edits={path + index: "randn_like(x, 3)"})
    np.testing.assert_array_equal(written, want)
    edits = {path: "randn_like(x, 3)"}
    generated = model.generate(IDS[:2], 5, captures={"x": path}, edits=edits, ignore_eos=True)
    np.testing.assert_array_equal(generated["x"], whole)


def test_each_run_has_the_noise_of_its_own_seed(model):
    runs = [Run(IDS, operands={"seed": seed}) for seed in (1, 2, 1)]
    got = model.capture(runs, "logits", edits={STREAM: "x + randn_like(2 * x, seed)"})
    np.testing.assert_array_equal(got[0], got[2])
    assert not np.allclose(got[0], got[1])


@pytest.mark.parametrize("path", [STREAM, "layers.1.mlp_input", "layers.3.layer_output"])
def test_an_edits_result_is_read_and_differentiated(model, path):
    w = noise(32, 5).double()
    x = model.capture(IDS, path).torch().double().requires_grad_()
    f = (2 * x @ w).tanh()
    mine = Edit(path, "f = tanh(x @ w); D = x + f @ w.T; return D, f", name="mine")
    edits = [Edit(path, "2 * x"), mine, Edit(path, "x / 4")]
    first, metric = "grad(sum(mine.f ** 3), mine.f)", "logits[-1, 5]"
    texts = {
        "mine.f * 1": f,
        first: 3 * f**2,
        f"grad(sum({first}), mine.f[-1, 1:])": 6 * f[-1, 1:],
    }
    options = {"edits": edits, "w": w}
    after = model.capture(IDS, path, f"grad({metric})", **options).torch().double()
    assert after.any()
    texts[f"grad({metric}, mine.f)"] = after / 4 @ w
    texts[f"grad({metric} + sum(mine.f), mine.f)"] = after / 4 @ w + 1
    texts["grad(sum(mine.f), w)"] = 2 * x.T @ (1 - f**2)
    for text, want in texts.items():
        assert_same(model.capture(IDS, expr=text, **options), want, text)

    # Through the value that the edit found, to what comes before it.
    early, written_out = "layers.0.layer_output", f"sum(tanh(2 * {path} @ w))"
    want = model.capture(IDS, early, f"grad({written_out})", w=w)
    assert_same(model.capture(IDS, early, "grad(sum(mine.f))", **options), want, "through")


def test_a_later_edit_and_another_run_read_an_edits_result(model, stream):
    mine = Edit(STREAM, "f = x * x; D = 0 * x; return D, f", name="mine")
    later = "layers.2.layer_input"
    got = model.capture(IDS, later, edits=[mine, Edit(later, "x + mine.f")])
    assert_same(got, stream**2, "a later edit")
    sources = {"other": Run(IDS, edits=[mine])}
    assert_same(model.capture([1], expr="other.mine.f", sources=sources), stream**2, "another run")
    own = [Run(ids, edits=[Edit(STREAM, mine.expr, name="mine")]) for ids in (IDS, IDS[::-1])]
    got = model.capture(own, expr="grad(sum(mine.f ** 2), mine.f) / 2 - mine.f + 1")
    assert_same(got, torch.ones(2, 6, 32), "each run's own")
