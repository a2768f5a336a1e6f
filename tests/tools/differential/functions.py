"""The functions, operators and indexing of layertap's expressions, in PyTorch."""

import ast
import itertools
import operator

import torch
import torch.nn.functional as F


def select(tensor, index, prompt=None, position_axes=()):
    """NumPy's indexing, but axes keep their order, and positions count back from `prompt`."""
    if any(item is ... for item in index):
        at = next(i for i, item in enumerate(index) if item is ...)
        named = sum(item is not None and item is not ... for item in index)
        index = [*index[:at], *[slice(None)] * (tensor.dim() - named), *index[at + 1 :]]
    axis = source_axis = 0
    for item in index:
        if item is None:
            tensor, axis = tensor.unsqueeze(axis), axis + 1
            continue
        end = prompt if source_axis in position_axes else tensor.shape[axis]
        if isinstance(item, slice):
            start, stop = (
                i if i is None or i >= 0 else max(int(i) + end, 0) for i in (item.start, item.stop)
            )
            item = list(range(tensor.shape[axis]))[start : stop : item.step]
        item = torch.as_tensor(item).long()
        tensor = tensor[(slice(None),) * axis + (torch.where(item < 0, item + end, item),)]
        axis, source_axis = axis + item.dim(), source_axis + 1
    return tensor


def reducer(function):
    def call(a, dim=None, keepdim=False):
        return function(a, list(range(a.dim())) if dim is None else dim, keepdim)

    return call


def norm(a, dim, keepdim):
    """At zeros its gradient is 0, as in PyTorch. So are later ones, which are NaN there."""
    squares = a.square().sum(dim, keepdim)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def topk(a, k):
    values, indices = a.sort(dim=-1, descending=True, stable=True)
    return {"values": values[..., :k], "indices": indices[..., :k]}


def along_last(function, a, *rest):
    lead = torch.broadcast_shapes(*(t.shape[:-1] for t in (a, *rest)))
    return function(a.expand(*lead, -1), -1, *(t.expand(*lead, -1) for t in rest))


def rms_norm(a, gain=None, eps=1e-6, form="llama"):
    axes = list(range(-(1 if gain is None else gain.dim()), 0))
    return (
        a
        * (a.square().mean(axes, keepdim=True) + eps).rsqrt()
        * (1 if gain is None else gain + (form == "gemma"))
    )


def grouped_matmul(a, b, offsets, along="m"):
    cuts = [slice(start, stop) for start, stop in itertools.pairwise([0, *offsets])]
    if along == "k":
        return torch.stack([a[:, cut] @ b[cut] for cut in cuts])
    if along == "m":
        return torch.cat([a[cut] @ b[i] for i, cut in enumerate(cuts)])
    return torch.cat([a[i] @ b[:, cut] for i, cut in enumerate(cuts)], 1)


ON_TENSORS = {  # Their numbers become tensors.
    **{
        name: getattr(torch, name)
        for name in ["relu", "tanh", "sigmoid", "exp", "log", "sqrt", "abs", "maximum", "minimum"]
    },
    **{name: getattr(F, name) for name in ("silu", "hardswish", "gelu")},
    "multiply_add": lambda a, b, c: a * b + c,
    "identity": lambda a: a,
    "detach": torch.detach,
    "where": lambda c, a, b: torch.where(c != 0, a, b),
}
FUNCTIONS = {
    **{
        name: reducer(f)
        for name, f in {
            "sum": torch.sum,
            "mean": torch.mean,
            "max": torch.amax,
            "min": torch.amin,
        }.items()
    },
    "norm": reducer(norm),
    "argmax": torch.argmax,
    "permute": torch.permute,
    "reshape": torch.reshape,
    "concat": lambda parts, dim=0: torch.cat(parts, dim),
    "diagonal": torch.diagonal,
    "softmax": lambda a, dim=-1: a.softmax(dim),
    "log_softmax": lambda a, dim=-1: a.log_softmax(dim),
    "gather": lambda *a: along_last(torch.gather, *a),
    "scatter": lambda *a: along_last(torch.scatter, *a),
    "topk": topk,
    "rms_norm": rms_norm,
    "grouped_matmul": grouped_matmul,
}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
