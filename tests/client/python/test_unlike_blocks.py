"""Planning and gradients on blocks that share keys or keep a state, against PyTorch's autograd."""

import json
import subprocess

import layertap
import numpy as np
import pytest
import torch
import transformers
from layertap import Capture, Run
from numpy.testing import assert_array_equal
from transformers.models.qwen3_5 import modeling_qwen3_5

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ATTENTION = dict(SIZES, intermediate_size=40, num_attention_heads=4, num_key_value_heads=2)
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
CONFIGS = {
    # Blocks 3 and 5 attend to block 1's keys, and blocks 4 and 6 to block 2's.
    "gemma4_text": dict(
        ATTENTION,
        num_hidden_layers=7,
        layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
        num_kv_shared_layers=4,
        head_dim=8,
        global_head_dim=16,
        sliding_window=4,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=50,
    ),
    "qwen3_5_text": dict(
        ATTENTION,
        num_hidden_layers=4,
        layer_types=[LINEAR, LINEAR, FULL, LINEAR],
        head_dim=16,
        linear_key_head_dim=6,
        linear_value_head_dim=10,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    ),
    "mamba2": dict(
        SIZES, num_hidden_layers=3, num_heads=8, head_dim=8, state_size=6, n_groups=2, chunk_size=8
    ),
}
IDS = [7, 3, 41, 9, 9, 28, 5, 16, 33]
OTHER = [4, 12, 8, 30, 21, 6, 44, 19, 10]
METRIC = "log_softmax(logits[-1])[5] - logits[6, 9]"
V = np.linspace(-1, 1, 32, dtype=np.float32)
STATE = "layers.1.linear_attn.state_"


def stream(block):
    return f"layers.{block}.layer_output"


class Reference:
    """`reference(ids, {path: function})` gives the values by path, with those edits applied."""

    def __init__(self, model_type, folder):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        )
        for name, tensor in self.model.state_dict().items():
            if name.endswith("A_log"):  # so that the states last
                tensor.uniform_(-3, -1)
            elif tensor.dim() == 1:
                tensor += 0.2 * torch.randn_like(tensor)
            elif tensor.dim() > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
        self.model.eval().save_pretrained(folder)
        self.folder, self.blocks = folder, self.model.base_model.layers
        self.hook(self.model.get_input_embeddings(), "token_embeddings")
        for number, block in enumerate(self.blocks):
            self.hook(block, stream(number))

    def hook(self, module, path):
        module.register_forward_hook(lambda _, __, out: self.tap(path, out[0])[None])

    def tap(self, path, value):
        self.values[path] = self.edits.get(path, lambda x: x)(value.clone())
        return self.values[path]

    def __call__(self, ids, edits=None):
        self.values, self.edits = {}, edits or {}
        logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        metric = logits[-1].log_softmax(-1)[5] - logits[6, 9]
        return self.values | {"logits": logits, "metric": metric}

    def delta_rule(self, queries, keys, values, g, beta, **_):
        """The recurrence as its paper has it, with a tap on each position's state."""
        path = f"layers.{sum('layer_output' in each for each in self.values)}.linear_attn.state_"
        queries, keys = (modeling_qwen3_5.l2norm(each[0]) for each in (queries, keys))
        state = torch.zeros(*keys.shape[1:], values.shape[-1], requires_grad=True)
        outputs = []
        for t, key in enumerate(keys[..., None]):
            state = self.tap((path + "input", t), state) * g[0, t, :, None, None].exp()
            change = beta[0, t, :, None] * (values[0, t] - (key * state).sum(1))
            state = self.tap((path + "output", t), state + key * change[:, None])
            outputs.append((queries[t, ..., None] * state).sum(1) * keys.shape[-1] ** -0.5)
        return torch.stack(outputs)[None], None


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    found = {}

    def serve(model_type):
        if model_type not in found:
            reference = Reference(model_type, tmp_path_factory.mktemp(model_type))
            found[model_type] = layertap.serve(reference.folder, device="cpu", threads=1), reference
        return found[model_type]

    yield serve
    for model, _ in found.values():
        model.close()


@pytest.fixture(params=CONFIGS)
def any_family(served, request):
    return served(request.param)


