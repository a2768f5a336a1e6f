"""Writes formulas.safetensors: what PyTorch makes of each formula, on the llama fixture.

Run it with PyTorch and transformers. A tensor named "operand NAME" is an operand, and any other is
the result of the expression that it is named after, with layers.1.layer_output as x.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

TESTS = Path(__file__).resolve().parents[2]
FOLDER = TESTS / "engine/runtime"
FIXTURE = TESTS / "fixtures" / "llama"

model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURE).requires_grad_(False)
ids = torch.tensor(json.loads((FIXTURE / "expected.json").read_text())["prompt"])
seen = {}
for name, module in [("last", model.model.norm), ("heads", model.model.layers[2].self_attn.o_proj)]:
    module.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0][0]}))
output = model(ids[None], output_hidden_states=True)
x, logits, last = output.hidden_states[2][0], output.logits[0], seen["last"]
rows, hidden = x.shape
o_proj = model.model.layers[2].self_attn.o_proj.weight.unflatten(1, (4, -1))
contributions = torch.einsum("thd,ohd->tho", seen["heads"].unflatten(1, (4, -1)), o_proj)
head = model.lm_head.weight
frozen = model.model.norm.weight * torch.rsqrt(
    last.square().mean(-1, keepdim=True) + model.config.rms_norm_eps
)

torch.manual_seed(0)
v, w, b, m = torch.randn(hidden), torch.randn(hidden, 7), torch.randn(7), torch.randn(rows, hidden)
g, means = torch.randn(3, hidden, 5), torch.randn(4, hidden)
picks = torch.tensor([4, 0, 2], dtype=torch.int32)
operands = {"v": v, "w": w, "b": b, "m": m, "g": g, "means": means, "picks": picks}
top = (x @ w).topk(3)
ends = [(0, 2), (2, 2), (2, rows)]
columns = [(0, 8), (8, 8), (8, hidden)]
# Wider than one band of a fused topk.
spread = operands["spread"] = torch.randn(1300)
wide = (w[:, :, None] * spread).reshape(hidden, -1)
WIDE = "reshape(w[:, :, None] * spread, [32, -1])"
HEADS = "layers.2.self_attn.attention_head_contributions"

formulas = {
    "relu(x @ w + b)": F.relu(x @ w + b),
    "f = x * 0.5 + v; gelu(f) - silu(f) * sigmoid(-f)": F.gelu(f := x * 0.5 + v)
    - F.silu(f) * F.sigmoid(-f),
    "multiply_add(tanh(x), v, hardswish(x)) / exp(v)": (x.tanh() * v + F.hardswish(x)) / v.exp(),
    "maximum(minimum(identity(accum), 1), v)": torch.maximum(x.clamp(max=1), v),
    "-x ** 2 + sqrt(abs(x)) * log(1 + x * x) + 2 ** -x": -(x**2)
    + x.abs().sqrt() * (1 + x * x).log()
    + 2**-x,
    "1 - 2 - x / 4 / 2 + 2 ** 3 ** 0.5": 1 - 2 - x / 4 / 2 + 2**3**0.5,
    "where(x > v, x, -inf)": torch.where(x > v, x, -torch.inf),
    "(x <= m) + 2 * (x >= 0) + 4 * (x == x) + 8 * (x != x) + 16 * (x < v)": (x <= m)
    + 2.0 * (x >= 0)
    + 4
    + 16 * (x < v),
    "def f(h, m):\n    '''Doc.'''\n    y = (h +\n         m)  # why\n    return y * 2\n": (x + m)
    * 2,
    "x[:, :2] * [[1, -2.5]] + .5e1": x[:, :2] * torch.tensor([[1, -2.5]]) + 5,
    "sum(x * x)": (x * x).sum(),
    "mean(x)": x.mean(),
    "mean(x, dim=[0, 1], keepdim=True)": x.mean((0, 1), keepdim=True),
    "max(x @ w, dim=[0])": (x @ w).amax(0),
    "max(x @ w - 50, dim=-1)": (x @ w - 50).amax(-1),
    "sum(relu(x @ w + b), 1)": F.relu(x @ w + b).sum(1),
    "min(x, dim=1)": x.amin(1),
    "norm(x, dim=0)": x.norm(dim=0),
    "argmax(x)": x.argmax(),
    "argmax(x, dim=0)": x.argmax(0),
    "argmax(logits, dim=-1)": logits.argmax(-1),
    "x - mean(x, dim=0, keepdim=True)": x - x.mean(0, keepdim=True),
    "x @ v / norm(x, dim=-1)": x @ v / x.norm(dim=-1),
    "v @ x.T": v @ x.T,
    "x.T @ x": x.T @ x,
    "w.T @ x.T": w.T @ x.T,
    "x @ g": x @ g,
    "x[-1] @ g": x[-1] @ g,
    "(x @ x.T)[2]": (x @ x.T)[2],
    "permute(reshape(x, [-1, 4, 8]), [1, 2, 0])": x.reshape(-1, 4, 8).permute(1, 2, 0),
    "reshape(x, -1)[5:-40:7]": x.reshape(-1)[5:-40:7],
    "x[::-2, [3, -1, 3]]": x.flip(0)[::2][:, [3, -1, 3]],
    "x[None, ..., 3]": x[None, ..., 3],
    "x[picks]": x[picks],
    "layers.1.layer_output[picks, 1:4]": x[picks, 1:4],
    "layers[layer].layer_output[[-1, 0, -1], prompt - 1]": x[[-1, 0, -1], rows - 1],
    "x - means[layer + 1]": x - means[2],
    "m[positions - 1]": m[torch.arange(rows) - 1],
    "embed_tokens.weight[input_ids] + x": model.model.embed_tokens.weight[ids] + x,
    "input_ids[1:]": ids[1:],
    "concat([x[:, :3], m], dim=-1)": torch.cat([x[:, :3], m], -1),
    "concat([x, m, x, m, x, m, x, m, x, v[None]])": torch.cat([x, m] * 4 + [x, v[None]]),
    "diagonal(x, 2)": x.diagonal(2),
    "diagonal(reshape(x, [-1, 4, 8]), -1, 2, 1)": x.reshape(-1, 4, 8).diagonal(-1, 2, 1),
    "cumsum(x, dim=0) + cummax(x @ v, dim=0)[:, None]": x.cumsum(0)
    + (x @ v).cummax(0).values[:, None],
    "cumsum(x) * cummax(x)": x.cumsum(-1) * x.cummax(-1).values,
    "softmax(x)": x.softmax(-1),
    "log_softmax(x, dim=0)": x.log_softmax(0),
    "rms_norm(x / 1000)": F.rms_norm(x / 1000, (hidden,), eps=1e-6),
    'rms_norm(x, v, eps=0.5, form="gemma")': F.rms_norm(x, (hidden,), 1 + v, 0.5),
    "rms_norm(x, gain=m)": F.rms_norm(x, (rows, hidden), m, 1e-6),
    "topk(x @ w, 3).values": top.values,
    "topk(x @ w, 3).indices": top.indices,
    f"topk(x @ {WIDE}, 4).values": (x @ wide).topk(4).values,
    f"topk(x @ {WIDE}, 4).indices": (x @ wide).topk(4).indices,
    "t = topk(x @ w, 3); scatter(0 * (x @ w), t.indices, t.values)": torch.zeros(rows, 7).scatter(
        -1, top.indices, top.values
    ),
    "gather(x, [1, 5])": x[:, [1, 5]],
    "-mean(gather(log_softmax(logits[:-1]), reshape(input_ids[1:], [-1, 1])))": F.cross_entropy(
        logits[:-1], ids[1:]
    ),
    "unembed(x[-1])": model.lm_head(model.model.norm(x[-1])),
    "topk(unembed(x), 2).indices": model.lm_head(model.model.norm(x)).topk(2).indices,
    "unembed(x, frozen=layers.-1.layer_output)[:, [7, 3]]": (x * frozen @ head.T)[:, [7, 3]],
    "layers.2.self_attn.attention_head_contributions[-2:]": contributions[-2:],
    f"unembed({HEADS}, frozen=norm.input)[..., 9]": contributions * frozen[:, None] @ head[9],
    "final_norm_output[-1] @ lm_head.weight.T[:, 3:9]": logits[-1, 3:9],
    f"grouped_matmul(x, g, [2, 2, {rows}])": torch.cat(
        [x[i:j] @ g[n] for n, (i, j) in enumerate(ends)]
    ),
    f'grouped_matmul(permute(g, [0, 2, 1]), x.T, [2, 2, {rows}], along="n")': torch.cat(
        [g[n].T @ x.T[:, i:j] for n, (i, j) in enumerate(ends)], 1
    ),
    'grouped_matmul(x, w, [8, 8, 32], along="k")': torch.stack(
        [x[:, i:j] @ w[i:j] for i, j in columns]
    ),
}

tensors = {**{f"operand {name}": value for name, value in operands.items()}, **formulas}
save_file(
    {
        name: value.to(torch.float32 if value.is_floating_point() else torch.int32)
        .contiguous()
        .clone()
        for name, value in tensors.items()
    },
    FOLDER / "formulas.safetensors",
)
