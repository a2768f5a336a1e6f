"""The functions, operators and indexing of layertap's expressions, in PyTorch."""

import ast
import itertools
import math
import operator

import torch
import torch.nn.functional as F


class TextPositions(torch.Tensor):
    """What span() and role() give. Like a slice, it is never paired with a list."""


def is_list(item):
    return isinstance(item, list) or (type(item) is torch.Tensor and item.dim() > 0)


def select(tensor, index, prompt=None, position_axes=()):
    """PyTorch's indexing, but positions count back from `prompt`."""
    if any(item is ... for item in index):
        at = next(i for i, item in enumerate(index) if item is ...)
        named = sum(item is not None and item is not ... for item in index)
        index = [*index[:at], *[slice(None)] * (tensor.dim() - named), *index[at + 1 :]]
    axis = source_axis = 0
    paired, lists = {}, sum(map(is_list, index))
    for item in index:
        if item is None:
            tensor, axis = tensor.unsqueeze(axis), axis + 1
            continue
        end = prompt if source_axis in position_axes else tensor.shape[axis]
        if lists > 1 and is_list(item):
            item = torch.as_tensor(item).long()
            paired[axis], item = torch.where(item < 0, item + end, item), slice(None)
        if isinstance(item, slice):
            start, stop = (
                i if i is None or i >= 0 else max(int(i) + end, 0) for i in (item.start, item.stop)
            )
            item = list(range(tensor.shape[axis]))[start : stop : item.step]
        item = torch.as_tensor(item).as_subclass(torch.Tensor).long()
        tensor = tensor[(slice(None),) * axis + (torch.where(item < 0, item + end, item),)]
        axis, source_axis = axis + item.dim(), source_axis + 1
    return tensor[tuple(paired.get(axis, slice(None)) for axis in range(tensor.dim()))]


def reducer(function):
    def call(a, dim=None, keepdim=False):
        return function(a, list(range(a.dim())) if dim is None else dim, keepdim)

    return call


def norm(a, p=2, dim=None, keepdim=False):
    """At zeros its gradient is 0, as in PyTorch. So are later ones, which are NaN there."""
    if p != 2:
        return torch.linalg.vector_norm(a, p, dim, keepdim)
    dim = list(range(a.dim())) if dim is None else dim
    squares = a.square().sum(dim, keepdim)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def sort(a, dim=-1, descending=False):
    values, indices = a.sort(dim=dim, descending=descending, stable=True)
    return {"values": values, "indices": indices}


def topk(a, k, dim=-1, largest=True):
    k = min(k, a.shape[dim])  # A reduction over runs may ask for more than there are.
    return {name: part.narrow(dim, 0, k) for name, part in sort(a, dim, largest).items()}


def kl(p, q):
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)


def mix(number):
    """SplitMix64's output, as lt_mix has it."""
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    number = (number ^ number >> 27) * 0x94D049BB133111EB % 2**64
    return number ^ number >> 31


def uniform(*arguments):
    """As engine/ops/program.h defines it."""
    state, mask = 0, 2**32 - 1
    for argument in arguments:
        state = (state + argument.float().view(torch.int32).long() + 0x9E3779B9) & mask
        state = ((state ^ state >> 16) * 0x85EBCA6B) & mask
        state = ((state ^ state >> 13) * 0xC2B2AE35) & mask
        state = state ^ state >> 16
    return ((state >> 9) + 0.5) / 2**23


def noise_of(path, value, seed):
    """What randn_like gives the whole of a model's value."""
    key = mix(seed)
    for byte in path.encode():
        key = mix(key ^ byte)
    first, second = torch.tensor(key & 0xFFFFFF), torch.tensor(-1 - (key >> 40))
    places = torch.meshgrid(*map(torch.arange, value.shape), indexing="ij")
    for place in [torch.tensor(0), *places]:
        first, second = uniform(first, second, place), uniform(second, first, place)
    return ((-2 * first.log()).sqrt() * (2 * math.pi * second).cos()).to(value.dtype)


def bitwise(function):
    """The oracle holds comparisons as floats."""

    def call(*sides):
        sides = [torch.as_tensor(side) for side in sides]
        if sides[0].is_floating_point():
            return function(*(side != 0 for side in sides)).to(sides[0].dtype)
        return function(*sides)

    return call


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
    **{name: getattr(torch, name) for name in ["log1p", "sin", "cos", "floor", "round", "sign"]},
    **{name: getattr(F, name) for name in ("silu", "hardswish")},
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
    **{
        name: getattr(torch, name)
        for name in ["argmax", "argmin", "logsumexp", "std", "var", "cumsum", "clamp", "einsum"]
    },
    **{
        name: getattr(torch, name)
        for name in ["stack", "outer", "tril", "roll", "transpose", "arange", "zeros_like"]
    },
    **{
        name: getattr(F, name)
        for name in ["gelu", "softplus", "layer_norm", "normalize", "cosine_similarity", "one_hot"]
    },
    "any": lambda a, **options: a.any(**options).to(a.dtype),
    "all": lambda a, **options: a.all(**options).to(a.dtype),
    "isin": lambda a, b: torch.isin(a, torch.as_tensor(b)).long(),
    "cummax": lambda a, dim: a.cummax(dim).values,
    "median": lambda a, dim=None: a.median() if dim is None else a.median(dim).values,
    "sort": sort,
    "argsort": lambda *arguments, **options: sort(*arguments, **options)["indices"],
    "entropy": lambda a: -(a.softmax(-1) * a.log_softmax(-1)).sum(-1),
    "kl": kl,
    "cross_entropy": lambda a, target, **options: F.cross_entropy(
        a.reshape(-1, a.shape[-1]), target.flatten(), **options
    ),
    "norm": norm,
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
    ast.FloorDiv: lambda a, b: (a.detach() if isinstance(a, torch.Tensor) else a) // b,
    ast.Mod: operator.mod,
    ast.BitAnd: bitwise(operator.and_),
    ast.BitOr: bitwise(operator.or_),
    ast.Invert: bitwise(operator.invert),
    ast.USub: operator.neg,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