@pytest.fixture
def hybrid(served, monkeypatch):
    model, reference = served("qwen3_5_text")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", reference.delta_rule)
    return model, reference


def gradient(scalar, at):
    return torch.autograd.grad(scalar, at, create_graph=True, materialize_grads=True)[0]


def assert_close(got, want):
    want = want.detach().numpy().reshape(got.shape)
    assert np.abs(want).max() > 0
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-4 * np.abs(want).max())


def put(index, new):
    def edit(x):
        y = x.clone()
        y[index] = new(x[index])
        return y

    return edit


def test_gradients_from_each_block(any_family):
    model, reference = any_family
    values = reference(IDS)
    for path in ["token_embeddings", *map(stream, range(len(reference.blocks)))]:
        got = model.capture(IDS, path, f"grad({METRIC})")
        assert_close(got, gradient(values["metric"], values[path]))


@pytest.mark.parametrize("path", ["token_embeddings", stream(1)])
def test_nested_gradients(any_family, path):
    model, reference = any_family
    values = reference(IDS)
    inner = gradient(values["metric"], values[path])
    got = model.capture(IDS, path, f"grad(sum(grad({METRIC}) * v))", v=V)
    assert_close(got, gradient((inner * torch.tensor(V)).sum(), values[path]))


def test_a_batch_of_gradients_has_the_bits_of_each_alone(any_family):
    model, reference = any_family
    late = stream(len(reference.blocks) - 2)
    options = {"edits": {f"{stream(0)}[2:]": "x + v", f"{late}[4]": "x * v"}, "v": V}
    captures = [
        Capture("token_embeddings", f"grad({METRIC})", name="first"),
        Capture(expr=f"grad({METRIC}, v)", name="at_v"),
    ]
    prompts = [IDS, OTHER[:7], IDS + OTHER, OTHER]
    for prompt, got in zip(prompts, model.trace(prompts, captures, **options), strict=True):
        v = torch.tensor(V, requires_grad=True)
        edits = {
            stream(0): put(slice(2, None), lambda x, v=v: x + v),
            late: put(4, lambda x, v=v: x * v),
        }
        values = reference(prompt, edits)
        assert_close(got["first"], gradient(values["metric"], values["token_embeddings"]))
        assert_close(got["at_v"], gradient(values["metric"], v))
        (alone,) = model.trace([prompt], captures, **options)
        assert_array_equal(got["first"], alone["first"])
        assert_array_equal(got["at_v"], alone["at_v"])


def test_a_sweep_forks_at_every_block(any_family):
    model, reference = any_family
    clean, plain = reference(OTHER), reference(IDS)["logits"][-1]
    cells = [(stream(block), p) for block in range(len(reference.blocks) - 1) for p in (0, 5, 8)]
    runs = [Run(IDS, edits={f"{path}[{p}]": "clean"}) for path, p in cells]
    logits = model.capture(runs, "logits[-1]", sources={"clean": Run(OTHER)})
    for (path, p), got in zip(cells, logits, strict=True):
        want = reference(IDS, {path: put(p, lambda _, row=clean[path][p]: row)})["logits"][-1]
        assert_close(got, want)
        assert p != 8 or not torch.allclose(want, plain, atol=1e-2)


def test_earlier_rows_stop_at_the_last_block_that_makes_keys(served):
    model, _ = served("gemma4_text")
    assert model.trace([[11, *IDS]], "logits[-1]").usage.block_rows == 3 * len(IDS) + 7


def test_gradients_at_shared_keys_come_from_every_block_that_attends_to_them(served):
    model, reference = served("gemma4_text")
    paths = []
    for block in (1, 2):
        attention = reference.blocks[block].self_attn
        for module, name in [(attention.k_norm, "keys_prerope"), (attention.v_norm, "values")]:
            paths.append(f"layers.{block}.self_attn.attention_{name}")
            reference.hook(module, paths[-1])
    values = reference(IDS)
    for path in paths:
        got = model.capture(IDS, path, f"grad({METRIC})")
        assert_close(got, gradient(values["metric"], values[path]))


def test_blocks_of_unlike_shapes_make_no_one_array(served):
    model, _ = served("gemma4_text")
    path = "layers.*.self_attn.attention_queries[-1]"
    kinds = r"\(4, 8\) in layers\[\[0, 1, 3, 5\]\] and \(4, 16\) in layers\[\[2, 4, 6\]\]"
    with pytest.raises(ValueError, match=kinds):
        model.capture(IDS, path)
    assert model.capture(IDS, path, "norm(x, dim=-1)").shape == (7, 4)
    assert model.capture(IDS, "layers.*.self_attn.k_proj.output", "sum(x)").blocks == [0, 1, 2]


def test_wildcards_and_studies_mean_the_blocks_that_have_the_mixer(hybrid):
    model, reference = hybrid
    assert model.capture(IDS, "layers.*.self_attn.attention_output").blocks == [2]
    assert model.capture([IDS, OTHER], "layers[1:].linear_attn.attention_output").blocks == [1, 3]
    assert model.attention(IDS).layers == [2]
    heads = "layers.{layer}.linear_attn.attention_head_outputs[:, {head}]"
    assert model.patch(OTHER, IDS, heads, metric=METRIC).axes == {
        "layer": [0, 1, 3],
        "head": [0, 1],
    }
    command = ["layertap", "attention", f"--model={reference.folder}", "--ids=7,3,41", "--json"]
    drawn = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert drawn["axes"][0]["indices"] == [2]
    for path in ["layers[[1, 2]].self_attn.attention_output", "layers.0.self_attn.q_proj.weight"]:
        with pytest.raises(layertap.RequestError, match=r"not available: .*linear_attn"):
            model.capture(IDS, path)


def rows_of(values, path):
    return [values[path, t] for t in range(len(IDS))]


@pytest.mark.parametrize("end", ["input", "output"])
def test_gradients_at_a_state_and_from_one(hybrid, end):
    model, reference = hybrid
    values, path = reference(IDS), STATE + end
    want = torch.stack([gradient(values["metric"], row) for row in rows_of(values, path)])
    assert_close(model.capture(IDS, path, f"grad({METRIC})"), want)
    assert_close(model.capture(IDS, f"{path}[[2, 6], 1]", f"grad({METRIC})"), want[[2, 6], 1])
    twice = gradient((want**2).sum(), values[stream(0)])
    assert_close(model.capture(IDS, stream(0), f"grad(sum(grad({METRIC}, {path}) ** 2))"), twice)
    size = (values[path, 5][1] ** 2).sum()
    got = model.capture(IDS, "token_embeddings", f"grad(sum({path}[5, 1] ** 2))")
    assert_close(got, gradient(size, values["token_embeddings"]))


@pytest.mark.parametrize("end", ["input", "output"])
def test_gradients_through_edits_of_a_state(hybrid, end):
    model, reference = hybrid
    path, v = STATE + end, torch.tensor(V, requires_grad=True)
    edits = {(path, t): put(0, lambda x, t=t: x.tanh() * v[t]) for t in (3, 5, 7)}
    values = reference(IDS, edits | {(path, 4): lambda x: x + v[0]})
    assert not torch.allclose(values["logits"], reference(IDS)["logits"], atol=1e-2)
    captures = [
        Capture("logits"),
        Capture(stream(0), f"grad({METRIC})", name="stream"),
        Capture(expr=f"grad({METRIC}, v)", name="at_v"),
    ]
    edits = {f"{path}[3::2, 0]": "tanh(x) * v[3:9:2, None]", f"{path}[4]": "x + v[0]"}
    # Two of them could share their rows, if an edited state could be lent.
    for got in model.trace([Run(IDS, edits=edits)] * 2, captures, v=V):
        assert_close(got["logits"], values["logits"])
        assert_close(got["stream"], gradient(values["metric"], values[stream(0)]))
        assert_close(got["at_v"], gradient(values["metric"], v))


def test_an_edit_of_a_state_goes_row_by_row(hybrid):
    model, _ = hybrid
    for expr, cause in [("x - mean(x, dim=0)", "mixes or reorders"), (STATE + "input", "a cycle")]:
        with pytest.raises(layertap.RequestError, match=cause):
            model.capture(IDS, "logits", edits={STATE + "output": expr})
